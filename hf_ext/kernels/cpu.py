"""numba versions of the kernels. They compile on first use and are cached on disk.

Scores are scanned in blocks with a test that vectorises, and noise is made only for tokens that can win.
numba's cache does not notice edits to other files, so all compiled code stays in this one.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from hf_ext.kernels.settings import (
    CONTEXT_DOMAIN,
    LAST_RESORT,
    MULTIPLIER_A,
    MULTIPLIER_C,
    TOKEN_DOMAIN,
    WEYL_X,
    WEYL_Y,
    WORD,
    NoiseRule,
    Truncation,
)

_Array = Any

_BLOCK = 128
_BUCKETS_PER_NAT = 32  # top-p sorts only the bucket that its cut falls in
_BUCKETS = 40 * _BUCKETS_PER_NAT
_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)
_NONE = np.float32(-np.inf)
_LOWEST = np.finfo(np.float32).min


def _jit(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # no folder for the cache is writable, so each process compiles afresh
        return numba.njit(function, nogil=True, error_model="numpy")


@_jit
def _philox(a: int, b: int, c: int, d: int, x: int, y: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        first = np.int64(np.uint64(a) * np.uint64(MULTIPLIER_A))
        second = np.int64(np.uint64(c) * np.uint64(MULTIPLIER_C))
        a, b = int(second >> 32 & WORD) ^ b ^ x, int(second & WORD)
        c, d = int(first >> 32 & WORD) ^ d ^ y, int(first & WORD)
        x, y = (x + WEYL_X) & WORD, (y + WEYL_Y) & WORD
    return a, b, c, d


@_jit
def _hash_context(low: int, high: int, context: _Array, stream: _Array) -> None:
    width = len(context)
    stream[0], stream[1], stream[2], stream[3] = CONTEXT_DOMAIN, width, 0, 0
    for offset in range(0, width, 4):
        for i in range(4):
            stream[i] ^= context[offset + i] & WORD if offset + i < width else WORD - i
        state = _philox(stream[0], stream[1], stream[2], stream[3], low ^ offset, high)
        stream[0], stream[1], stream[2], stream[3] = state
    stream[3] ^= low
    stream[4] = high ^ TOKEN_DOMAIN


@_jit
def _repeats(row: _Array, end: int, width: int, earliest: int) -> bool:
    for first in range(earliest, end - width):
        same = 0
        while same < width and row[first + same] == row[end - width + same]:
            same += 1
        if same == width:
            return True
    return False


@_jit
def _noise_streams(ids: _Array, ends: _Array, labels: _Array, rule: _Array, streams: _Array) -> None:
    start, marked, coin_limit, width, history, history_start = rule[6:]
    for r in range(len(ids)):
        end = ends[r]
        place = np.array([labels[r], end - start, end - start])
        earliest = max(history_start, end - width - history)
        if not marked or end - start < width or _repeats(ids[r], end, width, earliest):
            _hash_context(rule[0], rule[1], place[:2], streams[r])
        else:
            _hash_context(rule[0], rule[1], place, streams[r])
            key = 4 if streams[r, 0] >> 8 < coin_limit else 2
            _hash_context(rule[key], rule[key + 1], ids[r, end - width : end].copy(), streams[r])


@_jit
def _any_at_least(block: _Array, floor: np.float32) -> bool:
    found = False
    for i in range(len(block)):
        found |= block[i] >= floor
    return found


@_jit
def _collect(row: _Array, floor: np.float32, ids: _Array, values: _Array) -> int:
    """Gather the scores of at least `floor`, in order of id, and return how many there are."""
    count = 0
    for first in range(0, len(row), _BLOCK):
        block = row[first : first + _BLOCK]
        if _any_at_least(block, floor):
            for i in range(len(block)):
                if block[i] >= floor:
                    ids[count], values[count] = first + i, block[i]
                    count += 1
    return count


@_jit
def _race(ids: _Array, values: _Array, stream: _Array) -> int:
    """Gumbel-max over candidates in order of id."""
    top = values.max() if len(values) else _NONE
    best, winner = _NONE, 0
    slowest = np.inf  # -ln u >= 1 - u, so a token whose 1 - u exceeds this cannot win
    block, words = -1, (0, 0, 0, 0)
    for i in range(len(ids)):
        token = np.int64(ids[i])
        if values[i] + np.float32(17) < best or values[i] == _NONE:  # the noise never reaches 17
            continue
        if token >> 2 != block:
            block = int(token >> 2)
            words = _philox(block, stream[0], stream[1], stream[2], stream[3], stream[4])
        uniform = np.float32(((words[token & 3] >> 8) + 1) / (2**24 + 1))
        if 1 - uniform > slowest:
            continue
        score = values[i] - np.log(-np.log(uniform))
        if score > best:
            best, winner = score, int(token)
            slowest = np.exp(np.float64(top) - best + 0.01 + abs(best) * 1e-6)
    return winner


@_jit
def _kth_largest(row: _Array, k: int) -> np.float32:
    heap = np.full(k, _LOWEST, np.float32)
    for first in range(0, len(row), _BLOCK):
        block = row[first : first + _BLOCK]
        if not _any_at_least(block, heap[0]):
            continue
        for value in block:
            if value > heap[0]:
                at = 0
                while 2 * at + 1 < k:
                    child = 2 * at + 1
                    if child + 1 < k and heap[child + 1] < heap[child]:
                        child += 1
                    if heap[child] >= value:
                        break
                    heap[at], at = heap[child], child
                heap[at] = value
    return heap[0]


@_jit
def _cut_tail(values: _Array, top_p: float, min_p: float) -> None:
    """Set to -inf what top-p and min-p drop."""
    below_top = values.max() - values
    weights = np.exp(-below_top)
    if top_p < 1:
        buckets = np.empty(len(values), np.int32)
        mass = np.zeros(_BUCKETS)
        for i in range(len(values)):
            depth = below_top[i] * _BUCKETS_PER_NAT
            buckets[i] = int(depth) if depth < _BUCKETS - 1 else _BUCKETS - 1
            mass[buckets[i]] += weights[i]
        spare, edge = (1 - top_p) * mass.sum(), _BUCKETS - 1
        while edge > 0 and mass[edge] <= spare:
            spare -= mass[edge]
            edge -= 1
        members = np.flatnonzero(buckets == edge)
        for i in members[np.argsort(values[members], kind="mergesort")][:-1]:
            spare -= weights[i]
            if spare < 0:
                break
            values[i] = _NONE
        values[buckets > edge] = _NONE
    if min_p > 0:
        values[weights < min_p] = _NONE


@_jit
def _mask_row(row: _Array, mask: _Array, out: _Array) -> bool:
    whole = len(row) // 32
    source, target = row[: 32 * whole].reshape(whole, 32), out[: 32 * whole].reshape(whole, 32)
    for w in range(whole):
        word = np.uint32(mask[w])
        if word == 0:
            for i in range(32):
                target[w, i] = _NONE
        else:
            for i in range(32):
                value = source[w, i]
                target[w, i] = value if np.uint32(word & _BITS[i]) else _NONE
    for i in range(32 * whole, len(row)):
        out[i] = row[i] if mask[whole] >> (i & 31) & 1 else _NONE
    alive = False
    for w in range((len(row) + 31) // 32):
        if mask[w] and _any_at_least(out[32 * w : 32 * w + 32], _LOWEST):
            alive = True
            break
    if not alive:
        for i in range(len(row)):
            if mask[i >> 5] >> (i & 31) & 1:
                out[i] = LAST_RESORT
    return not alive


@_jit
def _apply_mask(scores: _Array, mask: _Array, out: _Array, starved: _Array) -> None:
    for r in range(len(scores)):
        starved[r] = _mask_row(scores[r], mask[r], out[r])


@_jit
def _truncate(row: _Array, settings: Any, ids: _Array, values: _Array) -> int:
    """Gather the candidates and their scores after temperature, and return how many. Those cut off have -inf."""
    temperature, top_k, top_p, min_p = settings
    count = _collect(row, _kth_largest(row, top_k) if 0 < top_k < len(row) else _LOWEST, ids, values)
    kept = values[:count]
    kept /= np.float32(temperature)
    if count and (top_p < 1 or min_p > 0):
        _cut_tail(kept, top_p, min_p)
    return count


@_jit
def _sample_rows(scores: _Array, mask: _Array, settings: Any, streams: _Array, tokens: _Array, starved: _Array) -> None:
    size = scores.shape[1]
    masked, ids, values = np.empty(size, np.float32), np.empty(size, np.int32), np.empty(size, np.float32)
    for r in range(len(scores)):
        row = scores[r]
        if len(mask):
            starved[r] = _mask_row(row, mask[r], masked)
            row = masked
        count = _truncate(row, settings, ids, values)
        starved[r] |= count == 0
        tokens[r] = _race(ids[:count], values[:count], streams[r])


@_jit
def _surprisals(scores: _Array, mask: _Array, settings: Any, tokens: _Array, out: _Array) -> None:
    size = scores.shape[1]
    masked, ids, values = np.empty(size, np.float32), np.empty(size, np.int32), np.empty(size, np.float32)
    for r in range(len(scores)):
        row = scores[r]
        if len(mask):
            _mask_row(row, mask[r], masked)
            row = masked
        kept = values[: _truncate(row, settings, ids, values)]
        if len(kept):
            top, total = kept.max(), 0.0
            for value in kept:
                total += np.exp(value - top)
            surprisal = np.log(total) + (top - row[tokens[r]] / np.float32(settings[0]))
            out[r] = surprisal if surprisal > 0 else 0  # also where it is NaN


def _array(tensor: torch.Tensor, dtype: torch.dtype) -> _Array:
    if tensor.dtype is not dtype or tensor.requires_grad:
        tensor = tensor.detach().to(dtype)
    return np.ascontiguousarray(tensor.numpy())


def noise_streams(ids: torch.Tensor, ends: torch.Tensor, labels: torch.Tensor, rule: NoiseRule) -> torch.Tensor:
    words = [word for key in (rule.seed, *(rule.keys or (0, 0))) for word in (key & WORD, key >> 32)]
    words += [rule.start, bool(rule.keys), rule.coin_limit, rule.width, rule.history, rule.history_start]
    streams = np.empty((len(ids), 5), np.int64)
    ids, ends, labels = (_array(tensor, torch.int64) for tensor in (ids, ends, labels))
    _noise_streams(ids, ends, labels, np.array(words, np.int64), streams)
    return torch.from_numpy(streams)


def apply_mask(scores: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    out, starved = np.empty(scores.shape, np.float32), np.empty(len(scores), bool)
    _apply_mask(_array(scores, torch.float32), _array(mask, torch.int32), out, starved)
    masked = torch.from_numpy(out)
    return masked if scores.dtype is masked.dtype else masked.to(scores.dtype), torch.from_numpy(starved)


def sample(
    scores: torch.Tensor, mask: torch.Tensor | None, truncation: Truncation, streams: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, starved = np.empty(len(scores), np.int64), np.zeros(len(scores), bool)
    _sample_rows(*_distribution(scores, mask, truncation), _array(streams, torch.int64), tokens, starved)
    return torch.from_numpy(tokens), torch.from_numpy(starved)


def surprisals(
    scores: torch.Tensor, mask: torch.Tensor | None, truncation: Truncation, tokens: torch.Tensor
) -> torch.Tensor:
    out = np.zeros(len(scores), np.float32)
    _surprisals(*_distribution(scores, mask, truncation), _array(tokens, torch.int64), out)
    return torch.from_numpy(out)


def _distribution(scores: torch.Tensor, mask: torch.Tensor | None, truncation: Truncation) -> tuple[Any, Any, Any]:
    words = np.empty((0, 0), np.int32) if mask is None else _array(mask, torch.int32)
    settings = float(truncation.temperature), truncation.top_k, float(truncation.top_p), float(truncation.min_p)
    return _array(scores, torch.float32), words, settings


@_jit
def _uniform(stream: _Array, token: int) -> float:
    a, b, c, d = _philox(token >> 2, stream[0], stream[1], stream[2], stream[3], stream[4])
    word = (d if token & 1 else c) if token & 2 else (b if token & 1 else a)
    return float(np.float64(np.float32(((word >> 8) + 1) / (2**24 + 1))))


@_jit
def _replay_races(keys: _Array, contexts: _Array, tokens: _Array, shares: _Array, own: _Array, best: _Array) -> None:
    stream = np.empty(5, np.int64)
    for k in range(len(keys)):
        for r in range(len(tokens)):
            _hash_context(keys[k] & WORD, keys[k] >> 32 & WORD, contexts[r], stream)
            own[k, r], fastest = _uniform(stream, tokens[r, 0]), 0.0
            for i in range(shares.shape[1]):
                uniform = _uniform(stream, tokens[r, i + 1])
                if shares[r, i] > fastest * (1 - uniform):  # -ln u >= 1 - u, which spares most logarithms
                    fastest = max(fastest, shares[r, i] / -np.log(uniform))
            best[k, r] = fastest


def replay_races(keys: _Array, contexts: _Array, tokens: _Array, shares: _Array) -> tuple[_Array, _Array]:
    """For detection: the reference's `replay_races`, on arrays. The keys are uint64."""
    own, best = np.empty((2, len(keys), len(tokens)))
    arrays = keys.view(np.int64), contexts, tokens, shares
    _replay_races(*map(np.ascontiguousarray, arrays), own, best)
    return own, best
