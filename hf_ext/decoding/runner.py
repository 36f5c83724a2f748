"""Run the model on a batch whose rows advance at different speeds and leave when they finish."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_ext.decoding.plan import NotFast
from hf_ext.devices import input_device

_CACHE_NAMES = ("cache", "past_key_values")  # renamed between supported releases
# Rows with fewer tokens to feed are padded with masked slots. That is exact only where attention goes by
# the mask and the position ids alone, and never by slot as windows, ALiBi and recurrences do.
GAPS_TESTED = frozenset(
    {"gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3"}
    | {"qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
# A forward pass costs about this many tokens' worth of time before it does any work.
_OVERHEAD_CPU, _OVERHEAD_ACCELERATOR = 24, 256


class Runner:
    """Owns the cache. `feed` takes each row's next tokens, and the first time also reads the prompt."""

    def __init__(self, model: Any, prompt: torch.Tensor, max_length: int, model_kwargs: dict[str, Any]) -> None:
        self._model, self._max_length = model, max_length
        self._kwargs = {name: value for name, value in model_kwargs.items() if value is not None}
        self._mask = self._kwargs.pop("attention_mask", None)
        self._positions = self._kwargs.pop("position_ids", None)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._kwargs), "")
        self._cache = self._kwargs.pop(self._cache_name, None)
        self._slots = prompt
        self.started = False
        self._check()
        kinds = {type(layer) for layer in self._cache.layers}
        # Some recurrent layers forget their state when given several tokens at once.
        self._several = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._gaps = (
            kinds == {DynamicLayer}
            and model.config.model_type in GAPS_TESTED
            and model.config._attn_implementation in ("eager", "sdpa")
            and self._positions is not None
        )
        self._overhead = _OVERHEAD_CPU if input_device(model).type == "cpu" else _OVERHEAD_ACCELERATOR

    def _check(self) -> None:
        config = self._model.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", ""))
        wrapper = getattr(self._model.prepare_inputs_for_generation, "__self__", None)
        extra = sorted(self._kwargs.keys() - {"use_cache", "logits_to_keep"})
        for applies, reason in (
            (self._model.config.is_encoder_decoder, "the model is an encoder-decoder"),
            (extra, f"it passes {', '.join(extra)} to the model"),
            (self._positions is not None and self._positions.dim() != 2, "its positions have several axes"),
            (type(self._cache) is not DynamicCache or not self._kwargs.get("use_cache"), "its cache is not dynamic"),
            (getattr(self._cache, "offloading", False), "its cache is offloaded"),
            (getattr(self._cache, "_is_user_defined", False), "it continues a cache of yours"),
            ("dynamic" in rope or "longrope" in rope, "the model rescales its positions with the batch's length"),
            (getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False), "it is prompt-tuned"),
        ):
            if applies:
                raise NotFast(reason)

    def chunk_size(self, waiting: list[int]) -> int:
        """How many of their waiting tokens the rows should feed now. Those that have fewer feed all."""
        fewest = min(waiting)
        if not self._several and self.started:
            return 1
        room = self._max_length - self._slots.shape[1]  # gaps never grow the cache past an ordinary call's limit
        if not self._gaps or not self.started or room <= fewest:
            return fewest
        return max(
            {min(size, room) for size in waiting},
            key=lambda size: sum(min(size, n) for n in waiting) / (self._overhead + size * len(waiting)),
        )

    def keep(self, rows: list[int]) -> None:
        """Let all other rows leave the batch."""
        index = self._send(rows)
        if self.started:
            self._cache.reorder_cache(index)
        self._slots = self._slots[index]
        if self._mask is not None:
            self._mask = self._mask[index.to(self._mask.device)]
        if self._positions is not None and len(self._positions) > 1:
            self._positions = self._positions[index.to(self._positions.device)]

    def feed(self, chunks: list[list[int]]) -> torch.Tensor:
        """Return the logits after each row's last token."""
        size = max(map(len, chunks))
        # Gaps go on the left, so that the last slot is always a real token.
        new = self._send([[-1] * (size - len(chunk)) + chunk for chunk in chunks])
        real = new >= 0
        if self._mask is None and any(len(chunk) < size for chunk in chunks):
            self._mask = torch.ones_like(self._slots)
        if self._mask is not None:
            self._mask = torch.cat([self._mask, real.to(self._mask)], dim=1)
        self._slots = torch.cat([self._slots, new.clamp(min=0)], dim=1)
        inputs = {self._cache_name: self._cache, "attention_mask": self._mask, **self._kwargs}
        if self._positions is not None:
            following = self._positions[:, -1:] + real.cumsum(1).to(self._positions)
            earlier = [] if self.started else [self._positions.expand(len(chunks), -1)]
            self._positions = inputs["position_ids"] = torch.cat([*earlier, following], dim=1)
        inputs = self._model.prepare_inputs_for_generation(
            self._slots,
            next_sequence_length=size if self.started else None,
            is_first_iteration=not self.started,
            **inputs,
        )
        self.started = True
        return self._model(**inputs, return_dict=True).logits[:, -1].to(self._slots.device)

    def _send(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device="cpu").to(self._slots.device, non_blocking=True)
