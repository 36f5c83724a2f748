"""Settle the arguments that go to `model.generate`, without touching the model's own configuration."""

import warnings
from typing import Any

from hf_ext.call import check_count
from hf_ext.tokens import as_ids, model_eos_ids
from hf_ext.watermark import GumbelWatermark

_DEFAULT_NEW_TOKENS = 1024
_NO_PLACE = ("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states")


class Settings:
    """The caller's `generate_kwargs` over their `generation_config` over the model's own."""

    def __init__(self, model: Any, tokenizer: Any, given: dict[str, Any], watermark: Any, stop: Any) -> None:
        self._model = model
        config = getattr(given.pop("generation_config", None), "__dict__", {})
        self.kwargs = {name: value for name, value in config.items() if value is not None and name[0] != "_"}
        self.kwargs.pop("transformers_version", None)
        self.kwargs |= given
        for name in _NO_PLACE:
            if self.kwargs.get(name):
                raise ValueError(f"A Completion has no place for {name}. Use model.generate() with our plug-ins.")
            self._turn_off(name, False)
        if self["cache_implementation"] == "paged":
            raise ValueError('Continuous batching ignores logits processors. Leave out cache_implementation="paged".')

        self.watermark, self.stop = watermark, stop
        if isinstance(self["watermarking_config"], GumbelWatermark):
            self.watermark = self._take_over("watermarking_config", "watermark", watermark)
        if self["stop_strings"]:
            self.stop = self._take_over("stop_strings", "stop", stop)
        if self.watermark is not None and not self.kwargs.setdefault("do_sample", True):
            raise ValueError("Greedy decoding cannot be watermarked. Leave out do_sample=False.")

        self.eos_ids = as_ids(self.kwargs.get("eos_token_id")) or model_eos_ids(model, tokenizer)
        candidates = (self["pad_token_id"], tokenizer.pad_token_id, *self.eos_ids, 0)
        size = model.config.get_text_config().vocab_size
        self.pad_id: int = next(token for token in candidates if token is not None and 0 <= token < size)
        self.kwargs |= {"eos_token_id": list(self.eos_ids) or None, "pad_token_id": self.pad_id}
        self.copies: int = self["num_return_sequences"] or 1
        self.processors = list(self.kwargs.pop("logits_processor", None) or ())
        self.criteria = list(self.kwargs.pop("stopping_criteria", None) or ())
        self._max_new_tokens = self.kwargs.pop("max_new_tokens", None)
        self._max_length = self.kwargs.pop("max_length", None)
        for name, limit in (("max_new_tokens", self._max_new_tokens), ("max_length", self._max_length)):
            if limit is not None:
                check_count(name, limit, 1)
        self._turn_off("max_length", None)

    def __getitem__(self, name: str) -> Any:
        return self.kwargs.get(name, getattr(self._model.generation_config, name, None))

    def _turn_off(self, name: str, off: Any) -> None:
        if self[name]:
            self.kwargs[name] = off

    def _take_over(self, name: str, ours: str, given: Any) -> Any:
        """transformers' own spelling of one of our arguments."""
        if given is not None and self.kwargs.get(name) is not None:
            raise ValueError(f"Got both {ours}= and {name}=. Pass one of them.")
        value, self.kwargs[name] = self[name], None
        return value if given is None else given

    @property
    def assisted(self) -> bool:
        return any(
            self[name] for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
        )

    @property
    def context(self) -> int | None:
        """How many tokens the model can attend to, if it says."""
        config = self._model.config.get_text_config()
        length = getattr(config, "max_position_embeddings", None)
        rope = getattr(config, "rope_parameters", None) or {}
        if not length or length < 0:
            return None
        return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))

    def new_tokens(self, start: int) -> int:
        """The length limit for output that begins at index `start`."""
        asked = self._max_new_tokens
        if asked is None and self._max_length is not None:
            asked = self._max_length - start
            if asked < 1:
                raise ValueError(f"max_length={self._max_length} leaves no room after the prompt. Use max_new_tokens.")
        limit = asked or self._model.generation_config.max_new_tokens or _DEFAULT_NEW_TOKENS
        room = limit if self.context is None else self.context - start
        if asked is not None and room < asked:
            warnings.warn(f"The model's context leaves room for only {room} of {asked} new tokens.", stacklevel=2)
        return min(limit, room)
