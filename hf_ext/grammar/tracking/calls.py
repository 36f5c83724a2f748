"""Find the values in a reply that may hold tool calls."""

import re
from collections.abc import Iterable

import regex

from hf_ext.grammar.places import CallSyntax
from hf_ext.grammar.style import BARE_KEY_PATTERN, Style
from hf_ext.grammar.tracking.cursors import BareKey, Cursor, Risk, Step, Syntax, ValueStart, advance
from hf_ext.grammar.tracking.positions import Position, root_position
from hf_ext.grammar.tracking.values import Value

_WINDOW = 1024  # bytes; no opening of a call is longer
_KEY_START = re.compile(f"(?!/){BARE_KEY_PATTERN}".encode())


def reply_cursor(syntax: CallSyntax, source: str | None) -> Cursor:
    """`source` is that of the quotes among the tools' arguments."""
    reply = _Reply(syntax, source)
    if syntax.answer_first and syntax.answer:
        return _Answer(reply.answer_start, _Text(reply, b""))
    return _Text(reply, b"")


def _compiled(pattern: str) -> "regex.Pattern[bytes]":
    return regex.compile(pattern.encode(), regex.DOTALL)


class _Reply:
    """A `CallSyntax`, compiled. It holds the outermost values."""

    risk, keeps = Risk.NONE, False

    def __init__(self, syntax: CallSyntax, source: str | None) -> None:
        self.syntax = Syntax(Style(strings=syntax.strings, tuples=syntax.tuples))
        self.has_brackets = not syntax.before_value
        self.before_key, self.before_value = _compiled(syntax.before_key), _compiled(syntax.before_value)
        self.before_next_key = _compiled(syntax.after_value + syntax.before_key)
        self.has_commas = "," in syntax.before_key
        self.key = re.compile(syntax.key.encode())
        self.bare_strings = [(_compiled(head), closer) for head, closer in syntax.bare_strings]
        answer = root_position([syntax.answer] if syntax.answer else [], syntax.answer_source)
        self.answer_start = ValueStart(Syntax(Style()), self, answer)
        self.starts: list[Cursor] = []
        for _, tools in syntax.heads:
            position = root_position(tools, source)
            if self.has_brackets:
                self.starts.append(ValueStart(self.syntax, self, position))
            else:
                self.starts.append(_BetweenArguments(_Arguments(self, position, frozenset()), self.before_key))
        heads = [head for head, _ in syntax.heads]
        if syntax.answer_head and syntax.answer:
            heads.append(syntax.answer_head)
            self.starts.append(self.answer_start)
        # Matched backwards from the end of the text, which nearly always fails at its last byte.
        self.heads = _compiled("(?r)" + ("|".join(f"(?P<head{n}>{head})" for n, head in enumerate(heads)) or "(?!)"))

    def add(self, key: bytes, value: Value, end: int, repeats: list[int]) -> Cursor:
        return self.astray()

    def astray(self) -> Cursor:
        return _Text(self, b"")


class _Text(Cursor):
    """Outside every value."""

    def __init__(self, reply: _Reply, text: bytes) -> None:
        self.reply, self.text = reply, text

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        text = self.text + data[at:]
        for end in range(len(self.text) + 1, len(text) + 1):
            if found := self.reply.heads.match(text, 0, end):
                start = next(start for n, start in enumerate(self.reply.starts) if found[f"head{n}"])
                return start, at + end - 1 - len(self.text)
        return _Text(self.reply, text[-_WINDOW:]), len(data)


class _Answer(Cursor):
    """At the start of a reply that reads as a JSON answer, and may yet be a call that is written as JSON too."""

    def __init__(self, answer: Cursor, text: _Text) -> None:
        self.answer, self.text = answer, text
        self.contested, self.risk = answer.contested, answer.risk
        self.closer, self.pending = answer.closer, answer.pending

    @property
    def in_scalar(self) -> bool:
        return self.answer.in_scalar

    @property
    def is_padding(self) -> bool:
        return self.answer.is_padding

    @property
    def is_new_word(self) -> bool:
        return self.answer.is_new_word

    def contested_bytes(self) -> Iterable[int]:
        return self.answer.contested_bytes()

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        text, end = self.text.read(data[: at + 1], at, [])
        if not isinstance(text, _Text):
            return text, end
        own: list[int] = []
        answer = advance(self.answer, data[at : at + 1], own)
        repeats += [at + end for end in own]
        if answer is None or (len(text.text) == _WINDOW and not isinstance(answer, _Text)):
            return answer, at + 1
        return text if isinstance(answer, _Text) else _Answer(answer, text), at + 1


