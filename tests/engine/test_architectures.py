"""Each architecture gets the fastest route that gives the tokens of transformers' own loop."""

import pytest
import torch
from architectures import HYBRID, PACKED, tiny
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from support import ids_of, run, small_tokenizer, tiny_model
from transformers import AutoModelForImageTextToText, GenerationMixin, T5Config, T5ForConditionalGeneration

from hf_ext import Grammar, GrammarLogitsProcessor, fast_decode, generate

TOKENIZER = small_tokenizer()
PROMPTS = ["a", "the work of the licensor and the work of the", "the work of the licensor and the one two"]
GRAMMARS = [Grammar.regex(r'\{"name": "[a-z]{1,3}", "k": [0-9]'), Grammar.regex("[a-z]{2} and so [0-9]"), None]


def complete(model, **options):
    return ids_of(generate(model, TOKENIZER, PROMPTS, **{"grammar": GRAMMARS, "max_new_tokens": 14} | options))


def route_of(model, monkeypatch, **options):
    """Check `fast="auto"` against transformers' loop, and say how it ran."""
    expected, loops, usual = complete(model, fast=False, **options), [], GenerationMixin._sample
    monkeypatch.setattr(GenerationMixin, "_sample", lambda *args, **kwargs: loops.append(1) or usual(*args, **kwargs))
    assert complete(model, **options) == expected
    return "loop" if loops else "packed"


@pytest.mark.parametrize("name", [*PACKED, *HYBRID])
def test_packed(name, monkeypatch):
    assert route_of(tiny(name), monkeypatch) == "packed"


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
OTHERS = {
    "eager attention": ("llama", {"attn_implementation": "eager"}, "packed"),
    "layers that share keys": (
        "gemma4_text",
        {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "packed",
    ),
    "a window on later layers": (
        "qwen2",
        {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
        "packed",
    ),
    "long RoPE, not reached": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 99}, "packed"),
    "long RoPE, reached": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20}, "loop"),
    "a swapped cache": ("phi3", {"original_max_position_embeddings": 20}, "loop"),
    "ALiBi": ("bloom", {}, "loop"),
    "ALiBi in a packed family": ("falcon", {"alibi": True}, "loop"),
    "upcast attention": ("gpt2", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}, "loop"),
    "a scale that goes by position": ("llama4_text", {"floor_scale": 3, "no_rope_layers": [1, 0]}, "packed"),
    "a window that the masks ignore": ("llama", {"sliding_window": 20}, "loop"),
    "state in modules": ("recurrent_gemma", {"block_types": ["recurrent", "attention"]}, "loop"),
    **{name: (name, {}, "loop") for name in ("openai-gpt", "xlm", "moshi", "cpmant", "rwkv", "minimax")},
}


@pytest.mark.parametrize("case", OTHERS)
def test_other_models_and_settings(case, monkeypatch):
    name, settings, route = OTHERS[case]
    # transformers rescales a whole batch for its longest row. We give each row what it would get alone.
    assert route_of(tiny(name, **settings), monkeypatch, batch_size=1 if "RoPE" in case else 3) == route


@pytest.mark.parametrize(("name", "route"), [("gemma3", "packed"), ("qwen3_5", "packed"), ("qwen3_vl", "packed")])
def test_a_multimodal_wrapper_on_text(name, route, monkeypatch):
    model = tiny(name, AutoModelForImageTextToText)
    options = {"processors": [GrammarLogitsProcessor(TOKENIZER, GRAMMARS)], "max_new_tokens": 14}
    options |= {"eos_token_id": TOKENIZER.eos_token_id, "pad_token_id": TOKENIZER.pad_token_id}
    assert run(model, TOKENIZER, PROMPTS, custom_generate=fast_decode, **options) == run(
        model, TOKENIZER, PROMPTS, **options
    )
    assert route_of(model, monkeypatch) == route


