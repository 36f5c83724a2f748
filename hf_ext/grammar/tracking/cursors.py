"""Read a value byte by byte, and notice repeated keys and items.

A cursor is immutable, so beams and drafts share it. It trusts the grammar with the syntax. Its *rivals* are the
earlier keys or items that the one under way could still turn out to equal. While it has any, it is *contested*.
"""

import enum
import re
from collections.abc import Collection, Iterable
from typing import Generic, Protocol, TypeVar

from hf_ext.grammar.style import Quotes, Style
from hf_ext.grammar.tracking.positions import Position
from hf_ext.grammar.tracking.values import LONGEST_ESCAPE, Value, ValueSet, read_escape, read_word

EVERY_BYTE = range(255)
_BLANK = b" \t\r\n"
_WORD = re.compile(rb"[\w.+-]*")
_DECIMAL = re.compile(rb"-?[0-9]+\.[0-9]{2,}")
_BARE_KEY = re.compile(rb"[^\x00-\x1f:]*")

Step = tuple["Cursor | None", int]  # the next cursor, or None for a repeated key; and how far the data has been read


class Risk(enum.IntEnum):
    """What a comma can lead to, in the innermost container or any around it."""

    NONE = 0
    REPEAT = 1
    DEAD_END = 2  # every way to finish the next key or item may be taken


class Cursor:
    """This one reads nothing. It stands after the end of a value."""

    __slots__ = ()
    contested = False
    risk = Risk.NONE
    closer = b""  # what ends the string that it is in
    pending = b""  # an escape or a quotation mark that is not yet whole
    ignores_text = False  # whether it stays as it is for anything but `"` and a backslash
    skips_blanks = True  # whether whitespace outside a string makes no difference to it

    @property
    def in_scalar(self) -> bool:
        """Whether it is at or in a value whose rivals are all scalars."""
        return False

    @property
    def is_padding(self) -> bool:
        """Whether its last byte was a digit too far past the point to change the number."""
        return False

    @property
    def is_new_word(self) -> bool:
        """Whether it is after a number or constant that would leave every rival behind if it ended here."""
        return False

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        """Read on from `at`. The index after each item that repeats an earlier one is added to `repeats`."""
        return self, len(data)

    def contested_bytes(self) -> Iterable[int]:
        """At least the bytes that keep a rival alive."""
        return EVERY_BYTE


def advance(cursor: Cursor | None, data: bytes, repeats: list[int]) -> Cursor | None:
    at, size = 0, len(data)
    while at < size and cursor is not None:
        cursor, at = cursor.read(data, at, repeats)
    return cursor


class Holder(Protocol):
    """What a value stands in: an array, an object, or the text around the outermost value."""

    risk: Risk
    keeps: bool  # whether it needs to be told the value

    def add(self, key: bytes, value: Value, end: int, repeats: list[int]) -> Cursor:
        """The cursor after a value that ends at the index `end`."""

    def astray(self) -> Cursor:
        """The cursor for text that has turned out to be no value."""


class Syntax:
    """A style's quotation marks, by their first byte, and the brackets of its arrays."""

    def __init__(self, style: Style) -> None:
        self.quotes = {quotes.opener.encode()[0]: _Quoting(quotes) for quotes in style.strings}
        self.array_openers, self.array_closers = (b"[(", b"])") if style.tuples else (b"[", b"]")
        self.is_json = style.strings == Style().strings
        # The quick way to find repeats looks only at tokens with JSON's quotation mark.
        self.repeat_risk = Risk.REPEAT if self.is_json else Risk.DEAD_END


class _Quoting:
    def __init__(self, quotes: Quotes) -> None:
        self.opener, self.closer, self.escapes = (
            quotes.opener.encode(),
            quotes.closer.encode(),
            quotes.escapes != "none",
        )
        self.plain = re.compile(b"[^%b]*" % re.escape(self.closer[:1] + b"\\" * self.escapes))


