"""Launches the Triton versions of the kernels. Nothing here reads a tensor's values or copies to the device.

Settings and keys travel as launch arguments.
"""

import math
from typing import Any

import torch

from hf_ext.kernels import triton_noise, triton_scores
from hf_ext.kernels.settings import WORD, NoiseRule, Truncation
from hf_ext.kernels.triton_scores import BINS, BLOCK, LEVELS, MAX_SIZE, SHARDS

_Pair = tuple[torch.Tensor, torch.Tensor]


def _launch(kernel: Any, grid: tuple[int, ...], tensor: torch.Tensor, *arguments: object) -> None:
    # Triton launches on the current device, whatever its arguments. Unfused arithmetic rounds as the reference's does.
    with torch.cuda.device_of(tensor):
        kernel[grid](tensor, *arguments, enable_fp_fusion=False)


def _dense(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, beside: torch.Tensor) -> torch.Tensor:
    """Kernels check no bounds, so a tensor of the wrong shape must not reach one."""
    if tensor.shape != shape or tensor.device != beside.device:
        raise ValueError(f"Expected shape {shape} on {beside.device}, got {tuple(tensor.shape)} on {tensor.device}.")
    return tensor.to(dtype).contiguous()


def _grid(scores: torch.Tensor) -> tuple[int, int]:
    rows, size = scores.shape
    if not 0 < size <= MAX_SIZE:
        raise ValueError(f"The Triton kernels take from 1 to {MAX_SIZE} scores a row, got {size}.")
    return rows, -(-size // BLOCK.value)


def _signed_words(key: int) -> list[int]:
    """Triton's interpreter types an integer by its value, so each half is passed within int32's range."""
    return [((half & WORD) ^ 2**31) - 2**31 for half in (key, key >> 32)]


def noise_streams(ids: torch.Tensor, ends: torch.Tensor, labels: torch.Tensor, rule: NoiseRule) -> torch.Tensor:
    rows, length = ids.shape
    ends, labels = (_dense(tensor, (rows,), torch.int64, ids) for tensor in (ends, labels))
    ids = ids.long()
    streams = ids.new_empty((rows, 5))
    words = [word for key in (rule.seed, *(rule.keys or (0, 0))) for word in _signed_words(key)]
    marked = int(rule.keys is not None and rule.width <= length)
    window = min(rule.width, length), min(rule.history, length), max(rule.history_start, 0)
    settings = *words, marked, rule.coin_limit, rule.start, *window
    _launch(triton_noise.choose_streams, (rows,), ids, *ids.stride(), length, ends, labels, streams, *settings)
    return streams


def _masked(
    scores: torch.Tensor, mask: torch.Tensor | None, temperature: float | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A dense, masked copy of the scores, its rows' highest scores, and the starved rows."""
    grid, (rows, size), words = _grid(scores), scores.shape, 0
    if mask is not None:
        words = max(mask.shape[1], -(-size // 32))
        mask = _dense(mask, (rows, words), torch.int32, scores)
    out, starved = scores.new_empty((rows, size), dtype=dtype), scores.new_empty(rows, dtype=torch.bool)
    peaks = scores.new_empty(grid, dtype=torch.float64 if dtype == torch.float64 else torch.float32)
    tops = peaks.new_empty(rows)
    _launch(triton_scores.mask_scores, grid, scores, *scores.stride(), size, mask, words, temperature, out, peaks)
    _launch(triton_scores.rescue, grid, out, size, mask, words, temperature, peaks, tops, starved)
    return out, tops, starved


def _pick(scores: torch.Tensor, streams: torch.Tensor, truncation: Truncation, tops: torch.Tensor | None) -> _Pair:
    """The tokens, and the rows that had none. With `tops`, the scores are `_masked`'s and are truncated."""
    grid, (rows, size) = _grid(scores), scores.shape
    streams = _dense(streams, (rows, 5), torch.int64, scores)
    bids, tokens, empty = streams.new_empty(grid), streams.new_empty(rows), streams.new_empty(rows, dtype=torch.bool)
    floors = tables = None
    tail, min_p = float(1 - truncation.top_p), float(truncation.min_p)
    if tops is not None:
        if 0 < truncation.top_k < size:
            floors = scores.topk(truncation.top_k, sorted=False).values.amin(1)
        else:
            floors = torch.full_like(tops, -math.inf)
        if tail > 0:
            tables = streams.new_zeros((rows, LEVELS.value, SHARDS.value, BINS.value))
            for level in range(LEVELS.value):
                _launch(triton_scores.weigh, grid, scores, size, tops, floors, tables, tail, level)
    _launch(triton_scores.race, grid, scores, *scores.stride(), size, streams, bids, tops, floors, tables, tail, min_p)
    _launch(triton_scores.declare, (rows,), bids, grid[1], tokens, empty)
    return tokens, empty


def apply_mask(scores: torch.Tensor, mask: torch.Tensor) -> _Pair:
    out, _, starved = _masked(scores, mask, None, scores.dtype)
    return out, starved


def sample(scores: torch.Tensor, mask: torch.Tensor | None, truncation: Truncation, streams: torch.Tensor) -> _Pair:
    if mask is None and truncation == Truncation():
        return _pick(scores, streams, truncation, None)
    scores, tops, starved = _masked(scores, mask, float(truncation.temperature), torch.float32)
    return _pick(scores, streams, truncation, tops)[0], starved
