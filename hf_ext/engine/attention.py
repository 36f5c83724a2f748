"""Attention for a pass whose rows lie end to end in one sequence, in at most two kernel calls a layer.

Only here are rows padded, and only their queries. Those with few new tokens form one batch, which reads the keys where
they lie. Those with many form another, so that a prompt does not lengthen every other row.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ext.engine.interception import AttentionFunction
from hf_ext.engine.storage import Index, Storage

_READ_COST = 6  # reading or copying a row's keys takes about as long as attending to them with so many queries
_MAX_FOLDED = 64  # queries in a row; past that, the larger mask costs more than repeating the keys
_NEEDS_EAGER = ("softcap", "s_aux")  # a cap on the logits, and attention sinks


class Span(NamedTuple):
    """A row's new tokens: `size` of them from position `start`, which lie at `offset` in the pass."""

    slot: int
    start: int
    size: int
    offset: int


def dense_mask_kernel(usual: AttentionFunction, eager: AttentionFunction, kwargs: dict[str, Any]) -> AttentionFunction:
    """The layer's usual kernel, unless that is flash or flex attention, which take no dense mask."""
    if usual in (eager, sdpa_attention_forward):
        return usual
    return eager if _needs_eager(kwargs) else sdpa_attention_forward


def is_plain_sdpa(kernel: AttentionFunction, kwargs: dict[str, Any]) -> bool:
    return kernel is sdpa_attention_forward and not _needs_eager(kwargs)


def _needs_eager(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(name) is not None for name in _NEEDS_EAGER)


