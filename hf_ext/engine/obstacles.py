"""What in a request or a model needs transformers' own loop, as far as that shows without running the model."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from hf_ext.engine.model import CACHE_NAMES, base_model
from hf_ext.engine.processors import is_off, recognise_settings
from hf_ext.options.request import Request
from hf_ext.options.settings import RETIRED_MODES, Settings

# Settings that our engine honours, or that mean nothing without one that it declines.
_HANDLED = frozenset(
    """do_sample temperature top_k top_p min_p typical_p repetition_penalty no_repeat_ngram_size bad_words_ids
    sequence_bias suppress_tokens min_length min_new_tokens max_length max_new_tokens max_time renormalize_logits
    num_return_sequences eos_token_id pad_token_id bos_token_id decoder_start_token_id length_penalty early_stopping
    diversity_penalty low_memory use_cache cache_implementation cache_config max_cache_len compile_config
    disable_compile num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_lookbehind target_lookbehind max_matching_ngram_size streamer synced_gpus tokenizer trust_remote_code
    logits_to_keep transformers_version""".split()  # noqa: SIM905
)
# The other settings must be None, or have the value that turns them off.
_OFF = dict.fromkeys(
    ["num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"], 1
) | dict.fromkeys(
    """epsilon_cutoff eta_cutoff encoder_no_repeat_ngram_size penalty_alpha remove_invalid_values token_healing use_mtp
    is_assistant return_dict_in_generate output_scores output_logits output_attentions output_hidden_states""".split(),  # noqa: SIM905
    0,
)
_FIELDS = [name for name in vars(GenerationConfig()) if name[0] != "_"]
RESCALES = "the model rescales its positions with the batch's length"


class Obstacles:
    """For one call on one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._of_settings = functools.cache(
            lambda settings: _settings_obstacle(settings) or model_obstacle(model, settings.synced_gpus)
        )
        self._longest = fixed_positions(base_model(model))

    def of(self, request: Request) -> str | None:
        settings, controls, length = request.options.settings, request.options.controls, len(request.prompt.ids)
        found = recognise_settings(settings)
        if obstacle := self._of_settings(settings) or found.obstacle or found.start_obstacle({length}):
            return obstacle
        if found.has_own_warpers and (controls.grammar or controls.toolbox or controls.budget):
            return "its logits processors are out of the usual order"
        return RESCALES if length + request.limit > self._longest else None


def declined(obstacle: str) -> ValueError:
    return ValueError(
        f"fast_decode cannot run this call: {obstacle}. Use transformers' loop: leave out custom_generate=, "
        'or pass fast="auto" to hf_ext.generate().'
    )


def warn_of_loop(reason: str) -> None:
    warnings.warn(f"This call asks for hf_ext's engine, but runs in transformers' loop: {reason}.", stacklevel=3)


def mode_obstacle(setting: Callable[[str], Any], assisted: bool, user_cache: bool) -> str | None:
    """Why a call's way of decoding or of caching needs transformers' loop, if it does."""
    retired = next((name for name in RETIRED_MODES if setting(name)), None)
    obstacles = {
        "it uses beam search": (setting("num_beams") or 1) > 1,
        "it uses assisted or prompt-lookup decoding": assisted,
        "it asks for return_dict_in_generate": setting("return_dict_in_generate"),
        "it reads the prompt in chunks": setting("prefill_chunk_size"),
        f"it uses {retired}": retired,
        "it asks for continuous batching": setting("continuous_batching_config") is not None,
        "it continues a cache of yours": user_cache,
        "its cache is not dynamic": setting("use_cache") is False
        or setting("cache_implementation") not in (None, "dynamic", "hybrid"),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _settings_obstacle(settings: Settings) -> str | None:
    if obstacle := mode_obstacle(settings.__getitem__, settings.assisted, settings.user_cache is not None):
        return obstacle
    for name in dict.fromkeys([*_FIELDS, *settings.kwargs]):
        if name not in _HANDLED and not is_off(settings[name], _OFF.get(name)):
            return f"it has not been tested with {name}="
    return None


def model_obstacle(model: PreTrainedModel, synced_gpus: bool | None) -> str | None:
    base = base_model(model)
    adapters = getattr(model, "peft_config", {}).values()
    if synced_gpus is None:
        sharded = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
        synced_gpus = sharded and torch.distributed.is_available() and torch.distributed.is_initialized()
    obstacles = {
        "its processes must step together": synced_gpus,
        "the model is an encoder-decoder": model.config.is_encoder_decoder,
        "the model takes no cache": not _takes_cache(base),
        "it is prompt-tuned": any(config.is_prompt_learning for config in adapters),
        "its adapter acts in generate() itself": any(
            config.peft_type in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None)
            for config in adapters
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def has_own_generate(model: PreTrainedModel) -> bool:
    """Whether the model's code, which we have not seen, may do more than `GenerationMixin.generate` would."""
    base = base_model(model)
    foreign = not any(cls.__module__.startswith("transformers.models.") for cls in type(base).__mro__)
    return foreign or "generate" in vars(base) | vars(model) or type(base).generate is not GenerationMixin.generate


def _takes_cache(model: PreTrainedModel) -> bool:
    # The library's own class is asked, since a wrapper's signature may be only *args and **kwargs.
    own = next((cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")), type(model))
    return not inspect.signature(inspect.getattr_static(own, "forward")).parameters.keys().isdisjoint(CACHE_NAMES)


def fixed_positions(model: PreTrainedModel) -> float:
    """Up to this length, a token's rotary embedding and the cache do not depend on the longest row."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [getattr(config, "original_max_position_embeddings", None)] if config.model_type.startswith("phi") else []
    for part in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if "dynamic" in (kind := part.get("rope_type") or "") or kind == "longrope":
            limits.append(part.get("original_max_position_embeddings") or config.max_position_embeddings)
    return min(filter(None, limits), default=float("inf"))
