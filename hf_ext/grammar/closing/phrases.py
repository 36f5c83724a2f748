"""Texts that are worth trying: from each place in each rule, the shortest way to that rule's end."""

import functools
import heapq
import re
from typing import NamedTuple

from hf_ext.grammar import tree
from hf_ext.grammar.closing.outline import UNKNOWN_LENGTH, Outline, outline_of
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.derivations import LONGEST
from hf_ext.grammar.tree import PROGRESS, Both, Choice, Concat, Name, Node, Regex, Repeat

MAX_TEXT = 256
_MAX_WORDS = 64
_MAX_OVERLAID = 3  # bytes; a longer operand is taken for a demand of length
_LONG_NUMBER = re.compile(rb"[-+.eE0-9]{13,}")
_MAX_REPEATS = 16  # a longer run is written piece by piece until so few are left


class Sample(NamedTuple):
    """A shortest text, of which we may know only the beginning."""

    size: int
    text: bytes
    whole: bool
    depth: int  # brackets opened, less those closed

    def then(self, other: "Sample") -> "Sample":
        text = self.text + other.text if self.whole else self.text
        whole = self.whole and other.whole and len(text) <= MAX_TEXT
        return Sample(min(self.size + other.size, LONGEST), text[:MAX_TEXT], whole, self.depth + other.depth)

    def times(self, count: int) -> "Sample":
        if not count:
            return _EMPTY
        text = self.text * min(count, MAX_TEXT + 1) if self.whole else self.text
        return _EMPTY.then(Sample(self.size * count, text, self.whole, self.depth * count))


_EMPTY = Sample(0, b"", True, 0)
_UNKNOWN = Sample(UNKNOWN_LENGTH, b"", False, 0)


class Phrases:
    """A grammar's phrases. Get them with `phrases_of`.

    Attributes:
        all: Each phrase's known beginning, sorted, and the whole length of each.
        closing: Those that close more brackets than they open, which is a surer sign of progress than shortness.
        members: The required members of objects whose keys come in any order, each with its comma.
        shortest: The shortest of those beginnings.
        longest: The samples that commit an output to most.
        words: Literals that could end free text by themselves. JSON's keys and punctuation need a quote first.
    """

    def __init__(self, grammar: Compiled) -> None:
        self.members: list[bytes] = []
        self.words: list[bytes] = []
        found = sorted(sample for sample in self._collect(outline_of(grammar)) if sample.size < LONGEST)
        # A numeric range is thousands of long runs of digits, which cost more to try than they help.
        self.all = _index([s for s in found if not _LONG_NUMBER.fullmatch(s.text)])
        self.closing = _index([s for s in found if s.depth < 0 and (s.whole or len(s.text) > 3)])
        self.shortest = heapq.nsmallest(64, self.all[0], key=len)
        self.longest = heapq.nlargest(32, found)
        self.words = list(dict.fromkeys(self.words))[:_MAX_WORDS]

    def _collect(self, outline: Outline) -> set[Sample]:
        """Visit each node once, with the shortest text from there to the end of its rule or terminal."""
        samples = _samples(outline)
        found: set[Sample] = set()
        seen: set[Node] = set()
        pending = [(body, _EMPTY) for body in reversed(outline.definitions)]
        while pending:
            node, rest = pending.pop()
            if node in seen or node not in samples:
                continue
            seen.add(node)
            found.add(samples[node].then(rest))
            parts = outline.parts[node]
            if len(word := outline.literals.get(node, b"")) > 2 and not word.startswith(b'"'):
                self.words.append(word)
            elif isinstance(node, Concat):
                for part in reversed(parts):
                    pending.append((part, rest))
                    found.add(rest := samples[part].then(rest))
                if parts and parts[-1] is PROGRESS and rest.text:
                    self.members.append(rest.text)
            elif isinstance(node, Repeat) and node.body in samples:
                counts = range(1, max(1, min(node.least, _MAX_REPEATS)) + 1)
                found.update(samples[node.body].times(count).then(rest) for count in counts)
                pending.append((node.body, rest))
            elif isinstance(node, Choice | Both | Regex):
                if isinstance(node, Both):
                    found.add(_overlaid([samples[part] for part in _operands(node, outline)]).then(rest))
                found.update(samples[part].then(rest) for part in parts if part in samples)
                pending += [(part, rest) for part in reversed(parts)]
            elif not isinstance(node, Name):
                pending += [(part, _EMPTY) for part in parts]
        return found


def _operands(node: Both, outline: Outline) -> list[Node]:
    nodes = tree.walk(node, parts=lambda inner: outline.parts[inner] if isinstance(inner, Both) else ())
    return [operand for operand in nodes if not isinstance(operand, Both)]


def _overlaid(operands: list[Sample]) -> Sample:
    """A guess at a text that holds each of several things and is long enough, as a password's pattern demands."""
    *shorter, longest = sorted(operands)
    start = functools.reduce(Sample.then, [each for each in shorter if each.size <= _MAX_OVERLAID], _EMPTY)
    if longest.size <= _MAX_OVERLAID:
        return start.then(longest)
    return longest._replace(size=max(longest.size, start.size), text=start.text + longest.text[start.size :])


def _samples(outline: Outline) -> dict[Node, Sample]:
    samples: dict[Node, Sample] = {}
    for node in outline.lengths:
        known = [samples[part] for part in outline.parts[node] if part in samples]
        if node in outline.literals:
            sample = _literal(outline.literals[node])
        elif isinstance(node, Repeat):
            sample = known[0].times(node.least) if node.least else _EMPTY
        elif not known:
            sample = _UNKNOWN._replace(depth=-1) if node is PROGRESS else _UNKNOWN
        elif isinstance(node, Concat):
            sample = functools.reduce(Sample.then, known)
        elif not isinstance(node, Both):
            sample = min(known, key=lambda sample: (sample.size, not sample.whole))
        elif len({sample for sample in known if sample.size > UNKNOWN_LENGTH}) > 1:
            sample = max(known)._replace(text=b"", whole=False)  # no operand's text need fit the others
        else:
            sample = max(known)
        samples[node] = sample
    return samples


@functools.lru_cache(maxsize=1024)
def _literal(text: bytes) -> Sample:
    depth = 0 if text.startswith(b'"') else sum(map(text.count, b"{[(")) - sum(map(text.count, b"}])"))
    return Sample(len(text), text[:MAX_TEXT], len(text) <= MAX_TEXT, depth)


def _index(shortest_first: list[Sample]) -> tuple[list[bytes], list[int]]:
    sizes = {sample.text: sample.size for sample in reversed(shortest_first) if sample.text}
    texts = sorted(sizes)
    return texts, [sizes[text] for text in texts]


phrases_of = functools.lru_cache(maxsize=32)(Phrases)
