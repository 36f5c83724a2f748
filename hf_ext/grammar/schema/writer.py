"""What the writers of arrays and objects need from the grammar that they add to."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from hf_ext.grammar.schema.lark import Lark, Option, literal
from hf_ext.grammar.schema.limits import StepCounter, TooManyCases
from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.notation import ANY, Notation, Quotes, spellings
from hf_ext.grammar.schema.numbers import number_symbols
from hf_ext.grammar.schema.places import Record
from hf_ext.grammar.schema.quoting import NUMERAL, QuoteTerminal, span_name
from hf_ext.grammar.schema.shapes import Gap, Node, Number, Shape, String, Values
from hf_ext.grammar.schema.strings import string_body

State = TypeVar("State", bound=Hashable)

MAX_STATES = 20_000

# Whitespace is part of the punctuation, so that two runs cannot follow each other without end.
_SPACE = r"([ \t\r\n]{0,16}|\r?\n[ \t]{16,48})"
PUNCTUATION = {
    "fixed": {mark: literal(f"{mark} " if mark in ",:" else mark) for mark in "{}[],:"},
    "flexible": {mark: rf"/{_SPACE * (mark not in '{[')}\{mark}{_SPACE * (mark not in ']}')}/" for mark in "{}[],:"},
}


class Brackets(NamedTuple):
    """The symbols around an array."""

    open: str
    close: str  # after an item
    close_empty: str


class Writer:
    """`unquotable` are the quotes that no span of the source fits. They are written as having no values."""

    def __init__(
        self, notation: Notation, prefix: str = "", unquotable: frozenset[QuoteTerminal] = frozenset()
    ) -> None:
        self.notation, self._unquotable = notation, unquotable
        self.quotes: list[QuoteTerminal] = []
        self.steps = StepCounter()
        self.logic = Logic(self.steps)
        self.lark = Lark(prefix)
        self.marks = {mark: self.lark.terminal(body) for mark, body in PUNCTUATION[notation.whitespace].items()}
        self.brackets = [Brackets(self.marks["["], self.marks["]"], self.marks["]"])]
        if notation.tuples:
            space = _SPACE * (notation.whitespace == "flexible")
            self.brackets.append(Brackets(*map(self.lark.terminal, (rf"/\({space}/", rf"/,?{space}\)/", '")"'))))
        self.gaps: list[Gap] = []
        self.records: dict[str, list[Record]] = defaultdict(list)  # by value rule
        self.writing = ""  # the value rule whose options are being written
        self.repeatable: dict[str, str] = {}  # for an item's symbol, the rule for it in arrays that allow repeats
        self.names: dict[Node, str] = {}
        self.pending: list[Node] = []
        self._strings: dict[tuple[String, Quotes], str | None] = {}

    def value(self, node: Node) -> str:
        """The rule for the values of `node`. It is written later, so `node` may contain itself."""
        if node not in self.names:
            self.names[node] = self.lark.rule()
            self.pending.append(node)
        return self.names[node]

    def record(self, record: Record) -> None:
        """Tell the tracker of an array or object that the value being written may be."""
        self.records[self.writing].append(record)

    def repeatable_item(self, symbol: str) -> str:
        """A rule for an item that may equal an earlier one. If the grammar needs it, it also takes `REPEAT_MARK`."""
        if symbol not in self.repeatable:
            self.repeatable[symbol] = self.lark.rule([[symbol]])
        return self.repeatable[symbol]

    def has_spans(self, shape: String | Number, count: int) -> bool:
        """Whether the source holds so many distinct quotes of this shape. Until it is known, it is taken to."""
        self.quotes.append(terminal := QuoteTerminal(shape, self.notation.strings[0], count))
        return terminal not in self._unquotable

    def numbers(self, shape: Number) -> list[str]:
        """Symbols that together spell the numbers of `shape`."""
        symbols = number_symbols(shape, self.lark, self.gaps)
        if not shape.quote or not symbols:
            return symbols
        in_source = self.lark.named_terminal(NUMERAL, ANY)
        return [self.lark.terminal(f"({' | '.join(symbols)}) & {in_source}")] if self.has_spans(shape, 1) else []

    def strings(self, shapes: Iterable[Shape], quotes: tuple[Quotes, ...]) -> str | None:
        """A terminal for the strings of these shapes in any of these quotes, or None if there are none."""
        bodies: list[str | None] = []
        for shape in shapes:
            self.gaps += shape.gaps
            if isinstance(shape, Values):
                bodies += [literal(text) for value in shape.values for text in spellings(value, quotes)]
            elif isinstance(shape, String):
                bodies += [self._string(shape, way) for way in quotes]
        body = " | ".join(filter(None, bodies))
        return self.lark.terminal(body) if body else None

    def _string(self, shape: String, quotes: Quotes) -> str | None:
        if (shape, quotes) not in self._strings:
            span = self.lark.named_terminal(span_name(shape, quotes), ANY) if shape.quote else ""
            body = string_body(shape, self.gaps, quotes, span)
            if shape.quote and body:
                self.quotes.append(terminal := QuoteTerminal(shape, quotes))
                body = None if terminal in self._unquotable else body
            self._strings[shape, quotes] = body
            self.steps.spend(200 * len(shape.matches) + len(body or "") // 20)
        return self._strings[shape, quotes]

    def automaton(
        self, starts: Iterable[State], moves: Callable[[State, Callable[[State], str]], list[Option]]
    ) -> list[str]:
        """A rule for each state that `starts` lead to. `moves` gets a state, and a function that names others."""
        names: dict[State, str] = {}
        pending: list[State] = []

        def name(state: State) -> str:
            if state not in names:
                if len(names) >= MAX_STATES:
                    raise TooManyCases
                names[state] = self.lark.rule()
                pending.append(state)
            return names[state]

        entries = [name(state) for state in starts]
        while pending:
            state = pending.pop()
            options = self.lark.rules[names[state]] = moves(state, name)
            self.steps.spend(2 + 2 * len(options))
        return entries
