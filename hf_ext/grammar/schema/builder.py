"""The rules of one schema while they are being built, and the terminals that they share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from hf_ext.grammar import tree
from hf_ext.grammar.places import Record
from hf_ext.grammar.schema.cases import TooManyCases
from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.numbers import number_symbols
from hf_ext.grammar.schema.quoting import NUMERAL, QuoteTerminal, span_slot
from hf_ext.grammar.schema.shapes import Claims, Number, Shape, String, Unenforced, Values
from hf_ext.grammar.schema.strings import string_body
from hf_ext.grammar.style import Quotes, Style, spellings
from hf_ext.grammar.tree import Both, Name, Node, Regex, Terminal, Text

State = TypeVar("State", bound=Hashable)

MAX_STATES = 20_000

# Whitespace is part of the punctuation, so that two runs cannot follow each other without end.
_SPACE = r"([ \t\r\n]{0,16}|\r?\n[ \t]{16,48})"
PUNCTUATION = {
    "fixed": {mark: tree.literal(f"{mark} " if mark in ",:" else mark) for mark in "{}[],:"},
    "flexible": {
        mark: Terminal(Regex(rf"{'' if mark in '{[' else _SPACE}\{mark}{'' if mark in ']}' else _SPACE}"))
        for mark in "{}[],:"
    },
}

Option = list[Node]  # one alternative of a rule, as a sequence


def repeated(symbols: Option, least: int, most: float) -> Node:
    return tree.repeat(tree.concat(symbols), max(least, 0), most) if most > 0 else tree.EMPTY


def either(texts: Iterable[str]) -> Node:
    return tree.choice(map(tree.literal, texts))


def applied(rule: Name, value: str) -> Name:
    """A use of a parametric rule: one with 64 bits of state, whose options may end in a `Condition`."""
    return Name(rule.name, value=value)


class Brackets(NamedTuple):
    """The symbols around an array."""

    open: Node
    close: Node  # after an item
    close_empty: Node


class Builder:
    """`unquotable` are the quotes that no span of the source fits. They are built as having no values.

    Builders with different values of `prefix` share no names, so their rules can be joined.
    """

    def __init__(self, style: Style, prefix: str = "", unquotable: frozenset[QuoteTerminal] = frozenset()) -> None:
        self.style, self.prefix, self._unquotable = style, prefix, unquotable
        self.quotes: list[QuoteTerminal] = []
        self.logic = Logic()
        self.steps = self.logic.steps
        self.rules: dict[Name, list[Option]] = {}
        self.outlines: dict[Name, list[Option]] = {}  # what `closing`, which reads no conditions, takes some rules for
        self.marks = PUNCTUATION[style.whitespace]
        self.brackets = [Brackets(self.marks["["], self.marks["]"], self.marks["]"])]
        if style.tuples:
            space = _SPACE if style.whitespace == "flexible" else ""
            opener, closer = Terminal(Regex(rf"\({space}")), Terminal(Regex(rf",?{space}\)"))
            self.brackets.append(Brackets(opener, closer, tree.literal(")")))
        self.unenforced: list[Unenforced] = []
        self.records: dict[Name, list[Record]] = defaultdict(list)  # by value rule
        self.building = Name("")  # the value rule whose options are being built
        self.repeatable: dict[Name, Name] = {}  # for an item's rule, the rule for it in arrays that allow repeats
        self.names: dict[Claims, Name] = {}
        self.pending: list[Claims] = []
        self._strings: dict[tuple[String, Quotes], Node | None] = {}
        self._numbers: dict[Number, list[Node]] = {}

    def rule(self, options: list[Option] | None = None) -> Name:
        self.rules[name := Name(f"{self.prefix}{len(self.rules)}")] = options or []
        return name

    def value(self, claims: Claims) -> Name:
        """The rule for the values of `claims`. It is built later, so a value may contain itself."""
        if claims not in self.names:
            self.names[claims] = self.rule()
            self.pending.append(claims)
        return self.names[claims]

    def record(self, record: Record) -> None:
        """Tell the tracker of an array or object that the value being written may be."""
        self.records[self.building].append(record)

    def repeatable_item(self, item: Name) -> Name:
        """A rule for an item that may equal an earlier one. If the grammar needs it, it also takes `REPEAT_MARK`."""
        if item not in self.repeatable:
            self.repeatable[item] = self.rule([[item]])
        return self.repeatable[item]

    def has_spans(self, shape: String | Number, count: int) -> bool:
        """Whether the source holds so many distinct quotes of this shape. Until it is known, it is taken to."""
        self.quotes.append(terminal := QuoteTerminal(shape, self.style.strings[0], count))
        return terminal not in self._unquotable

    def numbers(self, shape: Number) -> list[Node]:
        """Symbols that together spell the numbers of `shape`."""
        if shape not in self._numbers:
            self._numbers[shape] = number_symbols(shape, self.rule, self.unenforced)
        symbols = self._numbers[shape]
        if not shape.quote or not symbols:
            return symbols
        spelled = tree.choice(symbol.body for symbol in symbols if isinstance(symbol, Terminal))
        return [Terminal(Both((spelled, NUMERAL)))] if self.has_spans(shape, 1) else []

    def strings(self, shapes: Iterable[Shape], quotes: tuple[Quotes, ...]) -> Terminal | None:
        """A terminal for the strings of these shapes in any of these quotes, or None if there are none."""
        bodies: list[Node] = []
        for shape in shapes:
            self.unenforced += shape.unenforced
            if isinstance(shape, Values):
                bodies += [Text(text) for value in shape.values for text in spellings(value, quotes)]
            elif isinstance(shape, String):
                bodies += [body for way in quotes if (body := self._string(shape, way))]
        return Terminal(tree.choice(bodies)) if bodies else None

    def _string(self, shape: String, quotes: Quotes) -> Node | None:
        if (shape, quotes) not in self._strings:
            body = string_body(shape, self.unenforced, quotes, span_slot(shape, quotes) if shape.quote else None)
            if shape.quote and body:
                self.quotes.append(terminal := QuoteTerminal(shape, quotes))
                body = None if terminal in self._unquotable else body
            self._strings[shape, quotes] = body
            self.steps.spend(200 * len(shape.matches) + len(shape.excluded))
        return self._strings[shape, quotes]

    def automaton(
        self, starts: Iterable[State], moves: Callable[[State, Callable[[State], Name]], list[Option]]
    ) -> list[Name]:
        """A rule for each state that `starts` lead to. `moves` gets a state, and a function that names others."""
        names: dict[State, Name] = {}
        pending: list[State] = []

        def name(state: State) -> Name:
            if state not in names:
                if len(names) >= MAX_STATES:
                    raise TooManyCases
                names[state] = self.rule()
                pending.append(state)
            return names[state]

        entries = [name(state) for state in starts]
        while pending:
            state = pending.pop()
            options = self.rules[names[state]] = moves(state, name)
            self.steps.spend(2 + 2 * len(options))
        return entries
