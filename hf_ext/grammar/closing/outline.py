"""A grammar as `closing` sees it: one graph down to literal bytes, with a cheap character for each class.

llguidance does not say what a state still needs, so endings are guessed from this. It is lenient, since the engine
checks every guess: a wrong one costs tokens or time, never validity.
"""

import contextlib
import functools
import json
import math
import string

from hf_ext.grammar import tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.derivations import shortest
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.ranges import Ranges, contains
from hf_ext.grammar.regexes.rust import read_rust
from hf_ext.grammar.schema import compile_schema
from hf_ext.grammar.tree import Both, Chars, Concat, Name, Node, Not, Rules, Terminal, Text

# The cheapest characters first: tokenizers join letters, and many split digits.
FILLERS = string.ascii_letters + string.digits + " _-.,:/" + string.punctuation + "\n\t\r"
ONLY_IN_TEXT = b"}{"  # no JSON has these two side by side outside a string, so taking them is a sign of free text
UNKNOWN_LENGTH = 2


class Outline:
    """Get it with `outline_of`.

    Attributes:
        definitions: The body of each rule, those of embedded grammars too.
        parts: What each node is made of. It sees into names, terminals and patterns, and leaves out what `~` forbids.
        literals: The text of each leaf that has a known one.
        lengths: Those of the shortest texts. A node comes after the parts that its own is made of, or not at all.
    """

    def __init__(self, grammar: Compiled) -> None:
        self.definitions: list[Node] = []
        self.parts: dict[Node, tuple[Node, ...]] = {}
        self.literals: dict[Node, bytes] = {}
        self.start = self._add(grammar)
        lengths = shortest(self.definitions, self.parts.__getitem__, self._leaf_length)
        self.lengths = {node: length for node, length in lengths.items() if length < math.inf}

    def _leaf_length(self, leaf: Node) -> float:
        return len(self.literals[leaf]) if leaf in self.literals else UNKNOWN_LENGTH

    def _add(self, grammar: Compiled) -> Node:
        """Returns the body of its first rule."""
        rules = {**grammar.rules, **grammar.outlines}
        self.definitions += rules.values()
        pending = list(rules.values())
        while pending:
            if (node := pending.pop()) not in self.parts:
                if (literal := _literal(node)) is not None:
                    self.literals[node] = literal
                self.parts[node] = () if literal is not None else self._parts_of(node, rules)
                pending += self.parts[node]
        return rules["start"]

    def _parts_of(self, node: Node, rules: Rules) -> tuple[Node, ...]:
        match node:
            case Name():
                return (rules[node.name],) if node.name in rules else ()
            case Terminal():
                return (node.body,)
            case Both():
                return tuple(part for part in node.parts if not isinstance(part, Not)) or (tree.EMPTY,)
            case tree.Controlled():
                suffix = [value for key, value in node.attributes if key == "suffix" and not isinstance(value, str)]
                return (tree.concat([node.body, *suffix]),)
            case tree.Regex():
                return _reading(node.source.removeprefix("(?i)"))  # a keyword keeps the case that it is written in
            case tree.Embedded():
                return (self._add(node.grammar),)
            case tree.Directive(kind="json"):
                return (self._add(inline),) if (inline := _inline_schema(node.source)) else ()
        return () if isinstance(node, Not) else tree.children(node)


outline_of = functools.lru_cache(maxsize=2)(Outline)


def _literal(node: Node) -> bytes | None:
    """A text that is spelled out a character at a time is one literal."""
    if isinstance(node, Chars):
        return _example(node.ranges)
    if isinstance(node, tree.Condition | tree.Look):
        return b""
    texts = []
    for part in node.parts if isinstance(node, Concat) else (node,):
        if not isinstance(text := part.body if isinstance(part, Terminal) else part, Text):
            return None
        texts.append(text.text)
    return "".join(texts).encode()


@functools.lru_cache(maxsize=1024)
def _example(ranges: Ranges) -> bytes | None:
    usual = next((char for char in FILLERS + "é" if contains(ranges, ord(char))), None)
    return (usual or chr(ranges[0][0])).encode() if ranges else None


@functools.lru_cache(maxsize=256)
def _reading(pattern: str) -> tuple[Node, ...]:
    with contextlib.suppress(ValueError):
        return (read_rust(pattern),)
    return ()


def _inline_schema(text: str) -> Compiled | None:
    """Our own translation of a schema is near enough to llguidance's."""
    schema = json.loads(text)
    if isinstance(schema, dict) and schema.get("type") in ("integer", "number"):
        return None  # our translation leaves some numbers to llguidance in this very way
    with contextlib.suppress(GrammarError):
        return compile_schema(schema, strict=False).grammar
    return None
