"""The prompt: the fields, the user's instructions and examples, and then a text."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hf_ext.extraction.fields import Field
from hf_ext.filled import Filled
from hf_ext.prompts import Prompt, PromptEncoder
from hf_ext.prompts.labels import Frame, reply_frame
from hf_ext.sources import Source
from hf_ext.tokens import vocabulary_of
from hf_ext.tokens.chats import TokenizerOrProcessor, takes_chats, tokenizer_of


class Example(NamedTuple):
    text: str
    answer: Any  # JSON data


class Prompter:
    """Everything before the text is the same for all documents, so it is computed once."""

    def __init__(
        self,
        tokenizer: TokenizerOrProcessor,
        template_kwargs: Mapping[str, Any],
        task: str,
        examples: Sequence[Example],
    ) -> None:
        self._encoder, self._tokenizer = PromptEncoder(tokenizer), tokenizer_of(tokenizer)
        self._template_kwargs, self._task = template_kwargs, task
        self._is_chat = takes_chats(self._tokenizer) or "chat_template" in template_kwargs
        self._turns = [(_tidy(text), json.dumps(answer, ensure_ascii=False)) for text, answer in examples]

    def encode(self, text: str) -> Prompt:
        text = _tidy(text)
        if not self._is_chat:
            shown = "".join(f"Text: {example}\nJSON:\n{answer}\n\n" for example, answer in self._turns)
            return self._encoder.encode(Filled.of([(f"{shown}Text: {text}\nJSON:\n", True)]), 0, None, {}, self._task)
        chat, shield = [], self._encoder.shield(self._template_kwargs.get("chat_template"))
        for example, answer in self._turns:
            chat += [
                {"role": "user", "content": f"Text: {example}"},
                {"role": "assistant", "content": shield.cover(answer)},
            ]
        chat.append({"role": "user", "content": f"Text: {text}"})
        return self._encoder.encode(chat, 0, None, self._template_kwargs, self._task)

    def encode_to_answer(self, text: str) -> list[int]:
        """With what the template puts between the prompt and an answer, such as empty reasoning."""
        ids = self.encode(text).ids
        return self._frame.after(ids) + self._lead if self._is_chat else ids

    @functools.cached_property
    def _frame(self) -> Frame:
        return reply_frame(
            self._tokenizer, self._template_kwargs, (self._tokenizer.eos_token_id,), True, may_replace=True
        )

    @functools.cached_property
    def _lead(self) -> list[int]:
        vocabulary = vocabulary_of(self._tokenizer)
        spaced = vocabulary.encode(f"{self._frame.space}{{".encode())
        return [*self._frame.lead, *itertools.takewhile(lambda token: vocabulary[token].isspace(), spaced)]


def _tidy(text: str) -> str:
    """What saved a text must not change its record."""
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").strip()


def search_task(fields: Sequence[Field], instructions: str) -> str:
    lines = [f"- {field.key}: {field.description}".removesuffix(": ") for field in fields]
    task = "\n".join(["Extract these fields from the user's text. Copy each value exactly.", *lines])
    return f"{task}\n\n{instructions}".strip()


def writing_task(outline: str, instructions: str) -> str:
    return f"Extract a record from the user's text. {outline}\n\n{instructions}".strip()


def search_examples(fields: Sequence[Field], examples: Sequence[Example]) -> list[Example]:
    """Each field is asked for as an answer's first, so the examples begin with different ones."""
    shown = []
    for number, (text, answer) in enumerate(examples):
        first = number % len(fields)
        values = {field.key: _as_written(value_at(answer, field), Source(text)) for field in fields}
        members = list(values.items())
        shown.append(Example(text, dict(members[first:] + members[:first])))
    return shown


def value_at(answer: Any, field: Field) -> Any:
    return functools.reduce(lambda value, key: value and value.get(key), field.path, answer)


def _as_written(value: Any, source: Source) -> Any:
    """A number becomes the text that stands for it."""
    if isinstance(value, list):
        return [_as_written(item, source) for item in value]
    if value is None or isinstance(value, str):
        return value
    return next((source.text[start:end] for start, end in source.mentions(value)), json.dumps(value))
