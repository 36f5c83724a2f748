"""Attention on a CPU, where copying keys costs as much as attending to them.

Each long or shared stretch of keys is read in place, once for all its readers. Only the short rest is gathered. A
token's partial results are then weighted by their log-sum-exps, as in Juravsky et al., "Hydragen" (2024).
"""

import dataclasses

import numpy as np
import torch

from hf_ext.engine.passes.groups import Group, gathered, in_place
from hf_ext.engine.passes.keys import Keys, KeyStretch

_WORTH_A_CALL = 384 << 10  # bytes of keys and values that would otherwise be copied
_MANY_QUERIES = 64  # a dense mask for more is worth avoiding
_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # it also returns the log-sum-exps


def takes_cascade(queries: torch.Tensor, values: torch.Tensor) -> bool:
    return queries.is_cpu and queries.dtype == values.dtype and queries.shape[-1] == values.shape[-1]


class Cascade:
    def __init__(self, keys: Keys, entry_bytes: int) -> None:
        feeds, long, short = list(keys.batch.feeds.values()), list[KeyStretch](), list[KeyStretch]()
        for stretch in keys.stretches:
            copied = (stretch.stop - stretch.first) * len(stretch.readers) * entry_bytes
            is_a_prompt = any(feed.size > _MANY_QUERIES for feed in stretch.readers)
            (long if copied >= _WORTH_A_CALL or is_a_prompt else short).append(stretch)
        self._groups = [in_place(keys, part) for stretch in long for part in _old_and_new(stretch)]
        self._groups += gathered(keys, keys.pieces(short), few_queries=4, few_keys=128)
        # For each token, the places of its partial results among all the groups' results.
        tokens = np.concatenate([group.tokens.ravel() for group in self._groups])
        places = np.argsort(tokens, kind="stable")[(tokens < 0).sum() :]
        counts = np.bincount(tokens[places], minlength=sum(feed.size for feed in feeds))
        used = np.arange(counts.max()) < counts[:, None]
        table = np.repeat(places[counts.cumsum() - counts, None], counts.max(), 1)
        table[used] = places
        self._in_order = np.array_equal(tokens, np.arange(len(counts)))
        self._places, self._parts = torch.from_numpy(table.ravel()), table.shape[1]
        self._unused = torch.from_numpy(np.where(used, 0, -np.inf).astype(np.float32))[:, :, None]

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """The tensors and the result are `(tokens or entries, heads, size)`."""
        parts = [_partial(group, group.inputs(queries, keys, values), scale) for group in self._groups]
        found = [_by_token(result, queries) for result, _ in parts]
        results = found[0] if len(found) == 1 else torch.cat(found)
        if self._in_order:
            return results
        results = results.index_select(0, self._places)
        if self._parts == 1:
            return results
        totals = torch.cat([_by_token(total[..., None], queries) for _, total in parts]).index_select(0, self._places)
        weights = (totals.view(len(queries), self._parts, -1) + self._unused).softmax(1)
        return (results.unflatten(0, (-1, self._parts)) * weights[..., None]).sum(1).to(queries.dtype)


def _old_and_new(stretch: KeyStretch) -> list[KeyStretch]:
    """Part the keys that all readers see from those that need a mask, if the mask would be large."""
    cut = min(feed.begin for feed in stretch.readers)
    if stretch.first < cut < stretch.stop and sum(feed.size for feed in stretch.readers) > _MANY_QUERIES:
        return [dataclasses.replace(stretch, stop=cut), dataclasses.replace(stretch, first=cut)]
    return [stretch]


def _partial(group: Group, inputs: list[torch.Tensor], scale: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and its log-sum-exp. Both begin `(rows, key heads, query heads for each, queries)`."""
    query, key, value = inputs
    rows, heads, count, size = query.shape
    shape = rows, key.shape[1], heads // key.shape[1], count
    if group.is_causal and rows == 1 and count > _MANY_QUERIES:
        key, value = (states[0, :, None].expand(-1, shape[2], -1, -1) for states in (key, value))
        result, total = _attend(query[0].unflatten(0, shape[1:3]), key, value, is_causal=True, scale=scale)
        return result[None], total[None]
    # Query heads that share a key head become further queries of it, so that its keys are read once.
    mask = None if group.sees_all else group.mask(query, shape[2])
    result, total = _attend(query.reshape(rows, shape[1], -1, size), key, value, attn_mask=mask, scale=scale)
    return result.unflatten(2, shape[2:]), total.unflatten(2, shape[2:])


def _by_token(found: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    return found.permute(0, 3, 1, 2, 4).reshape(-1, queries.shape[1], found.shape[-1])
