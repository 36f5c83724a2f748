"""What one output has written, as deltas and as a completion. `generate()` and `stream()` share it, so they agree."""

import codecs
from bisect import bisect_right
from collections import deque

from hf_ext.grammar.grammar import quoted_text, schema_of
from hf_ext.grammar.schema.spans import Spans, pointer_of
from hf_ext.grammar.verdict import parse_answer
from hf_ext.options.request import Request
from hf_ext.reasoning.machine import Piece, Section
from hf_ext.results import Completion, Delta, FinishReason, MessageStyle, TokenScore, ToolCall
from hf_ext.sequence.confidence import confidence
from hf_ext.sequence.overruling import Overruled
from hf_ext.sequence.quotes import quote_answer, quote_call
from hf_ext.tools.reader import ToolCallReader
from hf_ext.watermark.detection import carries_mark

_DECODER = codecs.getincrementaldecoder("utf-8")
_FEWEST_MARKED = 8  # tokens that the model was free to choose


class Transcript:
    """Written by a `Sequence`, with constant work for each token."""

    def __init__(self, request: Request) -> None:
        controls, prompt = request.options.controls, request.decoder_text
        self._index, self._vocabulary = request.index, controls.vocabulary
        self._grammar, self._toolbox, self._controls = controls.grammar, controls.toolbox, controls
        self._watermark, self._tokenizer = request.options.watermark, request.options.tokenizer
        machine, dialect = controls.reasoning.begin(prompt), controls.dialect(prompt)
        self.markers = None if machine is None else machine.markers
        self.calls = None
        self._style = MessageStyle(controls.reasoning.field)
        if dialect is not None and self._toolbox is not None and self._toolbox.choice.tools:
            self.calls = ToolCallReader(dialect, self._toolbox.choice.tools, self._grammar is not None)
            self._vocabulary = self._vocabulary.with_markers(dialect.texts)
        # SentencePiece puts a space before a text's first word. A grammar says for itself whether that is text.
        self.strips_space = self._vocabulary.strips_space and self._grammar is None and request.begins_text
        self.scores: list[TokenScore] | None = None if request.options.logprobs is None else []
        self._scores_sent = 0
        self._prompt_tokens, self.cached_tokens = len(request.prompt.ids), 0
        notes_forced = request.notes_forced or self._watermark is not None
        self.forced: set[int] | None = set() if notes_forced else None  # indices of tokens
        self._hidden: deque[int] = deque()  # indices of special tokens that are still to be left out
        self._decoders = {section: _DECODER(errors="replace") for section in Section}
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._sent = (0, 0)
        self._sent_last = False
        self._answer: list[bytes | int] = []  # as grammars see it
        self._answer_pieces: list[tuple[int, int]] = []  # each run's offset in the output's bytes, and its size
        self._answer_offset: int | None = None
        self._steered_from: int | None = None
        self._overruled: list[Overruled] = []
        self._call_quotes: list[Spans | ValueError] = []
        self._starts = [0]  # each token's offset in the output's bytes
        self._token_ids: list[int] = []
        self._finish_reason: FinishReason | None = None
        self._stop_string = ""
        self._has_eos = self._still_thinking = False

    @property
    def length(self) -> int:
        return len(self._token_ids)

    def add(self, token: int, is_eos: bool) -> None:
        self._token_ids.append(token)
        self._has_eos = is_eos
        if not is_eos:
            self._starts.append(self._starts[-1] + len(self._vocabulary[token]))
            if token in self._vocabulary.special and not self._is_marker(token):
                self._hidden.append(len(self._token_ids) - 1)

    def _is_marker(self, token: int) -> bool:
        if self.calls is not None and token in self._vocabulary.tool_markers:
            return True
        markers, data = self.markers, self._vocabulary[token]
        return markers is not None and (markers.channels or any(data in marker for marker in markers.all))

    def find_answer(self, pieces: list[Piece]) -> None:
        """Note where the answer begins, even if a stop string is about to remove it."""
        if self._answer_offset is None:
            offsets = (piece.offset for piece in pieces if piece.section in (Section.CONTENT, Section.RAW))
            self._answer_offset = next(offsets, None)

    def write(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.section is not Section.GAP:
                self._write(piece)

    def close(
        self,
        reason: FinishReason,
        stop_string: bytes | None,
        still_thinking: bool,
        steered_from: int | None,
        overruled: list[Overruled],
    ) -> None:
        """A character that is still incomplete is dropped."""
        self._steered_from, self._overruled = steered_from, overruled
        if self.calls is not None:
            self.calls.finish()
        self._finish_reason = "tool_calls" if reason == "stop" and self.calls and self.calls.calls else reason
        self._stop_string, self._still_thinking = (stop_string or b"").decode(), still_thinking

    def _write(self, piece: Piece) -> None:
        """Put a piece's text in its place, without the special tokens."""
        section, offset, data = piece
        shown = b""
        while data and self._hidden and (start := self._starts[self._hidden[0]]) < offset + len(data):
            end = self._starts[self._hidden[0] + 1]
            before, skipped = data[: max(0, start - offset)], max(0, end - offset)
            if section is Section.CONTENT:
                self._answer += [before, self._token_ids[self._hidden[0]]] if start >= offset else []
            if skipped <= len(data):
                self._hidden.popleft()
            shown, data, offset = shown + before, data[skipped:], offset + skipped
        if self.strips_space and shown:
            shown, self.strips_space = shown.removeprefix(b" "), False
        elif self.strips_space and data:
            data, offset, self.strips_space = data.removeprefix(b" "), offset + data.startswith(b" "), False
        if section is not Section.REASONING:
            self._answer.append(data)
            if self.scores is not None:
                self._answer_pieces.append((offset, len(data)))
        text = self._decoders[section].decode(shown + data)
        if section is Section.REASONING:
            self._reasoning.append(text)
        elif self.calls is None:
            self._content.append(text)
        elif section is Section.RAW:
            self.calls.feed_message(text)
        else:
            self.calls.feed(text)

    def take_delta(self) -> Delta | None:
        """What has become certain since the last time, if anything."""
        if self._sent_last:
            return None
        self._sent_last = self._finish_reason is not None
        text, calls = self.calls.take() if self.calls else ("", [])
        if text:
            self._content.append(text)
        for call in calls:
            self._quote(call)
        reasoning, content = self._reasoning[self._sent[0] :], self._content[self._sent[1] :]
        self._sent = len(self._reasoning), len(self._content)
        if not (any(reasoning) or any(content) or calls or self._finish_reason):
            return None
        logprobs = None if self.scores is None else [s.logprob for s in self.scores[self._scores_sent : self.length]]
        self._scores_sent = self.length
        return Delta(self._index, "".join(reasoning), "".join(content), calls, self._finish_reason, logprobs)

    def _quote(self, call: ToolCall) -> None:
        if self._toolbox is not None and (source := self._controls.quoted) is not None:
            try:
                found = quote_call(self._toolbox.choice.tools[call.name], call, len(self._call_quotes), source)
            except ValueError as problem:
                self._call_quotes.append(problem)
            else:
                self._call_quotes.append(found)

    def _quoted(self, parsed: object, answer: bytes, has_calls: bool) -> tuple[object, str, Spans]:
        """The value with its quotes as the source has them, that source, and their spans."""
        spans: Spans = {}
        for found in self._call_quotes:
            if isinstance(found, ValueError):
                raise found
            spans |= found
        if has_calls or self._grammar is None or (schema := schema_of(self._grammar)) is None:
            return parsed, self._controls.quoted or "", spans
        exact, spans = quote_answer(self._grammar, answer)
        return parsed if exact == answer else schema.parse(exact.decode()), quoted_text(self._grammar) or "", spans

    def completion(self) -> Completion:
        assert self._finish_reason is not None
        self.take_delta()  # which collects the text that the reader of tool calls still has
        calls = self.calls.calls if self.calls else []
        parsed, error = None, ""
        source = ""
        quotes: Spans | None = {} if self._controls.has_quotes else None
        answer = b"".join(part for part in self._answer if isinstance(part, bytes))
        try:
            value = self._parse()
            if quotes is not None:
                value, source, quotes = self._quoted(value, answer, bool(calls))
            parsed = value
        except ValueError as problem:
            cause = "The stop string cut the output short. " if self._stop_string else ""
            error = f"{'The output reached its length limit. ' if self._finish_reason == 'length' else cause}{problem}"
        overruled = [] if calls else list(dict.fromkeys(pointer_of(event.path) for event in self._overruled))
        answer_start = len(self._token_ids) if self.markers is not None else 0
        if self._answer_offset is not None and self.markers is not None:
            answer_start = bisect_right(self._starts, self._answer_offset) - 1
        scores = None if self.scores is None else self.scores[: self.length]
        style = self._toolbox.message_style if calls and self._toolbox else self._style
        content = "".join(self._content)
        return Completion(
            content=content,
            reasoning="".join(self._reasoning),
            tool_calls=calls,
            parsed=parsed,
            valid=False if error else None if self._grammar is None else True,
            error=error,
            finish_reason=self._finish_reason,
            stop_string=self._stop_string,
            token_ids=self._token_ids,
            answer_start=answer_start,
            logprobs=None if scores is None else [score.logprob for score in scores],
            top_logprobs=None if scores is None else [score.top for score in scores],
            confidence=None if scores is None else self._confidence(b"" if calls else answer, scores, bool(error)),
            quotes=quotes,
            overruled=overruled,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.cached_tokens,
            watermarked=self._watermarked(answer.decode(errors="replace") if calls else content),
            _source=source,
            _verbatim=answer.decode(errors="replace") if style.calls_as_text else None,
            _style=style,
            _forced=frozenset(self.forced or ()),
        )

    def _watermarked(self, text: str) -> bool | None:
        """Reasoning does not count, since it is the answer that gets passed on."""
        if self._watermark is None:
            return None
        # Under one key in a hundred, even a text that a grammar dictated would pass the test.
        chosen = self.length - len(self.forced or ())
        return chosen >= _FEWEST_MARKED and carries_mark(text, self._watermark, self._tokenizer)

    def _confidence(self, answer: bytes, scores: list[TokenScore], invalid: bool) -> dict[str, float] | None:
        if self._grammar is None or schema_of(self._grammar) is None:
            return None
        offsets = [offset + at for offset, size in self._answer_pieces for at in range(size)]
        if len(offsets) != len(answer) or not answer:  # it is tool calls, or special tokens have broken it
            return {}
        owners = [bisect_right(self._starts, offset) - 1 for offset in [*offsets, offsets[-1] + 1]]
        steered_from = self.length if self._steered_from is None else self._steered_from
        found = confidence(answer, owners, scores, steered_from, invalid and not self._has_eos)
        return found | {pointer_of(event.path): 0.0 for event in self._overruled}

    def _parse(self) -> object:
        if self.calls is not None and self.calls.problem:
            raise ValueError(self.calls.problem)
        if self.calls is not None and self.calls.calls:
            return None
        if self._toolbox is not None and self._toolbox.choice.required:
            raise ValueError("A tool call was required, and there is none.")
        if self._grammar is None:
            return None
        if self._still_thinking and self._answer_offset is None:
            raise ValueError("The reasoning never ended, so there is no answer.")
        for path, runaway_number in self._overruled:
            if runaway_number:
                raise ValueError(
                    f"The model kept adding digits to the number at {pointer_of(path)!r}, so it was ended."
                )
        cut = self._finish_reason == "length" and not self._has_eos
        try:
            tokens = self._token_ids[bisect_right(self._starts, self._answer_offset or 0) - 1 : len(self._starts) - 1]
            return parse_answer(self._grammar, self._vocabulary, self._answer, cut, tokens)
        except ValueError as problem:
            raise ValueError(f"The answer is not valid: {problem}") from problem
