"""Turn one row's tokens into deltas and a completion. `generate()` and `stream()` share it, so they agree."""

import codecs
from bisect import bisect_right
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from hf_ext.generation.completion import Completion
from hf_ext.grammar.grammar import Grammar
from hf_ext.grammar.verdict import parse_answer
from hf_ext.reasoning.call_reader import CallReader
from hf_ext.reasoning.dialects import TOOL_MARKERS
from hf_ext.reasoning.machine import Machine, Piece, Section
from hf_ext.reasoning.results import Delta
from hf_ext.stopping.stops import StopFinder, Stops
from hf_ext.tokens import Vocabulary

Prefixes = set[tuple[int, ...]]

_DECODER = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True)
class Reading:
    """How to read one prompt's output."""

    vocabulary: Vocabulary
    machine: Machine | None
    stops: Stops
    grammar: Grammar | None
    calls: CallReader | None
    calls_required: bool
    template_shows_calls: bool
    strip_space: bool  # SentencePiece's space before a text's first word


@dataclass(frozen=True)
class Limits:
    """What ends the rows of one batch."""

    max_new_tokens: int
    eos_ids: Collection[int]
    pad_id: int | None  # set if padding is the only sign that a caller's criterion stopped a row


class Reader:
    """Does constant work for each token. Tokens after the end are ignored.

    `steered` fills up during generation with the outputs so far at which `close_at_limit` stepped in.
    """

    def __init__(self, index: int, reading: Reading, limits: Limits, steered: Prefixes) -> None:
        self._index, self._reading, self._limits, self._steered = index, reading, limits, steered
        self._vocabulary, self._machine, self._calls = reading.vocabulary, reading.machine, reading.calls
        self._stop = StopFinder(reading.stops)
        self._unreleased: deque[Piece] = deque()  # answer that may yet turn out to be a stop string
        self._hidden: deque[int] = deque()  # indices of special tokens that are still to be left out
        self._decoders = {section: _DECODER(errors="replace") for section in Section}
        self._strip_space = reading.strip_space
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._sent = (0, 0)
        self._answer: list[bytes | int] = []  # as grammars see it
        self._answer_offset: int | None = None
        self._starts = [0]  # each token's offset in the output's bytes
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None

    def feed(self, token: int) -> Delta | None:
        """Read one token, and return what it made certain, if anything."""
        if self.finish_reason is not None:
            return None
        if token == self._limits.pad_id and token not in self._limits.eos_ids:
            return self.finish("stop")
        self.token_ids.append(token)
        if token in self._limits.eos_ids:
            return self.finish("stop", by_eos=True)
        data, offset = self._vocabulary[token], self._starts[-1]
        self._starts.append(offset + len(data))
        if token in self._vocabulary.special and not self._is_marker(data):
            self._hidden.append(len(self.token_ids) - 1)
        self._route([Piece(Section.CONTENT, offset, data)] if self._machine is None else self._machine.feed(data))
        if self._stop.found is not None or len(self.token_ids) >= self._limits.max_new_tokens:
            return self.finish("length")
        delta = self._delta()
        return delta if delta.reasoning or delta.content or delta.tool_calls else None

    def finish(self, reason: str, by_eos: bool = False) -> Delta | None:
        """End the output here. A character that is still incomplete is dropped."""
        if self.finish_reason is not None:
            return None
        if self._machine is not None:
            self._route(self._machine.feed(b"", final=True))
        self._release(self._stop.flush())
        if self._calls is not None:
            self._calls.finish(by_eos)
        if self._stop.found is not None:
            reason = "stop"
        elif any(tuple(self.token_ids[: len(prefix)]) == prefix for prefix in self._steered):
            reason = "length"
        self.finish_reason = "tool_calls" if reason == "stop" and self._calls and self._calls.calls else reason
        return self._delta()

    def _is_marker(self, data: bytes) -> bool:
        if self._calls is not None and data.decode(errors="replace") in TOOL_MARKERS:
            return True
        markers = self._machine.markers if self._machine else None
        return markers is not None and (markers.channels or any(data in marker for marker in markers.all))

    def _route(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._stop.found is not None or piece.section is Section.GAP:
                continue
            if piece.section is not Section.REASONING and self._answer_offset is None:
                self._answer_offset = piece.offset
            if piece.section is Section.CONTENT:
                self._unreleased.append(piece)
                self._release(self._stop.feed(piece.data))
                continue
            if piece.section is Section.RAW:
                self._release(self._stop.flush())
            self._write(piece)
        if self._calls is not None and self._machine is not None and self._machine.between_messages:
            self._calls.close_block(ended=False)

    def _release(self, size: int) -> None:
        while size:
            section, offset, data = self._unreleased.popleft()
            if len(data) > size:
                self._unreleased.appendleft(Piece(section, offset + size, data[size:]))
            self._write(Piece(section, offset, data[:size]))
            size -= min(size, len(data))

    def _write(self, piece: Piece) -> None:
        """Put a piece's text in its place, without the special tokens."""
        section, offset, data = piece
        shown = b""
        while data and self._hidden and (start := self._starts[self._hidden[0]]) < offset + len(data):
            end = self._starts[self._hidden[0] + 1]
            before, skipped = data[: max(0, start - offset)], max(0, end - offset)
            if section is Section.CONTENT:
                self._answer += [before, self.token_ids[self._hidden[0]]] if start >= offset else []
            if skipped <= len(data):
                self._hidden.popleft()
            shown, data, offset = shown + before, data[skipped:], offset + skipped
        if section is not Section.REASONING:
            self._answer.append(data)
        text = self._decoders[section].decode(shown + data)
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        if section is Section.REASONING:
            self._reasoning.append(text)
        elif self._calls is None:
            self._content.append(text)
        elif section is Section.RAW:
            self._calls.feed_message(text)
        else:
            self._calls.feed(text)

    def _delta(self) -> Delta:
        text, calls = self._calls.take() if self._calls else ("", [])
        if text:
            self._content.append(text)
        reasoning, content = self._reasoning[self._sent[0] :], self._content[self._sent[1] :]
        self._sent = len(self._reasoning), len(self._content)
        return Delta(self._index, "".join(reasoning), "".join(content), calls, self.finish_reason)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        calls = self._calls.calls if self._calls else []
        parsed, error = None, ""
        try:
            parsed = self._parse()
        except ValueError as problem:
            cause = "The stop string cut the output short. " if self._stop.found else ""
            error = f"{'The output reached its length limit. ' if self.finish_reason == 'length' else cause}{problem}"
        answer_start = len(self.token_ids) if self._machine is not None else 0
        if self._answer_offset is not None and self._machine is not None:
            answer_start = bisect_right(self._starts, self._answer_offset) - 1
        verbatim = b"".join(part for part in self._answer if isinstance(part, bytes)).decode(errors="replace")
        return Completion(
            content="".join(self._content),
            reasoning="".join(self._reasoning),
            tool_calls=calls,
            parsed=parsed,
            valid=False if error else None if self._reading.grammar is None else True,
            error=error,
            finish_reason=self.finish_reason,
            stop_string=(self._stop.found or b"").decode(),
            token_ids=self.token_ids,
            answer_start=answer_start,
            _verbatim=verbatim if calls and not self._reading.template_shows_calls else None,
        )

    def _parse(self) -> object:
        if self._calls is not None and self._calls.problem:
            raise ValueError(self._calls.problem)
        if self._calls is not None and self._calls.calls:
            return None
        if self._reading.calls_required:
            raise ValueError("A tool call was required, and there is none.")
        if self._reading.grammar is None:
            return None
        if self._machine is not None and self._machine.thinking and self._answer_offset is None:
            raise ValueError("The reasoning never ended, so there is no answer.")
        cut = self.finish_reason == "length" and not any(token in self._limits.eos_ids for token in self.token_ids[-1:])
        try:
            return parse_answer(self._reading.grammar, self._vocabulary, self._answer, cut)
        except ValueError as problem:
            raise ValueError(f"The answer is not valid: {problem}") from problem
