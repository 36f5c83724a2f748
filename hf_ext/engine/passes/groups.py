"""Queries and keys that go through one call of an attention kernel."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from hf_ext.devices import Index
from hf_ext.engine.memory.layout import Reach
from hf_ext.engine.passes.batch import Feed
from hf_ext.engine.passes.keys import KeyPiece, Keys, KeyStretch, as_selection, count_keys, select

MOST_GATHERED = 1 << 16  # keys in one call, which bounds the memory of a copy
_NEVER = np.iinfo(np.int64).max  # the position of padding among keys


class Group:
    """`tokens` is `(rows, queries)`, with -1 for padding. `entries` and `positions`, of keys, are `(rows, keys)`.

    A query sees the keys that its reach allows, by position, and that `related`, if given, has true for it.
    """

    def __init__(
        self, keys: Keys, tokens: np.ndarray, entries: np.ndarray, positions: np.ndarray, related: Index | None = None
    ) -> None:
        self.tokens, self._reach, self._related = tokens, keys.reach, related
        # Padding repeats its row's first query or key, so that no NaN of another sequence can reach the row.
        padded = np.where(tokens < 0, tokens[:, :1], tokens)
        queries = keys.batch.positions[padded]
        self._queries, self._entries = as_selection(padded.ravel()), as_selection(entries.ravel())
        self._query_positions, self._key_positions = Index(queries), Index(positions)
        within_reach = related is None and (positions.min(1) >= keys.reach.first_seen(queries.max(1))).all()
        self.sees_all = bool(within_reach and (positions.max(1) <= queries.min(1)).all())
        self.is_causal = bool(within_reach and np.array_equal(positions, queries) and (tokens >= 0).all())
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}

    def inputs(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        """From `(tokens or entries, heads, size)` to `(rows, heads, queries or keys, size)`."""
        chosen = select(queries, self._queries), select(keys, self._entries), select(values, self._entries)
        return [states.unflatten(0, (len(self.tokens), -1)).transpose(1, 2) for states in chosen]

    def mask(self, like: torch.Tensor, repeats: int = 1) -> torch.Tensor:
        """An additive mask, with the lines of all queries there `repeats` times."""
        name = like.device, like.dtype, repeats
        if name not in self._masks:
            queries = self._query_positions.on(like.device)[:, None, :, None]
            hidden = _hidden(self._reach, queries, self._key_positions.on(like.device)[:, None, None, :])
            if self._related is not None:
                hidden |= ~self._related.on(like.device)
            mask = like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min)
            self._masks[name] = mask if repeats == 1 else mask.repeat(1, 1, repeats, 1)
        return self._masks[name]


def _hidden(reach: Reach, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return keys > queries if reach.size is None else (keys > queries) | (keys < reach.first_seen(queries))


def in_place(keys: Keys, stretch: KeyStretch) -> Group:
    positions = np.arange(stretch.first, stretch.stop)[None]
    return Group(keys, keys.tokens_of(stretch.readers)[None], positions + stretch.base, positions)


def gathered(keys: Keys, pieces: dict[Feed, list[KeyPiece]], few_queries: int, few_keys: int) -> Iterator[Group]:
    """A row for each feed. Feeds of like size go together, where all that have only so few are alike."""
    classes: dict[tuple[int, int], list[Feed]] = defaultdict(list)
    for feed, own in pieces.items():
        by_queries, by_keys = (feed.size - 1) // few_queries, (count_keys(own) - 1) // few_keys
        classes[(by_queries.bit_length() + 1) // 2, by_keys.bit_length()].append(feed)
    for feeds in classes.values():
        rows = max(1, MOST_GATHERED // max(count_keys(pieces[feed]) for feed in feeds))
        for first in range(0, len(feeds), rows):
            yield _padded(keys, {feed: pieces[feed] for feed in feeds[first : first + rows]})


def _padded(keys: Keys, pieces: dict[Feed, list[KeyPiece]]) -> Group:
    tokens = np.full((len(pieces), max(feed.size for feed in pieces)), -1)
    positions = np.full((len(pieces), max(map(count_keys, pieces.values()))), _NEVER)
    entries = np.empty_like(positions)
    for row, (feed, own) in enumerate(pieces.items()):
        tokens[row, : feed.size] = keys.tokens_of([feed])
        entries[row], at = own[0].base + own[0].first, 0
        for first, stop, base in own:
            positions[row, at : at + stop - first] = span = np.arange(first, stop)
            entries[row, at : at + stop - first] = span + base
            at += stop - first
    return Group(keys, tokens, entries, positions)


def joined(keys: Keys, feeds: list[Feed]) -> Group:
    """One row for all these feeds, with each key once. It suits many short feeds on one long prefix."""
    numbers = {feed: number for number, feed in enumerate(feeds)}
    stretches = [stretch for stretch in keys.stretches if not numbers.keys().isdisjoint(stretch.readers)]
    related = np.zeros((len(feeds), len(stretches)), bool)
    for column, stretch in enumerate(stretches):
        related[[numbers[feed] for feed in stretch.readers if feed in numbers], column] = True
    sizes = [stretch.stop - stretch.first for stretch in stretches]
    related = related.repeat(sizes, 1).repeat([feed.size for feed in feeds], 0)
    positions = np.concatenate([np.arange(stretch.first, stretch.stop) for stretch in stretches])
    entries = positions + np.repeat([stretch.base for stretch in stretches], sizes)
    return Group(keys, keys.tokens_of(feeds)[None], entries[None], positions[None], Index(related))
