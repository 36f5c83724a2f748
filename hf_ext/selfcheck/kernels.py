"""Each kernel on a device, against its PyTorch reference on the host."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from hf_ext import kernels
from hf_ext.engine.passes.flash import varlen_attention
from hf_ext.kernels import NoiseRule, Truncation, reference

_ROWS, _WIDTH = 6, 50_257  # an odd width, which ends inside a word of the mask
_RULES = [NoiseRule(1, 3), NoiseRule(2, 3, keys=(11, 13), alpha=0.5, width=4, history=64, history_start=3)]
_TRUNCATIONS = [Truncation(), Truncation(0.7, 50, 0.9), Truncation(1.3, top_p=0.8), Truncation(min_p=0.1)]


def _random() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _scores_and_mask() -> tuple[torch.Tensor, torch.Tensor]:
    mask = torch.randint(-(2**31), 2**31, (_ROWS, (_WIDTH + 31) // 32), generator=_random(), dtype=torch.int32)
    return 3 * torch.randn(_ROWS, _WIDTH, generator=_random()), mask


def _noise_inputs() -> list[torch.Tensor]:
    return [torch.randint(3, (_ROWS, 40), generator=_random()), torch.arange(_ROWS) * 7 + 3, torch.arange(_ROWS)]


def noise(device: torch.device) -> str | None:
    for rule in _RULES:
        ids, ends, labels = _noise_inputs()
        found = kernels.noise_streams(ids.to(device), ends.to(device), labels.to(device), rule)
        if not found.cpu().equal(reference.noise_streams(ids, ends, labels, rule)):
            return "its streams differ"
    return None


def masks(device: torch.device) -> str | None:
    scores, mask = _scores_and_mask()
    for dtype in (torch.float32, torch.bfloat16):
        found = kernels.apply_mask(scores.to(device, dtype), mask.to(device))[0]
        if not found.cpu().equal(reference.apply_mask(scores.to(dtype), mask)[0]):
            return f"its scores differ in {dtype}"
    return None


def sampling(device: torch.device) -> str | None:
    (scores, mask), (ids, ends, labels) = _scores_and_mask(), _noise_inputs()
    streams = reference.noise_streams(ids, ends, labels, _RULES[1])
    for truncation, own in itertools.product(_TRUNCATIONS, (mask, None)):
        found = kernels.sample(
            scores.to(device), None if own is None else own.to(device), truncation, streams.to(device)
        )
        if not found[0].cpu().equal(reference.sample(scores, own, truncation, streams)[0]):
            return f"its tokens differ under {truncation}"
    return None


def flash_attention(device: torch.device) -> str | None:
    """The kernel has a path of its own for one query in every row."""
    return _flash_error(device, ([1, 5, 70], [300, 9, 70])) or _flash_error(device, ([1, 1, 1], [300, 9, 70]))


def _flash_error(device: torch.device, sizes: tuple[list[int], list[int]]) -> str | None:
    """`sizes` has each row's number of queries, and of keys."""
    states = [
        torch.randn(sum(own), heads, 64, generator=_random()).bfloat16()
        for own, heads in zip([*sizes, sizes[1]], (6, 2, 2), strict=True)
    ]
    bounds = [torch.tensor([0, *itertools.accumulate(own)], dtype=torch.int32, device=device) for own in sizes]
    for window in (None, 7):
        found = varlen_attention([each.to(device) for each in states], bounds, list(map(max, sizes)), window, None)
        rows = zip(states[0].split(sizes[0]), states[1].split(sizes[1]), states[2].split(sizes[1]), strict=True)
        expected = torch.cat([_attend(*(each.float().transpose(0, 1) for each in row), window=window) for row in rows])
        if (error := (found.float().cpu() - expected).abs().max()) > 0.05:
            return f"it is off by {error:.2f} with the window {window}"
    return None


def _attend(*states: torch.Tensor, window: int | None) -> torch.Tensor:
    query, key, value = states
    distances = torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - torch.arange(key.shape[1])
    visible = (distances >= 0) & (distances < (window or key.shape[1]))
    return scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(0, 1)
