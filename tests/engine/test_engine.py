"""Packing, scheduling and drafts. The oracle is transformers' own loop, on each prompt alone."""

import copy
import random
import threading

import pytest
import torch
from architectures import tiny
from support import DEVICES, ids_of, passes_of, run, small_tokenizer, tiny_model, tokens_fed
from transformers import DynamicCache, modeling_utils
from transformers.generation.utils import ALL_CACHE_NAMES

from hf_ext import Grammar, GumbelWatermark, PrefixCache, fast_decode, generate, stream
from hf_ext.engine.drafts import Drafter

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER, num_attention_heads=4)
CACHE = "cache" if "cache" in ALL_CACHE_NAMES else "past_key_values"
ENDLESS = {"suppress_tokens": [TOKENIZER.eos_token_id]}


def random_ids(rng, size):
    return [rng.randrange(500) for _ in range(size)]


@pytest.fixture
def no_drafts(monkeypatch):
    monkeypatch.setattr(Drafter, "draft", lambda self, row, rows, size: [row.pick()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_requests_gives_what_each_gives_alone(seed, device, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("hf_ext.engine.scheduler._PREFILL_CPU", rng.choice([40, 512]))
    model = tiny_model(TOKENIZER, "mistral", num_attention_heads=4, sliding_window=rng.choice([None, 7, 50])).to(device)
    stems = [random_ids(rng, size) for size in (3, 20, 90)]
    kinds = [
        {},
        {"grammar": Grammar.regex("([ab]{2} and then ){3}")},
        {"temperature": 0.6, "num_return_sequences": 2},
        {"temperature": 1.5, "top_p": 0.8, "repetition_penalty": 1.3},
        {"watermark": GumbelWatermark(seed), "stop": "e"},
    ]
    requests = [
        {"input_ids": rng.choice(stems)[: rng.choice([2, 15, 99])] + random_ids(rng, rng.choice([0, 1, 9, 70]))}
        | {"max_new_tokens": rng.randint(1, 16), "seed": i, **rng.choice(kinds)}
        for i in range(10)
    ]
    expected = [done for request in requests for done in generate(model, TOKENIZER, request, fast=False)]
    cache = PrefixCache(rng.choice([30, 200]))
    for batch_size in (3, 10):
        assert generate(model, TOKENIZER, requests, batch_size=batch_size, prefix_cache=cache, fast=True) == expected


@pytest.mark.parametrize("batch_size", [1, 3, 12])
def test_only_distinct_prefixes_reach_a_linear_layer(batch_size, no_drafts):
    rng, sizes = random.Random(0), []
    systems = [random_ids(rng, 64), random_ids(rng, 64)]
    prompts = [[*systems[i % 2], 500 + i, *random_ids(rng, 5 * i)] for i in range(12)]
    options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 4, "batch_size": batch_size, **ENDLESS}
    with MODEL.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, x, out: sizes.append(x[0][..., 0].numel())):
        generate(MODEL, TOKENIZER, [{"input_ids": ids} for ids in prompts], **options)
    distinct = 2 * 64 + sum(len(ids) - 64 for ids in prompts)
    # Each second sample feeds the prompt's last token again. A prompt does not wait for a few shared tokens.
    assert 0 <= sum(sizes) - (distinct + 24 * 3 + 12) <= 8


def test_a_waiting_request_starts_as_soon_as_another_ends(no_drafts):
    requests = [{"prompt": f"{i}", "max_new_tokens": n} for i, n in enumerate([5, 5, 30, 5, 5, 5, 5])]
    with passes_of(MODEL) as shapes:
        generate(MODEL, TOKENIZER, requests, batch_size=2, **ENDLESS)
    assert shapes == [(1, 2)] * 30


def test_a_long_prompt_is_fed_in_chunks_while_others_go_on():
    requests = [{"prompt": "a"}, {"input_ids": random_ids(random.Random(0), 1300)}]
    with passes_of(MODEL) as shapes:
        order = [delta.index for delta in stream(MODEL, TOKENIZER, requests, max_new_tokens=2) if delta.finish_reason]
    assert order == [0, 1] and max(size for _, size in shapes) < 550


@pytest.mark.parametrize("copied", [0, 2000, 10**9])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "llama4_text", "deepseek_v3"])
def test_keys_read_in_place_and_gathered_give_the_same(name, copied, monkeypatch):
    monkeypatch.setattr("hf_ext.engine.passes.cascade._WORTH_A_CALL", copied)
    monkeypatch.setattr("hf_ext.engine.scheduler._PREFILL_CPU", 100)
    rng, model = random.Random(0), tiny(name)
    stem = random_ids(rng, 150)
    requests = [
        {"input_ids": stem[:size] + random_ids(rng, own)} for size, own in [(150, 9), (150, 80), (7, 1), (0, 2)]
    ]
    options = {"max_new_tokens": 5, "logprobs": 0}
    for ours, plain in zip(
        *(generate(model, TOKENIZER, requests, fast=f, **options) for f in (True, False)), strict=True
    ):
        assert ours.token_ids == plain.token_ids and ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)


