"""Multiply a few tokens by a large float32 matrix in whichever way this CPU does fastest.

BLAS libraries repack the whole matrix for a handful of rows, which can take longer than the product. The same product,
transposed or in blocks, may avoid that. Which is best depends on the CPU, so each is timed on real work, a few times
in a process. They differ only in rounding.
Weights packed by oneDNN were no faster, and take a second copy of the model.
"""

import functools
import statistics
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.nn.functional import linear
from transformers import PreTrainedModel

from hf_ext.engine.passes.interception import Wrappers

_CLASSES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 160)  # of tokens. With more, the usual way is the best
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
# Both by the matrix's shape and the class of the number of tokens.
_seconds: dict[tuple[int, ...], list[float]] = defaultdict(list)
_fastest: dict[tuple[int, ...], _Way] = {}


def _multiply(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    case = (*weight.shape, bisect_left(_CLASSES, len(inputs)))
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


def _call(layer: torch.nn.Linear, _: object, inputs: torch.Tensor) -> torch.Tensor:
    weight, bias = layer.weight, layer.bias
    if not 0 < inputs.numel() // weight.shape[1] <= _CLASSES[-1]:
        return linear(inputs, weight, bias)
    result = _multiply(inputs.reshape(-1, weight.shape[1]), weight).view(*inputs.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


def fastest_products(model: PreTrainedModel) -> Wrappers:
    """For the large float32 layers on a CPU that nobody has changed."""
    # Autocast has its own kernels, and timings would make the rounding differ between deterministic runs.
    if torch.is_autocast_enabled("cpu") or torch.are_deterministic_algorithms_enabled():
        return {}
    layers = (module for module in model.modules() if type(module) is torch.nn.Linear)
    return {layer: functools.partial(_call, layer) for layer in layers if _is_plain(layer)}


def _is_plain(layer: torch.nn.Linear) -> bool:
    weight = layer.weight
    is_large = weight.shape[1] >= _LEAST_WIDTH and len(weight) % _BLOCK == 0
    is_usual = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return is_large and is_usual and "forward" not in vars(layer)


def has_hooks(layer: torch.nn.Module) -> bool:
    """Its wrapper would skip them. They may come at any time."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)
