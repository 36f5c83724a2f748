"""Run the model on a batch, whose tokens lie end to end in one sequence."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ext.devices import autocast_dtype, input_device, is_split, send
from hf_ext.engine import interrupts
from hf_ext.engine.memory.layout import Reach
from hf_ext.engine.model import cache_name
from hf_ext.engine.passes.adapters import Adapters
from hf_ext.engine.passes.attention import Attention
from hf_ext.engine.passes.batch import Batch, Feed
from hf_ext.engine.passes.interception import AttentionFunction, Wrappers, intercept
from hf_ext.engine.passes.keys import Keys, select
from hf_ext.engine.passes.linear import fastest_products, has_hooks
from hf_ext.engine.passes.recurrent import Recurrence


class PackedModel:
    """A model inside any wrappers, with what its passes need to know of it. `outer` wraps modules in every pass."""

    def __init__(self, model: PreTrainedModel, outer: Wrappers | None = None) -> None:
        self.model, self.device, self.outer = model, input_device(model), outer or {}
        self._is_split, self.cache_name = is_split(model), cache_name(model)
        # A mixture of experts that was set up for training would compute its balancing loss from the mask.
        routes = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._switches = {"use_cache": True, "return_dict": True} | ({"output_router_logits": False} if routes else {})
        accepted = inspect.signature(type(model).forward).parameters
        self.takes_positions, self._trims_logits = "position_ids" in accepted, "logits_to_keep" in accepted

    def keeping(self, logits: int | list[int] | torch.Tensor) -> dict[str, Any]:
        """The keywords of a pass that needs only these logits."""
        return self._switches | ({"logits_to_keep": logits} if self._trims_logits else {})

    @functools.cached_property
    def empty_cache(self) -> DynamicCache:
        """Never to be written to."""
        return self.new_cache()

    @functools.cached_property
    def _products(self) -> Wrappers:
        return fastest_products(self.model)

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config.get_text_config(decoder=True))

    def logits(self, batch: Batch, wanted: list[int], families: list[list[Feed]]) -> torch.Tensor:
        """Those after the tokens with the `wanted` indices. The batch has reserved its room."""
        layout, runs = batch.tree.layout, list(batch.feeds)
        positions = batch.positions + batch.per_token([run.shift for run in runs])
        input_ids, position_ids = send(np.stack([batch.ids(), positions]), self.device)[:, None]
        cache = _PoolCache(batch, families, self)
        names = [run.origin.adapter for run, feed in batch.feeds.items() for _ in range(feed.size)]
        adapters, recurrent = (
            Adapters(self.model, names, wanted if self._trims_logits else range(batch.size)),
            Wrappers(),
        )
        if layout.recurrent:
            recurrence = Recurrence(batch, self.empty_cache, cache, adapters)
            recurrent = {m: recurrence.wrapper(m) for m in map(self.model.get_submodule, layout.recurrent)}
        # accelerate moves every tensor among the arguments to the first device. It leaves a list alone.
        kept = wanted if self._is_split else send(np.array(wanted, np.int64), self.device)
        products = {layer: way for layer, way in self._products.items() if not has_hooks(layer)}
        layers = products, self.outer, adapters.wrappers, recurrent
        with intercept(cache.attend, *layers), interrupts.allowed():
            logits = self.model(
                input_ids=input_ids,
                # transformers passes a mask with four dimensions through, and builds none of its own.
                attention_mask=torch.zeros(1, 1, 1, 1, device=self.device),
                **{self.cache_name: cache} | ({"position_ids": position_ids} if self.takes_positions else {}),
                **self.keeping(kept),
            ).logits
        if cache.calls != layout.attention_calls:
            raise RuntimeError("This model's attention was replaced during the call. Call again, or pass fast=False.")
        return logits[0] if self._trims_logits else logits[0, kept]


class _PoolCache:
    """What the model gets for a cache and for an attention function. It has no more than we know how to honour."""

    is_initialized, is_compileable = True, False

    def __init__(self, batch: Batch, families: list[list[Feed]], model: PackedModel) -> None:
        self._batch, self._layout, self._model, self.calls = batch, batch.tree.layout, model, 0
        self._attention = functools.cache(lambda reach, gathered: Attention(Keys(batch, reach, gathered), families))
        self._last_layer = -1

    @property
    def is_sliding(self) -> list[bool]:
        return self._model.empty_cache.is_sliding

    def has_previous_state(self, *_: Any) -> bool:
        return False  # asked only to choose a mask for recurrent layers, which get none

    def get_seq_length(self, layer_idx: int | None = None) -> Any:
        """A layer that asks adds this to each token's index, to get its position. So it gets a value for each."""
        if layer_idx is None:
            return 0
        return send(self._batch.positions - np.arange(self._batch.size), self._layout.devices[layer_idx])

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        """Return all of the layer's entries in the pool, or if it will expand them, those that the pass sees."""
        reach, self._last_layer = self._layout.reaches[layer], layer
        new = _by_token(keys, values)
        seen = self._attention(reach, layer in self._layout.expanded).keys
        stored = self._batch.tree.pool.lanes[reach].store(layer, seen.written, new)
        if layer in self._layout.expanded:
            stored = [select(tensor, seen.entries) for tensor in stored]
        return tuple(tensor.transpose(0, 1)[None] for tensor in stored)

    def attend(
        self, usual: AttentionFunction, eager: AttentionFunction, module: torch.nn.Module, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        reach: Reach | None = self._layout.attention.get(id(module))
        if reach is None:  # a hook is running another model
            return usual(module, *args, **kwargs)
        mask = args[3] if len(args) > 3 else kwargs.pop("attention_mask", None)
        if mask is not None and mask.numel() > 1:
            raise ValueError("its layers make masks of their own")
        self.calls += 1
        states = _by_token(*args[:3])
        # Flash and flex attention take no dense mask. The trial has seen to it that plain attention equals them.
        kernel = usual if usual is eager else sdpa_attention_forward
        attention = self._attention(reach, self._last_layer in self._layout.expanded)
        return attention(kernel, module, states, kwargs)[None], None


def _by_token(*states: torch.Tensor) -> list[torch.Tensor]:
    """From `(1, heads, tokens, size)` to `(tokens, heads, size)`, in the type that attention would compute in."""
    found = [each[0].transpose(0, 1) for each in states]
    dtype = autocast_dtype(found[0].device)
    return found if dtype is None else [each.to(dtype) for each in found]
