"""Limits on the work of compiling, and on how far one rule may lead to the next."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

from hf_ext.grammar.errors import GrammarError

MAX_CHAIN = 1000  # llguidance recurses from rule to rule, and a few thousand overflow its stack

Key = TypeVar("Key", bound=Hashable)


class TooComplex(GrammarError):
    """An analysis would take too long. Its caller may have a plainer way, or word the refusal."""


class StepCounter:
    """Counts steps of a microsecond or two, so that the same grammar meets the same limit on every machine."""

    def __init__(self, limit: int = 2_000_000, within: "StepCounter | None" = None, refusal: str = "") -> None:
        self._left, self._within, self._refusal = limit, within, refusal

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._within is not None:
            self._within.spend(steps)
        if self._left < 0:
            raise TooComplex(self._refusal)


def depth_first(graph: Mapping[Key, Iterable[Key]], root: Key) -> tuple[list[Key], int]:
    """The names that `root` leads to, each after those it uses, and how deep the search went."""
    order, seen, path, deepest = [], {root}, [(root, iter(graph[root]))], 1
    while path:
        name = next((name for name in path[-1][1] if name in graph and name not in seen), None)
        if name is None:
            order.append(path.pop()[0])
        else:
            seen.add(name)
            path.append((name, iter(graph[name])))
            deepest = max(deepest, len(path))
    return order, deepest


def limit_chain(graph: Mapping[str, Iterable[str]]) -> list[str]:
    order, deepest = depth_first(graph, "start")
    if deepest > MAX_CHAIN:
        raise GrammarError(f"The grammar's rules lead from one to the next past the limit of {MAX_CHAIN:,}. Split it.")
    return order
