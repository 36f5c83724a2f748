"""One id-to-bytes table per tokenizer, shared by every plug-in."""

import copy
import itertools
import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from hf_ext.tokens.backends import added_tokens, read_backend

T = TypeVar("T")

_TAGS = ("tool_call", "ifm|tool_calls", "ifm|tool_call", "ifm|arg_key", "ifm|arg_type", "ifm|arg_value")
# These are text to grammars and parsers, even where a tokenizer registers them as special tokens.
TOOL_MARKERS = frozenset(f"<{slash}{tag}>" for tag in _TAGS for slash in ("", "/"))


class Vocabulary:
    """The bytes of each id, as `decode` shows them in mid-text. Ids beyond the table have none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        backend = read_backend(tokenizer)
        self.pieces, self.strips_space, self._encode = backend.pieces, backend.strips_space, backend.encode
        self.added = frozenset(backend.added)
        self.special = frozenset(i for i, special in backend.added.items() if special)
        self.tool_markers = {i for i in self.special if self.pieces[i].decode(errors="replace") in TOOL_MARKERS}
        self._added = {self.pieces[i]: i for i in backend.added if self.pieces[i]}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._added_pattern = re.compile(b"(%b)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))
        self._containing: dict[bytes, list[int]] = {}
        self._derived: dict[object, Any] = {}
        self._lock = threading.RLock()

    def __deepcopy__(self, memo: object) -> "Vocabulary":
        return self

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, token: int) -> bytes:
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.__getitem__, tokens))

    def derived(self, build: Callable[["Vocabulary"], T]) -> T:
        """Return `build(self)`, computed once for this tokenizer."""
        if build not in self._derived:
            with self._lock:
                if build not in self._derived:
                    self._derived[build] = build(self)
        return self._derived[build]

    def with_markers(self, texts: Collection[str]) -> "Vocabulary":
        """This table, but with the special tokens that stand in `texts` among its `tool_markers`."""
        joined = "\0".join(texts).encode()
        markers = frozenset(self.tool_markers | {i for i in self.special if self[i] and self[i] in joined})
        if markers == self.tool_markers:
            return self
        with self._lock:
            if markers not in self._derived:
                view = self._derived[markers] = copy.copy(self)
                view.tool_markers, view._derived = set(markers), {}
            return self._derived[markers]

    def encode(self, data: bytes, special: Collection[int] = (), as_text: Collection[int] = ()) -> list[int]:
        """Tokenize `data` as it would stand in mid-text, using only the `special` tokens named, and none of `as_text`.

        Bytes that no token spells end the result early.
        """
        tokens: list[int] = []

        def is_whole(part: bytes) -> bool:
            added = self._added.get(part)
            return added is not None and added not in as_text and (added not in self.special or added in special)

        for whole, parts in itertools.groupby(filter(None, self._added_pattern.split(data)), is_whole):
            if whole:
                tokens += map(self._added.__getitem__, parts)
                continue
            part, spelled = b"".join(parts), []
            for token in self._encode_plain(part):
                spelled += self.spell(self[token][:1]) + self.spell(self[token][1:]) if token in as_text else [token]
            tokens += spelled
            if self.join(spelled) != part:
                break
        return tokens

    def _encode_plain(self, data: bytes) -> list[int]:
        text = data.decode(errors="ignore")
        # SentencePiece puts a space before any text; a throwaway character in front takes that space.
        for anchor in ("", "\x02"):
            tokens = self._encode(anchor + text)
            while tokens and len(self.join(tokens)) > len(data):
                del tokens[0]
            if self.join(tokens) == data and self.special.isdisjoint(tokens):
                return tokens
        return self.spell(data)

    def spell(self, data: bytes) -> list[int]:
        """Cover `data` with ordinary tokens, longest first, as far as that is possible."""
        tokens = []
        at = 0
        while size := next(
            (n for n in range(min(len(data) - at, 16), 0, -1) if data[at : at + n] in self._ordinary), 0
        ):
            tokens.append(self._ordinary[data[at : at + size]])
            at += size
        return tokens

    def starting_with(self, prefix: bytes) -> list[int]:
        """The ids whose bytes begin with `prefix`."""
        pieces, ids = self._sorted
        end = bisect_right(pieces, prefix, key=lambda piece: piece[: len(prefix)])
        return ids[bisect_left(pieces, prefix) : end]

    def prefixes_of(self, data: bytes) -> list[int]:
        """The ids whose bytes are a non-empty prefix of `data`, or all of it."""
        pieces, ids = self._sorted
        found: list[int] = []
        for size in range(1, len(data) + 1):
            first = bisect_left(pieces, data[:size])
            if first == len(pieces) or not pieces[first].startswith(data[:size]):
                break
            found += ids[first : bisect_right(pieces, data[:size], first)]
        return found

    def containing(self, data: bytes) -> list[int]:
        """The ids whose bytes contain the marker `data`. Each answer is kept."""
        if data not in self._containing:
            self._containing[data] = [i for i, piece in enumerate(self.pieces) if data in piece]
        return self._containing[data]

    @cached_property
    def _ordinary(self) -> dict[bytes, int]:
        # Later ids win, so a real piece is preferred to SentencePiece's byte token for the same byte.
        return {piece: i for i, piece in enumerate(self.pieces) if piece and i not in self.special}

    @cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        ids = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        return [self.pieces[i] for i in ids], ids


_TABLES: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, Vocabulary]] = WeakKeyDictionary()


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    """Return the tokenizer's table. It is built once, and again after tokens are added."""
    added = added_tokens(tokenizer)
    cached = _TABLES.get(tokenizer)
    if cached is None or cached[0] != added:
        cached = _TABLES[tokenizer] = added, Vocabulary(tokenizer)
    return cached[1]