class ValueStart(Cursor):
    """Before a value, or in an array before its closing bracket."""

    __slots__ = ("contested", "holder", "keeps", "key", "position", "risk", "rivals", "syntax")

    def __init__(
        self, syntax: Syntax, holder: Holder, position: Position, key: bytes = b"", rivals: Collection[Value] = ()
    ) -> None:
        self.syntax, self.holder, self.position, self.key = syntax, holder, position, key
        self.rivals = ValueSet.of(rivals)
        self.risk, self.keeps, self.contested = holder.risk, holder.keeps, bool(rivals)

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        byte = data[at]
        if byte in b": \t\r\n":
            return self, at + 1
        if quoting := self.syntax.quotes.get(byte):
            return _String.opened(self, quoting), at + 1
        if byte == ord("{"):
            return _KeyStart(_Object.opened(self)), at + 1
        if byte in self.syntax.array_openers:
            array = _Array.opened(self)
            first = array.next_item()
            first.contested = bool(array.rivals)  # an earlier array may have been empty
            return first, at + 1
        if byte in self.syntax.array_closers and isinstance(self.holder, _Array):
            return self.holder.close(at + 1, repeats), at + 1
        return _Word(self, b"", bool(self.rivals)), at

    def finish(self, value: Value, end: int, repeats: list[int]) -> Cursor | None:
        return self.holder.add(self.key, value, end, repeats)

    @property
    def in_scalar(self) -> bool:
        return not self.rivals.has_containers

    def contested_bytes(self) -> Iterable[int]:
        return b'" \t\r\n' if self.risk is Risk.REPEAT else EVERY_BYTE

    def astray(self) -> Cursor:
        return self.holder.astray()


_Rival = TypeVar("_Rival")
_Part = TypeVar("_Part")


class _Container(Generic[_Rival, _Part]):
    """`seen` holds the keys or items that must not come again. `parts` is kept only if `start` needs the value."""

    __slots__ = ("keeps", "parts", "risk", "rivals", "seen", "start")

    def __init__(
        self,
        start: ValueStart,
        seen: frozenset[Value],
        rivals: list[_Rival],
        parts: tuple[_Part, ...],
        risk: Risk,
        keeps: bool,
    ) -> None:
        self.start, self.seen, self.rivals, self.parts, self.risk, self.keeps = start, seen, rivals, parts, risk, keeps

    def astray(self) -> Cursor:
        return self.start.astray()


class _Array(_Container[tuple[Value, ...], Value]):
    __slots__ = ("repeatable", "unique")
    unique: bool
    repeatable: tuple[Value, ...]  # the items so far after which the same one was still allowed

    @classmethod
    def opened(cls, start: ValueStart) -> "_Array":
        position = start.position
        risk = (
            max(start.risk, Risk.DEAD_END if position.scarce_items else start.syntax.repeat_risk)
            if position.unique
            else start.risk
        )
        rivals = [rival for rival in start.rivals if isinstance(rival, tuple)]
        array = cls(start, frozenset(), rivals, (), risk, start.keeps or position.unique)
        array.unique, array.repeatable = position.unique, ()
        return array

    def next_item(self) -> ValueStart:
        start, index = self.start, len(self.parts)
        rivals = (
            self.seen.union(rival[index] for rival in self.rivals if len(rival) > index) if self.rivals else self.seen
        )
        return ValueStart(start.syntax, self, start.position.item, b"", rivals)

    def add(self, key: bytes, value: Value, end: int, repeats: list[int]) -> Cursor:
        if not self.keeps:
            return _AfterValue(self)
        index, unique = len(self.parts), self.unique and value not in self.seen
        if self.unique and not unique:
            repeats.append(end)  # if the grammar lets this pass, the array is not one that has to be unique
        rivals = [rival for rival in self.rivals if rival[index : index + 1] == (value,)]
        parts = (*self.parts, value) if self.start.keeps else ()
        may_recur = unique and self.repeatable.count(value) + 1 < self.start.position.most_repeats(value)
        seen = self.seen if may_recur else ValueSet.of(self.seen).plus(value) if unique else frozenset()
        array = _Array(self.start, seen, rivals, parts, self.risk, True)
        array.unique, array.repeatable = unique, self.repeatable + (value,) * may_recur
        return _AfterValue(array)

    def close(self, end: int, repeats: list[int]) -> Cursor | None:
        return self.start.finish(self.parts, end, repeats)


