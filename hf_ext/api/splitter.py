"""Split text, whole or streamed, into reasoning, answer and tool calls."""

import warnings
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence

from transformers import TextStreamer

from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.reasoning.machine import Machine, Piece, Section
from hf_ext.reasoning.template import ChatTemplate
from hf_ext.results import Completion, Delta, MessageStyle
from hf_ext.tokens import Scanner, vocabulary_of
from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of
from hf_ext.tools.dialect import Dialect, dialect_after
from hf_ext.tools.format import ToolFormat
from hf_ext.tools.reader import ToolCallReader
from hf_ext.tools.toolbox import Toolbox


class ReasoningSplitter:
    """Separates reasoning from the answer, and given `tools`, the calls from both. Chunking never changes the result.

    One splitter serves any number of texts and threads.

    Args:
        format: A preset's name, a `ReasoningFormat`, or a tokenizer to take the format from.
        prompt: The rendered prompt, special tokens included. It says whether reasoning is already open. By default
            that is as a tokenizer's chat template leaves it.
        tools: Those that the model was given, as for `generate()`. They need the tokenizer as `format`. `[]` says
            that it had none. Without it, calls stay in the answer as text.
        tool_format: The syntax of calls: a `ToolFormat` or a preset's name. `"auto"` learns it from the chat template.
        effort: K2 Horizon's `"high"`, `"medium"` or `"low"`. By default it is read from the prompt.
        suffix: What the preset `"hy"` has after each tag's name.
        extra_end: More end markers. K2 Horizon's default is `["</ifm|think>"]`; `[]` makes it strict.

    Example:
        >>> from hf_ext import ReasoningSplitter
        >>> ReasoningSplitter("think").split("<think>Add.</think>5")
        ('Add.', '5')
        >>> splitter = ReasoningSplitter(tokenizer, tools=[{"name": "now"}], tool_format="hermes")
        >>> splitter.parse('<tool_call>{"name": "now", "arguments": {}}</tool_call>').tool_calls
        [ToolCall(name='now', arguments={}, id=None)]
    """

    def __init__(
        self,
        format: TokenizerOrProcessor | ReasoningArgument,
        *,
        prompt: str | None = None,
        tools: Sequence[object] | None = None,
        tool_format: str | ToolFormat = "auto",
        effort: str | None = None,
        suffix: str | None = None,
        extra_end: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(prompt, str | None):
            raise TypeError("prompt must be the rendered text: use apply_chat_template(..., tokenize=False).")
        tokenizer = format if hasattr(format, "apply_chat_template") else None
        if tools and tokenizer is None:
            raise TypeError(
                "Tool calls are read with the chat template's help. Pass the tokenizer in place of a format."
            )
        choice = ReasoningChoice(
            format if tokenizer is None else "auto", tokenizer, effort=effort, suffix=suffix, extra_end=extra_end
        )
        if tokenizer is not None and not choice and not tools:
            warnings.warn(
                "This tokenizer's chat template shows no known reasoning format, so all text counts as the "
                "answer. If the model does reason, pass a preset's name or a ReasoningFormat.",
                stacklevel=2,
            )
        self._toolbox = toolbox = Toolbox.of(tokenizer_of(tokenizer) if tools else None, tools, "auto", tool_format)
        choice = choice.with_tools(None if tools is None else bool(tools), toolbox.markers if toolbox else ())
        self._style = MessageStyle(choice.field)
        shown = prompt
        if prompt is None and tokenizer is not None:
            shown = ChatTemplate(tokenizer).prompt(toolbox.descriptions if toolbox else None)
        text = (shown or "").encode()
        self._start = _default_state(choice, text) if prompt is None else choice.begin(text)
        self._dialect: Dialect | None = None
        self._endings: list[str] = []
        if toolbox is not None and (format_ := toolbox.format(text)) is not None:
            self._dialect = dialect_after(format_, self._start, text)
            self._endings = list(filter(None, (tokenizer_of(tokenizer).eos_token, tokenizer_of(tokenizer).pad_token)))

    def split(self, text: str) -> tuple[str, str]:
        """Return `(reasoning, content)`. Neither is trimmed."""
        delta = self._reading().feed(text, final=True)
        return delta.reasoning, delta.content

    def parse(self, text: str) -> Completion:
        """Read a finished text as `generate()` would have. The result has no tokens, and knows of no grammar."""
        reading = self._reading(keeps_gap=False)
        delta = reading.feed(text, final=True)
        style = self._toolbox.message_style if self._toolbox and delta.tool_calls else self._style
        return Completion(
            content=delta.content,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            valid=False if reading.problem else None,
            error=reading.problem,
            finish_reason="tool_calls" if delta.tool_calls else "stop",
            _verbatim="".join(reading.answer) if style.calls_as_text else None,
            _style=style,
        )

    def stream(self, chunks: Iterable[str]) -> Iterator[Delta]:
        """Yield non-empty deltas from a `TextIteratorStreamer` or any other iterable of text."""
        self._check_streamer(chunks)

        def deltas(reading: _OpenText) -> Iterator[Delta]:
            for chunk in chunks:
                yield from _unless_empty(reading.feed(chunk))
            yield from _unless_empty(reading.feed("", final=True))

        return deltas(self._reading())

    def astream(self, chunks: AsyncIterable[str]) -> AsyncIterator[Delta]:
        """As `stream`, for an `AsyncTextIteratorStreamer` or any other async iterable of text."""
        self._check_streamer(chunks)

        async def deltas(reading: _OpenText) -> AsyncIterator[Delta]:
            async for chunk in chunks:
                for delta in _unless_empty(reading.feed(chunk)):
                    yield delta
            for delta in _unless_empty(reading.feed("", final=True)):
                yield delta

        return deltas(self._reading())

    def _reading(self, keeps_gap: bool = True) -> "_OpenText":
        calls = None
        if self._dialect is not None and self._toolbox is not None:
            calls = ToolCallReader(self._dialect, self._toolbox.choice.tools, at_start_only=False)
        return _OpenText(self._start and self._start.copy(), calls, self._endings, keeps_gap)

    def _check_streamer(self, streamer: object) -> None:
        markers = [] if self._start is None else [*self._start.markers.all]
        markers += [] if self._dialect is None else [text.encode() for text in self._dialect.texts]
        if not markers or not isinstance(streamer, TextStreamer):
            return
        if streamer.decode_kwargs.get("skip_special_tokens"):
            vocabulary = vocabulary_of(tokenizer_of(streamer.tokenizer))
            for token in map(vocabulary.__getitem__, sorted(vocabulary.special)):
                if any(token in marker for marker in markers):
                    raise ValueError(
                        f"The streamer would swallow the marker {token.decode()!r}, which is a special token. "
                        "Build it with skip_special_tokens=False, or use hf_ext.stream()."
                    )
        if not streamer.skip_prompt:
            raise ValueError("The streamer repeats the prompt, which would pass for output. Use skip_prompt=True.")


def _default_state(choice: ReasoningChoice, template_prompt: bytes) -> Machine | None:
    """Open, if the template opens reasoning. One that closes it can be told not to, so the text may still open it."""
    state = choice.begin(None)
    if state is None or state.thinking:
        return state
    templated = choice.begin(template_prompt)
    return templated if templated is not None and templated.thinking else state


class _OpenText:
    """One text under way. `endings` are left out of it: markers need special tokens decoded, which brings EOS too."""

    def __init__(
        self, machine: Machine | None, calls: ToolCallReader | None, endings: list[str], keeps_gap: bool
    ) -> None:
        self._machine, self._calls, self._keeps_gap = machine, calls, keeps_gap
        self._endings, self._held = Scanner(ending.encode() for ending in endings), b""
        self.answer: list[str] = []  # with its calls as text

    @property
    def problem(self) -> str:
        return "" if self._calls is None else self._calls.problem

    def feed(self, text: str, final: bool = False) -> Delta:
        if not isinstance(text, str):
            raise TypeError(f"Expected text, got {type(text).__name__}. Decode token ids first.")
        data = self._without_endings(text.encode(errors="surrogatepass"), final)
        pieces = [Piece(Section.CONTENT, 0, data)] if self._machine is None else self._machine.feed(data, final)
        reasoning = "".join(_text(piece) for piece in pieces if piece.section is Section.REASONING)
        left_out = (Section.REASONING,) if self._keeps_gap else (Section.REASONING, Section.GAP)
        answer = [piece for piece in pieces if piece.section not in left_out]
        if self._calls is None:
            return Delta(reasoning=reasoning, content="".join(map(_text, answer)))
        for piece in answer:
            self.answer.append(_text(piece))
            (self._calls.feed_message if piece.section is Section.RAW else self._calls.feed)(self.answer[-1])
        if final:
            self._calls.finish()
        content, calls = self._calls.take()
        return Delta(reasoning=reasoning, content=content, tool_calls=calls)

    def _without_endings(self, data: bytes, final: bool) -> bytes:
        data, kept, start = self._held + data, [], 0
        while True:
            at, ending = self._endings.find(data, final, start)
            kept.append(data[start:at])
            if ending is None:
                self._held = data[at:]
                return b"".join(kept)
            start = at + len(ending)


def _text(piece: Piece) -> str:
    return piece.data.decode(errors="surrogatepass")


def _unless_empty(delta: Delta) -> list[Delta]:
    return [delta] if delta.reasoning or delta.content or delta.tool_calls else []
