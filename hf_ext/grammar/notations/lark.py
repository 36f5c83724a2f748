"""Read the syntax of Lark and of llguidance's additions to it. `linking` gives the result its meaning."""

import json
import re
import sys
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.regexes.reader import COUNTS
from hf_ext.grammar.tree import (
    Both,
    Condition,
    Directive,
    Name,
    Node,
    Not,
    Regex,
    Token,
    chars,
    choice,
    concat,
    repeat,
    text,
)

_COMMENT = r"(?://|\#)[^\n]*+"
_TOKEN = re.compile(
    rf"""
    (?:[ \t\r]|\\[ ]*\r?\n|{_COMMENT})*+
    (?: (?P<name>[A-Za-z_](?:\w|-(?!>))*+)
      | (?P<string>"(?:[^"\\\n]++|\\.)*+"i?)
      | (?:\s|{_COMMENT})*+(?P<bar>\|)
      | (?P<newline>\n)(?:\s|{_COMMENT})*+
      | (?P<regex>/(?:[^/\\]++|\\[\s\S])++/[imslux]*)
      | (?P<count>[*+?]|\{{[ ]*(?:\d+[ ]*(?:,[ ]*\d*[ ]*)?|,[ ]*\d*[ ]*)\}}|~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?)
      | (?P<parameter>::[ ]*(?:\w+|\[[\d: ]*\]))
      | (?P<directive>%\w+)
      | (?P<token><[^<>\s]+>)
      | (?P<grammar>@[\w-]+)
      | (?P<number>[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)
      | (?P<end>\Z)
      | (?P<mark>->|\.\.|[\s\S])
    )""",
    re.VERBOSE | re.ASCII,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "f": "\f", "b": "\b", "\\": "\\", '"': '"', "/": "/"}
_SPACE = re.compile(r"\s*")
_STARTS_ATOM = {"name", "string", "regex", "directive", "token", "grammar", "(", "[", "~"}


@dataclass(frozen=True)
class Definition:
    """A rule or a terminal. `parameters` are a template's."""

    name: str
    body: Node
    mode: Literal["new", "override", "extend"]
    parameters: tuple[str, ...]
    attributes: tuple[tuple[str, Node | str], ...]


@dataclass
class Document:
    """A grammar's statements. `imports` pairs each local name with its dotted path, and `options` is JSON."""

    definitions: list[Definition] = field(default_factory=list)
    ignored: list[Node] = field(default_factory=list)
    imports: list[tuple[str, str]] = field(default_factory=list)
    declared: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Nested(Node):
    """`%lark {...}`, before it is compiled."""

    document: Document


def read_lark(source: str) -> Document:
    return _Reader(source.removeprefix("\ufeff")).document("end")


def is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