class _Object(_Container[dict[Value, Value], tuple[bytes, Value]]):
    __slots__ = ()

    @classmethod
    def opened(cls, start: ValueStart) -> "_Object":
        rivals = [dict(rival) for rival in start.rivals if isinstance(rival, frozenset)]
        risk = Risk.DEAD_END if start.position.scarce_keys else start.risk
        return cls(start, frozenset(), rivals, (), risk, start.keeps)

    def add(self, key: bytes, value: Value, end: int, repeats: list[int]) -> Cursor:
        if not self.keeps:
            return _AfterValue(self)
        rivals = [rival for rival in self.rivals if rival.get(key) == value]
        return _AfterValue(_Object(self.start, self.seen, rivals, (*self.parts, (key, value)), self.risk, True))

    def close(self, end: int, repeats: list[int]) -> Cursor | None:
        return self.start.finish(frozenset(self.parts), end, repeats)


class _KeyStart(Cursor):
    """Before a key, or before the closing brace."""

    __slots__ = ("contested", "holder", "risk", "rivals")
    keeps = True

    def __init__(self, holder: _Object) -> None:
        self.holder, self.risk = holder, holder.risk
        self.rivals = holder.seen.union(*holder.rivals) if holder.rivals else holder.seen
        self.contested = bool(holder.seen or holder.rivals)

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        byte, syntax = data[at], self.holder.start.syntax
        if quoting := syntax.quotes.get(byte):
            return _String.opened(self, quoting), at + 1
        if byte in _BLANK:
            return self, at + 1
        if byte == ord("}"):
            return self.holder.close(at + 1, repeats), at + 1
        return self.astray() if syntax.is_json else BareKey(self, _BARE_KEY, b"", _strings(self.rivals)), at

    def finish(self, value: Value, end: int, repeats: list[int]) -> Cursor | None:
        assert isinstance(value, bytes)
        holder, key = self.holder, value
        if key in holder.seen:
            return None
        start = holder.start
        position, tracked = start.position.member(key)
        if tracked:
            risk = max(holder.risk, start.syntax.repeat_risk)
            holder = _Object(start, holder.seen | {key}, holder.rivals, holder.parts, risk, holder.keeps)
        rivals = {rival[key] for rival in holder.rivals if key in rival} if holder.rivals else ()
        return ValueStart(start.syntax, holder, position, key, rivals)

    def contested_bytes(self) -> Iterable[int]:
        return b'"} \t\r\n' if self.holder.start.syntax.is_json else EVERY_BYTE

    def astray(self) -> Cursor:
        return self.holder.astray()


class _AfterValue(Cursor):
    __slots__ = ("contested", "holder", "risk")

    def __init__(self, holder: _Array | _Object) -> None:
        self.holder, self.risk, self.contested = holder, holder.risk, bool(holder.rivals)

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        byte, holder = data[at], self.holder
        if byte == ord(","):
            return holder.next_item() if isinstance(holder, _Array) else _KeyStart(holder), at + 1
        if byte == ord("}") or byte in holder.start.syntax.array_closers:
            return holder.close(at + 1, repeats), at + 1
        return (self, at + 1) if byte in _BLANK else (holder.astray(), at)

    def contested_bytes(self) -> Iterable[int]:
        return b",}" + self.holder.start.syntax.array_closers + _BLANK


class Start(Protocol):
    """The cursor at which a scalar or a key began."""

    risk: Risk

    @property
    def keeps(self) -> bool: ...

    @property
    def rivals(self) -> Collection[Value]: ...

    def finish(self, value: Value, end: int, repeats: list[int]) -> Cursor | None: ...

    def astray(self) -> Cursor: ...


def _strings(values: Collection[Value]) -> list[bytes]:
    return [value for value in values if isinstance(value, bytes)]


def _starting_with(text: bytes, rivals: Collection[bytes]) -> list[bytes]:
    return [rival for rival in rivals if rival.startswith(text)]


def _next_bytes(text: bytes, rivals: Collection[bytes]) -> set[int]:
    return {rival[len(text)] for rival in rivals if len(rival) > len(text)}


