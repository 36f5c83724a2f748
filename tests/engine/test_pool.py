"""The tree and its pool. Memory follows the distinct live tokens, and a full pool loses no request."""

import random

import numpy as np
import pytest
import torch
from architectures import tiny
from support import passes_of, small_tokenizer, tiny_model, tokens_fed

from hf_ext import PrefixCache, generate
from hf_ext.engine.memory.keeper import Keeper
from hf_ext.engine.memory.layout import Layout, Reach
from hf_ext.engine.memory.pool import Lane
from hf_ext.engine.memory.tree import Origin, Tree
from hf_ext.engine.passes.batch import Batch
from hf_ext.engine.passes.keys import Keys
from hf_ext.engine.scheduler import Scheduler

TOKENIZER = small_tokenizer()
ENDLESS = {"suppress_tokens": [TOKENIZER.eos_token_id]}
CPU = torch.device("cpu")


def signatures(tokens):
    """A number for each prefix, which stands for its last token's key."""
    return [hash(tuple(tokens[: size + 1].tolist())) for size in range(len(tokens))]


def tokens_to(run):
    return np.concatenate([each.tokens for each in run.path()])


def compute(tree, branches, rng):
    """A pass in which every token must find exactly the keys of its own prefixes."""
    batch = Batch(tree)
    for branch in branches:
        batch.add(branch, rng.choice([1, 3, 50]))
    if not batch.size:
        return
    for feed in batch.feeds.values():
        feed.grows, feed.state = rng.random() < 0.3, {} if tree.layout.recurrent else None
    batch.reserve()
    new = [key for run, feed in batch.feeds.items() for key in signatures(tokens_to(run))[feed.begin : feed.end]]
    for reach, lane in tree.pool.lanes.items():
        keys = Keys(batch, reach)
        [stored] = lane.store(0, keys.written, [torch.tensor(new)])
        for feed, pieces in keys.pieces(keys.stretches).items():
            seen = [key for first, stop, base in pieces for key in stored[base + first : base + stop].tolist()]
            assert seen == signatures(tokens_to(feed.run))[max(0, reach.first_seen(feed.begin)) : feed.end]
    batch.commit()
    for run in batch.feeds:
        tree.trim(run)


@pytest.mark.parametrize("seed", range(9))
def test_random_adds_forks_and_aborts(seed):
    rng, layout = random.Random(seed), Layout(devices={0: CPU}, recurrent=["mixer"] * (seed % 3 == 2))
    for reach in [Reach(), Reach(6), Reach(8, is_chunked=True)][: 3 if seed % 3 else 1]:
        layout.token_bytes[reach][CPU] = 8
    tree, branches, known = Tree(layout), [], [np.array([0])]
    keepers = [Keeper(tree, 40), Keeper(tree, 300)]
    for _ in range(400):
        action, more = rng.random(), [rng.randrange(3) for _ in range(rng.choice([1, 2, 30]))]
        if action < 0.25 or not branches:
            known.append(np.append(rng.choice(known[-9:])[: rng.choice([0, 5, 20, 99])], more))
            branches.append(tree.open(Origin(rng.random() < 0.9), known[-1], len(known[-1]) - 1))
        elif action < 0.4:
            branch = rng.choice(branches)
            known.append(np.append(tokens_to(branch.tip), more))
            tree.extend(branch, known[-1])
            if rng.random() < 0.3:
                tree.rewind(branch, len(known[-1]) - 1)
        elif action < 0.65:
            branch = branches.pop(rng.randrange(len(branches)))
            if rng.random() < 0.6:
                rng.choice(keepers).keep(branch)
            tree.release(branch.tip, branch)
            tree.pool.shrink()
        else:
            compute(tree, rng.sample(branches, min(4, len(branches))), rng)
        tree.check()
    for branch in branches:
        tree.release(branch.tip, branch)
    for keeper in keepers:
        keeper.keep_only(None)
    tree.check()
    assert not list(tree.runs()) and not any(lane.live for lane in tree.pool.lanes.values())


@pytest.fixture
def peaks(monkeypatch):
    """The pool's bytes after each step, at which its integrity is checked too."""
    sizes, usual = [], Scheduler.step

    def step(self):
        lanes = self.tree.pool.lanes.values()
        sizes.append(sum(tensor.nbytes for lane in lanes for pair in lane.tensors.values() for tensor in pair))
        usual(self)
        self.tree.check()

    monkeypatch.setattr(Scheduler, "step", step)
    return sizes


