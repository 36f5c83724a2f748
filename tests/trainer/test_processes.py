"""GenerationEvalCallback and grpo_rollout on two CPU processes under accelerate, which talk over gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from support import small_tokenizer, tiny_model
from trainer_support import PROMPTS, UNEVEN, Spy, add, make_trainer, saved

from hf_ext import GumbelWatermark, generate

SHARDED = ["fsdp1", "fsdp2", "fsdp2_adapter", "fsdp2_adapter_as_in_training", "tensor_parallel"]
RUNS = ["replicated", "one_batch", "sampled", "watermarked", "local_type", "identical", "early_stopping", "failures"]
# Only then can a Trainer train a model that FSDP shards on CPUs.
TRAINS_SHARDED = hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def results(folder):
    """Each run's outcome on both processes. One launch serves all, as starting takes most of the time."""
    runs = RUNS + SHARDED + ["grpo", "grpo_fsdp2"] + ["fsdp2_training"] * TRAINS_SHARDED
    command = [sys.executable, Path(__file__).parents[1] / "support/trainer_worker.py", folder, *runs]
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with (folder / "log").open("w") as log:
        workers = [
            subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}, stdout=log, stderr=log)
            for rank in "01"
        ]
        try:
            codes = [worker.wait(timeout=400) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
    assert codes == [0, 0], (folder / "log").read_text()[-6000:]
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in "01"]
    return {run: [rank[run] for rank in ranks] for run in runs}


@pytest.mark.parametrize("run", ["replicated", "one_batch", *SHARDED])
def test_three_prompts_are_each_counted_once(results, folder, run):
    tokenizer = small_tokenizer()
    expected = generate(tiny_model(tokenizer), tokenizer, PROMPTS, max_new_tokens=6, fast=False, **UNEVEN)
    main, other = results[run]
    metrics = {"eval_count": 3, "eval_valid_rate": 2 / 3, "eval_truncated_rate": 1 / 3}
    assert main["metrics"] == other["metrics"] == metrics
    assert (main["ids"], main["references"]) == ([c.token_ids for c in expected], ["a", "b", "c"])
    assert [row["content"] for row in saved(folder / run)] == [c.content for c in expected]
    assert len(list((folder / run / "_generations").iterdir())) == 1


@pytest.mark.parametrize("run", SHARDED)
def test_sharded_processes_step_together(results, run):
    main, other = results[run]
    assert main["passes"] == other["passes"] > 6


@pytest.mark.parametrize(
    ("run", "options"),
    [("sampled", {"do_sample": True}), ("watermarked", {"watermark": GumbelWatermark(7), "max_new_tokens": 30})],
)
def test_two_processes_share_the_work_and_sample_what_one_does(results, tmp_path, run, options):
    spy = Spy()
    add(make_trainer(tmp_path), PROMPTS, None, spy, batch_size=1, **options).evaluate()
    first, second, third = ids = [completion.token_ids for completion in spy.completions]
    assert results[run][0]["ids"] == ids
    assert [rank["passes"] - 1 for rank in results[run]] == [len(first) + len(third), len(second)]  # 1 for the loss


def test_answers_of_a_type_that_cannot_be_pickled_reach_the_metric(results):
    assert results["local_type"] == [3, 3]


@pytest.mark.parametrize(
    "run",
    [
        "identical",
        pytest.param("fsdp2_training", marks=pytest.mark.skipif(not TRAINS_SHARDED, reason="needs newer transformers")),
    ],
)
def test_training_is_bit_identical(results, run):
    assert results[run] == [{"same": True, "rates": [2 / 3, 2 / 3]}] * 2


def test_all_stop_early_on_the_metric_of_the_main_process(results):
    assert results["early_stopping"] == [[3, 3]] * 2


def test_a_failure_on_one_process_is_raised_on_both(results):
    assert results["failures"] == [
        ["'bad metric'", "GenerationEvalCallback failed on process 1: KeyError: 'bad processor'"],
        ["GenerationEvalCallback failed on process 0: KeyError: 'bad metric'", "'bad processor'"],
    ]


def test_a_group_split_between_processes_has_distinct_rollouts_and_trains_both(results):
    main, other = results["grpo"]
    assert len(main["calls"]) == 2
    for (prompts, rows), (more_prompts, more_rows) in zip(main["calls"], other["calls"], strict=True):
        assert len({*prompts, *more_prompts}) == 1
        assert len(set(map(tuple, rows + more_rows))) == 4
    before, after = main["sums"]
    assert other["sums"] == [before, after] and before != after


def test_sharded_rollouts_step_together(results):
    main, other = results["grpo_fsdp2"]
    assert main == other and main["same"]
