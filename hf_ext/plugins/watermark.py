"""The watermark as a logits processor."""

import copy
from typing import Any, Self

import torch
from transformers import LogitsProcessor

from hf_ext.plugins.paged import RefusesPaging
from hf_ext.watermark.mark import GumbelWatermark, scheme_of
from hf_ext.watermark.picker import Picker, join


class GumbelLogitsProcessor(RefusesPaging, LogitsProcessor):
    """Watermarks a call through `logits_processor=`, with the same tokens as `watermarking_config=mark`.

    transformers runs a user's processors before temperature and truncation, but the pick must come last.
    So inside `generate()` this passes the scores on and puts the pick at the end of the call's own list.
    In your own loop, give `prompt_length` and the final scores; the result is one-hot.

    Example:
        >>> from hf_ext import GumbelLogitsProcessor, GumbelWatermark
        >>> mark = GumbelWatermark(8_675_309)  # keep a real key in a file: key_file=
        >>> inputs = tokenizer("Once upon a time", return_tensors="pt")
        >>> marking = GumbelLogitsProcessor(mark)
        >>> output = model.generate(**inputs, logits_processor=[marking], do_sample=True, max_new_tokens=40)
        >>> mark.detect(output[0], tokenizer).is_watermarked
        True
    """

    def __init__(self, mark: GumbelWatermark, *, prompt_length: int | None = None) -> None:
        super().__init__()
        self._mark, self._picker = mark, Picker(scheme_of(mark), prompt_length)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found = self._picker.finder.find(input_ids)
        if found.call.own_loop:
            return self._picker(input_ids, scores)
        self._picker.marking(found.call)  # draws the seed before any draft is sampled
        join(self._picker, found)
        return scores

    def __getstate__(self) -> dict[str, Any]:
        """The picker holds the key, so it is left out. The watermark pickles without its key, or refuses."""
        return vars(self) | {"_picker": None, "_prompt_length": self._picker.finder.prompt_length}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self.__dict__.update(state)
        self._picker = Picker(scheme_of(self._mark), self.__dict__.pop("_prompt_length"))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Unlike a pickle, a copy can carry on with a user's own loop."""
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin


def picker_of(processor: GumbelLogitsProcessor) -> Picker:
    return processor._picker
