"""The one state machine that says where reasoning ends, for the splitter, grammars, budgets and stops.

It reads bytes in any chunks and holds back only what is still ambiguous. docs/reasoning.md states its rules.
"""

import copy
import functools
import string
from enum import Enum, auto
from typing import NamedTuple, Self

from hf_ext.reasoning.formats import ChannelFormat, Format, all_markers
from hf_ext.tokens import Scanner

# Models write blank lines between reasoning and answer. At most this many newline bytes count as that gap.
MAX_GAP = 8
# What follows the opening marker in a real call. One that is only mentioned has a space or punctuation after it.
_CALL_BEGINNINGS = [char.encode() for char in "\n<{[_" + string.ascii_letters]


class Section(Enum):
    REASONING = "reasoning"
    GAP = "gap"
    CONTENT = "content"
    RAW = "raw"  # a channel format's tool message, framing included


class Mode(Enum):
    LEADING = auto()  # only whitespace so far, so a start marker may come
    WRAPPER = auto()  # only whitespace in the answer so far, so a wrapper may open
    HEADER = auto()  # between a channel format's messages
    TEXT = auto()


class Piece(NamedTuple):
    section: Section
    offset: int  # of its first byte, among all the bytes fed after the prompt
    data: bytes


def _encoded(markers: object) -> tuple[bytes, ...]:
    assert isinstance(markers, tuple)
    return tuple(marker.encode() for marker in markers)


class Markers:
    """A format's strings as bytes and scanners. Get them with `markers_of`.

    `may_call` says whether the model has tools, without which a handoff marker is only text. Where that is not known,
    the marker counts if the next byte could begin a call.
    """

    def __init__(self, format_: Format, may_call: bool | None = True) -> None:
        self.all = _encoded(all_markers(format_))
        self.turn = _encoded(format_.turn)
        self.channels = isinstance(format_, ChannelFormat)
        self.start: tuple[bytes, ...] = ()
        self.handoff: tuple[bytes, ...] = ()
        self.wrap: dict[bytes, Scanner] = {}  # each opener, and what to remove from the answer after it
        self.answer_header = b""
        self.headers: dict[bytes, Section] = {}  # the usual ones, as they follow a turn marker
        if isinstance(format_, ChannelFormat):
            self.end = _encoded(format_.body_end)
            self.header_end = Scanner(_encoded(format_.header_end))
            self.routes = [(text.encode(), Section(name)) for text, name in format_.routes]
            self.answer_header = format_.answer_header.encode()
            usual = (self.answer_header.removeprefix(self.turn[0]), *_encoded(format_.other_headers))
            self.headers = {header: self.route(header) for header in usual}
            self.in_reasoning = self.in_answer = Scanner(self.end)
        else:
            self.start, self.end, self.handoff = map(_encoded, (format_.start, format_.end, format_.handoff))
            if may_call is None:
                self.handoff = tuple(marker + byte for marker in self.handoff for byte in _CALL_BEGINNINGS)
            elif not may_call:
                self.handoff = ()
            drop = _encoded(format_.drop)
            self.wrap = {opener.encode(): Scanner((closer.encode(), *drop)) for opener, closer in format_.wrap}
            self.in_reasoning = Scanner(self.end + self.handoff)
            self.in_answer = Scanner(drop)
        self.leading = Scanner(self.start + self.end)
        self.openers = Scanner(self.wrap)

    def route(self, header: bytes) -> Section:
        """Where the body of a message with this header goes."""
        return next(section for text, section in self.routes if text in header)


markers_of = functools.lru_cache(maxsize=64)(Markers)


