"""What `generate()`, streams and the splitter return."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hf_ext.display import SHOWN, card, cards, highlighted

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A complete call of a known tool, whose `arguments` fit that tool's schema.

    `id` is the model's own, where its syntax has one. Equality ignores it.

    Example:
        >>> from hf_ext import generate
        >>> tools = [{"name": "get_time", "parameters": {"type": "object", "properties": {}}}]
        >>> chat = [{"role": "user", "content": "What time is it?"}]
        >>> [reply] = generate(model, tokenizer, chat, tools=tools, tool_choice="get_time", tool_format="hermes")
        >>> reply.tool_calls
        [ToolCall(name='get_time', arguments={}, id=None)]
    """

    name: str
    arguments: dict[str, Any]
    id: str | None = field(default=None, compare=False)


class TokenScore(NamedTuple):
    logprob: float
    top: dict[int, float]
    allowed: float  # the log-probability of all the tokens that its mask allowed


@dataclass(frozen=True)
class MessageStyle:
    """What one chat template needs of an assistant's message to write all of it."""

    reasoning_field: str | None = None  # where it reads reasoning
    calls_as_text: bool = False  # it ignores `tool_calls`, so the content must hold the calls too
    string_arguments: bool = False  # it takes arguments only as JSON text
    null_content: bool = False  # it writes calls only if the content is None
    needs_ids: bool = False  # it rejects a call that has no id
    content_in_reasoning: bool = False  # it rejects calls that come with both reasoning and content

    def message(self, content: str, reasoning: str, calls: Sequence[ToolCall]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": None if calls and self.null_content else content}
        if reasoning:
            message["reasoning_content"] = message[self.reasoning_field or "reasoning_content"] = reasoning
        if calls and reasoning and content and self.content_in_reasoning:
            message |= {"content": "", str(self.reasoning_field): f"{reasoning}\n\n{content}"}
        if calls:
            message["tool_calls"] = [self._entry(call, index) for index, call in enumerate(calls)]
        return message

    def _entry(self, call: ToolCall, index: int) -> dict[str, Any]:
        text = json.dumps(call.arguments, ensure_ascii=False)
        arguments = text if self.string_arguments else copy.deepcopy(call.arguments)
        entry: dict[str, Any] = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        if call.id is not None or self.needs_ids:  # Mistral's templates want nine letters or digits
            entry["id"] = call.id or hashlib.sha256(ascii((index, call.name, text)).encode()).hexdigest()[:9]
        return entry


@dataclass(frozen=True)
class Delta:
    """What one output gained since its last delta.

    Attributes:
        index: Which output this is, as numbered in `generate()`'s result.
        reasoning: New reasoning text.
        content: New answer text.
        tool_calls: Calls that have just become complete.
        finish_reason: Set on an output's last delta from `stream()`; otherwise `None`.
        logprobs: Those of the tokens since the last delta, if they were asked for.

    Example:
        >>> from hf_ext import stream
        >>> *_, last = stream(model, tokenizer, "Is the sea salty?", grammar=bool)
        >>> last.index, last.finish_reason
        (0, 'stop')
    """

    index: int = 0
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    logprobs: list[float] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Completion:
    """What the model wrote. Absent text is `""`.

    Attributes:
        content: The answer, without reasoning, tool calls, special tokens or the stop string.
        reasoning: The reasoning, without its markers.
        tool_calls: The complete calls whose arguments fit their tool.
        parsed: A valid answer's value: JSON data, an instance of the grammar's type, or else the text.
        valid: Whether the answer fits the grammar. `None` without one, unless a tool call is broken.
        error: Why it is not valid.
        finish_reason: `"stop"`, `"length"` or `"tool_calls"`.
        stop_string: The stop string that ended the answer.
        token_ids: The generated ids, up to and including EOS or the token that completed the stop string.
        answer_start: The index in `token_ids` where the answer begins; their number if there is none.
        logprobs: With `logprobs=`, the model's own log-probability of each of `token_ids`.
        top_logprobs: For each of them, the likeliest ids with their log-probabilities, best first.
        confidence: With `logprobs=` and a JSON grammar, a probability for each leaf value, by JSON pointer.
        quotes: Where each `Quote` stands in its source, as `(start, end)` in characters, by JSON pointer.
        overruled: The JSON pointers of the values that a bound cut short or forced, or that were ended as runaways.
            They fit the schema, but they are not what the model wanted to write.
        watermarked: Whether the answer carries enough of the watermark for `detect` to find it, with no model and at
            the default threshold. `None` without a watermark.
        prompt_tokens: The number of tokens in the prompt.
        cached_tokens: How many of them a `PrefixCache` or another output had already computed.

    Example:
        >>> from hf_ext import generate
        >>> [completion] = generate(model, tokenizer, "A pair:", grammar={"const": [1, 2]})
        >>> completion.content, completion.parsed, completion.finish_reason
        ('[1, 2]', [1, 2], 'stop')
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    valid: bool | None = None
    error: str = ""
    finish_reason: FinishReason = "stop"
    stop_string: str = ""
    token_ids: list[int] = field(default_factory=list, repr=False)
    answer_start: int = field(default=0, repr=False)
    logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    confidence: dict[str, float] | None = field(default=None, repr=False)
    quotes: dict[str, tuple[int, int]] | None = field(default=None, repr=False)
    overruled: list[str] = field(default_factory=list, repr=False)
    prompt_tokens: int = field(default=0, repr=False, compare=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)
    watermarked: bool | None = field(default=None, repr=False)
    _source: str = field(default="", repr=False, compare=False, kw_only=True)  # of the quotes
    # The answer with its calls as text, where the chat template would not render `tool_calls`.
    _verbatim: str | None = field(default=None, repr=False, compare=False, kw_only=True)
    _style: MessageStyle = field(default=MessageStyle(), repr=False, compare=False, kw_only=True)
    _forced: frozenset[int] = field(default=frozenset(), repr=False, compare=False, kw_only=True)  # indices of tokens

    @property
    def message(self) -> dict[str, Any]:
        """This completion as a chat message, to append before the next turn."""
        return self._style.message(self._verbatim or self.content, self.reasoning, self.tool_calls)

    def _repr_html_(self) -> str:
        ending = f"stop at {self.stop_string!r}" if self.stop_string else self.finish_reason
        verdict = {None: None, True: "valid", False: f"not valid: {self.error}"}[self.valid]
        calls = [(call.name, call.arguments) for call in self.tool_calls]
        notes = [f"{len(self.token_ids)} tokens", ending, verdict]
        notes += [f"overruled: {pointer or 'the value'}" for pointer in self.overruled]
        notes.append({None: None, True: "watermarked", False: "too little watermark to find"}[self.watermarked])
        if self.confidence:
            pointer = min(self.confidence, key=self.confidence.__getitem__)
            notes.append(f"least sure of {pointer or 'the value'}: {self.confidence[pointer]:.0%}")
        quoted = highlighted(self._source, self.quotes) if self.quotes and self._source else ""
        return card(self.reasoning, self.content, calls, notes, quoted)


def forced_tokens(completion: Completion) -> list[bool]:
    """Which of `token_ids` a control forced, where the request had `notes_forced`."""
    return [index in completion._forced for index in range(len(completion.token_ids))]


@dataclass(frozen=True)
class Classification:
    """The likeliest label, and the probability of each label, in the order given. They sum to 1.

    Example:
        >>> from hf_ext import classify
        >>> [result] = classify(model, tokenizer, "Grass is", [" green", " purple"])
        >>> result.probabilities[result.label] >= 0.5
        True
    """

    label: Any
    probabilities: dict[Any, float]


class Completions(list[Completion]):
    """A list that a notebook shows as it shows each completion."""

    def _repr_html_(self) -> str | None:
        return cards((completion._repr_html_() for completion in self[:SHOWN]), len(self)) or None
