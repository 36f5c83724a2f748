"""Triton code for the noise of the format philox4x32-10-v1. `cuda` launches it."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from hf_ext.kernels import settings

_CONTEXT_DOMAIN = tl.constexpr(settings.CONTEXT_DOMAIN)
_TOKEN_DOMAIN = tl.constexpr(settings.TOKEN_DOMAIN)
_WINDOWS = tl.constexpr(1024)  # earlier contexts compared at a time


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiled once per set of argument types.

    By default Triton compiles again when an integer is 1, or when an integer or address is a multiple
    of 16. That would stall generation as lengths grow, and put facts about keys in the cache on disk.
    """
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@triton.jit
def uniforms(stream: tl.tensor, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The uniforms of `count` tokens from id `first`. Both are multiples of four."""
    counter = (first // 4 + tl.arange(0, count // 4)).to(tl.uint32)
    zero = counter * 0
    a, b, c, d = tl.philox_impl(
        counter,
        zero + tl.load(stream).to(tl.uint32),
        zero + tl.load(stream + 1).to(tl.uint32),
        zero + tl.load(stream + 2).to(tl.uint32),
        tl.load(stream + 3).to(tl.uint32),
        tl.load(stream + 4).to(tl.uint32),
        10,
    )
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    # The float32 just below (m + 1) / 2**24. Every step is exact.
    above = ((words >> 8) + 1).to(tl.float32) * 2.0**-24
    return (above.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def _word(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.uint32)


@triton.jit
def _hash_place(
    label: tl.tensor, position: tl.tensor, third: tl.tensor, width: tl.constexpr, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The state after a context of two or three words. Lane i past the end holds -1 - i."""
    return tl.philox_impl(
        _word(label ^ _CONTEXT_DOMAIN), _word(position ^ width), _word(third), _word(-4), low, high, 10
    )


@triton.jit
def _lane(context: tl.tensor, stride: tl.tensor, width: tl.tensor, offset: tl.tensor, i: tl.constexpr) -> tl.tensor:
    return _word(tl.load(context + (offset + i).to(tl.int64) * stride, mask=offset + i < width, other=-1 - i))


@triton.jit
def _hash_context(
    context: tl.tensor, stride: tl.tensor, width: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, ...]:
    a, b, c, d = _word(_CONTEXT_DOMAIN), _word(width), _word(0), _word(0)
    offset = 0
    while offset < width:
        a ^= _lane(context, stride, width, offset, 0)
        b ^= _lane(context, stride, width, offset, 1)
        c ^= _lane(context, stride, width, offset, 2)
        d ^= _lane(context, stride, width, offset, 3)
        a, b, c, d = tl.philox_impl(a, b, c, d, low ^ _word(offset), high, 10)
        offset += 4
    return a, b, c, d


@triton.jit
def _repeats(row: tl.tensor, stride: tl.tensor, earliest: tl.tensor, latest: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Whether the context at `latest` also begins at an index from `earliest` on."""
    found = 0
    while earliest < latest:
        firsts = earliest + tl.arange(0, _WINDOWS)
        same = firsts < latest
        i = 0
        while i < width:
            same &= tl.load(row + (firsts + i) * stride, mask=same, other=0) == tl.load(row + (latest + i) * stride)
            i += 1
        found |= tl.max(same.to(tl.int32))
        earliest += _WINDOWS
    return found != 0


@kernel
def choose_streams(
    ids: tl.tensor,
    row_stride: tl.int64,
    stride: tl.int64,
    length: tl.int32,
    ends: tl.tensor,
    labels: tl.tensor,
    streams: tl.tensor,
    seed_low: tl.int32,
    seed_high: tl.int32,
    first_low: tl.int32,
    first_high: tl.int32,
    second_low: tl.int32,
    second_high: tl.int32,
    marked: tl.int32,
    coin_limit: tl.int32,
    start: tl.int32,
    width: tl.int32,
    history: tl.int32,
    history_start: tl.int32,
) -> None:
    """One program a row."""
    r = tl.program_id(0).to(tl.int64)
    row, end, label = ids + r * row_stride, tl.load(ends + r), tl.load(labels + r)
    position, latest = end - start, end - width
    low, high = _word(seed_low), _word(seed_high)
    a, b, c, d = _hash_place(label, position, -3, 2, low, high)
    # The host cannot check `ends` without waiting, so the last two tests keep the loads inside the row.
    if (marked != 0) & (position >= width) & (latest >= 0) & (end <= length):  # noqa: SIM102
        if not _repeats(row, stride, tl.maximum(latest - history, history_start), latest, width):
            coin, _, _, _ = _hash_place(label, position, position, 3, low, high)
            second = (coin >> 8).to(tl.int32) < coin_limit
            low = _word(tl.where(second, second_low, first_low))
            high = _word(tl.where(second, second_high, first_high))
            a, b, c, d = _hash_context(row + latest * stride, stride, width, low, high)
    stream = streams + r * 5
    tl.store(stream, a.to(tl.int64))
    tl.store(stream + 1, b.to(tl.int64))
    tl.store(stream + 2, c.to(tl.int64))
    tl.store(stream + 3, (d ^ low).to(tl.int64))
    tl.store(stream + 4, (high ^ _TOKEN_DOMAIN).to(tl.int64))
