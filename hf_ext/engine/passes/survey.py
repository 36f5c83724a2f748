"""Watch a model's own forward passes, to learn which layers store keys, how far they see, and which have a state."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ext.engine.memory.layout import Layout, Reach
from hf_ext.engine.passes.attention import is_special
from hf_ext.engine.passes.forward import PackedModel
from hf_ext.engine.passes.interception import AttentionFunction, Wrappers
from hf_ext.engine.passes.recurrent import bytes_of

# Other kinds choose their keys in ways that show only in long sequences.
_KINDS = frozenset(
    """attention chunked_attention conv full_attention hybrid hybrid_sliding linear_attention mamba mlp moe
    sliding_attention""".split()  # noqa: SIM905
)


class Unpackable(Exception):
    """Its message is the reason."""


class Survey:
    """Fills in `layout`, from passes on `cache` with `attend` and `wrappers` in place."""

    def __init__(self, packed: PackedModel, layout: Layout) -> None:
        self._packed, self._layout, self.cache = packed, layout, packed.new_cache()
        config = packed.model.config.get_text_config()
        self._kinds = list(getattr(config, "layer_types", None) or ())
        if set(self._kinds) - _KINDS:
            raise Unpackable(f"it has layers of the kinds {', '.join(sorted(set(self._kinds)))}")
        self._update, self.cache.update = self.cache.update, self._note_update
        self._returned: list[Any] = []  # by the last update, if no attention has used it yet
        self._last_layer, self._events = -1, 0
        named = ((name, m) for name, m in packed.model.named_modules() if isinstance(vars(m).get("layer_idx"), int))
        self.wrappers: Wrappers = {m: functools.partial(self._note_call, name, m.layer_idx) for name, m in named}

    def _reach(self, layer: int) -> Reach:
        size = getattr(self.cache.layers[layer], "sliding_window", None)
        return Reach(size, self._kinds[layer : layer + 1] == ["chunked_attention"])

    def _note_update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        layout, self._returned = self._layout, list(self._update(keys, values, layer, *args, **kwargs))
        if layer not in layout.reaches:
            layout.reaches[layer], layout.devices[layer] = self._reach(layer), keys.device
            layout.token_bytes[layout.reaches[layer]][keys.device] += keys[0, :, 0].nbytes + values[0, :, 0].nbytes
        self._last_layer, self._events = layer, self._events + 1
        return tuple(self._returned)

    def attend(self, usual: AttentionFunction, eager: AttentionFunction, module: Any, *args: Any, **kwargs: Any) -> Any:
        layout, layer = self._layout, self._last_layer
        if not self._returned:  # it shares the keys of an earlier layer of its kind
            kind = self._kinds[module.layer_idx]
            layer = max(other for other in layout.reaches if self._kinds[other] == kind and other < module.layer_idx)
        elif any(given is not own for given, own in zip(args[1:3], self._returned, strict=True)):
            layout.expanded.add(layer)
        layout.attention[id(module)] = reach = layout.reaches[layer]
        layout.attention_calls, self._returned, self._events = layout.attention_calls + 1, [], self._events + 1
        builds_window = "create_sliding_window_causal_mask" in vars(sys.modules[_library_class(module).__module__])
        has_window = reach.size is not None and not reach.is_chunked
        if (kwargs.get("sliding_window") or reach.size) != reach.size or (has_window and not builds_window):
            raise Unpackable("its cache and its masks disagree on a sliding window")
        if usual not in (eager, sdpa_attention_forward) and is_special(kwargs):
            raise Unpackable("only its own flash or flex attention has its sinks or its cap")
        return usual(module, *args, **kwargs)

    def _note_call(self, name: str, layer: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A module that gets the cache, and within which nothing else uses it, is recurrent."""
        before, result = self._events, call(*args, **kwargs)
        has_cache = any(value is self.cache for value in (*args, *kwargs.values()))
        if has_cache and self._events == before and getattr(self.cache.layers[layer], "has_previous_state", None):
            self._events += 1
            if name not in self._layout.recurrent:
                self._layout.recurrent.append(name)
        return result

    def finish(self, rows: int, passes: int) -> None:
        layout, model = self._layout, self._packed.model
        del self.cache.update
        if not layout.attention and (layout.reaches or not layout.recurrent):
            raise Unpackable("its attention does not go through transformers' interface")
        layout.attention_calls //= passes
        layout.devices.setdefault(0, self._packed.device)
        layers = (model.get_submodule(name).layer_idx for name in layout.recurrent)
        layout.state_bytes = bytes_of({layer: self.cache.layers[layer] for layer in layers}) // rows


def _library_class(module: torch.nn.Module) -> type:
    return next((cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.")), type(module))
