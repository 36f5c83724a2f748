"""Calls that overlap on one model share its passes, and nothing else."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import ids_of, passes_of, small_tokenizer, tiny_model

from hf_ext import Grammar, PrefixCache, astream, classify, generate, stream
from hf_ext.engine.passes.trial import trial_of
from hf_ext.engine.row import Row
from hf_ext.sequence.sequence import Sequence

TOKENIZER = small_tokenizer()
OPTIONS = {"do_sample": True, "max_new_tokens": 40, "suppress_tokens": [TOKENIZER.eos_token_id]}
REQUESTS = [{"prompt": f"the work of the licensor {n}", "seed": n} for n in range(8)]


@pytest.fixture
def model():
    model = tiny_model(TOKENIZER)
    generate(model, TOKENIZER, "a", max_new_tokens=1)
    return model


def engine_of(model):
    [engine] = trial_of(model).engines.values()
    return engine


@contextlib.contextmanager
def held_until(model, calls):
    """The first pass lasts until so many calls have arrived."""
    is_open = []

    def wait(*_):
        engine, deadline = engine_of(model), time.monotonic() + 2
        while not is_open and len(engine.scheduler.works) + len(engine._chores) < calls and time.monotonic() < deadline:
            time.sleep(0.002)
        is_open.append(True)

    with model.lm_head.register_forward_pre_hook(wait):
        yield


def test_threads_share_passes_and_get_what_they_would_alone(model):
    expected = [generate(model, TOKENIZER, request, fast=False, **OPTIONS) for request in REQUESTS]
    with held_until(model, 8), passes_of(model) as shapes, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda request: generate(model, TOKENIZER, request, **OPTIONS), REQUESTS)) == expected
    assert len(shapes) <= 42


def test_async_streams_share_passes_and_one_thread(model):
    threads = []

    async def read(request):
        deltas = [delta async for delta in astream(model, TOKENIZER, request, **OPTIONS)]
        return "".join(delta.content for delta in deltas)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.gather(*map(read, REQUESTS))

    before, counting = threading.active_count(), lambda *_: threads.append(threading.active_count())
    with held_until(model, 8), passes_of(model) as shapes, model.register_forward_hook(counting):
        texts = asyncio.run(main())
    assert texts == [done.content for done in generate(model, TOKENIZER, REQUESTS, **OPTIONS)]
    assert len(shapes) <= 42 and max(threads) <= before + 2 and threading.active_count() == before


def test_a_late_request_joins_a_long_job_at_once(model):
    job = [{"input_ids": [n] * 900} for n in range(40)]
    with passes_of(model) as shapes, contextlib.closing(stream(model, TOKENIZER, job, **OPTIONS)) as deltas:
        next(deltas)
        with model.lm_head.register_forward_pre_hook(lambda *_: time.sleep(0.02)):
            before = len(shapes)
            generate(model, TOKENIZER, {"input_ids": [77] * 200}, max_new_tokens=2)
            assert len(shapes) - before < 12  # of the 70 that the job's prompts take


def test_classify_shares_a_pass_with_generation(model):
    expected = classify(model, TOKENIZER, "a", ["b", "c d"])[0].probabilities
    with held_until(model, 2), passes_of(model) as shapes, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(generate, model, TOKENIZER, REQUESTS[0], **OPTIONS)
        assert classify(model, TOKENIZER, "a", ["b", "c d"])[0].probabilities == pytest.approx(expected, rel=1e-3)
    assert len(writing.result()[0].token_ids) == 40 and len(shapes) <= 41


@pytest.mark.parametrize("where", ["row", "pass"])
def test_one_callers_error_ends_only_its_own_call(model, where, monkeypatch):
    expected, usual = generate(model, TOKENIZER, REQUESTS[0], **OPTIONS), Row.append

    def append(row, token):
        return usual(row, token) if where != "row" or row.tokens[0] != 5 or token is None else 1 / 0

    def look(_, ids):
        assert where != "pass" or 5 not in ids[0][0].tolist()[-3:] or 1 / 0

    monkeypatch.setattr(Row, "append", append)
    with held_until(model, 2), model.model.embed_tokens.register_forward_pre_hook(look), ThreadPoolExecutor(2) as pool:
        good = pool.submit(generate, model, TOKENIZER, REQUESTS[0], **OPTIONS)
        time.sleep(0.05)
        bad = pool.submit(generate, model, TOKENIZER, {"input_ids": [5]}, **OPTIONS)
    assert good.result() == expected and isinstance(bad.exception(), ZeroDivisionError)


@pytest.mark.parametrize("where", ["row", "pass"])
def test_ctrl_c_ends_only_the_main_threads_call(model, where, monkeypatch):
    expected, usual, seen = generate(model, TOKENIZER, REQUESTS[0], **OPTIONS), Row.append, []

    def press(*_):
        if threading.current_thread() is threading.main_thread() and len(seen := engine_of(model).scheduler.works) == 2:
            seen and os.kill(os.getpid(), signal.SIGINT)

    def append(row, token):
        if where == "row" and token is not None:
            press()
        usual(row, token)

    def start_other(*_):
        if not seen:
            seen.append(pool.submit(generate, model, TOKENIZER, REQUESTS[0], **OPTIONS))
        if where == "pass":
            press()

    monkeypatch.setattr(Row, "append", append)
    with ThreadPoolExecutor(1) as pool, model.register_forward_pre_hook(start_other), held_until(model, 2):
        with pytest.raises(KeyboardInterrupt):
            generate(model, TOKENIZER, REQUESTS[1], **OPTIONS)
        assert seen[0].result() == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_closed_stream_ends_only_itself_and_nothing_outlives_the_last(model):
    [expected], before = generate(model, TOKENIZER, REQUESTS[0], **OPTIONS), threading.active_count()
    endless = stream(model, TOKENIZER, REQUESTS[1], **OPTIONS | {"max_new_tokens": 2000})
    next(endless)
    pool, other = weakref.ref(engine_of(model).scheduler.tree.pool), stream(model, TOKENIZER, REQUESTS[0], **OPTIONS)
    first = next(other)
    endless.close()
    assert "".join(delta.content for delta in [first, *other]) == expected.content
    gc.collect()
    assert threading.active_count() == before and pool() is None


def test_a_call_shares_no_prefix_that_older_weights_computed(model):
    request = {"input_ids": list(range(100, 160))}
    streams = [stream(model, TOKENIZER, request, **OPTIONS | {"max_new_tokens": 1900}) for _ in range(2)]
    next(streams[0]), next(streams[1])
    assert generate(model, TOKENIZER, request, max_new_tokens=1)[0].cached_tokens == 59
    model.get_input_embeddings().weight.data.neg_()
    [done] = generate(model, TOKENIZER, request, max_new_tokens=5)
    streams[0].close(), streams[1].close()
    assert done.cached_tokens == 0 and [done] == generate(model, TOKENIZER, request, max_new_tokens=5, fast=False)


def test_a_hook_may_call_the_model_itself(model):
    inner, expected = [], generate(model, TOKENIZER, "b", max_new_tokens=2)

    def call(*_):
        if not inner:
            inner.append(None)
            inner[0] = generate(model, TOKENIZER, "b", max_new_tokens=2)

    with model.model.layers[0].register_forward_hook(call):
        assert generate(model, TOKENIZER, "b", max_new_tokens=2) == inner[0] == expected


def test_autocast_is_kept_for_each_call(model):
    dtypes = set()

    async def read(deltas):
        return [delta async for delta in deltas]

    with torch.autocast("cpu", torch.bfloat16):
        blocking, waiting = (how(model, TOKENIZER, "a", max_new_tokens=2) for how in (stream, astream))
    with model.lm_head.register_forward_hook(lambda *args: dtypes.add(args[2].dtype)):
        assert list(blocking) and asyncio.run(read(waiting)) and dtypes == {torch.bfloat16}


def test_slow_masks_are_computed_in_threads(model, monkeypatch):
    options = {"grammar": Grammar.regex("[a-z ]{30}"), "do_sample": True, "seed": 0}
    expected, names = ids_of(generate(model, TOKENIZER, list("abc"), **options)), set()
    monkeypatch.setattr("hf_ext.engine.row._THREADED_MASK", 0)
    with model.register_forward_hook(lambda *_: names.update(thread.name[:12] for thread in threading.enumerate())):
        assert ids_of(generate(model, TOKENIZER, list("abc"), **options)) == expected
    assert "hf_ext.masks" in names - {thread.name[:12] for thread in threading.enumerate()}


def test_a_slow_grammar_holds_up_no_other_call(model, monkeypatch):
    usual, release, masks = Sequence.fill, threading.Event(), []

    def fill(sequence, *arguments):
        if sequence.bound and masks.append(None) is None and len(masks) > 3:
            release.wait(20)
        return usual(sequence, *arguments)

    monkeypatch.setattr(Sequence, "fill", fill)
    monkeypatch.setattr(Row, "is_slow", property(lambda row: row.rules.limit == 9))
    monkeypatch.setattr("hf_ext.engine.row._THREADED_MASK", -1)
    endless = stream(model, TOKENIZER, "a", **OPTIONS | {"max_new_tokens": 2000})
    next(endless)
    with ThreadPoolExecutor(1) as pool, contextlib.closing(endless):
        slow = pool.submit(generate, model, TOKENIZER, "b", grammar=Grammar.regex("[a-z]{30}"), max_new_tokens=9)
        while len(masks) <= 3:
            time.sleep(0.002)
        assert generate(model, TOKENIZER, REQUESTS[0], **OPTIONS) and not slow.done()
        release.set()


def test_training_that_begins_meanwhile_changes_no_token():
    model, passes = tiny_model(TOKENIZER, attention_dropout=0.5, model_type="gpt2", resid_pdrop=0.5), []
    expected = generate(model, TOKENIZER, REQUESTS[0], **OPTIONS)

    def train(*_):
        passes.append(len(passes) == 5 and model.train())

    with model.get_input_embeddings().register_forward_hook(train):
        assert generate(model, TOKENIZER, REQUESTS[0], prefix_cache=PrefixCache(), **OPTIONS) == expected
    assert model.training


def test_threads_on_an_offloaded_model(model):
    from accelerate import cpu_offload

    expected = [generate(model, TOKENIZER, request, **OPTIONS | {"max_new_tokens": 4}) for request in REQUESTS]
    cpu_offload(model, torch.device("cpu"))
    trial, options = trial_of(model), OPTIONS | {"max_new_tokens": 4, "prefix_cache": PrefixCache()}
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda request: generate(model, TOKENIZER, request, **options), REQUESTS * 2)) == expected * 2
        )
    assert trial_of(model) is trial


@pytest.mark.slow
def test_a_script_may_end_with_a_stream_open_and_a_cache_filled():
    script = """
from support import small_tokenizer, tiny_model
from hf_ext import PrefixCache, stream
cache, tokenizer = PrefixCache(), small_tokenizer()
deltas = stream(tiny_model(tokenizer), tokenizer, "a", min_new_tokens=2000, max_new_tokens=2000, prefix_cache=cache)
next(deltas)
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (0, "")
