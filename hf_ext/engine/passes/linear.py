"""Multiply a few tokens by a large float32 matrix in whichever way this CPU does fastest.

BLAS libraries repack the whole matrix for a handful of rows, which can take longer than the product. The same product,
transposed or in blocks, may avoid that. Which is best depends on the CPU, so each is timed on real work, a few times
in a process. They differ only in rounding.
"""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_TOKENS = range(4, 49)  # with fewer or more, the usual way is the best
_LEAST_WIDTH = 256
_BLOCK = 32
_TRIALS = 3
_WORTH_CHANGING = 0.9  # of the usual way's time


def _transposed(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (weight @ inputs.T).T.contiguous()


def _in_blocks(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.unflatten(0, (-1, _BLOCK)).transpose(1, 2)
    return torch.bmm(inputs.expand(len(blocks), -1, -1), blocks).transpose(0, 1).flatten(1)


_Way = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_WAYS: tuple[_Way, ...] = (linear, _transposed, _in_blocks)
# Both by the matrix's shape and the number of tokens, in fours.
_seconds: dict[tuple[int, ...], list[float]] = defaultdict(list)
_fastest: dict[tuple[int, ...], _Way] = {}


def _multiply(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    case = (*weight.shape, len(inputs) // 4)
    if case in _fastest:
        return _fastest[case](inputs, weight)
    seconds, start = _seconds[case], time.perf_counter()
    result = _WAYS[len(seconds) % len(_WAYS)](inputs, weight)
    seconds.append(time.perf_counter() - start)
    if len(seconds) >= _TRIALS * len(_WAYS):
        times = [statistics.median(seconds[i :: len(_WAYS)]) for i in range(len(_WAYS))]
        times[0] *= _WORTH_CHANGING
        _fastest[case] = _WAYS[times.index(min(times))]
    return result


class _FastestProducts(TorchFunctionMode):
    """torch keeps modes for each thread, so no other caller of the model sees this."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and type(args[1]) is torch.nn.Parameter:
            inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            fits = weight.dtype == inputs.dtype == torch.float32 and weight.is_cpu and len(weight) % _BLOCK == 0
            if fits and inputs.numel() // weight.shape[1] in _TOKENS:
                result = _multiply(inputs.reshape(-1, weight.shape[1]), weight).view(*inputs.shape[:-1], -1)
                return result if bias is None else result.add_(bias)
        return func(*args, **(kwargs or {}))


def fastest_products(model: PreTrainedModel, tokens: int) -> contextlib.AbstractContextManager[object]:
    """The context for a pass of so many tokens on a CPU."""
    weight = model.get_input_embeddings().weight
    applies = tokens in _TOKENS and weight.is_cpu and weight.dtype == torch.float32 and weight.shape[1] >= _LEAST_WIDTH
    # Autocast has its own kernels, and timings would make the rounding differ between deterministic runs.
    plain = torch.is_autocast_enabled("cpu") or torch.are_deterministic_algorithms_enabled()
    return _FastestProducts() if applies and not plain else contextlib.nullcontext()