@pytest.mark.parametrize(
    ("config", "route"),
    [
        (LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), "packed"),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "loop"),
    ],
    ids=["lora", "prompt tuning"],
)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_adapters(config, route, monkeypatch):
    model = get_peft_model(tiny_model(TOKENIZER), config)
    assert complete(model) != complete(tiny_model(TOKENIZER))
    assert route_of(model, monkeypatch) == route


def test_attention_that_someone_has_replaced_is_packed_only_if_that_is_right(monkeypatch):
    model = tiny_model(TOKENIZER)
    attention = model.model.layers[0].self_attn
    attention.forward = lambda *args, usual=attention.forward, **kwargs: usual(*args, **kwargs)
    assert route_of(model, monkeypatch) == "packed"
    attention.forward = lambda usual=attention.forward, **kwargs: (usual(**kwargs)[0].cumsum(1), None)
    assert route_of(model, monkeypatch) == "loop"


def test_a_generate_that_someone_has_wrapped_is_called(monkeypatch):
    model = tiny_model(TOKENIZER)
    model.generate = lambda usual=model.generate, **kwargs: usual(**kwargs)
    assert route_of(model, monkeypatch) == "loop"


def test_experts_that_were_set_up_for_training():
    assert complete(tiny("mixtral", output_router_logits=True)) == complete(tiny("mixtral"), fast=False)


def test_an_encoder_runs_once():
    config = T5Config(vocab_size=len(TOKENIZER), d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model, calls = T5ForConditionalGeneration(config), []
    model.encoder.register_forward_hook(lambda *_: calls.append(1))
    generate(model, TOKENIZER, PROMPTS, max_new_tokens=2)
    assert calls == [1]


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 64),
        ({"rope_type": "yarn", "factor": 16.0}, 128),
    ],
)
def test_the_context_under_scaled_rope(rope, context):
    rope |= {"original_max_position_embeddings": 8, "rope_theta": 1e4}
    model = tiny_model(TOKENIZER, max_position_embeddings=64, rope_parameters=rope)
    with pytest.raises(ValueError, match=f"context of {context}\\."):
        generate(model, TOKENIZER, "#" * 300)


def test_products_of_few_tokens_agree_in_every_way_that_is_tried():
    model = tiny_model(TOKENIZER, hidden_size=256, attention_bias=True, initializer_range=0.05)
    torch.nn.init.normal_(model.model.layers[0].self_attn.o_proj.bias)
    options = {"do_sample": True, "num_return_sequences": 2, "seed": 0}
    assert complete(model, **options) == complete(model, fast=False, **options)


def test_a_prompt_tuned_encoder_decoder():
    ends = {"decoder_start_token_id": 0, "eos_token_id": TOKENIZER.eos_token_id}
    config = T5Config(vocab_size=len(TOKENIZER), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, **ends)
    tuning = PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3)
    model = get_peft_model(T5ForConditionalGeneration(config), tuning).eval()
    expected = model.generate(**TOKENIZER("a", return_tensors="pt"), max_new_tokens=4)[:, 1:].tolist()
    assert ids_of(generate(model, TOKENIZER, "a", max_new_tokens=4)) == expected
    assert generate(model, TOKENIZER, "a", grammar=bool, logprobs=0)[0].valid


@pytest.mark.parametrize("name", ["falcon_mamba", "jamba", "mamba", "mamba2"])
def test_a_state_is_kept_where_too_few_tokens_would_show_its_loss(name):
    model, options = tiny(name).bfloat16(), {"grammar": GRAMMARS, "max_new_tokens": 14, "logprobs": 0}
    prompts = ["the work of the licensor " * 9 + end for end in ("and you", "or the one", "a")]
    ours, plain = (generate(model, TOKENIZER, prompts, fast=fast, batch_size=1, **options) for fast in (True, False))
    assert [done.logprobs[0] for done in ours] == pytest.approx([done.logprobs[0] for done in plain], abs=0.03)