class PackedAttention:
    """The attention function of one pass. `windows` has each layer's sliding window, or None."""

    def __init__(self, storage: Storage, spans: list[Span], windows: dict[torch.nn.Module, int | None]) -> None:
        self._storage, self._windows = storage, windows
        firsts = [span.slot * storage.length + span.start for span in spans]
        self._entries = Index(np.concatenate([np.arange(a, a + s.size) for a, s in zip(firsts, spans, strict=True)]))
        self._groups = _split(spans)
        # Where each token's result lies among the groups' padded results.
        places = np.concatenate([group.places for group in self._groups])
        order = np.empty(sum(span.size for span in spans), np.int64)
        order[places[places >= 0]] = np.flatnonzero(places >= 0)
        self._order = None if np.array_equal(places, np.arange(len(order))) else Index(order)
        self.calls = 0

    def __call__(
        self,
        usual: AttentionFunction,
        eager: AttentionFunction,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if module not in self._windows:  # a hook is running another model
            return usual(module, query, key, value, attention_mask, **kwargs)
        stored = []
        for number, states in enumerate((key, value), 2 * self.calls):
            new = states[0].transpose(0, 1)
            tensor = self._storage.tensor(number, new).index_copy_(0, self._entries.on(new.device), new)
            stored.append(tensor.unflatten(0, (self._storage.slots, -1)))
        self.calls += 1
        kernel = dense_mask_kernel(usual, eager, kwargs)
        queries, window = query[0].transpose(0, 1), self._windows[module]
        if is_plain_sdpa(kernel, kwargs):
            results = [group.attend_sdpa(module, queries, stored, window, kwargs) for group in self._groups]
        else:
            results = [group.attend(kernel, module, queries, stored, window, kwargs) for group in self._groups]
        result = results[0] if len(results) == 1 else torch.cat(results)
        return (result if self._order is None else result.index_select(0, self._order.on(result.device)))[None], None


class _Group:
    """Rows that attend in one call. `slots` may include some without a span, whose results are dropped."""

    def __init__(self, spans: list[Span], slots: list[int]) -> None:
        self._rows, self._size = len(slots), max(span.size for span in spans)
        self._start, self._end = min(s.start for s in spans), max(s.start + s.size for s in spans)
        adjacent = slots[-1] - slots[0] == len(slots) - 1
        self._slots = slice(slots[0], slots[-1] + 1) if adjacent else Index(np.array(slots))
        # Padding stands at a real position, so that it has some key to attend to.
        places, positions = np.full((2, len(slots), self._size), [[[-1]], [[self._start]]])
        for span in spans:
            row = slots.index(span.slot)
            places[row, : span.size] = np.arange(span.offset, span.offset + span.size)
            positions[row, : span.size] = np.arange(span.start, span.start + span.size)
        self.places, first = places.ravel(), spans[0].offset
        in_order = np.array_equal(self.places, np.arange(first, first + places.size))
        self._queries = slice(first, first + places.size) if in_order else Index(self.places.clip(min=0))
        self._positions = Index(positions)
        self._aligned = bool((positions == positions[0]).all()) and all(span.size == self._size for span in spans)
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}

    def attend(
        self,
        kernel: AttentionFunction,
        module: torch.nn.Module,
        queries: torch.Tensor,
        stored: list[torch.Tensor],
        window: int | None,
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        """Take the pass's `(tokens, heads, size)` queries, and return this group's padded results in that form."""
        query, key, value = self._inputs(queries, stored, window)
        causal = kernel is sdpa_attention_forward and self._aligned and self._start == 0 and self._sees_all(window)
        mask = None if causal else self._mask(query, window, 1)
        return kernel(module, query.transpose(1, 2), key, value, mask, **kwargs)[0].flatten(0, 1)

    def attend_sdpa(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        stored: list[torch.Tensor],
        window: int | None,
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        """As `attend`. Query heads that share a key head become extra queries of it, so the keys are read once."""
        if self._size > _MAX_FOLDED:
            return self.attend(sdpa_attention_forward, module, queries, stored, window, kwargs)
        query, key, value = self._inputs(queries, stored, window)
        key_heads = key.shape[1]
        folded = query.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3)
        mask = None if self._aligned and self._size == 1 else self._mask(query, window, query.shape[2] // key_heads)
        result = torch.nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=kwargs.get("scaling"))
        return result.unflatten(2, (self._size, -1)).transpose(1, 2).reshape(-1, query.shape[2], value.shape[-1])

    def _sees_all(self, window: int | None) -> bool:
        return window is None or self._end <= window

    def _first_key(self, window: int | None) -> int:
        return 0 if window is None else max(0, self._start - window + 1)

    def _inputs(self, queries: torch.Tensor, stored: list[torch.Tensor], window: int | None) -> list[torch.Tensor]:
        keys = slice(self._first_key(window), self._end)
        query = _select(queries, self._queries).unflatten(0, (self._rows, self._size))
        return [query, *(_select(tensor[:, keys], self._slots).transpose(1, 2) for tensor in stored)]

    def _mask(self, like: torch.Tensor, window: int | None, repeats: int) -> torch.Tensor:
        """An additive mask, with each query's line there `repeats` times."""
        name = like.device, like.dtype, window, repeats
        if name not in self._masks:
            positions = (
                self._positions.on(like.device)[:, :, None].expand(-1, -1, repeats).reshape(self._rows, 1, -1, 1)
            )
            keys = torch.arange(self._first_key(window), self._end, device=like.device)
            hidden = keys > positions if window is None else (keys > positions) | (keys <= positions - window)
            self._masks[name] = like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min)
        return self._masks[name]


def _select(tensor: torch.Tensor, which: slice | Index) -> torch.Tensor:
    return tensor[which] if isinstance(which, slice) else tensor.index_select(0, which.on(tensor.device))


def _split(spans: list[Span]) -> list[_Group]:
    """Part the short spans from the long ones at whichever length leaves the least padded work."""
    by_size = sorted(spans, key=lambda span: span.size)
    slots = [span.slot for span in by_size]
    widths = np.maximum.accumulate(slots) - np.minimum.accumulate(slots) + 1
    sizes = np.array([span.size for span in by_size])
    costs = widths * (sizes + _READ_COST) + np.arange(len(spans))[::-1] * (sizes[-1] + 3 * _READ_COST)
    count = int(costs.argmin()) + 1
    short, long = sorted(by_size[:count]), sorted(by_size[count:])
    groups = [_Group(short, list(range(short[0].slot, short[-1].slot + 1)))]
    return groups + ([_Group(long, [span.slot for span in long])] if long else [])
