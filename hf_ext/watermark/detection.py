"""Detect the watermark from token ids alone."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hf_ext.kernels.reference import context_streams, uniforms
from hf_ext.watermark.null_law import log_p_value
from hf_ext.watermark.scheme import Scheme

_ENOUGH_TOKENS = 25


@dataclass(frozen=True)
class Detection:
    """The evidence for a watermark in one text.

    Attributes:
        score: The sum of `token_scores`.
        p_value: The chance that text written without the key scores this high.
        log10_p_value: Its logarithm, which stays exact where `p_value` underflows to 0.
        num_scored_tokens: Tokens with a context not seen earlier in the text.
        is_watermarked: Whether `p_value` is within the threshold.
        too_short: No mark was found, but there was too little text to expect one.
        token_scores: Each token's evidence; 0 for a token that was not scored.
    """

    score: float
    p_value: float
    log10_p_value: float
    num_scored_tokens: int
    is_watermarked: bool
    too_short: bool
    token_scores: tuple[float, ...] = field(repr=False)


def _read_ids(text_or_ids: Any, tokenizer: Any) -> np.ndarray:
    if isinstance(text_or_ids, str):
        if tokenizer is None:
            raise ValueError("Detecting in text needs the tokenizer: mark.detect(text, tokenizer).")
        text_or_ids = tokenizer(text_or_ids, add_special_tokens=False, verbose=False).input_ids
    ids = np.asarray(text_or_ids.cpu() if isinstance(text_or_ids, torch.Tensor) else text_or_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError("Expected one text or one sequence of token ids. For a batch, detect each row.")
    if tokenizer is not None:
        real = np.flatnonzero((ids != tokenizer.pad_token_id) & (ids != tokenizer.eos_token_id))
        ids = ids[real[0] : real[-1] + 1] if real.size else ids[:0]
    return ids.astype(np.int64)


def detect(scheme: Scheme, text_or_ids: Any, tokenizer: Any, threshold: float) -> Detection:
    if not 0 < threshold < 1:
        raise ValueError(f"p_value_threshold must be strictly between 0 and 1, got {threshold}.")
    ids = _read_ids(text_or_ids, tokenizer)
    width = scheme.context_width
    contexts = np.lib.stride_tricks.sliding_window_view(np.pad(ids, (width, 0), constant_values=-1), width)[:-1]
    kept = np.unique(contexts, axis=0, return_index=True)[1]
    scores = np.zeros(len(ids))
    for key, weight in scheme.weighted_keys:
        u = uniforms(context_streams(key, torch.from_numpy(contexts[kept])), torch.from_numpy(ids[kept, None]))
        scores[kept] -= weight * np.log1p(-u[:, 0].double().numpy())
    score = float(scores.sum())
    log_p = log_p_value(score, len(kept), [weight for _, weight in scheme.weighted_keys])
    found = math.exp(log_p) <= threshold
    return Detection(
        score=score,
        p_value=math.exp(log_p),
        log10_p_value=log_p / math.log(10),
        num_scored_tokens=len(kept),
        is_watermarked=found,
        too_short=not found and len(kept) < _ENOUGH_TOKENS,
        token_scores=tuple(scores.tolist()),
    )