class _Arguments:
    """The arguments of one call, where they are elements or keywords. It holds their values, and begins their keys."""

    keeps = False

    def __init__(self, reply: _Reply, position: Position, seen: frozenset[bytes], closer: str = "") -> None:
        self.reply, self.position, self.rivals, self.closer = reply, position, seen, closer
        self.risk = Risk.DEAD_END if seen else Risk.NONE

    def finish(self, value: Value, end: int, repeats: list[int]) -> Cursor | None:
        assert isinstance(value, bytes)
        if value in self.rivals:
            return None
        position, tracked = self.position.member(value)
        seen = self.rivals | {value} if tracked else self.rivals
        return _AfterKey(_Arguments(self.reply, self.position, seen), value, position, b"")

    def add(self, key: bytes, value: Value, end: int, repeats: list[int]) -> Cursor:
        return _BetweenArguments(self, self.reply.before_next_key)

    def astray(self) -> Cursor:
        """What began like an array or an object was a bare string."""
        return _BareString(self, _compiled(self.closer), b"") if self.closer else self.reply.astray()


class _BetweenArguments(Cursor):
    skips_blanks = False

    def __init__(self, arguments: _Arguments, before_key: "regex.Pattern[bytes]", text: bytes = b"") -> None:
        self.arguments, self.before_key, self.text = arguments, before_key, text
        self.risk, self.contested = arguments.risk, bool(arguments.rivals)

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        arguments, before_key, longer = self.arguments, self.before_key, self.text + data[at : at + 1]
        if before_key.fullmatch(longer, partial=True):
            return _BetweenArguments(arguments, before_key, longer), at + 1
        if before_key.fullmatch(self.text) and _KEY_START.match(data[at : at + 1]):
            return BareKey(arguments, arguments.reply.key, b"", arguments.rivals), at
        return _Text(arguments.reply, self.text), at


class _AfterKey(Cursor):
    def __init__(self, arguments: _Arguments, key: bytes, position: Position, text: bytes) -> None:
        self.arguments, self.key, self.position, self.text, self.risk = arguments, key, position, text, arguments.risk

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        arguments, text, longer = self.arguments, self.text, self.text + data[at : at + 1]
        reply = arguments.reply
        if any(head.fullmatch(longer, partial=True) for head in (reply.before_value, *dict(reply.bare_strings))):
            return _AfterKey(arguments, self.key, self.position, longer), at + 1
        heads = [(found.end(), closer) for head, closer in reply.bare_strings if (found := head.match(text))]
        end, closer = max(heads, default=(0, ""))
        closer = closer.replace("$key", re.escape(self.key.decode(errors="replace")))
        if reply.before_value.fullmatch(text) and (not heads or data[at] in b"[{"):
            holder = _Arguments(reply, arguments.position, arguments.rivals, closer)
            return ValueStart(reply.syntax, holder, self.position), at
        return _BareString(arguments, _compiled(closer), text[end:]) if heads else reply.astray(), at


class _BareString(Cursor):
    """A string without quotes or escapes. A match of `ending` closes it, and its last group belongs to what follows."""

    def __init__(self, arguments: _Arguments, ending: "regex.Pattern[bytes]", text: bytes) -> None:
        self.arguments, self.ending, self.text = arguments, ending, text
        self.risk = arguments.risk if arguments.reply.has_commas else Risk.NONE

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        text = self.text + data[at:]
        if found := self.ending.search(text):
            between = _BetweenArguments(self.arguments, self.arguments.reply.before_key)
            return between, max(at, at + found.start(1) - len(self.text))
        return _BareString(self.arguments, self.ending, text[-_WINDOW:]), len(data)
