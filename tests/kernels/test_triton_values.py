"""The Triton kernels' results: in Triton's interpreter, and on a GPU where there is one.

Triton chooses to interpret when it is first imported, so the interpreter runs in a worker process.
The worker imports this file, which therefore leaves out `support` and transformers.
"""

import json
import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton has wheels for Linux only", allow_module_level=True)

import triton.language as tl

from hf_ext.kernels import NoiseRule, Truncation, cuda, reference, triton_noise, triton_scores

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "vllm_vectors.json").read_text())
BLOCK = triton_scores.BLOCK.value

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["interpreter", *(["cuda"] if torch.cuda.is_available() else [])])
def run(request):
    """Calls a launcher on CPU tensors."""
    if request.param == "cuda":
        yield on_gpu
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv("CC", "no-such-compiler")
            patch.setenv("PYTHONWARNINGS", "ignore::RuntimeWarning")  # numpy's, about NaN in unused lanes
            worker.submit(int).result()
        yield lambda function, *arguments: worker.submit(function, *arguments).result()


def on_gpu(function, *arguments):
    def move(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda").copy_(tensor)

    result = function(*(move(value) if torch.is_tensor(value) else value for value in arguments))
    return result.cpu() if torch.is_tensor(result) else tuple(tensor.cpu() for tensor in result)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check(run, name, *arguments):
    """Compare a kernel with its reference. The worker shares the inputs' memory, so a write to them shows."""
    inputs = [value for value in arguments if torch.is_tensor(value)]
    before = [tensor.clone() for tensor in inputs]
    result = run(getattr(cuda, name), *arguments)
    assert_same(inputs, before)
    assert_same(result, getattr(reference, name)(*arguments))
    return result


def streams_for(rows):
    return reference.context_streams(7, torch.arange(rows)[:, None])


def mask_for(rows, size):
    mask = torch.randint(-(2**31), 2**31, (rows, size // 32 + 2)).int()
    mask[:, 0] |= 1
    return mask


def lucky_stream(token):
    """A stream that gives `token` a noise of about 12."""
    streams = streams_for(200_000)
    return streams[reference.uniforms(streams, torch.full((len(streams), 1), token)).argmax()]


@triton_noise.kernel
def store_uniforms(streams, firsts, out, count: tl.constexpr):
    r = tl.program_id(0)
    tl.store(out + r * count + tl.arange(0, count), triton_noise.uniforms(streams + r * 5, tl.load(firsts + r), count))


def uniforms_from(streams, firsts, count):
    out = torch.empty(len(streams), count, device=streams.device)
    store_uniforms[(len(streams),)](streams, firsts, out, count)
    return out


def keyed_streams(run, case):
    context = torch.tensor([case["context"]])
    ends = torch.tensor([context.shape[1]])
    return run(cuda.noise_streams, context, ends, ends, NoiseRule(1, 0, (case["key"],) * 2, width=context.shape[1]))


def test_uniforms_match_vllm(run):
    for case in VECTORS["uniforms"]:
        tokens = torch.tensor(case["tokens"])
        firsts, places = (tokens // 4 * 4).unique(return_inverse=True)
        uniforms = run(uniforms_from, keyed_streams(run, case).repeat(len(firsts), 1), firsts, 8)
        assert uniforms[places, tokens % 4].tolist() == case["u"]


def test_a_whole_block_of_uniforms_is_exact(run):
    firsts = torch.tensor([0, 61 * BLOCK])
    expected = reference.uniforms(streams_for(2), firsts[:, None] + torch.arange(BLOCK))
    assert_same(run(uniforms_from, streams_for(2), firsts, BLOCK), expected)


def test_picks_match_vllm(run):
    for case in VECTORS["picks"]:
        logits = (torch.arange(case["vocab_size"]) * 2654435761 + case["salt"] * 40503) % 1009 / 128
        streams = reference.context_streams(case["key"], torch.tensor([case["context"]]))
        assert run(cuda.sample, logits[None], None, Truncation(), streams)[0].item() == case["token"]


@pytest.mark.parametrize(
    "rule",
    [
        NoiseRule(2**63 - 2, 5),
        NoiseRule(0, 5, (1, 2**31), 0.5, 1, 0, 5),
        NoiseRule(2**32, 5, (2**64 - 1, 12345), 0.3, 2, 3, 5),
        NoiseRule(1, 5, (2**63, 16), 1.0, 3, 99, 0),
        NoiseRule(2, 5, (3, 4), 0.0, 5, 2**31 - 1, 5),
        NoiseRule(2, 5, (3, 4), 0.0, 31, 9, 5),
    ],
)
def test_noise_streams_match_reference(run, rule):
    ids = torch.randint(-1, 1, (30, 8)).T
    ends = torch.tensor([5, 5 + min(rule.width, 25) - 1, 5 + min(rule.width, 25), 12, 17, 23, 29, 30])
    check(run, "noise_streams", ids, ends, torch.arange(16, dtype=torch.int32)[::2], rule)


@pytest.mark.parametrize(("history", "history_start", "earliest"), [(2000, 0, 498), (9999, 7, 7)])
def test_repeats_are_found_up_to_the_limit_and_no_further(run, history, history_start, earliest):
    ids, ends, labels = torch.arange(2500).repeat(4, 1), torch.full((4,), 2500), torch.arange(4)
    for row, first in enumerate([earliest - 1, earliest, earliest + 1024, 2496]):
        ids[row, first : first + 2] = ids[row, -2:]
    streams = check(run, "noise_streams", ids, ends, labels, NoiseRule(1, 0, (2, 2), 0.0, 2, history, history_start))
    assert (streams == reference.context_streams(2, ids[:, -2:])).all(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1, torch.float32), (33, torch.float64), (BLOCK, torch.float16), (BLOCK + 3, torch.bfloat16)],
)
def test_pick_and_mask_match_reference(run, size, dtype):
    scores, mask = (torch.randn(5, 2, 2 * size) * 3).to(dtype)[:, -1, 1::2], mask_for(5, size)
    scores[0], scores[1, ::2], scores[2, :-1], mask[3] = -math.inf, math.nan, -math.inf, 0
    check(run, "sample", scores, None, Truncation(), streams_for(5))
    check(run, "sample", scores, mask, Truncation(), streams_for(5))
    assert check(run, "apply_mask", scores, mask)[1][[0, 3]].all()


def test_ties_go_to_the_lowest_id(run):
    scores = torch.zeros(2, 2 * BLOCK + 9)
    scores[0, [BLOCK + 7, BLOCK + 900, 2 * BLOCK]] = 1e12  # too large for noise to change
    scores[1, [5, 6, BLOCK]] = math.inf
    assert check(run, "sample", scores, None, Truncation(), streams_for(2))[0].tolist() == [BLOCK + 7, 5]


def test_the_last_token_of_a_large_vocabulary_can_win(run):
    scores = torch.full((1, 262_208), -math.inf)
    scores[0, 3], scores[0, -1] = -90, -50
    assert check(run, "sample", scores, None, Truncation(), streams_for(1))[0].item() == 262_207


@pytest.mark.parametrize(
    ("truncation", "size", "dtype"),
    [
        (Truncation(0.7, 50, 0.9), BLOCK + 5, torch.float32),
        (Truncation(1.3, 0, 0.8), BLOCK + 5, torch.float32),
        (Truncation(1.0, 0, 0.5), 1001, torch.bfloat16),
        (Truncation(1.0, 20), 1001, torch.bfloat16),
        (Truncation(2.0, 10**6, 0.99, 0.01), 1001, torch.float16),
        (Truncation(0.5, 0, 0.0), 7, torch.float32),
    ],
)
@pytest.mark.parametrize("shift", [0, -40])
def test_sample_cuts_where_the_reference_does(run, truncation, size, dtype, shift):
    scores, mask = (torch.randn(1, size) * 2 + shift).to(dtype), mask_for(1, size)
    check_cut(run, scores, mask if shift else None, truncation)


def check_cut(run, scores, mask, truncation):
    """Give winning noise to the last token kept, then to the first dropped."""
    allowed = scores if mask is None else reference.apply_mask(scores, mask)[0]
    kept = reference.truncate(allowed, truncation)[0].isfinite()
    order = allowed[0].sort(stable=True).indices
    edge = order[len(order) - kept.sum() - 1 :][:2].tolist()
    assert kept[edge].tolist() == [False, True]
    streams = torch.stack([lucky_stream(token) for token in edge])
    one_more = allowed.float().div(truncation.temperature).where(kept | (torch.arange(len(kept)) == edge[0]), -math.inf)
    assert reference.keyed_pick(one_more.repeat(2, 1), streams).tolist() == edge
    check(run, "sample", scores.repeat(2, 1), None if mask is None else mask.repeat(2, 1), truncation, streams)


@pytest.mark.parametrize("truncation", [Truncation(1.0, 0, 0.7), Truncation(1.0, 2, 0.5)])
def test_top_p_splits_ties_across_blocks(run, truncation):
    """Nine blocks make shards of two. The cuts fall in a shard's second block and in a shard's first."""
    scores = torch.full((1, 8 * BLOCK + 1), -math.inf)
    scores[0, ::500], scores[0, 250::500], scores[0, 1] = 0.0, -0.0, 2.0
    check_cut(run, scores, None, truncation)


@pytest.mark.parametrize("top_p", [0.3, 0.5, 0.9])
def test_top_p_drops_a_token_that_reaches_it_exactly(run, top_p):
    check_cut(run, torch.zeros(1, 10), None, Truncation(top_p=top_p))


@pytest.mark.parametrize("masked", [False, True])
def test_sample_on_degenerate_rows(run, masked):
    scores, mask = torch.randn(6, 70), mask_for(6, 70)
    scores[0], scores[1], scores[2, ::2], scores[3, 9::4] = -math.inf, math.nan, math.nan, math.inf
    scores[4], scores[5, 2:] = torch.finfo().min, -math.inf
    starved = check(run, "sample", scores, mask if masked else None, Truncation(0.5, 5, 0.75, 0.1), streams_for(6))[1]
    assert starved.tolist() == [True, True, False, False, False, False]