def copying_model():
    """With its layers silenced, a model's next token depends only on the last, so its output soon repeats."""
    model = tiny_model(TOKENIZER)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    return model


def test_drafts_save_passes_and_change_no_token():
    model = copying_model()
    with passes_of(model) as shapes:
        drafted = generate(model, TOKENIZER, "a", max_new_tokens=150, **ENDLESS)
    assert ids_of(drafted) == run(model, TOKENIZER, "a", max_new_tokens=150, **ENDLESS) and len(shapes) < 75


def test_drafts_switch_off_where_they_are_mostly_wrong():
    options = {"grammar": Grammar.regex("[0-9]{200}"), "do_sample": True, "temperature": 50.0, "max_new_tokens": 200}
    with passes_of(MODEL) as shapes:
        outputs = ids_of(generate(MODEL, TOKENIZER, list("abcdefgh"), seed=0, **options))
    assert tokens_fed(shapes) < 1.05 * sum(map(len, outputs))


def test_a_real_model_copies_values_in_few_passes(real_model, tokenizer):
    prompt = (
        'Text: Ana Lima ordered QT-55120.\nJSON: {"name": "Ana Lima", "order": "QT-55120"}\n'
        "Text: Kwame Mensah ordered BX-90417.\nJSON: "
    )
    text = {"type": "string"}
    schema = {"type": "object", "properties": {"name": text, "order": text}, "required": ["name", "order"]}
    with passes_of(real_model) as shapes:
        [done] = generate(
            real_model, tokenizer, prompt, grammar=schema | {"additionalProperties": False}, max_new_tokens=30
        )
    assert done.parsed == {"name": "Kwame Mensah", "order": "BX-90417"} and len(shapes) <= 0.3 * len(done.token_ids)


