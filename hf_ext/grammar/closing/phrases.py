"""Texts that are worth trying: from each place in each rule, the shortest way to that rule's end."""

import functools
import heapq
import re
from collections import defaultdict, deque
from typing import NamedTuple

from hf_ext.grammar.closing.outline import NOT, PROGRESS, Group, Name, Node, Repeat
from hf_ext.grammar.closing.source import read_source

MAX_TEXT = 256
_NEVER = 10**12
_MAX_WORDS = 64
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
        return Sample(min(self.size + other.size, _NEVER), text[:MAX_TEXT], whole, self.depth + other.depth)

    def times(self, count: int) -> "Sample":
        if not count:
            return _EMPTY
        text = self.text * min(count, MAX_TEXT + 1) if self.whole else self.text
        return _EMPTY.then(Sample(self.size * count, text, self.whole, self.depth * count))


_EMPTY = Sample(0, b"", True, 0)
_UNKNOWN = Sample(2, b"", False, 0)
_NO_DERIVATION = Sample(_NEVER, b"", False, 0)


class Phrases:
    """A grammar's phrases. Get them with `phrases_of`.

    Attributes:
        all: Each phrase's known beginning, sorted, and the whole length of each.
        closing: Those that close more brackets than they open, which is a surer sign of progress than shortness.
        members: The required members of objects whose keys come in any order, each with its comma.
        longest: The samples that commit an output to most.
        words: Literals that could end free text by themselves. JSON's keys and punctuation need a quote first.
    """

    def __init__(self, source: str) -> None:
        self._rules = read_source(source)
        self._shortest = dict.fromkeys(self._rules, _NO_DERIVATION)
        self._settle()
        self._known: dict[int, Sample] = {}
        self._found: set[Sample] = set()
        self._words: dict[bytes, None] = {}
        self.members: list[bytes] = []
        for rule in self._rules.values():
            self._collect(rule, _EMPTY)
        found = sorted(sample for sample in self._found if sample.size < _NEVER)
        # A numeric range is thousands of long runs of digits, which cost more to try than they help.
        self.all = _index([s for s in found if not _LONG_NUMBER.fullmatch(s.text)])
        self.closing = _index([s for s in found if s.depth < 0 and (s.whole or len(s.text) > 3)])
        self.longest = heapq.nlargest(32, found)
        self.words = list(self._words)[:_MAX_WORDS]
        del self._rules, self._shortest, self._known, self._found, self._words

    def _settle(self) -> None:
        """Find each rule's shortest text, looking again at its users whenever that shrinks."""
        users: dict[str, dict[str, None]] = defaultdict(dict)
        for name, rule in self._rules.items():
            for used in _names(rule):
                users[used][name] = None
        pending, waiting = deque(reversed(self._rules)), set(self._rules)
        while pending:
            waiting.remove(name := pending.popleft())
            self._known = {}
            sample = self._sample_of(self._rules[name])
            if sample.size < self._shortest[name].size:
                self._shortest[name] = sample
                pending.extend(user for user in users[name] if user not in waiting)
                waiting.update(users[name])

    def _sample_of(self, node: Node) -> Sample:
        if isinstance(node, bytes):
            return _literal(node)
        if node is PROGRESS:
            return _UNKNOWN._replace(depth=-1)
        if isinstance(node, Name):
            return self._shortest.get(node.name, _UNKNOWN)
        if isinstance(node, Repeat):
            return self._sample_of(node.body).times(node.least) if node.least else _EMPTY
        if id(node) not in self._known:
            samples = [functools.reduce(Sample.then, map(self._sample_of, option), _EMPTY) for option in _wanted(node)]
            if not node.all_of:
                sample = min(samples, key=lambda sample: (sample.size, not sample.whole), default=_EMPTY)
            elif len({sample for sample in samples if sample.size > 2}) > 1:
                sample = max(samples)._replace(text=b"", whole=False)  # no operand's text need fit the others
            else:
                sample = max(samples, default=_EMPTY)
            self._known[id(node)] = sample
        return self._known[id(node)]

    def _collect(self, node: Node, rest: Sample) -> None:
        if isinstance(node, bytes) and len(node) > 2 and not node.startswith(b'"'):
            self._words[node] = None
        elif isinstance(node, Repeat):
            body = self._sample_of(node.body)
            counts = range(1, max(1, min(node.least, _MAX_REPEATS)) + 1)
            self._found.update(body.times(count).then(rest) for count in counts)
            self._collect(node.body, rest)
        elif isinstance(node, Group):
            for option in _wanted(node):
                after = rest
                for part in reversed(option):
                    self._collect(part, after)
                    after = self._sample_of(part).then(after)
                    self._found.add(after)
                if len(option) > 1 and option[-1] is PROGRESS and after.text:
                    self.members.append(after.text)


@functools.lru_cache(maxsize=1024)
def _literal(text: bytes) -> Sample:
    depth = 0 if text.startswith(b'"') else sum(map(text.count, b"{[(")) - sum(map(text.count, b"}])"))
    return Sample(len(text), text[:MAX_TEXT], len(text) <= MAX_TEXT, depth)


def _index(shortest_first: list[Sample]) -> tuple[list[bytes], list[int]]:
    sizes = {sample.text: sample.size for sample in reversed(shortest_first) if sample.text}
    texts = sorted(sizes)
    return texts, [sizes[text] for text in texts]


def _wanted(group: Group) -> list[list[Node]]:
    return [option for option in group.options if not option or option[0] is not NOT]


def _names(node: Node) -> list[str]:
    if isinstance(node, Group):
        return [name for option in node.options for part in option for name in _names(part)]
    return _names(node.body) if isinstance(node, Repeat) else [node.name] if isinstance(node, Name) else []


phrases_of = functools.lru_cache(maxsize=32)(Phrases)