def random_ids(size, seed=0):
    return np.random.default_rng(seed).integers(10, 500, size).tolist()


def test_one_long_prompt_among_short_ones_costs_little_more_than_alone(peaks):
    model, long = tiny_model(TOKENIZER), {"input_ids": random_ids(1900)}
    generate(model, TOKENIZER, long, max_new_tokens=3, **ENDLESS)
    alone = max(peaks)
    generate(
        model, TOKENIZER, [long, *({"input_ids": random_ids(9, n)} for n in range(15))], max_new_tokens=3, **ENDLESS
    )
    assert max(peaks) <= 1.5 * alone


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek_v3", {"v_head_dim": 64}),
        ("gemma3_text", {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
        ),
    ],
)
def test_a_layer_holds_what_transformers_would(name, settings, peaks):
    model, ids = tiny(name, **settings), random_ids(1500)
    generate(model, TOKENIZER, {"input_ids": ids}, max_new_tokens=4, **ENDLESS)
    with torch.no_grad():
        cache = next(value for value in model(torch.tensor([ids]), use_cache=True).values() if hasattr(value, "layers"))
    theirs = sum(
        layer.keys.nbytes + layer.values.nbytes for layer in cache.layers if getattr(layer, "keys", None) is not None
    )
    assert peaks[-1] < 1.9 * theirs  # with room to grow, which for such small windows is mostly the least size


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_when_the_pool_is_full_requests_wait_or_are_recomputed(name, peaks, monkeypatch):
    model, cache = tiny(name), PrefixCache()
    requests = [{"input_ids": random_ids(30 + 20 * n, n), "max_new_tokens": 50} for n in range(5)]
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 2, **ENDLESS}
    expected, roomy = generate(model, TOKENIZER, requests, **options), max(peaks)
    peaks.clear()
    monkeypatch.setattr("hf_ext.engine.memory.pool.Pool._fits", lambda _, sizes: max(sizes.values(), default=0) <= 250)
    assert generate(model, TOKENIZER, requests, prefix_cache=cache, **options) == expected
    assert max(peaks) < roomy / 2
    monkeypatch.setattr("hf_ext.engine.memory.pool.Pool._fits", lambda _, sizes: not sizes)
    assert generate(model, TOKENIZER, requests[:1], **options) == expected[:2]


def test_a_move_that_runs_out_of_memory_halfway_loses_no_request(peaks, monkeypatch):
    model, usual, failures = tiny_model(TOKENIZER), Lane.rebuild, []
    requests = [{"input_ids": random_ids(60, n), "max_new_tokens": 70} for n in range(4)]
    expected = generate(model, TOKENIZER, requests, **ENDLESS)

    def rebuild(lane, size, needs):
        usual(lane, size, needs)
        if lane.tensors and not failures:
            failures.append(lane.tensors[0][0].zero_())
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Lane, "rebuild", rebuild)
    assert generate(model, TOKENIZER, requests, **ENDLESS) == expected and failures


def test_a_pass_that_runs_out_of_memory_is_made_smaller(peaks):
    def limit(_, ids):
        if ids[0].numel() > 70:
            raise torch.OutOfMemoryError

    model, requests = tiny_model(TOKENIZER), [{"input_ids": random_ids(size)[::-1]} for size in (20, 30, 300, 25, 31)]
    expected = generate(model, TOKENIZER, requests, max_new_tokens=4)
    with model.get_input_embeddings().register_forward_pre_hook(limit):
        assert generate(model, TOKENIZER, requests, max_new_tokens=4) == expected


def test_samples_on_a_hybrid_model_share_their_prompt(peaks):
    model, request = tiny("qwen3_5_text"), {"input_ids": random_ids(200)}
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 8, "max_new_tokens": 4, **ENDLESS}
    with passes_of(model) as shapes:
        ours = generate(model, TOKENIZER, request, **options)
    assert ours == generate(model, TOKENIZER, request, fast=False, **options)
    assert len(shapes) == 4 and tokens_fed(shapes) == 199 + 8 * 4
