"""Attention for the tokens of one pass, by the fastest kernel that computes what the layer's own would."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ext.engine.passes.batch import Feed
from hf_ext.engine.passes.cascade import Cascade, takes_cascade
from hf_ext.engine.passes.flash import FlashRows, takes_flash
from hf_ext.engine.passes.groups import MOST_GATHERED, Group, gathered, joined
from hf_ext.engine.passes.keys import KeyPiece, Keys, as_selection, count_keys, select

Kernel = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]

_SPECIAL = ("softcap", "s_aux", "position_bias")  # a cap on the logits, attention sinks, and a bias


def is_special(kwargs: dict[str, Any]) -> bool:
    """Whether a layer asks for more than plain scaled dot products."""
    return any(kwargs.get(name) is not None for name in _SPECIAL)


class Attention:
    """Serves all layers that see the same `keys`. Each of `families` is feeds that may share a row of a dense mask."""

    def __init__(self, keys: Keys, families: list[list[Feed]]) -> None:
        self.keys, self._families = keys, families
        self._cascade: Cascade | None = None
        self._plans: dict[bool, _Plan] = {}

    def __call__(
        self, kernel: Kernel, module: torch.nn.Module, states: list[torch.Tensor], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        """`states` are the queries, keys and values. They and the result are `(tokens or entries, heads, size)`."""
        queries, keys, values = states
        is_plain, scale = kernel is sdpa_attention_forward and not is_special(kwargs), kwargs.get("scaling")
        if is_plain and takes_cascade(queries, values):
            self._cascade = self._cascade or Cascade(self.keys, 2 * keys[0].numel() * keys.element_size())
            return self._cascade.attend(queries, keys, values, scale)
        flash = is_plain and not self.keys.reach.is_chunked and takes_flash(queries, values)
        if flash not in self._plans:
            self._plans[flash] = _Plan(self.keys, self._families, flash)
        plan = self._plans[flash]
        results = [rows.attend(queries, keys, values, scale) for rows in plan.flash_rows]
        for group in plan.groups:
            query, key, value = group.inputs(queries, keys, values)
            results.append(kernel(module, query, key, value, group.mask(query), **kwargs)[0].flatten(0, 1))
        return select(results[0] if len(results) == 1 else torch.cat(results), plan.order)


class _Plan:
    """Kernel calls in which each token sees all its keys."""

    def __init__(self, keys: Keys, families: list[list[Feed]], flash: bool) -> None:
        in_family = {feed for family in families for feed in family}
        pieces = {feed: own for feed, own in keys.pieces(keys.stretches).items() if feed not in in_family}
        self.flash_rows = list(map(functools.partial(FlashRows, keys), _portions(pieces))) if flash else []
        self.groups: list[Group] = [joined(keys, family) for family in families]
        self.groups += () if flash else gathered(keys, pieces, few_queries=32, few_keys=1024)
        tokens = np.concatenate([*(rows.tokens for rows in self.flash_rows), *(g.tokens.ravel() for g in self.groups)])
        self.order = as_selection(np.argsort(tokens)[(tokens < 0).sum() :])


def _portions(pieces: dict[Feed, list[KeyPiece]]) -> Iterator[dict[Feed, list[KeyPiece]]]:
    portion, size = dict[Feed, list[KeyPiece]](), 0
    for feed, own in pieces.items():
        if portion and size + count_keys(own) > MOST_GATHERED:
            yield portion
            portion, size = {}, 0
        portion[feed], size = own, size + count_keys(own)
    if portion:
        yield portion
