"""Find the quotes of a valid JSON value in their source."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from hf_ext.grammar.schema.keywords import kind_of
from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.references import child_pointer
from hf_ext.grammar.schema.shapes import Array, Claims, Number, Object, Shape, String, claims_of
from hf_ext.grammar.schema.subschemas import Schema
from hf_ext.sources import Source, Stretch

Spans = dict[str, tuple[int, int]]  # by JSON pointer
Path = tuple[str | int, ...]

_BREAK = re.compile(r"[.!?]\s|[\n。;]")
_CUE_REACH = 24  # characters before a mention, in which its key may stand


class Mentioned(NamedTuple):
    path: Path
    mentions: list[Stretch]


def pointer_of(path: Path) -> str:
    return "".join(child_pointer("", step) for step in path)


def find_spans(root: Schema, value: Any, text: str) -> dict[Path, Stretch]:
    """Raises `ValueError` if a value that has to be a quote is not in `text`."""
    logic, source, missing = Logic(), Source(text), []
    known: dict[tuple[Claims, Path], list[Mentioned] | None] = {}

    def quotes(claims: Claims, value: Any, path: Path) -> list[Mentioned] | None:
        """Where the schema leaves a choice, the reading with the most quotes."""
        if (claims, path) not in known:
            shapes = logic.union(claims).get(kind_of(value), ())
            fitting = [shape for shape in shapes if len(shapes) == 1 or shape.accepts(value)]
            readings = [found for shape in fitting if (found := in_shape(shape, value, path)) is not None]
            known[claims, path] = max(readings, key=len, default=None if fitting else [])
        return known[claims, path]

    def in_shape(shape: Shape, value: Any, path: Path) -> list[Mentioned] | None:
        if isinstance(shape, String | Number) and shape.quote:
            mentions = [at for at in source.mentions(value) if isinstance(shape, Number) or _fits(shape, text, at)]
            missing.append(path)
            return [Mentioned(path, mentions)] if mentions else None
        if not isinstance(shape, Array | Object):
            return []
        claims_at: Callable[[Any], Claims] = shape.item if isinstance(shape, Array) else shape.member
        found: list[Mentioned] = []
        for key, part in enumerate(value) if isinstance(value, list) else value.items():
            if (inner := quotes(claims_at(key), part, (*path, key))) is None:
                return None
            found += inner
        return found

    if (found := quotes(claims_of(root), value, ())) is None:
        raise ValueError(f"the quote at {pointer_of(missing[-1])!r} is not in the source")
    return place_quotes(found, text)


def place_quotes(quotes: list[Mentioned], text: str) -> dict[Path, Stretch]:
    """The mention that each value most likely means."""
    return _Placer(text).place(quotes)


def _fits(shape: String, text: str, at: Stretch) -> bool:
    return shape.accepts(text[at.start : at.end])


class _Placer:
    """Chooses among a value's mentions. Values with only one go first, and guide their neighbours."""

    def __init__(self, text: str) -> None:
        self._text, self._taken = text, bytearray(len(text))
        self._breaks = [found.start() for found in _BREAK.finditer(text)]
        self._placed: dict[Path, Stretch] = {}
        self._by_field: dict[Path, dict[Path, Stretch]] = defaultdict(dict)  # alike but for their indices
        self._by_object: dict[Path, list[Stretch]] = defaultdict(list)

    def place(self, quotes: list[Mentioned]) -> dict[Path, Stretch]:
        for path, mentions in sorted(quotes, key=lambda quote: len(quote.mentions) > 1):
            best = self._placed[path] = self._by_field[_field(path)][path] = min(mentions, key=self._ranking(path))
            self._taken[best.start : best.end] = b"\1" * (best.end - best.start)
            if path and isinstance(path[-1], str):
                self._by_object[path[:-1]].append(best)
        return {path: self._placed[path] for path, _ in quotes}

    def _ranking(self, path: Path) -> Callable[[Stretch], tuple[object, ...]]:
        same_field, siblings = self._by_field[_field(path)], self._by_object.get(path[:-1], ())
        used = set(same_field.values())
        previous = max((other for other in same_field if other < path), default=None)
        after = 0 if previous is None else same_field[previous].start
        key = path[-1] if path and isinstance(path[-1], str) else ""
        words = re.findall(r"[^\W\d_]{2,}", re.sub("(?<=[a-z])(?=[A-Z])", " ", key))
        cue = re.compile(rf"\b(?:{'|'.join(words) or '(?!)'})\b", re.IGNORECASE)

        def rank(at: Stretch) -> tuple[object, ...]:
            sentence = bisect_left(self._breaks, at.start)
            apart = min((abs(bisect_left(self._breaks, other.start) - sentence) for other in siblings), default=0)
            cued = [
                at.start - found.end() for found in cue.finditer(self._text, max(0, at.start - _CUE_REACH), at.start)
            ]
            is_item = any(isinstance(step, int) for step in path)
            overlaps = any(self._taken[at.start : at.end])
            if is_item:
                return apart, at in used, overlaps, at.start < after, at.start
            return min(cued, default=_CUE_REACH), overlaps, apart, at.start

        return rank


def _field(path: Path) -> Path:
    return tuple(0 if isinstance(step, int) else step for step in path)
