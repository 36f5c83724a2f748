"""Rewrite a text, and remember where each character came from."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Edit(NamedTuple):
    start: int
    end: int
    text: str


@dataclass(frozen=True, eq=False)
class Rewritten:
    """`origins` has the offset in the user's text of each character of `text`, and then that of its end."""

    text: str
    origins: np.ndarray

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(text, np.arange(len(text) + 1))

    def edited(self, edits: Iterable[Edit]) -> Self:
        """The edits are in order, and do not overlap."""
        texts, origins, done = [], [], 0
        for start, end, text in edits:
            if text != self.text[start:end]:
                texts += [self.text[done:start], text]
                origins += [self.origins[done:start], np.full(len(text), self.origins[start])]
                done = end
        if not texts:
            return self
        return type(self)("".join([*texts, self.text[done:]]), np.concatenate([*origins, self.origins[done:]]))

    def sub(self, pattern: str | re.Pattern[str], replacement: str | Callable[[re.Match[str]], str]) -> Self:
        """As `re.sub`, but a string stands for itself."""
        return self.edited(
            Edit(*found.span(), replacement if isinstance(replacement, str) else replacement(found))
            for found in re.finditer(pattern, self.text)
        )


class Guess(NamedTuple):
    """What a text may have been before it was handled. The chances of one step's guesses add up to at most 1."""

    chance: float
    text: Rewritten
