"""What a watermark's one-hot scores do to an assistant's confidence cut-off: gpt2 with distilgpt2 drafting."""

import collections

import torch
from harness import MARK, SAMPLING, load_tokenizer
from transformers import AutoModelForCausalLM


def draft_passes(device):
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    target, assistant = (AutoModelForCausalLM.from_pretrained(name).to(device) for name in names)
    inputs = load_tokenizer(names[0])("The history of the city begins", return_tensors="pt").to(device)
    passes = collections.Counter()
    for model in (target, assistant):
        model.register_forward_hook(lambda module, *_: passes.update([module]))
    for drafted in (20, 3):
        assistant.generation_config.num_assistant_tokens = drafted
        cells = []
        for mark in (MARK, None):
            passes.clear()
            for seed in range(3):
                torch.manual_seed(seed)
                target.generate(
                    **inputs, assistant_model=assistant, watermarking_config=mark, max_new_tokens=60, **SAMPLING
                )
            cells.append(f"{passes[assistant]} + {passes[target]}")
        yield f"Draft + target passes, marked and not, num_assistant_tokens={drafted}", *cells, ""
