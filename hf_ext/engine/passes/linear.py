"""Multiply a few tokens by a large float32 matrix in whichever way this CPU does fastest.

BLAS libraries repack the whole matrix for a handful of rows, which can take longer than the product. The same product,
transposed or in blocks, may avoid that. Which is best depends on the CPU, so each is timed on real work, a few times
in a process. They differ only in rounding.
"""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.nn.functional import linear, pad
from transformers import PreTrainedModel

from hf_ext.engine.passes.interception import Wrappers

_TOKENS = range(2, 97)  # with fewer or more, the usual way is the best
_LEAST_WIDTH = 256
_BLOCK = 32
_LANES = 8
_TRIALS = 3
_WORTH_CHANGING = 0.9  # of the usual way's time


def _transposed(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (weight @ inputs.T).T.contiguous()


def _in_blocks(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.unflatten(0, (-1, _BLOCK)).transpose(1, 2)
    return torch.bmm(inputs.expand(len(blocks), -1, -1), blocks).transpose(0, 1).flatten(1)


def _by_onednn(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """oneDNN repacks only its second operand, so the tokens take that place. It compiles a kernel for each shape."""
    padded = pad(inputs, (0, 0, 0, -len(inputs) % _LANES))
    return torch.ops.mkldnn._linear_pointwise(weight, padded, None, "none", [], "").T[: len(inputs)].contiguous()


_Way = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_WAYS: tuple[_Way, ...] = (linear, _transposed, _in_blocks, *[_by_onednn] * torch.backends.mkldnn.is_available())
# Both by the matrix's shape and the number of tokens: from 2, 3, 5, 9, 13 and so on.
_seconds: dict[tuple[int, ...], list[float]] = defaultdict(list)
_fastest: dict[tuple[int, ...], _Way] = {}


def _multiply(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    case = (*weight.shape, -len(inputs) if len(inputs) < 3 else (len(inputs) - 1) // 4)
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
    if inputs.numel() // weight.shape[1] not in _TOKENS:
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
