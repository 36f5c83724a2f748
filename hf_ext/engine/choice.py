"""Choose the engine for some requests, before anything runs."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from hf_ext.engine.architectures import can_pack, has_own_generate, model_obstacle
from hf_ext.engine.base import Engine
from hf_ext.engine.continuous import ContinuousEngine
from hf_ext.engine.dry_run import check_settings
from hf_ext.engine.loop import LoopEngine
from hf_ext.engine.model import logits_width
from hf_ext.engine.ours import PackedEngine, PaddedEngine
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.processors import Recognised, is_off, recognise_settings
from hf_ext.options.request import Request
from hf_ext.options.settings import RETIRED_MODES, Settings

Fast = bool | Literal["auto"]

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


@dataclass(frozen=True)
class EngineOptions:
    """The arguments that say how to run a call, which change no result."""

    fast: Fast
    batch_size: int
    prefix_cache: PrefixCache | None
    continuous_batching_config: ContinuousBatchingConfig | None


def choose_engine(model: PreTrainedModel, requests: list[Request], options: EngineOptions) -> Engine:
    fast, batch_size, batching = options.fast, options.batch_size, options.continuous_batching_config
    recognised, obstacle = _recognise(model, requests)
    streamer = any(settings["streamer"] is not None for settings in recognised)
    if batching is not None:
        if obstacle or streamer:
            raise ValueError(
                f"Continuous batching cannot run this call: {obstacle or 'it has a streamer'}. "
                "Leave out continuous_batching_config=."
            )
        return ContinuousEngine(model, batch_size, recognised, batching)
    if obstacle is not None and fast is True:
        raise declined(obstacle)
    ours = fast is True or (fast == "auto" and obstacle is None and not streamer and not has_own_generate(model))
    packs = ours and not streamer and can_pack(model)
    if options.prefix_cache is not None and not packs:
        reason = obstacle or ("this model or streamer cannot be packed" if fast else "it has fast=False")
        warnings.warn(f"prefix_cache= has no effect on this call: {reason}.", stacklevel=4)
    if packs:
        return PackedEngine(model, batch_size, recognised, options.prefix_cache)
    if ours:
        return PaddedEngine(model, batch_size, recognised)
    check_settings(model, requests)
    return LoopEngine(model, batch_size)


def _recognise(model: PreTrainedModel, requests: list[Request]) -> tuple[dict[Settings, Recognised], str | None]:
    """What each distinct set of settings amounts to, and the first reason that our engine cannot run them."""
    lengths = defaultdict(set)
    obstacles = ["its prompts hold images or audio" if any(request.prompt.media for request in requests) else None]
    for request in requests:
        lengths[request.options.settings].add(len(request.prompt.ids))
    recognised = {settings: recognise_settings(settings, logits_width(model)) for settings in lengths}
    for settings, found in recognised.items():
        obstacles.append(_settings_obstacle(settings) or found.obstacle or found.start_obstacle(lengths[settings]))
        for driver in () if obstacles[-1] else found.drivers:
            driver.check(len({request.position for request in requests}))
    for controls, settings in {(request.options.controls, request.options.settings) for request in requests}:
        if recognised[settings].has_own_warpers and (controls.grammar or controls.toolbox or controls.budget):
            obstacles.append("its logits processors are out of the usual order")
    if requests:
        longest = max(len(request.prompt.ids) for request in requests) + max(request.limit for request in requests)
        obstacles.append(model_obstacle(model, requests[0].options.settings["synced_gpus"], longest))
    return recognised, next(filter(None, obstacles), None)


def declined(obstacle: str) -> ValueError:
    return ValueError(
        f"fast_decode cannot run this call: {obstacle}. Use transformers' loop: leave out custom_generate=, "
        'or pass fast="auto" to hf_ext.generate().'
    )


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
