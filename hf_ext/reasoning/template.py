"""Ask a chat template how it writes a reply, by rendering one and comparing texts."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from hf_ext.tokens.chats import chat_text

T = TypeVar("T")

MARKER = re.compile(r'<[^<>\n"=$]{1,60}>|\[/?[A-Z][A-Z_ ]{2,}\]')
QUESTION, ANSWER = "probequestion", "probeanswer"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
NO_REASONING = {"reasoning_content": ""}
_ATOM = re.compile(rf"{MARKER.pattern}|\$?\w+|.", re.DOTALL)
_OURS = ("add_generation_prompt", "continue_final_message", "tokenize", "tools")
_MAX_REMEMBERED = 32
_REMEMBERED: WeakKeyDictionary[PreTrainedTokenizerBase, dict[tuple[object, ...], Any]] = WeakKeyDictionary()


def atoms(text: str) -> list[str]:
    """Cut text into markers, words and single characters. Texts are compared in these, so no marker is split."""
    return _ATOM.findall(text)


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def common_prefix(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(atoms(first)[::-1], atoms(second)[::-1])[::-1])


def template_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """The source of all the tokenizer's chat templates."""
    templates = getattr(tokenizer, "chat_template", None) or ""
    return "\n".join(templates.values()) if isinstance(templates, dict) else templates


class ChatTemplate:
    """A tokenizer's template with the user's `chat_template_kwargs`. It may be code, with no text to read."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.options = {name: value for name, value in (options or {}).items() if name not in _OURS}
        chosen = self.options.get("chat_template") or ""
        self.text: str = chosen if "{" in chosen else template_text(tokenizer)

    def learned(self, learn: Callable[["ChatTemplate"], T]) -> T:
        """Return `learn(self)`, computed once for this template. It must not refer to the tokenizer."""
        known = _REMEMBERED.setdefault(self.tokenizer, {})
        declared = getattr(self.tokenizer, "response_template", None)
        key = learn, self.text, repr(self.options), repr(declared), self.tokenizer.eos_token
        if (found := known.get(key)) is None:
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            found = known[key] = (learn(self),)
        return found[0]

    def prompt(self, tools: list[Any] | None = None) -> str | None:
        """A question, and the text that asks for a reply."""
        return self._render([], tools, add_generation_prompt=True)

    def reply(self, message: Mapping[str, Any], tools: list[Any] | None = None) -> str | None:
        """The question and this reply, with empty reasoning if the template demands some. None if it rejects that."""
        return self.exact_reply(message, tools) or self.exact_reply({**NO_REASONING, **message}, tools)

    def exact_reply(self, message: Mapping[str, Any], tools: list[Any] | None = None) -> str | None:
        """The question and this reply, or None if the template rejects it."""
        message = {"role": "assistant", **message}
        if (text := self._render([message], tools)) is not None or self.text:
            return text
        # mistral-common takes no conversation that ends with a reply, so the next turn is added and cut off again.
        results = [{"role": "tool", "tool_call_id": call.get("id")} for call in message.get("tool_calls", ())]
        following = [{**result, "content": "0"} for result in results or [{"role": "user"}]]
        text = self._render([message, *following], tools)
        return text and "".join(text.partition(self.tokenizer.eos_token or "\0")[:2])

    def _render(self, later: Sequence[Mapping[str, Any]], tools: list[Any] | None, **options: Any) -> str | None:
        messages = [{"role": "user", "content": QUESTION}, *later]
        options |= self.options | ({"tools": tools} if tools else {})
        try:
            return chat_text(self.tokenizer, messages, **options)
        except Exception:  # a template is a program, and may raise anything on a message that it does not expect
            return None


def after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2]
