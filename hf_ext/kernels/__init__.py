"""The per-token arithmetic. Callers see one function; the device picks its implementation.

`reference` (PyTorch) defines each kernel and serves any device. `cpu` (numba) and `cuda` (Triton) are
imported on first use. No kernel changes its inputs or waits for the device.
"""

import functools
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from hf_ext.kernels import reference
from hf_ext.kernels.settings import LAST_RESORT, NoiseRule, Truncation

__all__ = [
    "LAST_RESORT",
    "NoiseRule",
    "Truncation",
    "apply_mask",
    "noise_streams",
    "sample",
    "surprisals",
]

_triton_failed = False


@functools.cache
def _cpu() -> ModuleType:
    return import_module("hf_ext.kernels.cpu")


def _run(name: str, tensor: torch.Tensor, *arguments: object) -> Any:
    if tensor.is_cpu:
        return getattr(_cpu(), name)(tensor, *arguments)
    if tensor.is_cuda and not _triton_failed:
        return _run_triton(name, tensor, *arguments)
    return getattr(reference, name)(tensor, *arguments)


def _run_triton(name: str, *arguments: object) -> Any:
    global _triton_failed
    try:
        return getattr(import_module("hf_ext.kernels.cuda"), name)(*arguments)
    except Exception as error:
        # Triton reports the driver's lack of memory as a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error):
            raise
        cause = type(error).__name__  # not the message, which may quote a launch's arguments, and so a key
    result = getattr(reference, name)(*arguments)  # bad input raises here too, and Triton stays in use
    if not _triton_failed:
        _triton_failed = True
        warnings.warn(
            f"hf_ext's Triton kernel {name} failed ({cause}), so CUDA tensors now use the slower PyTorch kernels. "
            "Triton needs the version that matches torch, a GPU it supports, a C compiler and Python's headers.",
            RuntimeWarning,
            stacklevel=4,
        )
    return result


def noise_streams(ids: torch.Tensor, ends: torch.Tensor, labels: torch.Tensor, rule: NoiseRule) -> torch.Tensor:
    """Choose the noise for each row's next token: the key's, or throwaway noise where the format skips.

    Row r is `ids[r, :ends[r]]`, prompt included, and `labels[r]` tells it apart from the other rows.
    Returns int64 `(rows, 5)`: three Philox counter words and two key words.
    """
    return _run("noise_streams", ids, ends, labels, rule)


def apply_mask(scores: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Set to -inf each score whose bit is clear in `mask`, int32 `(rows, words)` on the scores' device.

    Also returns which rows were starved: every allowed score was already -inf or NaN. There the mask
    wins, and the allowed tokens get `LAST_RESORT`.
    """
    return _run("apply_mask", scores, mask)


def sample(
    scores: torch.Tensor, mask: torch.Tensor | None, truncation: Truncation, streams: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do `apply_mask`, transformers' temperature, top-k, top-p and min-p, then Gumbel-max, in one go.

    Returns the tokens, as int64 `(rows,)`, and the starved rows. Ties go to the lowest id and NaN counts as -inf.
    Without a mask, starved means that no score was finite, and the token is 0.
    """
    return _run("sample", scores, mask, truncation, streams)


def surprisals(
    scores: torch.Tensor, mask: torch.Tensor | None, truncation: Truncation, tokens: torch.Tensor
) -> torch.Tensor:
    """Return -ln p of each row's token under the distribution that `sample` draws from, as float32 `(rows,)`.

    The tokens are taken to have survived truncation. A row with no finite score gives 0. Few steps need this, so it
    has no Triton version.
    """
    return (_cpu() if scores.is_cpu else reference).surprisals(scores, mask, truncation, tokens)
