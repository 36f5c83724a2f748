"""The shortest derivation that completes a text, in a GBNF or Lark grammar.

An ending is the rest of the rule under way, then the rest of the rule that used it, and so on out to the start. The
matcher does not say which rules those are, so an A* search guesses them, and drops each guess that the matcher refuses.
"""

import functools
import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from hf_ext.grammar.closing.outline import ONLY_IN_TEXT, Outline, outline_of
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.tree import Concat, Node, Repeat

_MAX_TEXT = 1024
_MAX_REPEATS = 128
_DOUBT = 8  # bytes charged to a guess that ends in free text, such as a comment, which would take any wrong one too
_SPACE = b"\xff"  # stands for an optional space, since no text has this byte
_BETWEEN_WORDS = re.compile(rb"(?<=\w)\xff+(?=\w)")
_SPACES = re.compile(rb"\xff+")
_START = 0  # rules are numbered


def _size(text: bytes) -> int:
    return len(text) - text.count(_SPACE)


class Derivations:
    """What remains from each place in a grammar. Get them with `derivations_of`."""

    def __init__(self, outline: Outline) -> None:
        shortest = _shortest_texts(outline)
        self._uses: dict[int, set[tuple[bytes, int]]] = defaultdict(set)  # what follows a rule, and in which other
        rests: set[tuple[bytes, int]] = set()
        nodes = [_resolved(outline.start, outline)]  # each group and repeat counts as a rule
        numbers = {nodes[0]: _START}
        for rule, node in enumerate(nodes):
            for production in _productions(node, outline):
                for symbol in production:
                    if symbol not in outline.literals and numbers.setdefault(symbol, len(nodes)) == len(nodes):
                        nodes.append(symbol)
                rest = b""
                for index, symbol in reversed(list(enumerate(production))):
                    if (literal := outline.literals.get(symbol)) is not None:
                        rests.update((literal[cut:] + rest, rule) for cut in range(1, min(len(literal), _MAX_TEXT)))
                    elif index or symbol is not node:  # left recursion only adds to a text that was complete
                        self._uses[numbers[symbol]].add((rest, rule))
                    if symbol not in shortest or len(rest := shortest[symbol] + rest) > _MAX_TEXT:
                        break
                    if index or rule == _START:  # before any other rule, its user knows a way that is no longer
                        rests.add((rest, rule))
        self._distances = _distances(self._uses)
        self._rests: dict[bytes, list[tuple[int, bytes, int]]] = defaultdict(list)  # by their first byte
        for rest, rule in rests:
            if rule in self._distances and _size(rest):
                self._rests[rest.lstrip(_SPACE)[:1]].append((_size(rest) + self._distances[rule], rest, rule))

    def endings(self, tail: bytes, takes: Callable[[bytes], bool]) -> Iterator[bytes | None]:
        """Yield texts that may end the output, about shortest first, and None for each guess on the way."""
        takes = functools.cache(takes)
        # The estimate of a whole ending's size; what is written, longest first; the text to add; and its rule.
        guesses = [
            (size, 0, b"", rest, rule)
            for first, rests in self._rests.items()
            if takes(first) or takes(b" " + first)
            for size, rest, rule in rests
        ]
        heapq.heapify(guesses)
        seen: set[tuple[bytes, int]] = set()
        tried: dict[tuple[bytes, bytes], bytes | None] = {}
        while guesses:
            size, _, written, rest, rule = heapq.heappop(guesses)
            if rest and (written, rest) not in tried:
                texts = (written + text for text in _spacings((tail + written)[-1:], rest))
                tried[written, rest] = next(filter(takes, texts), None)
                yield None
            text = tried[written, rest] if rest else written
            if text is None or (text, rule) in seen:
                continue
            seen.add((text, rule))
            if rule == _START:
                yield text
            if rest and takes(text + ONLY_IN_TEXT):
                size += _DOUBT
            for after, user in self._uses.get(rule, ()):
                if user in self._distances:
                    estimate = size - self._distances[rule] + _size(after) + self._distances[user]
                    heapq.heappush(guesses, (estimate, -len(text), text, after, user))


def _spacings(last: bytes, text: bytes) -> list[bytes]:
    """Lark may need a space to part two words, and rarely to part any two terminals."""
    sparse = _BETWEEN_WORDS.sub(b" ", last + text)[len(last) :].replace(_SPACE, b"")
    return [sparse, _SPACES.sub(b" ", text)]


def _resolved(node: Node, outline: Outline) -> Node:
    """What a name, a terminal or a pattern stands for."""
    while node in outline.lengths and len(parts := outline.parts[node]) == 1 and not isinstance(node, Repeat):
        node = parts[0]
    return node


def _productions(node: Node, outline: Outline) -> list[list[Node]]:
    parts = outline.parts[node]
    sequences: list[tuple[Node, ...]]
    if node in outline.literals:
        sequences = [(node,)]
    elif isinstance(node, Repeat):
        sequences = [parts * max(1, min(node.least, _MAX_REPEATS))]
    elif isinstance(node, Concat):
        sequences = [parts]
    else:
        sequences = [(outline.parts[part] if isinstance(part, Concat) else ()) or (part,) for part in parts]
    return [[_resolved(part, outline) for part in sequence] for sequence in sequences]


def _shortest_texts(outline: Outline) -> dict[Node, bytes]:
    """Those that are known whole, and not too long."""
    spaces = {node for node, text in _texts(outline, set()).items() if text == b" "}
    return _texts(outline, spaces)


def _texts(outline: Outline, spaces: set[Node]) -> dict[Node, bytes]:
    texts = dict(outline.literals)
    for node, length in outline.lengths.items():
        parts = outline.parts[node]
        known = [texts[part] for part in parts if part in texts]
        if isinstance(node, Repeat) and not node.least:
            texts[node] = _SPACE if node.body in spaces else b""
        elif known and length <= _MAX_TEXT:
            if isinstance(node, Repeat):
                texts[node] = known[0] * min(node.least, _MAX_TEXT)
            elif not isinstance(node, Concat):
                texts[node] = min(known, key=lambda text: (_size(text), text))
            elif len(known) == len(parts):
                texts[node] = b"".join(known)
            if len(texts.get(node, b"")) > _MAX_TEXT:  # optional spaces have no length, and may still add up
                del texts[node]
    return texts


def _distances(uses: dict[int, set[tuple[bytes, int]]]) -> dict[int, int]:
    """For each rule, the fewest bytes from its end to the end of the text."""
    inner: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for rule, places in uses.items():
        for after, user in places:
            inner[user].append((_size(after), rule))
    distances: dict[int, int] = {}
    pending = [(0, _START)]
    while pending:
        distance, rule = heapq.heappop(pending)
        if rule not in distances:
            distances[rule] = distance
            for size, used in inner[rule]:
                heapq.heappush(pending, (distance + size, used))
    return distances


@functools.lru_cache(maxsize=32)
def derivations_of(grammar: Compiled) -> Derivations | None:
    """None for JSON and tool calls, whose brackets show the way out at less cost."""
    return Derivations(outline_of(grammar)) if grammar.is_free_form else None