class Machine:
    """The state after some output. A new one is at the start of an assistant turn, with reasoning not opened."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.mode = Mode.HEADER if markers.channels else Mode.LEADING
        self.section = Section.CONTENT  # where plain text would go now
        self.watch = markers.in_answer  # what ends or interrupts Mode.TEXT
        self.held = b""
        self.offset = 0  # of the first held byte; negative while the prompt's last bytes are held
        self.gap = 0 if markers.channels else MAX_GAP
        self.closers = 0  # how many markers have been removed from the answer

    @classmethod
    def after(cls, markers: Markers, prompt: bytes) -> Self | None:
        """The state that a prompt leaves, or `None` if it neither has an assistant turn nor ends in a marker."""
        machine = cls(markers)
        trimmed = prompt.rstrip()
        if not markers.channels and trimmed.endswith(markers.end):
            machine._begin_answer()
            machine.gap = MAX_GAP if trimmed == prompt else 0
        elif trimmed.endswith(tuple(marker.rstrip() for marker in markers.start)):
            machine.section = Section.REASONING
        else:
            turn_ends = [at + len(turn) for turn in markers.turn if (at := prompt.rfind(turn)) >= 0]
            if not turn_ends:
                return None
            machine.offset = max(turn_ends) - len(prompt)
            machine.feed(prompt[max(turn_ends) :])
        return machine

    def copy(self) -> Self:
        return copy.copy(self)

    @property
    def thinking(self) -> bool:
        return self.section is Section.REASONING

    @property
    def answering(self) -> bool:
        """Whether reasoning is behind us and text goes to the answer."""
        return self.section is Section.CONTENT and self.mode in (Mode.WRAPPER, Mode.TEXT)

    @property
    def between_messages(self) -> bool:
        return self.mode is Mode.HEADER

    @property
    def plain(self) -> bool:
        """Whether every byte from here on is simply part of the answer."""
        return self.mode is Mode.TEXT and not self.watch.markers and not self.gap

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for two machines that will treat all further bytes alike."""
        return self.markers, self.mode, self.section, self.watch, self.held, self.gap, min(self.offset, 0)

    def closing(self, *, into_answer: bool = False) -> bytes:
        """The bytes that end the reasoning now, completing an end marker if one is under way."""
        held = self.held
        marker = next((end for end in self.markers.end if end.startswith(held)), None)
        rest = self.markers.end[0] if marker is None else marker[len(held) :]
        return rest + self.markers.answer_header if into_answer else rest

    def feed(self, data: bytes, final: bool = False) -> list[Piece]:
        """Read more output and return what is now certain. With `final`, nothing stays held."""
        scanned = len(self.held)
        self.held += data
        pieces: list[Piece] = []
        going = True
        while going:
            if self.mode is Mode.TEXT:
                going = self._read_text(pieces, final)
            elif self.mode is Mode.HEADER:
                going = self._read_header(pieces, final, scanned)
            else:
                going = self._read_opening(pieces, final)
            scanned = 0
        return pieces

    def _take(self, size: int, section: Section | None, pieces: list[Piece]) -> None:
        """Move held bytes into a section, or drop them."""
        skipped = min(size, max(0, -self.offset))  # prompt text is never emitted
        data, offset = self.held[skipped:size], self.offset + skipped
        if section is Section.CONTENT and self.gap and size:
            blank = min(self.gap, size - len(self.held[:size].lstrip(b"\r\n")))
            self.gap = self.gap - blank if blank == size else 0
            if blank > skipped:
                pieces.append(Piece(Section.GAP, offset, self.held[skipped:blank]))
                data, offset = self.held[blank:size], self.offset + blank
        if section is not None and data:
            pieces.append(Piece(section, offset, data))
        self.held, self.offset = self.held[size:], self.offset + size

    def _begin_answer(self) -> None:
        self.section, self.watch = Section.CONTENT, self.markers.in_answer
        self.mode = Mode.WRAPPER if self.markers.wrap else Mode.TEXT

    def _read_opening(self, pieces: list[Piece], final: bool) -> bool:
        leading = self.mode is Mode.LEADING
        blank = len(self.held) - len(self.held.lstrip())
        if self.thinking or not leading:  # then whitespace has the same home whatever follows
            self._take(blank, self.section, pieces)
            blank = 0
        at, marker = (self.markers.leading if leading else self.markers.openers).find(self.held, final, blank)
        if at == blank and marker is None and not final:
            return False
        opener = marker if at == blank else None
        if opener:
            self._take(blank, Section.REASONING, pieces)
            self._take(len(opener), None, pieces)
        if not leading:
            self.mode, self.watch = Mode.TEXT, self.markers.wrap[opener] if opener else self.watch
        elif opener in self.markers.start or (self.thinking and not opener):
            self.mode, self.section, self.watch = Mode.TEXT, Section.REASONING, self.markers.in_reasoning
        else:
            self._begin_answer()
        return True

    def _read_text(self, pieces: list[Piece], final: bool) -> bool:
        at, marker = self.watch.find(self.held, final)
        self._take(at, self.section, pieces)
        if marker is None:
            return False
        if self.thinking and marker in self.markers.handoff:
            self._begin_answer()
            return True
        self._take(len(marker), Section.RAW if self.section is Section.RAW else None, pieces)
        self.closers += self.section is Section.CONTENT
        if self.markers.channels:
            self.mode, self.section = Mode.HEADER, Section.CONTENT
        elif self.thinking:
            self._begin_answer()
        elif marker not in self.markers.in_answer.markers:  # only a wrapper's first closer is removed
            self.watch = self.markers.in_answer
        return True

    def _read_header(self, pieces: list[Piece], final: bool, scanned: int) -> bool:
        scanner = self.markers.header_end
        at, marker = scanner.find(self.held, final, max(0, scanned - scanner.longest))
        if marker is None:
            if final:
                self._take(len(self.held), Section.CONTENT, pieces)
            return False
        header = self.held[: at + len(marker)]
        self.mode = Mode.TEXT
        self.section = self.markers.route(header)
        self._take(len(header), Section.RAW if self.section is Section.RAW else None, pieces)
        return True


def content_of(pieces: list[Piece]) -> bytes:
    """The bytes of the answer proper, which grammars and stops apply to."""
    return b"".join(piece.data for piece in pieces if piece.section is Section.CONTENT)