class _Reader:
    """Looks one token ahead: `_kind` and `_token`, which ends at `_at`. A punctuation mark is its own kind."""

    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self._kind = self._token = ""
        self._advance()

    def _advance(self) -> str:
        found = _TOKEN.match(self._source, self._at)
        assert found and found.lastgroup
        taken, self._token, self._at = self._token, found[found.lastgroup], found.end()
        self._kind = self._token if found.lastgroup == "mark" else found.lastgroup
        self._start = found.start(found.lastgroup)
        return taken

    def _fail(self, problem: str) -> NoReturn:
        line, excerpt = self._source.count("\n", 0, self._start) + 1, self._source[self._start : self._start + 20]
        place = f"at {excerpt!r}" if excerpt else "at the end"
        raise GrammarError(f"The grammar does not compile: on line {line}, {place}, {problem}.")

    def _skip(self, kind: str) -> bool:
        if found := self._kind == kind:
            self._advance()
        return found

    def _expect(self, kind: str) -> str:
        if self._kind != kind:
            self._fail(f"expected {f'a {kind}' if kind.isalpha() else repr(kind)}")
        return self._advance()

    def _names(self, closer: str) -> list[str]:
        names = [self._expect("name")]
        while self._skip(","):
            names.append(self._expect("name"))
        self._expect(closer)
        return names

    def document(self, closer: str) -> Document:
        document = Document()
        while self._kind != closer:
            if not self._skip("newline"):
                self._statement(document)
                if self._kind not in ("newline", closer):
                    self._fail("expected the end of the line")
        return document

    def _statement(self, document: Document) -> None:
        if self._kind != "directive":
            document.definitions.append(self._definition("new"))
        elif self._token == "%llguidance":
            document.options.append(self._json())
        elif self._token not in ("%ignore", "%import", "%declare", "%override", "%extend"):
            self._fail("no statement has this name")
        elif (directive := self._advance()) == "%ignore":
            document.ignored.append(self._alternatives())
        elif directive == "%import":
            document.imports += self._imports()
        elif directive == "%declare":
            while self._kind == "name":
                document.declared.append(self._advance())
        else:
            document.definitions.append(self._definition("extend" if directive == "%extend" else "override"))

    def _imports(self) -> list[tuple[str, str]]:
        path = "." * self._skip(".") + (name := self._expect("name"))
        while self._skip("."):
            path += "." + (name := self._expect("name"))
        if self._skip("("):
            return [(name, f"{path}.{name}") for name in self._names(")")]
        return [(self._expect("name") if self._skip("->") else name, path)]

    def _definition(self, mode: Literal["new", "override", "extend"]) -> Definition:
        while self._token in ("?", "!"):  # like priorities and aliases, these shape only the parse tree
            self._advance()
        name = self._expect("name")
        self._skip("parameter")
        parameters = self._names("}") if self._skip("{") else []
        if self._skip("."):
            self._expect("number")
        attributes = self._attributes() if self._skip("[") else []
        self._expect(":")
        return Definition(name, self._alternatives(), mode, tuple(parameters), tuple(attributes))

    def _attributes(self) -> list[tuple[str, Node | str]]:
        attributes: list[tuple[str, Node | str]] = []
        while self._kind == "name":
            key = self._advance()
            if not self._skip("="):
                attributes.append((key, ""))
            else:
                attributes.append((key, self._atom() if key in ("stop", "suffix") else self._advance()))
            self._skip(",")
        self._expect("]")
        return attributes

    def _alternatives(self) -> Node:
        options: list[Node] = []
        while not options or self._skip("bar"):
            operands: list[Node] = []
            while not operands or self._skip("&"):
                parts = []
                while self._kind in _STARTS_ATOM:
                    part = self._atom()
                    parts.append(repeat(part, *self._counts()) if self._kind == "count" else part)
                operands.append(concat(parts))
            options.append(Both(tuple(operands)) if len(operands) > 1 else operands[0])
            if self._skip("->"):
                self._expect("name")
        return choice(options)

    def _counts(self) -> tuple[int, int | None]:
        if self._token in COUNTS:
            return COUNTS[self._advance()]
        ends = [end.strip() for end in re.split(r",|\.\.", self._token.strip("~{}"))]
        if max(map(len, ends)) > 20:
            self._fail("the count is too large")
        least, most = int(ends[0] or 0), int(ends[-1]) if ends[-1] else None
        if most is not None and most < least:
            self._fail("the counts are out of order")
        self._advance()
        return least, most

    def _atom(self) -> Node:
        match self._kind:
            case "name":
                return self._reference()
            case "string":
                return self._string_or_range()
            case "regex":
                pattern, _, flags = self._advance()[1:].rpartition("/")
                return Regex(f"(?{flags}){pattern}" if flags else pattern)
            case "token":
                return Token(self._advance())
            case "grammar":
                self._fail("there is no other grammar to refer to. Embed it, as in %lark {...} or %json {...}")
            case "directive":
                return self._directive()
        if self._skip("~"):
            return Not(self._atom())
        if self._kind not in ("(", "["):
            self._fail("expected a name, a string or a regex")
        optional = self._advance() == "["
        group = self._alternatives()
        self._expect("]" if optional else ")")
        return repeat(group, 0, 1) if optional else group

    def _reference(self) -> Name:
        name = self._advance()
        if self._kind == "parameter":
            return Name(name, value=self._advance().lstrip(": ") + self._parenthesised())
        arguments: list[Node] = []
        while self._skip("," if arguments else "{"):
            arguments.append(self._atom())
        if arguments:
            self._expect("}")
        return Name(name, tuple(arguments))

    def _parenthesised(self) -> str:
        """The arguments of one of llguidance's functions, if they come next."""
        start, depth = self._start, 0
        if self._kind != "(" or self._source[start - 1] in " \t":
            return ""
        while depth := depth + (self._kind == "(") - (self._kind == ")"):
            if self._kind in ("newline", "end"):
                self._fail("expected ')'")
            self._advance()
        arguments = self._source[start : self._at]
        self._advance()
        return arguments

    def _directive(self) -> Node:
        if self._token in ("%json", "%regex"):
            return Directive("json" if self._token == "%json" else "regex", self._json())
        if self._token not in ("%if", "%lark"):
            self._fail("this cannot stand in a rule")
        if self._advance() == "%if":
            return Condition(self._expect("name") + self._parenthesised())
        self._expect("{")
        nested = Nested(self.document("}"))
        self._advance()
        return nested

    def _json(self) -> str:
        """The JSON value after the directive at hand."""
        start = len(self._source) if (space := _SPACE.match(self._source, self._at)) is None else space.end()
        try:
            self._at = end = json.JSONDecoder().raw_decode(self._source, start)[1]
        except ValueError as error:
            self._fail(f"what follows is not JSON ({error})")
        self._advance()
        return self._source[start:end]

    def _string_or_range(self) -> Node:
        ignore_case, low = self._token[-1] == "i", self._string()
        if self._skip(".."):
            high = self._string()
            if len(low) != 1 or len(high) != 1 or low > high:
                self._fail('a range needs two single characters in order, as in "a".."z"')
            return chars([(ord(low), ord(high))])
        if ignore_case and low:
            return Regex("(?i)" + "".join(char if char.isalnum() else f"\\U{ord(char):08x}" for char in low))
        return text(low)

    def _string(self) -> str:
        """With the escapes of Lark and those of JSON. Before any other character, a backslash is itself."""

        def unescape(found: re.Match[str]) -> str:
            if len(found[1]) == 1 and found[1] not in "xuU":
                return _ESCAPES.get(found[1], found[0])
            if len(found[1]) == 1 or int(found[1][1:], 16) > sys.maxunicode:
                self._fail(f"{found[0]} is not a character's code")
            return chr(int(found[1][1:], 16))

        value = self._token.removesuffix("i")[1:-1]
        if "\\" in value:
            value = _ESCAPE.sub(unescape, value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        self._expect("string")
        return value
