import json
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import DATA, DEVICES
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hf_ext import kernels
from hf_ext.kernels import NoiseRule, Truncation, reference

# On a GPU, the reference must not pass in Triton's place.
pytestmark = pytest.mark.filterwarnings("error:hf_ext's Triton kernel")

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
        assert backend.sample(logits[None].to(device), None, Truncation(), streams)[0].item() == case["token"]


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
    picks, _ = kernels.sample(scores.to(device), None, Truncation(), streams.to(device))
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
    nats = -kept.log_softmax(1).gather(1, expected[:, None])[:, 0]
    for backend in (kernels, reference):
        found = backend.surprisals(scores.to(device), mask, truncation, tokens)
        torch.testing.assert_close(found.cpu(), nats, rtol=0, atol=2e-3)  # a starved row's scores are near -1e4


@pytest.mark.parametrize("rivals", [0, 32])
def test_replayed_races_match_the_reference(rivals):
    from hf_ext.kernels import cpu

    keys, contexts = [0, 5, 2**63, 2**64 - 1], torch.randint(-1, 50_000, (200, 5))
    tokens, shares = torch.randint(200_000, (200, 1 + rivals)), (3 * torch.randn(200, rivals)).softmax(1)
    own, best = cpu.replay_races(np.array(keys, np.uint64), contexts.numpy(), tokens.numpy(), shares.numpy())
    expected = reference.replay_races(keys, contexts, tokens, shares)
    assert own.tolist() == expected[0].tolist() and best == pytest.approx(expected[1].numpy(), rel=1e-12)


def test_reference_pick_follows_the_format():
    scores, streams = torch.randn(25, 50_257), streams_for(25)
    uniforms = reference.uniforms(streams, torch.arange(50_257).expand(25, -1))
    assert torch.equal(reference.keyed_pick(scores, streams), (scores - (-uniforms.log()).log()).argmax(1))


@pytest.mark.slow
def test_importing_loads_no_compiled_kernels():
    code = "import sys, hf_ext.kernels; from hf_ext import generate, stream; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "numba" not in loaded
    assert {name.split(".")[-1] for name in loaded if name.startswith("hf_ext.kernels.")} == {"reference", "settings"}


class OnGpu(torch.Tensor):
    """A CPU tensor that is dispatched as a CUDA one."""

    is_cpu, is_cuda = False, True


KEY = 0x1234_5678_9ABC_DEF0


@pytest.fixture
def break_triton(monkeypatch):
    """Makes Triton's `noise_streams` raise the given error. With None, the import fails."""
    monkeypatch.setattr(kernels, "_triton_failed", False)

    def install(error):
        def fail(*arguments):
            raise error

        monkeypatch.setitem(sys.modules, "hf_ext.kernels.cuda", error and SimpleNamespace(noise_streams=fail))

    return install


def noise_arguments(labels=(0, 1)):
    ids = torch.arange(12).view(2, 6).as_subclass(OnGpu)
    return ids, torch.tensor([6, 5]), torch.tensor(labels), NoiseRule(1, 0, (KEY, KEY))


@pytest.mark.parametrize("error", [None, TypeError(f"cannot launch with {KEY}, {KEY >> 32}, {KEY:x}")])
def test_a_failed_kernel_falls_back_with_one_warning(break_triton, error):
    break_triton(error)
    scores = torch.randn(2, 9).as_subclass(OnGpu)
    with pytest.warns(RuntimeWarning, match="noise_streams failed .*Error.* slower PyTorch") as caught:
        streams = [kernels.noise_streams(*noise_arguments()) for _ in range(2)]
        picks, _ = kernels.sample(scores, None, Truncation(), streams[0])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert not any(character.isdigit() for character in str(caught[0].message))
    assert all(torch.equal(each, reference.noise_streams(*noise_arguments())) for each in streams)
    assert torch.equal(picks, reference.keyed_pick(scores, streams[0]))


def test_the_warning_as_an_error_does_not_carry_the_key(break_triton):
    break_triton(TypeError(KEY))
    with pytest.raises(RuntimeWarning) as caught:
        kernels.noise_streams(*noise_arguments())
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_lack_of_memory_is_raised_every_time(break_triton, error):
    break_triton(error)
    for _ in range(2):
        with pytest.raises(type(error)):
            kernels.noise_streams(*noise_arguments())


def test_bad_input_does_not_turn_triton_off(break_triton):
    break_triton(ValueError())
    with pytest.raises(RuntimeError, match="equal size"):
        kernels.noise_streams(*noise_arguments(labels=(0, 1, 2)))
    assert not kernels._triton_failed


def test_kernels_run_where_no_folder_can_hold_their_cache(monkeypatch):
    from hf_ext.kernels import cpu

    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert cpu._jit(cpu._any_at_least.py_func)(torch.ones(2).numpy(), 1.0)
