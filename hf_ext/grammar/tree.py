"""The syntax tree of every grammar and regular expression. Nodes compare by identity, and may have several parents.

A rule's leaves are names, terminals and what only llguidance interprets. A terminal's leaves are characters.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from hf_ext.grammar.ranges import SURROGATES, Ranges, invert

if TYPE_CHECKING:
    from hf_ext.grammar.compiled import Compiled


class Node:
    __slots__ = ()


@dataclass(frozen=True, eq=False, slots=True)
class Text(Node):
    text: str


@dataclass(frozen=True, eq=False, slots=True)
class Chars(Node):
    """Any one of these code points."""

    ranges: Ranges


@dataclass(frozen=True, eq=False, slots=True)
class Concat(Node):
    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Choice(Node):
    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Both(Node):
    """Text that matches every part: llguidance's `&`."""

    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Not(Node):
    body: Node


@dataclass(frozen=True, eq=False, slots=True)
class Repeat(Node):
    body: Node
    least: int
    most: int | None
    lazy: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Look(Node):
    """A look-ahead or a look-behind. Anchors and word boundaries are made of these."""

    body: Node
    behind: bool
    negated: bool


@dataclass(frozen=True, eq=False, slots=True)
class Regex(Node):
    """A pattern in Rust's syntax, which llguidance reads itself. `tree` is our reading of it, where one is needed."""

    source: str
    tree: Node | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Name(Node):
    """A reference, with a template's `arguments`, or the `value` for a parametric rule, such as `set_bit(0)`."""

    name: str
    arguments: tuple[Node, ...] = ()
    value: str = ""


@dataclass(frozen=True, eq=False, slots=True)
class Token(Node):
    """`reference` is `<text>` or `<[1,5-9]>`, or for all other tokens `!<text>`, `<[^1,5-9]>` or `<[*]>`."""

    reference: str

    @property
    def is_wildcard(self) -> bool:
        return self.reference.startswith(("!", "<[^", "<[*]"))


@dataclass(frozen=True, eq=False, slots=True)
class Condition(Node):
    """Ends an option of a parametric rule, which applies only if this holds of the rule's parameter: `bit_clear(3)`."""

    source: str


@dataclass(frozen=True, eq=False, slots=True)
class Directive(Node):
    """`%json` or `%regex`, and the JSON after it."""

    kind: Literal["json", "regex"]
    source: str


@dataclass(frozen=True, eq=False, slots=True)
class Embedded(Node):
    """A grammar with a lexer of its own, as in `%lark {...}`."""

    grammar: "Compiled"


@dataclass(frozen=True, eq=False, slots=True)
class Slot(Node):
    """A part of a terminal that depends on the source of quotes. Until there is one, it takes any text."""

    fill: Callable[[str], Node]


@dataclass(frozen=True, eq=False, slots=True)
class Needed(Node):
    """Matches the empty text, but only if `least` of these rules derive something. It is resolved before writing."""

    rules: tuple[Name, ...]
    least: int


