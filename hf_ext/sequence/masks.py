"""Take masks from the host, where sequences fill them, to the scores' device."""

import math
import warnings
from itertools import compress

import numpy as np
import torch

from hf_ext.devices import send
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.state import EosMasks, get_bit
from hf_ext.kernels import apply_mask
from hf_ext.sequence.numbers import NumberPart, end_numbers, ends_none, number_endings
from hf_ext.sequence.sequence import Sequence

Mask = np.ndarray | None  # None allows every token


def stack(masks: list[Mask], width: int) -> np.ndarray:
    """One row of int32 words for each mask, for scores of this width. It may be a view, so do not change it."""
    words = (width + 31) // 32
    if len(masks) == 1 and masks[0] is not None and len(masks[0]) >= words:
        return masks[0][None, :words]
    stacked = np.zeros((len(masks), words), np.int32)
    for row, mask in zip(stacked, masks, strict=True):
        row[: None if mask is None else len(mask)] = -1 if mask is None else mask[: len(row)]
    return stacked


def send_masks(scores: torch.Tensor, masks: list[Mask], parts: list[NumberPart], ends: EosMasks | None) -> torch.Tensor:
    """The masks for these scores, on their device."""
    stacked = stack(masks, scores.shape[1])
    sent, endings = send(stacked, scores.device), number_endings(stacked, parts, ends)
    if endings is None or ends_none(scores, endings):
        return sent
    return end_numbers(scores, sent, send(endings, scores.device))


def argmax(scores: torch.Tensor) -> torch.Tensor:
    """That of each row. On a CPU, numpy's is faster."""
    return torch.from_numpy(scores.detach().float().numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def may_end(mask: Mask, ends: EosMasks) -> bool:
    """Whether a grammar's mask allows the call's EOS in place of others that the model may prefer."""
    return mask is not None and bool(ends.other_eos) and get_bit(mask, ends.eos[0])


def share_eos(scores: torch.Tensor, rows: torch.Tensor, ends: EosMasks) -> torch.Tensor:
    """In the flagged `rows`, give the call's EOS the probability of the EOS ids that would not end the output."""
    eos = scores[:, ends.eos[0]]
    total = torch.stack([eos, *(scores[:, token] for token in ends.other_eos)]).logsumexp(0)
    scores = scores.clone()
    scores[:, ends.eos[0]] = torch.where(rows & (eos > -math.inf), total, eos)  # min_new_tokens still holds
    return scores


def warn_starved() -> None:
    warnings.warn(
        "Another setting (such as min_new_tokens, forced_eos_token_id or no_repeat_ngram_size) banned "
        "every token that the grammar allows. The grammar took precedence.",
        stacklevel=3,
    )


class Masker:
    """Masks the scores of one `model.generate` call. With `strict`, a forbidden token but `pad_id` is an error."""

    def __init__(self, pad_id: int | None, strict: bool) -> None:
        self._pad_id, self._strict = pad_id, strict
        self._warned = False

    def apply(self, scores: torch.Tensor, sequences: list[Sequence], masks: list[Mask], ends: EosMasks) -> torch.Tensor:
        for sequence in sequences:
            if self._strict and sequence.forbidden not in (None, self._pad_id):
                raise GrammarError(
                    f"Token {sequence.forbidden} was emitted although the grammar forbids it. If a later logits "
                    "processor bans all that the grammar allows, put the GrammarLogitsProcessor after it."
                )
        if all(mask is None for mask in masks):
            return scores
        bound = [sequence.bound for sequence in sequences]
        if any(ending := [flag and may_end(mask, ends) for flag, mask in zip(bound, masks, strict=True)]):
            scores = share_eos(scores, send(np.array(ending), scores.device), ends)
        if any(sequence.watches for sequence in sequences):
            for sequence, token, mask in zip(sequences, argmax(scores).tolist(), masks, strict=True):
                if mask is not None:
                    sequence.note_likeliest(token, mask)
        scores, starved = apply_mask(scores, send_masks(scores, masks, [item.number_part for item in sequences], ends))
        # Reading the step's tokens has already made the host wait for the forward pass, so this costs little more.
        if self._strict and not self._warned and any(bound) and any(compress(starved.tolist(), bound)):
            self._warned = True
            warn_starved()
        return scores
