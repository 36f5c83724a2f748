"""Our engine against transformers' loop, on tiny random models or on one of the user's."""

import functools
import time
from typing import Any

import torch
from accelerate import dispatch_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from hf_ext.api.arguments import Arguments
from hf_ext.api.functions import generate
from hf_ext.devices import input_device
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.grammar.grammar import Grammar
from hf_ext.results import Completion

_SMALL_DELTA = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16)
_SMALL_DELTA |= dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2)
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "full attention": ("llama", {}),
    "sliding windows": ("mistral", {"sliding_window": 9}),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent layers": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], **_SMALL_DELTA}),
}
_SHARED = "The harbour office opens at nine, and closes when the last ferry has left. "
_PROMPTS = [_SHARED * 3 + "When does it open?", _SHARED * 3 + "Who", _SHARED + "The ferry", "A"]
_NEW_TOKENS = 32


@functools.cache
def byte_tokenizer() -> PreTrainedTokenizerFast:
    backend = Tokenizer(
        models.BPE({letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")


def tiny_model(family: str) -> PreTrainedModel:
    kind, settings = FAMILIES[family]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 258, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": 257}
    config = AutoConfig.for_model(kind, num_hidden_layers=2, initializer_range=0.2, **sizes, **tokens, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()


def on_one_device(family: str, device: torch.device, dtype: torch.dtype) -> str | None:
    return disagreement(tiny_model(family).to(device, dtype), byte_tokenizer())


def on_two_devices(first: torch.device, second: torch.device) -> str | None:
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], str(first))
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], str(second))
    # With the host as the main device, its layers run there, and are not offloaded.
    model = dispatch_model(tiny_model("full attention"), places, main_device=str(second))
    return disagreement(model, byte_tokenizer())


def loop_reason(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Why an ordinary request on this model takes transformers' loop, if it does."""
    arguments = Arguments(model, tokenizer, max_new_tokens=1)
    requests = arguments.requests("A")
    return arguments.router(requests).reasons_for_loop(requests)[0]


def disagreement(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Greedy and sampled, with forced tokens, shared prefixes and a cache.

    Rounding may flip a near-tie, so two outputs are compared up to their first difference.
    """
    if (reason := loop_reason(model, tokenizer)) is not None:
        return f"it takes transformers' loop: {reason}"
    kinds: list[dict[str, Any]] = [{"do_sample": False}, {"temperature": 0.8, "top_p": 0.9}]
    kinds.append({"do_sample": False, "grammar": Grammar.regex(" [a-z]{2,4} at about [0-9]")})
    requests = [{"prompt": prompt, "seed": 0, **kind} for prompt in _PROMPTS for kind in kinds]
    options: dict[str, Any] = {"max_new_tokens": 10, "logprobs": 0, "progress": False}
    expected, cache = generate(model, tokenizer, requests, fast=False, **options), PrefixCache()
    is_exact = model.dtype == torch.float32
    for _ in range(2):
        found = generate(model, tokenizer, requests, prefix_cache=cache, **options)
        errors = [error for pair in zip(found, expected, strict=True) for error in _errors(*pair)]
        if not (error := sum(errors) / max(1, len(errors))) < (0.005 if is_exact else 0.15):
            return f"its log-probabilities are off by {error:.3f} on average"
        same = sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(found, expected, strict=True))
        if same < len(requests) - 1 if is_exact else len(errors) < 2 * len(requests):
            return f"only {same} of {len(requests)} outputs have the loop's tokens"
    return None


def _errors(ours: Completion, theirs: Completion) -> list[float]:
    errors = []
    for own, other, a, b in zip(
        ours.token_ids, theirs.token_ids, ours.logprobs or (), theirs.logprobs or (), strict=False
    ):
        if own != other:
            break
        errors.append(abs(a - b))
    return errors


def speeds(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int) -> tuple[float, float]:
    """Output tokens a second of `generate` and of `model.generate`, for so many prompts that begin alike."""
    prompts = [f"{_SHARED * 4}Notice {number}:" for number in range(count)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(input_device(model))
    rates = []
    for run in (functools.partial(generate, model, tokenizer, prompts), functools.partial(model.generate, **inputs)):
        for size in (2, _NEW_TOKENS):  # the first warms up
            start = time.perf_counter()
            str(run(max_new_tokens=size, min_new_tokens=size, do_sample=False)[-1])  # which waits for the device
        rates.append(count * _NEW_TOKENS / (time.perf_counter() - start))
    return rates[0], rates[1]