class _String(Cursor):
    """`text` is the value so far, if `start` needs it."""

    __slots__ = ("closer", "contested", "ignores_text", "pending", "quoting", "risk", "rivals", "start", "text")

    def __init__(self, start: Start, quoting: _Quoting, text: bytes, pending: bytes, rivals: list[bytes]) -> None:
        self.start, self.quoting, self.text, self.pending, self.rivals = start, quoting, text, pending, rivals
        self.risk, self.closer, self.contested = start.risk, quoting.closer, bool(rivals)
        self.ignores_text = not (start.keeps or pending or rivals) and quoting.closer == b'"'

    @classmethod
    def opened(cls, start: Start, quoting: _Quoting) -> Cursor:
        string = cls(start, quoting, b"", b"", _strings(start.rivals))
        return string if len(quoting.opener) == 1 else _Opener(string, quoting.opener[1:])

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        quoting = self.quoting
        if not self.pending:
            end = quoting.plain.match(data, at).end()  # type: ignore[union-attr]
            if end > at:
                return self._longer(data[at:end], b"") if self.start.keeps else self, end
        pending = self.pending + data[at : at + 1]
        if pending == quoting.closer:
            return self.start.finish(self.text, at + 1, repeats), at + 1
        if not quoting.escapes:
            cut = next(cut for cut in range(len(pending) + 1) if quoting.closer.startswith(pending[cut:]))
            return self._longer(pending[:cut], pending[cut:]), at + 1
        if character := read_escape(pending):
            return self._longer(character, b""), at + 1
        return self._longer(b"", pending) if len(pending) < LONGEST_ESCAPE else self.start.astray(), at + 1

    @property
    def in_scalar(self) -> bool:
        return isinstance(self.start, ValueStart)

    def _longer(self, more: bytes, pending: bytes) -> "_String":
        text = self.text + more if self.start.keeps else b""
        rivals = self.rivals and _starting_with(text, self.rivals)
        return _String(self.start, self.quoting, text, pending, rivals)

    def contested_bytes(self) -> Iterable[int]:
        return EVERY_BYTE if self.pending else {*_next_bytes(self.text, self.rivals), self.closer[0], ord("\\")}


class _Opener(Cursor):
    """Inside an opening quotation mark of several bytes."""

    def __init__(self, string: _String, rest: bytes) -> None:
        self.string, self.rest, self.risk, self.contested = string, rest, string.risk, string.contested

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        if data[at] != self.rest[0]:
            return self.string.start.astray(), at
        return _Opener(self.string, self.rest[1:]) if self.rest[1:] else self.string, at + 1


class BareKey(Cursor):
    """A key without quotation marks. It lasts while `letters` match, and spaces at its end are no part of it."""

    skips_blanks = False

    def __init__(self, start: Start, letters: re.Pattern[bytes], text: bytes, rivals: Collection[bytes]) -> None:
        self.start, self.letters, self.text, self.rivals = start, letters, text, rivals
        self.risk, self.contested = start.risk, bool(rivals)

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        end = self.letters.match(data, at).end()  # type: ignore[union-attr]
        if end == at:
            return self.start.finish(self.text.rstrip(), at, repeats) if self.text else self.start.astray(), at
        text = self.text + data[at:end]
        rivals = [rival for rival in self.rivals if rival.startswith(text) or rival == text.rstrip()]
        return BareKey(self.start, self.letters, text, rivals), end

    def contested_bytes(self) -> Iterable[int]:
        return EVERY_BYTE if self.text.rstrip() in self.rivals else {*_next_bytes(self.text, self.rivals), *b": "}


class _Word(Cursor):
    """In a number or a constant."""

    __slots__ = ("contested", "risk", "start", "text")

    def __init__(self, start: ValueStart, text: bytes, contested: bool) -> None:
        self.start, self.text, self.risk, self.contested = start, text, start.risk, contested

    def read(self, data: bytes, at: int, repeats: list[int]) -> Step:
        end = _WORD.match(data, at).end()  # type: ignore[union-attr]
        if end > at:
            text = self.text + data[at:end]
            return _Word(self.start, text, self.contested and self.start.rivals.has_one_from(text)), end
        value = read_word(self.text)
        return self.start.astray() if value is None else self.start.finish(value, at, repeats), at

    @property
    def in_scalar(self) -> bool:
        return True

    @property
    def is_padding(self) -> bool:
        before = self.text[:-1]
        return bool(_DECIMAL.fullmatch(self.text)) and float(before + b"0") == float(before + b"9")

    @property
    def is_new_word(self) -> bool:
        return (value := read_word(self.text)) is not None and value not in self.start.rivals

    def contested_bytes(self) -> Iterable[int]:
        return EVERY_BYTE if self.text[:1].isalpha() else b"0123456789.eE+-,]})" + _BLANK


class WholeOutput:
    """Holds a value that nothing follows."""

    risk, keeps = Risk.NONE, False

    def add(self, key: bytes, value: Value, end: int, repeats: list[int]) -> Cursor:
        return Cursor()

    def astray(self) -> Cursor:
        return Cursor()