def state_of(model):
    registry = modeling_utils.ALL_ATTENTION_FUNCTIONS
    modules = [(module.training, set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    return model.config.to_dict(), model.config._attn_implementation, modules, set(vars(registry))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_in_mid_pass_leaves_the_model_as_it_was(error):
    def fail(*_):
        raise error

    model = tiny_model(TOKENIZER).train()
    before = state_of(model)
    with model.model.layers[1].register_forward_hook(fail), pytest.raises(error):
        generate(model, TOKENIZER, ["a", "b c"])
    assert state_of(model) == before


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_another_thread_uses_the_model_in_mid_pass(attention, monkeypatch):
    model = tiny_model(TOKENIZER, attn_implementation=attention)

    def use():
        return run(model, TOKENIZER, ["x", "y z w"], max_new_tokens=3), generate(
            model, TOKENIZER, "q", max_new_tokens=3
        )

    def interleave(*_):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: seen.append(use()))
            thread.start()
            thread.join()

    expected, own, seen = use(), generate(model, TOKENIZER, ["a", "b c"], max_new_tokens=2), []
    monkeypatch.setattr("hf_ext.engine.engine._PATIENCE", 0.05)
    with model.model.layers[0].register_forward_hook(interleave):
        assert generate(model, TOKENIZER, ["a", "b c"], max_new_tokens=2) == own
    assert seen == [expected] * 3  # the hook is tried on one token first


def test_dropout_stays_off_until_the_last_of_two_streams_ends():
    model = tiny_model(TOKENIZER, attention_dropout=0.5).train()
    first, second = (stream(model, TOKENIZER, "a", max_new_tokens=2000, do_sample=True, **ENDLESS) for _ in range(2))
    next(first), next(second)
    first.close()
    assert not any(module.training for module in model.modules())
    second.close()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("setting", [{"penalty_alpha": 0.6}, {"dola_layers": "high"}, {"force_words_ids": [[5]]}])
def test_retired_modes_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        generate(MODEL, TOKENIZER, "a", **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        run(MODEL, TOKENIZER, custom_generate=fast_decode, **setting)


def test_a_cache_of_the_users_never_answers_another_text():
    def complete(prompt, cache=None):
        return generate(MODEL, TOKENIZER, {"input_ids": prompt}, max_new_tokens=6, **{CACHE: cache})[0].token_ids

    cache, first = DynamicCache(config=MODEL.config), list(range(20))
    continued = first + complete(first, cache) + [7, 8]
    for prompt, fed in ((continued, 3), ([*first[:12], *range(40, 70)], 30), (first[:5], 1), ([9] * 40, 40)):
        with passes_of(MODEL) as shapes:
            answer = complete(prompt, copy.deepcopy(cache))
        assert answer == complete(prompt) and shapes[0] == (1, fed)
    with pytest.raises(ValueError, match="another model"):
        generate(tiny_model(TOKENIZER, seed=1), TOKENIZER, "a", **{CACHE: cache})


@pytest.mark.parametrize("window", [None, 8])
def test_a_cache_that_the_user_filled_is_checked(window):
    model, held = tiny_model(TOKENIZER, "mistral", sliding_window=window), list(range(20))

    def complete(prompt):
        with torch.no_grad():
            model(torch.tensor([held]), **{CACHE: (cache := DynamicCache(config=model.config))})
        return generate(model, TOKENIZER, {"input_ids": prompt}, max_new_tokens=6, **{CACHE: cache})

    assert complete([*held, 7]) == generate(model, TOKENIZER, {"input_ids": [*held, 7]}, max_new_tokens=6)
    with pytest.raises(ValueError, match="other tokens than the prompt"):
        complete([*held[:17], 99, *held[18:], 7])


def test_a_cache_that_cannot_be_cut_back_is_refused():
    model = tiny_model(TOKENIZER, "mistral", sliding_window=4)
    options = {CACHE: DynamicCache(config=model.config), "max_new_tokens": 2}
    generate(model, TOKENIZER, "one two three", **options)
    with pytest.raises(ValueError, match="other tokens than the prompt"):
        generate(model, TOKENIZER, "one six seven eight nine ten", **options)


def test_a_row_that_overflows_does_not_spoil_the_next_in_its_slot():
    model = tiny_model(TOKENIZER)
    model.get_input_embeddings().weight.data[5] = torch.inf
    requests = [{"input_ids": list(ids)} for ids in ([1] * 12 + [5], range(30, 60), [9, 8], range(70, 99))]
    packed, plain = (
        generate(model, TOKENIZER, requests, max_new_tokens=4, batch_size=2, fast=fast) for fast in (True, False)
    )
    assert packed[1:] == plain[1:]


def test_a_row_that_overflows_leaves_nothing_for_the_next_in_its_slot():
    model, overflowing = copy.deepcopy(MODEL), 7
    model.get_input_embeddings().weight.data[overflowing] = torch.inf
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.nan_to_num())
    requests = [
        {"input_ids": list(range(20, 60)), "max_new_tokens": 9},  # so that attention reads beyond the last row's end
        {"input_ids": [9] * 20 + [overflowing] * 5, "max_new_tokens": 5},
        {"input_ids": [11, 12], "max_new_tokens": 4},
    ]
    together = generate(model, TOKENIZER, requests, batch_size=2, **ENDLESS)
    assert together[2] == generate(model, TOKENIZER, requests[2], **ENDLESS)[0]
