"""Put a chat's history in the shape that its template expects.

Templates disagree on whether arguments are a dict or JSON text, content a string or a list of parts, and so on. Given
the wrong shape, many write a wrong prompt without failing. So each is shown short probe chats, to see what it keeps.
"""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hf_ext.prompts.messages import MEDIA_KINDS, Message, Part, parts_of, texts_in

_WORD, _NAME, _KEY = "probeword", "probe_tool", "probe_key"
_QUESTION = {"role": "user", "content": "Hi"}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {_KEY: {"type": "string", "description": "A word."}}},
    },
}
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates take


@dataclass(frozen=True)
class _CallShape:
    short_ids: bool = False
    text_arguments: bool = False
    no_content: str | None = ""  # the content of a message that holds only calls


class HistoryShaper:
    """Serves one template. Each probe runs once, when a chat first needs its answer.

    Args:
        render: Gives the prompt for some messages.
        source: The template's text, or `None` where it is code, which checks the types of parts itself.
    """

    def __init__(self, render: Callable[[list[Message]], str], source: str | None) -> None:
        self._render, self._source = render, source
        self._shown_outlines: set[tuple[tuple[str, int], ...]] = set()
        self._shows_role = functools.cache(self._probe_role)

    def shape(self, messages: list[Message]) -> list[Message]:
        if any("tool_calls" in message for message in messages):
            if self._call_shape is None:
                messages = list(map(_with_calls_as_text, messages))
            messages = self._with_calls(messages, self._call_shape or _CallShape())
        return [self._with_content(self._with_role(message)) for message in messages]

    def check_shown(self, messages: list[Message]) -> None:
        """Templates skip roles that they do not know, and some skip a known one where they do not expect it."""
        outline = tuple((message["role"], len(message.get("tool_calls", ()))) for message in messages)
        if outline in self._shown_outlines:
            return
        words = {n: f"{_WORD}{n}x" for n, message in enumerate(messages) if message["role"] != "assistant"}
        probes = [self._with_content(m | {"content": words[n]}) if n in words else m for n, m in enumerate(messages)]
        text = self._probe(probes).lower()
        for position, word in words.items() if text else ():
            if word not in text:
                raise ValueError(
                    f"The chat template leaves out message {position}, whose role is {outline[position][0]!r:.40}. "
                    'Give it a role that this model knows, such as "user".'
                )
        self._shown_outlines.add(outline)

    @functools.cached_property
    def shows_tools(self) -> bool:
        text = self._probe([self._with_content(_QUESTION)])
        return not text or _NAME in text

    def instructed(self, messages: list[Message], instruction: str) -> list[Message]:
        """Add to the end of the system message. Where the template shows none, begin the first user message."""
        if messages[0]["role"] in ("system", "developer"):
            return [_with_text(messages[0], after=f"\n\n{instruction}"), *messages[1:]]
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None or self._shows_role("system"):
            return [{"role": "system", "content": instruction}, *messages]
        return [*messages[:first], _with_text(messages[first], before=f"{instruction}\n\n"), *messages[first + 1 :]]

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self._render(messages)
        except Exception:  # a template is a program, and may refuse in any way
            return ""

    @functools.cached_property
    def _needs_parts(self) -> bool:
        as_string, as_parts = ([{"role": "user", "content": content}] for content in (_WORD, _text_parts(_WORD)))
        return _WORD not in self._probe(as_string) and _WORD in self._probe(as_parts)

    def _probe_role(self, role: str) -> bool:
        return _WORD in self._probe([*map(self._with_content, [{"role": role, "content": _WORD}, _QUESTION])])

    @functools.cached_property
    def _call_shape(self) -> _CallShape | None:
        """The first shape in which the template shows a call, or `None` if it shows none."""
        shapes = itertools.starmap(_CallShape, itertools.product((False, True), (False, True), ("", None)))
        return next(filter(self._shows_call, shapes), None)

    def _shows_call(self, shape: _CallShape) -> bool:
        call = {"id": "call_1", "type": "function", "function": {"name": _NAME, "arguments": {_KEY: _WORD}}}
        result = {"role": "tool", "tool_call_id": "call_1", "name": _NAME, "content": "Done"}
        chat = self._with_calls([_QUESTION, {"role": "assistant", "tool_calls": [call]}, result], shape)
        text = self._probe([*map(self._with_content, chat)])
        python_dict, encoded_twice = repr({_KEY: _WORD}), f'\\"{_WORD}\\"'
        return _WORD in text and python_dict not in text and encoded_twice not in text

    def _with_role(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._shows_role("developer"):  # OpenAI's newer name for the system
            return message | {"role": "system"}
        return message

    def _with_content(self, message: Message) -> Message:
        content, parts = message.get("content"), parts_of(message)
        if parts and all(map(self._is_plain_text, parts)):
            content = "".join(part["text"] for part in parts)
        elif message["role"] != "tool":  # a tool's result may be any JSON
            for kind in {part["type"] for part in parts} - {"text", *MEDIA_KINDS}:
                if self._source is not None and not self._mentions(kind):
                    raise ValueError(f"The chat template does not read parts of type {kind!r}. Give that one as text.")
        return message | {
            "content": _text_parts(content) if isinstance(content, str) and self._needs_parts else content
        }

    def _is_plain_text(self, part: Part) -> bool:
        """Whether a string says all that the template would read in this part."""
        others = part.keys() - {"type", "text"}
        return part["type"] == "text" and isinstance(part.get("text"), str) and not any(map(self._mentions, others))

    def _mentions(self, name: str) -> bool:
        return re.search(rf"""['".]{re.escape(name)}\b""", self._source or "") is not None

    def _with_calls(self, messages: list[Message], shape: _CallShape) -> list[Message]:
        shaped = []
        for message in messages:
            if "tool_calls" in message:
                calls = [self._with_arguments(call, shape) for call in message["tool_calls"]]
                message = message | {"content": message.get("content") or shape.no_content, "tool_calls": calls}
            shaped.append(message)
        return _with_short_ids(shaped) if shape.short_ids else shaped

    def _with_arguments(self, call: dict[str, Any], shape: _CallShape) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": self._with_arguments(call["function"], shape)}
        arguments = call.get("arguments") or {}
        if not isinstance(arguments, str):
            return call | {
                "arguments": json.dumps(arguments, ensure_ascii=False) if shape.text_arguments else arguments
            }
        if not shape.text_arguments and (parsed := _json_object(arguments)) is not None:
            return call | {"arguments": parsed}
        # A model's broken call can stay in the history, where the template would copy it as it is.
        if shape.text_arguments or self._call_shape is None or self._shows_call(replace(shape, text_arguments=True)):
            return call
        raise ValueError(
            f"The arguments of a call of {call['name']} are not a JSON object: {arguments!r:.80}. "
            "This chat template needs one. Repair the call, or leave it out."
        )


def _text_parts(text: str) -> list[Part]:
    return [{"type": "text", "text": text}]


def _with_calls_as_text(message: Message) -> Message:
    """For a template that shows no calls. `Completion.message` has them in its content already."""
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    said = "".join(texts_in(message.get("content")))
    for function in (function for function in functions if function["name"] not in said):
        arguments = function.get("arguments") or {}
        call = {
            "name": function["name"],
            "arguments": (isinstance(arguments, str) and _json_object(arguments)) or arguments,
        }
        text = "\n" * bool(message.get("content")) + json.dumps(call, ensure_ascii=False)
        message = _with_text(message | {"content": message.get("content") or ""}, after=text)
    return message


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Give every call and result an id of nine characters. A result with none answers the first open call."""
    shaped: list[Message] = []
    unanswered: list[str] = []
    for position, message in enumerate(messages):
        if "tool_calls" in message:
            calls = message["tool_calls"]
            unanswered = [_short_id(call.get("id") or f"{position}.{index}") for index, call in enumerate(calls)]
            message = message | {
                "tool_calls": [call | {"id": new} for call, new in zip(calls, unanswered, strict=True)]
            }
        elif message["role"] == "tool" and unanswered:
            answered = _short_id(message.get("tool_call_id") or unanswered[0])
            unanswered = [other for other in unanswered if other != answered]
            message = message | {"tool_call_id": answered}
        shaped.append(message)
    return shaped


def _short_id(name: object) -> str:
    text = str(name)
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]


def _with_text(message: Message, before: str = "", after: str = "") -> Message:
    if isinstance(message["content"], str):
        return message | {"content": before + message["content"] + after}
    first, last = (_text_parts(text) if text else [] for text in (before, after))
    return message | {"content": [*first, *message["content"], *last]}
