"""transformers' generation settings, settled without touching the model's own configuration."""

import sys
import warnings
from numbers import Real
from typing import Any

from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from hf_ext.checks import check_count
from hf_ext.options.sampling import Penalties
from hf_ext.options.stops import StopArgument
from hf_ext.tokens import as_ids, model_eos_ids
from hf_ext.watermark import GumbelWatermark
from hf_ext.wording import Wording, prompt_at

_DEFAULT_NEW_TOKENS = 1024
_DEFAULT_TOP_K = 50  # transformers' own
_LEAST_TEMPERATURE = 1e-6  # as good as greedy, and far from overflowing
_FLOATS = ("temperature", "repetition_penalty", "encoder_repetition_penalty")
_NO_PLACE = ("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states")
_OTHER_SPELLINGS = {"schema": "grammar=", "max_tokens": "max_new_tokens=", "cache_params": "cache="}
# transformers has moved these modes to repositories of code on the hub.
RETIRED_MODES = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_DRAFTING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
_MODEL_INPUTS = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "decoder_input_ids", "token_healing")


class PromptTooLong(ValueError):
    """A prompt fills the model's context."""


class Settings:
    """The caller's `generate_kwargs` over their `generation_config` over the model's own.

    Where none of them sets `top_k`, it is transformers' 50, but OpenAI's API cuts nothing off.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        given: dict[str, Any],
        watermark: Any,
        has_stop: bool,
        is_openai: bool,
    ) -> None:
        self.model = model
        self.encoder_decoder: bool = model.config.is_encoder_decoder
        self.context = context_length(model.config.get_text_config())
        config = getattr(given.pop("generation_config", None), "__dict__", {})
        self.kwargs = {name: value for name, value in config.items() if value is not None and name[0] != "_"}
        self.kwargs.pop("transformers_version", None)
        self.kwargs |= given
        self.adapter = _checked_adapter(model, self.kwargs.pop("adapter_names", None))
        self.penalties = Penalties(*(_checked_penalty(name, self._take(name)) for name in _PENALTIES))
        # JSON writes 2.0 as 2, which transformers refuses for these.
        self.kwargs |= {name: float(value) for name in _FLOATS if type(value := self.kwargs.get(name)) is int}
        if type(temperature := self.kwargs.get("temperature")) is float and temperature > 0:
            self.kwargs["temperature"] = max(temperature, _LEAST_TEMPERATURE)
        for name in _NO_PLACE:
            if self.kwargs.get(name):
                raise ValueError(f"A Completion has no place for {name}. Use model.generate() with our plug-ins.")
            self._turn_off(name, False)
        for name in _OTHER_SPELLINGS.keys() & given.keys():
            raise ValueError(f"There is no option {name}=. Use {_OTHER_SPELLINGS[name]}.")
        for name in _MODEL_INPUTS:
            if self[name] is not None and self[name] is not False:
                raise ValueError(f"{name}= does not go with prompts. Use model.generate() with our plug-ins.")
        if self["assistant_tokenizer"] is not None:
            self.kwargs["tokenizer"] = tokenizer
        if self["cache_implementation"] == "paged":
            raise ValueError('In place of cache_implementation="paged", pass continuous_batching_config=.')
        if self["continuous_batching_config"] is not None:
            raise ValueError("Pass continuous_batching_config= by itself, and not inside a generation config.")
        for name in RETIRED_MODES:
            if self[name] and not (self["trust_remote_code"] or self["custom_generate"]):
                raise ValueError(
                    f"transformers needs code from the hub for {name}. Pass {name}=None, or custom_generate=."
                )

        self.watermark: GumbelWatermark | None = watermark
        self.stop_strings: StopArgument | None = None
        if isinstance(self["watermarking_config"], GumbelWatermark):
            theirs = self._take_over("watermarking_config", "watermark", watermark is not None)
            self.watermark = theirs if watermark is None else watermark
        if self["stop_strings"]:
            self.stop_strings = self._take_over("stop_strings", "stop", has_stop)
        if self.watermark is not None and not self.kwargs.setdefault("do_sample", True):
            raise ValueError("Greedy decoding cannot be watermarked. Leave out do_sample=False.")
        self.do_sample = bool(self["do_sample"])
        if is_openai and self.do_sample and model.generation_config.top_k is None:
            self.kwargs.setdefault("top_k", 0)
        self.user_cache: Cache | None = self["past_key_values"] if self["cache"] is None else self["cache"]
        self.beams: int = self["num_beams"] or 1

        self.known_eos_ids = model_eos_ids(model, tokenizer)
        self.eos_ids = as_ids(self.kwargs.get("eos_token_id")) or self.known_eos_ids
        candidates = (self["pad_token_id"], tokenizer.pad_token_id, *self.eos_ids, 0)
        size = model.config.get_text_config().vocab_size
        self.pad_id: int = next(token for token in candidates if token is not None and 0 <= token < size)
        self.kwargs |= {"eos_token_id": list(self.eos_ids) or None, "pad_token_id": self.pad_id}
        self.samples: int = 1 if self["num_return_sequences"] is None else self["num_return_sequences"]
        check_count("num_return_sequences", self.samples, 1)
        check_count("num_beams", self.beams, 1)
        check_count("min_new_tokens", self["min_new_tokens"] or 0)
        if self.samples > self.beams > 1:
            raise ValueError(f"{self.beams} beams cannot give {self.samples} results. Raise num_beams.")
        if min(as_ids(self["forced_bos_token_id"]) + as_ids(self["forced_eos_token_id"]), default=0) < 0:
            raise ValueError("forced_bos_token_id and forced_eos_token_id cannot be negative.")
        if self["cache_implementation"] is not None:
            GenerationConfig(cache_implementation=self["cache_implementation"])  # checks the name
        if not isinstance(self["max_time"], Real | None):
            raise TypeError(f"max_time must be a number of seconds, got {type(self['max_time']).__name__}.")
        if self.samples > 1 and not self.do_sample and self.beams == 1:
            raise ValueError(
                "Greedy decoding has one result. For num_return_sequences, pass do_sample=True or num_beams=."
            )
        self.processors = list(self.kwargs.pop("logits_processor", None) or ())
        self.criteria = list(self.kwargs.pop("stopping_criteria", None) or ())
        self._max_new_tokens = self.kwargs.pop("max_new_tokens", None)
        self._default_limit = model.generation_config.max_new_tokens or _DEFAULT_NEW_TOKENS
        self._max_length = self.kwargs.pop("max_length", None)
        for name, limit in (("max_new_tokens", self._max_new_tokens), ("max_length", self._max_length)):
            if limit is not None:
                check_count(name, limit, 1)
        self._turn_off("max_length", None)

        self.min_new_tokens: int = self["min_new_tokens"] or 0
        self.min_length: int = self["min_length"] or 0
        self.max_time = None if self["max_time"] is None else float(self["max_time"])
        self.temperature: float | None = self["temperature"]
        self.is_greedy = not self.do_sample or self["top_k"] == 1
        self.forces_eos = self["forced_eos_token_id"] is not None
        self.synced_gpus: bool | None = self["synced_gpus"]
        self.streamer: BaseStreamer | None = self["streamer"]
        self.has_own_loop = self["custom_generate"] is not None
        self.has_assistant = self["assistant_model"] is not None
        self.has_foreign_assistant = self["assistant_tokenizer"] is not None
        self.assisted = any(self[name] for name in _DRAFTING)

    def __getitem__(self, name: str) -> Any:
        """Any of transformers' settings, for the tables that check them all."""
        own = getattr(self.model.generation_config, name, None)
        return self.kwargs.get(name, _DEFAULT_TOP_K if own is None and name == "top_k" else own)

    def _take(self, name: str) -> Any:
        """A setting of ours, which transformers would refuse."""
        value = self[name]
        self.kwargs.pop(name, None)
        return value

    def _turn_off(self, name: str, off: Any) -> None:
        if self[name]:
            self.kwargs[name] = off

    def _take_over(self, name: str, ours: str, has_ours: bool) -> Any:
        """transformers' own spelling of one of our arguments."""
        if has_ours and self.kwargs.get(name) is not None:
            raise ValueError(f"Got both {ours}= and {name}=. Pass one of them.")
        value, self.kwargs[name] = self[name], None
        return value

    @property
    def limit_given(self) -> bool:
        return self._max_new_tokens is not None or self._max_length is not None

    def start(self, prompt_length: int) -> int:
        """Where the output begins in the decoder's tokens."""
        return 1 if self.encoder_decoder else prompt_length

    def limit(self, prompt_length: int, position: int, thinking_budget: int = 0) -> int:
        """The most new tokens after a prompt. The default comes on top of a budget. Raises if none fit."""
        if prompt_length >= self.context:
            problem = f" has {prompt_length} tokens, which leaves no room in the model's context of {self.context}."
            raise PromptTooLong(Wording(prompt_at(position), problem, " Shorten it."))
        asked, room = self._max_new_tokens, self.context - self.start(prompt_length)
        if asked is None and self._max_length is not None:
            asked = self._max_length - self.start(prompt_length)
            if asked < 1:
                raise ValueError(f"max_length={self._max_length} leaves no room after the prompt. Use max_new_tokens.")
        if asked is not None and room < asked:
            warnings.warn(f"The model's context leaves room for only {room} of {asked} new tokens.", stacklevel=2)
        return min(asked or self._default_limit + thinking_budget, room)


def _checked_penalty(name: str, value: object) -> float:
    if value is not None and (not isinstance(value, Real) or isinstance(value, bool) or not -2 <= float(value) <= 2):
        raise ValueError(f"{name} must be a number from -2 to 2, got {value!r:.80}.")
    return float(value or 0)


def _checked_adapter(model: PreTrainedModel, name: object) -> str | None:
    known = list(getattr(model, "peft_config", ()))
    if name is not None and not (known and isinstance(name, str) and name in (*known, "__base__")):
        advice = f'Name one of {", ".join(known)}, or "__base__" for none.' if known else "Load it with PEFT first."
        raise ValueError(f"The model has no adapter {name!r:.80}. {advice}")
    return name


def context_length(config: PreTrainedConfig) -> int:
    length = getattr(config, "max_position_embeddings", None) or -1
    if length < 0:
        return sys.maxsize
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("llama3", "longrope"):  # their factor shapes the frequencies, and adds no length
        return length
    return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))