@dataclass(frozen=True, eq=False, slots=True)
class Terminal(Node):
    """A regular expression that the lexer matches whole. A `greedy` one never ends where it could match more."""

    body: Node
    label: str = ""
    greedy: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Controlled(Node):
    """A rule that llguidance matches as one terminal, under attributes such as `lazy` or `suffix="."`."""

    body: Node
    attributes: tuple[tuple[str, Node | str], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Ignored(Node):
    """A place for any run of the terminals that Lark's `%ignore` names, or with `once`, for at most one."""

    ignored: tuple[Terminal, ...]
    once: bool


Native = Token | Condition | Directive | Embedded  # only llguidance interprets these
Rules = Mapping[str, Node]  # by name; the first text is derived from "start"
Parts = Callable[[Node], tuple[Node, ...]]

EMPTY = Text("")
NOTHING = Choice(())
PROGRESS = Node()  # only in outlines: unknown text, and a sign that what stands before it leads towards the end


def chars(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Chars:
    """Surrogates are left out, since UTF-8 cannot spell them."""
    return Chars(invert([*(ranges if negated else invert(ranges)), SURROGATES]))


ANY = chars([(0, sys.maxunicode)])
ANY_TEXT = Repeat(ANY, 0, None)


def literal(value: str) -> Terminal:
    return Terminal(Text(value))


def text(value: str) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:
        return chars([])
    return Text(value) if value else EMPTY


def concat(parts: Iterable[Node]) -> Node:
    kept = tuple([part for part in parts if part is not EMPTY])
    if NOTHING in kept:
        return NOTHING
    return Concat(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def choice(parts: Iterable[Node]) -> Node:
    kept = tuple(dict.fromkeys(part for part in parts if part is not NOTHING))
    return Choice(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def both(parts: list[Node]) -> Node:
    return Both(tuple(parts)) if len(parts) > 1 else parts[0]


def repeat(body: Node, least: int = 0, most: float | None = None, lazy: bool = False) -> Node:
    if body is EMPTY or most == 0 or (body is NOTHING and not least):
        return EMPTY
    if body is NOTHING or least == most == 1:
        return body
    if isinstance(body, Repeat) and body.least <= 1 and body.most is None and not (lazy or body.lazy):
        return Repeat(body.body, least * body.least, None)  # the same texts, without the many ways to split them
    # Past a billion, a bound is never reached and overflows llguidance's counters.
    return Repeat(body, least, None if most is None or most >= 10**9 else int(most), lazy)


def children(node: Node) -> tuple[Node, ...]:
    """A terminal has none: it is a leaf of the rules, and its body is a tree of its own."""
    if isinstance(node, (Concat, Choice, Both)):
        return node.parts
    return (node.body,) if isinstance(node, (Repeat, Not, Look)) else ()


def with_children(node: Node, parts: list[Node]) -> Node:
    if tuple(parts) == children(node):
        return node
    match node:
        case Concat():
            return concat(parts)
        case Choice():
            return choice(parts)
        case Repeat():
            return repeat(parts[0], node.least, node.most, node.lazy)
        case Not() | Look():
            return replace(node, body=parts[0])
    return Both(tuple(parts))


def through(rules: Rules) -> Parts:
    """As `children`, but a name leads on to its rule."""

    def parts(node: Node) -> tuple[Node, ...]:
        if isinstance(node, Name):
            return (rules[node.name],)
        return node.rules if isinstance(node, Needed) else children(node)

    return parts


def walk(*roots: Node, parts: Parts = children) -> list[Node]:
    """Each node once, after its parts."""
    order, seen = [], set()
    path: list[tuple[Node, Iterator[Node]]] = [(EMPTY, iter(roots))]
    while path:
        for node in path[-1][1]:
            if node not in seen:
                seen.add(node)
                if below := parts(node):
                    path.append((node, iter(below)))
                    break
                order.append(node)
        else:
            order.append(path.pop()[0])
    return order[:-1]


def names_in(root: Node) -> list[str]:
    return [node.name for node in walk(root) if isinstance(node, Name)]


def rebuild(root: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to every node, from the leaves up."""
    changed: dict[Node, Node] = {}
    for node in walk(root):
        changed[node] = change(with_children(node, [changed[child] for child in children(node)]))
    return changed[root]


def expanded(root: Node) -> Node:
    """With our reading of each pattern in its place."""
    return rebuild(root, lambda node: node.tree if isinstance(node, Regex) and node.tree is not None else node)


def depth(root: Node) -> int:
    depths: dict[Node, int] = {}
    for node in walk(root):
        depths[node] = 1 + max(map(depths.__getitem__, children(node)), default=0)
    return depths[root]


def widths(root: Node) -> dict[Node, tuple[float, float]]:
    """For each node of a regular expression, bounds on the length of its text. The least is infinite if it has none."""
    found: dict[Node, tuple[float, float]] = {}
    for node in walk(root):
        lows, highs = ([found[child][end] for child in children(node)] for end in (0, 1))
        match node:
            case Text():
                found[node] = float(len(node.text)), float(len(node.text))
            case Chars():
                found[node] = (1.0 if node.ranges else math.inf), 1.0
            case Concat():
                found[node] = sum(lows), sum(highs)
            case Choice():
                found[node] = min(lows, default=math.inf), max(highs, default=0.0)
            case Both():
                found[node] = max(lows), min(highs)
            case Repeat():
                found[node] = node.least and node.least * lows[0], highs[0] and highs[0] * (node.most or math.inf)
            case Look():
                found[node] = 0.0, 0.0
            case Regex() if node.tree is not None:
                found |= widths(node.tree)
                found[node] = found[node.tree]
            case _:
                found[node] = 0.0, math.inf
    return found
