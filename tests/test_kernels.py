import json
import math

import pytest
import torch
from support import DATA, DEVICES
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hf_ext import kernels
from hf_ext.kernels import NoiseRule, Truncation, reference

VECTORS = json.loads((DATA / "vllm_vectors.json").read_text())
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TRUNCATIONS = [
    Truncation(),
    Truncation(0.7, 50, 0.9),
    Truncation(1.3, 0, 0.8),
    Truncation(1.0, 3, 1.0, 0.2),
    Truncation(0.5, 0, 0.0),
    Truncation(2.0, 10**6, 0.99, 0.01),
]


def streams_for(rows):
    return reference.context_streams(7, torch.arange(rows)[:, None])


def strided_scores(rows, size, dtype):
    return (torch.randn(rows, 2 * size) * 3).to(dtype)[:, ::2]


def random_mask(rows, size):
    mask = torch.randint(-(2**31), 2**31, (rows, size // 32 + 1)).int()
    mask[:, 1::3], mask[:, 2::7] = 0, -1
    mask[:, 0] |= 1
    return mask


def test_uniforms_match_vllm():
    for case in VECTORS["uniforms"]:
        streams = reference.context_streams(case["key"], torch.tensor([case["context"]]))
        assert reference.uniforms(streams, torch.tensor([case["tokens"]]))[0].tolist() == case["u"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", [kernels, reference])
def test_picks_match_vllm(backend, device):
    for case in VECTORS["picks"]:
        logits = (torch.arange(case["vocab_size"]) * 2654435761 + case["salt"] * 40503) % 1009 / 128
        context = torch.tensor([case["context"]], device=device)
        rule = NoiseRule(seed=1, start=0, keys=(case["key"],) * 2, width=context.shape[1])
        ends = torch.tensor([context.shape[1]], device=device)
        streams = backend.noise_streams(context, ends, ends, rule)
        assert backend.keyed_pick(logits[None].to(device), streams).item() == case["token"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("width", "history", "history_start"), [(1, 0, 5), (2, 3, 5), (3, 99, 0), (5, 2**31 - 1, 5)])
def test_noise_streams_match_reference(width, history, history_start, device):
    ids, ends, labels = torch.randint(3, (200, 40)), torch.randint(5, 41, (200,)), torch.arange(200)
    for keys in (None, (2**64 - 1, 12345)):
        rule = NoiseRule(2**63 - 2, 5, keys, 0.3, width, history, history_start)
        streams = kernels.noise_streams(ids.to(device), ends.to(device), labels.to(device), rule)
        assert torch.equal(streams.cpu(), reference.noise_streams(ids, ends, labels, rule))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 7, 33, 4099])
def test_pick_and_mask_match_reference(size, dtype, device):
    scores, mask, streams = strided_scores(12, size, dtype), random_mask(12, size), streams_for(12)
    scores[0], scores[1, ::2], scores[2, ::3] = -math.inf, math.nan, -math.inf
    before = scores.clone()
    picks = kernels.keyed_pick(scores.to(device), streams.to(device))
    assert torch.equal(picks.cpu(), reference.keyed_pick(scores, streams))
    masked, starved = kernels.apply_mask(scores.to(device), mask.to(device))
    expected, expected_starved = reference.apply_mask(scores, mask)
    torch.testing.assert_close(masked.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(starved.cpu(), expected_starved) and starved[0]
    torch.testing.assert_close(scores, before, rtol=0, atol=0, equal_nan=True)


def test_mask_bits_are_little_endian():
    masked, _ = kernels.apply_mask(torch.zeros(1, 40), torch.tensor([[-(2**31) + 2, 4]], dtype=torch.int32))
    assert masked[0].isfinite().nonzero().flatten().tolist() == [1, 31, 34]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # bfloat16 is full of ties
@pytest.mark.parametrize("truncation", TRUNCATIONS)
@pytest.mark.parametrize("masked", [False, True])
def test_sampler_matches_transformers_warpers(truncation, dtype, masked, device):
    scores, streams = strided_scores(100, 1001, dtype), streams_for(100)
    mask = random_mask(100, 1001) if masked else None
    warped = reference.apply_mask(scores.float(), mask)[0] if masked else scores.float()
    kept = reference.truncate(warped, truncation)
    for warper in (
        TemperatureLogitsWarper(truncation.temperature),
        TopKLogitsWarper(truncation.top_k or 1001),
        TopPLogitsWarper(truncation.top_p),
        MinPLogitsWarper(truncation.min_p),
    ):
        warped = warper(None, warped)
    # transformers' sort is not stable, so which of several equal scores top-p keeps is not defined.
    assert torch.equal(kept.sort().values, warped.sort().values)
    expected = reference.keyed_pick(warped if dtype == torch.float32 else kept, streams)
    assert torch.equal(reference.sample(scores, mask, truncation, streams)[0], expected)
    mask = mask.to(device) if masked else None
    tokens, starved = kernels.sample(scores.to(device), mask, truncation, streams.to(device))
    assert torch.equal(tokens.cpu(), expected) and not starved.any()
