"""Attention on CUDA in half precision, by PyTorch's variable-length kernel. It needs no mask and no padding."""

import functools

import numpy as np
import torch

from hf_ext.devices import Index
from hf_ext.engine.passes.batch import Feed
from hf_ext.engine.passes.keys import KeyPiece, Keys, as_selection, count_keys, select

_HALF = (torch.float16, torch.bfloat16)
_HEAD_SIZES = range(8, 257, 8)


def takes_flash(queries: torch.Tensor, values: torch.Tensor) -> bool:
    return (
        queries.is_cuda
        and queries.dtype == values.dtype
        and queries.dtype in _HALF
        and queries.shape[-1] == values.shape[-1]
        and queries.shape[-1] in _HEAD_SIZES
        and _has_flash(queries.device)
        and torch.backends.cuda.flash_sdp_enabled()
    )


@functools.cache
def _has_flash(device: torch.device) -> bool:
    """ROCm's kernel has no sliding window."""
    built = torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


class FlashRows:
    """A row for each feed, whose queries are the last of its keys."""

    def __init__(self, keys: Keys, pieces: dict[Feed, list[KeyPiece]]) -> None:
        self.tokens, self._window = keys.tokens_of(pieces), keys.reach.size
        entries = [np.arange(first, stop) + base for own in pieces.values() for first, stop, base in own]
        self._queries, self._entries = as_selection(self.tokens), as_selection(np.concatenate(entries))
        sizes = [feed.size for feed in pieces], list(map(count_keys, pieces.values()))
        self._bounds = [Index(np.cumsum([0, *each]).astype(np.int32)) for each in sizes]
        self._longest = list(map(max, sizes))

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """The tensors and the result are `(tokens or entries, heads, size)`."""
        return varlen_attention(
            [select(queries, self._queries), select(keys, self._entries), select(values, self._entries)],
            [bounds.on(queries.device) for bounds in self._bounds],
            self._longest,
            self._window,
            scale,
        )


def varlen_attention(
    states: list[torch.Tensor], bounds: list[torch.Tensor], longest: list[int], window: int | None, scale: float | None
) -> torch.Tensor:
    """`torch.nn.attention.varlen` wraps this operator, but only in the newest releases."""
    return torch.ops.aten._flash_attention_forward.default(
        *states,
        *bounds,
        *longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]
