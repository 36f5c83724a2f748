"""Trace a text to one watermark among many."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from transformers import PreTrainedModel

from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of
from hf_ext.watermark.detection import THRESHOLD, Detection, detect, locate
from hf_ext.watermark.key_groups import Label, group_keys
from hf_ext.watermark.mark import GumbelWatermark, scheme_of
from hf_ext.watermark.reading import JudgedPrompt, TextOrIds
from hf_ext.watermark.spans import Span


class KeyRing:
    """Detects many watermarks at once, and says which one a text has. It is immutable.

    Its p-values are for the whole ring, so more keys raise no more false alarms, but need a little more text.
    Telling users apart by their keys is as in Fernandez et al., "Three bricks to consolidate watermarks for large
    language models" (2023).

    Args:
        marks: Each watermark under its label, a string or an integer. Their settings may differ, and their keys must.

    Example:
        >>> from hf_ext import GumbelWatermark, KeyRing, generate
        >>> mark = GumbelWatermark(8_675_309)  # keep a real key in a file: key_file=
        >>> ring = KeyRing({name: mark.derive(name) for name in ("acme", "globex")})
        >>> [story] = generate(model, tokenizer, "Once upon a time", watermark=mark.derive("acme"), max_new_tokens=40)
        >>> ring.detect(story.content, tokenizer).label
        'acme'
    """

    __slots__ = ("_groups", "_marks")

    def __init__(self, marks: Mapping[Any, GumbelWatermark]) -> None:
        if not isinstance(marks, Mapping):
            raise TypeError(f"Expected a dict from labels to watermarks, got {type(marks).__name__}.")
        if not marks:
            raise ValueError("A KeyRing needs at least one watermark.")
        self._marks = {_checked(label): mark for label, mark in marks.items()}
        owners: dict[int, Label] = {}
        for label, mark in self._marks.items():
            key = scheme_of(mark).key
            if owners.setdefault(key, label) != label:
                raise ValueError(
                    f"{owners[key]!r} and {label!r} have the same key, so their texts cannot be told apart. "
                    "Leave one out."
                )
        self._groups = group_keys({label: scheme_of(mark) for label, mark in self._marks.items()})

    def detect(
        self,
        text_or_ids: TextOrIds,
        tokenizer: TokenizerOrProcessor | None = None,
        *,
        model: PreTrainedModel | None = None,
        prompt: JudgedPrompt | None = None,
        p_value_threshold: float = THRESHOLD,
    ) -> Detection:
        """As `GumbelWatermark.detect`. The result is that of the best key, with its `label` if the mark is found."""
        return detect(self._groups, text_or_ids, tokenizer_of(tokenizer), model, prompt, p_value_threshold)

    def locate(
        self,
        text_or_ids: TextOrIds,
        tokenizer: TokenizerOrProcessor | None = None,
        *,
        model: PreTrainedModel | None = None,
        p_value_threshold: float = THRESHOLD,
    ) -> list[Span]:
        """As `GumbelWatermark.locate`. Each span has its own `label`."""
        return locate(self._groups, text_or_ids, tokenizer_of(tokenizer), model, p_value_threshold)

    def __len__(self) -> int:
        return len(self._marks)

    def __repr__(self) -> str:
        return f"KeyRing(<secret keys: {len(self):,}>)"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return KeyRing, (self._marks,)  # a watermark pickles without its key, or refuses


def _checked(label: object) -> Label:
    if isinstance(label, np.integer | np.str_):  # as from a table's column
        label = label.item()
    if isinstance(label, bool) or not isinstance(label, Label):
        raise TypeError(f"A label must be a string or an integer, got {type(label).__name__}.")
    return label
