"""Keep text that spells a control token from becoming one.

A template writes markers and users' text into one string, and processors tokenize that themselves. So before
rendering, each such spelling is broken by a random word. The text around that word is then tokenized again without it.
"""

import itertools
import re
import secrets
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_ext.filled import Filled
from hf_ext.prompts.messages import MEDIA_KINDS, Message, parts_of, texts_in
from hf_ext.reasoning.template import MARKER, template_text
from hf_ext.tokens import vocabulary_of

_BREAK = "".join(secrets.choice(string.ascii_lowercase) for _ in range(20))
# Many tokenizers add their markers as ordinary tokens. Others add words, or HTML's tags, which are text.
_KNOWN_MARKER = re.compile(r"<[|｜].*>|<.*[|｜]>|</?(\w+:)?(think|tool_call|tool_response)\w*>")


class EditedIds(NamedTuple):
    ids: list[int]
    origins: list[int]  # for each, the index of the old token that it stands for


def is_covered(value: object) -> bool:
    return any(_BREAK in text for text in texts_in(value))


class Shield:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, processor: ProcessorMixin | None, template: str = ""
    ) -> None:
        self._vocabulary = vocabulary = vocabulary_of(tokenizer)
        placeholders = {
            value
            for name, value in vars(processor or self).items()
            if name.endswith("_token") and isinstance(value, str)
        }
        source, texts = template + template_text(tokenizer), {}
        for token, text in zip(added := list(vocabulary.added), tokenizer.convert_ids_to_tokens(added), strict=True):
            is_marker = _KNOWN_MARKER.fullmatch(text) or (MARKER.fullmatch(text) and text in source)
            if text.strip() and (token in vocabulary.special or is_marker or text in placeholders):
                texts[token] = text
        self._controls = frozenset(texts)
        self._texts = {text.strip() for text in (*texts.values(), *placeholders) if len(text.strip()) > 1}
        by_first = itertools.groupby(sorted(self._texts), lambda text: text[0])
        starts = (
            f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in texts)})" for first, texts in by_first
        )
        self._pattern = re.compile("|".join(starts) or "(?!)")

    def cover(self, value: Any) -> Any:
        """A copy of JSON-like data. Media stay as they are."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            is_media = isinstance(kind := value.get("type"), str) and kind in MEDIA_KINDS and kind in value
            return value if is_media else {self.cover(key): self.cover(inner) for key, inner in value.items()}
        return list(map(self.cover, value)) if isinstance(value, list | tuple) else value

    def cover_chat(self, messages: list[Message]) -> list[Message]:
        """An assistant's own turns keep their markers."""
        covered = [m if m["role"] == "assistant" else self.cover(m) for m in messages]
        for message in covered if self._texts else ():
            for part, following in itertools.pairwise(parts_of(message) if message["role"] != "assistant" else ()):
                if part["type"] == following["type"] == "text" and self._may_begin_control(part["text"]):
                    part["text"] += _BREAK
        return covered

    def cover_raw(self, text: str) -> str:
        edges = [0, *itertools.chain.from_iterable(text.data if isinstance(text, Filled) else ()), len(text)]
        parts = (text[start:end] for start, end in itertools.pairwise(edges))
        return "".join(self.cover(part) if n % 2 else part for n, part in enumerate(parts))

    def _may_begin_control(self, text: str) -> bool:
        end = text.rstrip()
        return any(end.endswith(control[:size]) for control in self._texts for size in range(1, len(control)))

    def uncover(self, ids: list[int]) -> EditedIds:
        new, origins = list[int](), list[int]()
        for is_control, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] in self._controls):
            places, tokens = map(list, zip(*run, strict=True))
            if not is_control and _BREAK.encode() in (data := self._vocabulary.join(tokens)):
                tokens = self._vocabulary.encode(data.replace(_BREAK.encode(), b""), as_text=self._controls)
                places = places[:1] * len(tokens)
            new += tokens
            origins += places
        return EditedIds(new, origins)
