"""Options for each prompt, and seeds, on every engine."""

import copy
import threading

import pytest
import torch
import transformers
from support import Prefer, batching, chat, ids_of, passes_of, small_tokenizer, tiny_model

from hf_ext import Grammar, GrammarError, GumbelWatermark, PrefixCache, generate, stream

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
TOOL = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}}
MARKS = GumbelWatermark(1), GumbelWatermark(2)
OPTIONS = [
    {"max_new_tokens": 3},
    {"grammar": Grammar.regex("[a-z]{3} is forced [0-9]")},
    {"grammar": {"type": "array", "items": {"type": "string"}}, "close_at_limit": True, "max_new_tokens": 9},
    {"watermark": MARKS[0], "temperature": 2.0, "top_k": 0, "max_new_tokens": 30},
    {"watermark": MARKS[1], "temperature": 3.0, "top_k": 0, "max_new_tokens": 30},
    {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2, "stop": ["e", "t"]},
    {"repetition_penalty": 2.0, "min_new_tokens": 5, "sequence_bias": [[[TOKENIZER.eos_token_id], 50.0]]},
    {"reasoning": "think", "thinking_budget": 2, "grammar": Grammar.choice(["yes", "no"])},
    {"tools": [TOOL], "tool_choice": "f", "tool_format": "hermes", "max_new_tokens": 90},
]
PROMPTS = [f"A prefix that they share, and then {i} <think>" for i in range(len(OPTIONS))]
REQUESTS = [{"prompt": prompt, "seed": 5, **options} for prompt, options in zip(PROMPTS, OPTIONS, strict=True)]


ROUTES = {"packed": {"fast": True}, "loop": {"fast": False}, "continuous": batching()}


@pytest.fixture(scope="module")
def alone():
    calls = [{"max_new_tokens": 20, "seed": 5, "fast": False} | options for options in OPTIONS]
    return [
        done for prompt, call in zip(PROMPTS, calls, strict=True) for done in generate(MODEL, TOKENIZER, prompt, **call)
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_each_request_gets_what_its_options_give_alone(alone, route):
    completions = generate(MODEL, TOKENIZER, REQUESTS, max_new_tokens=20, **ROUTES[route])
    assert completions == alone and completions[-1].tool_calls
    found = [[mark.detect(done.token_ids).p_value < 1e-3 for mark in MARKS] for done in completions[3:5]]
    assert found == [[True, False], [False, True]]


def test_different_requests_share_their_passes(alone):
    with passes_of(MODEL) as shapes:
        generate(MODEL, TOKENIZER, REQUESTS, max_new_tokens=20)
    assert len(shapes) <= 32


def test_continuous_batching_streams_and_survives_a_small_cache(alone):
    options = batching(num_blocks=18, safety_margin=0.0)
    deltas = list(stream(MODEL, TOKENIZER, REQUESTS, max_new_tokens=20, batch_size=6, **options))
    for index, done in enumerate(alone):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.content for delta in own) == done.content
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [done.finish_reason]


def test_continuous_batching_leaves_the_model_as_it_was():
    model, threads = tiny_model(TOKENIZER, attn_implementation="eager").train(), set(threading.enumerate())
    options = batching()
    config = copy.deepcopy(options["continuous_batching_config"])
    for _ in stream(model, TOKENIZER, "a", min_new_tokens=900, max_new_tokens=900, **options):
        break
    assert model.config._attn_implementation == "eager" and all(module.training for module in model.modules())
    assert options["continuous_batching_config"] == config
    assert {thread for thread in threading.enumerate() if not thread.daemon} <= threads


def test_continuous_batching_reports_as_the_other_engines_do():
    with pytest.warns(UserWarning, match="grammar took precedence"):
        generate(MODEL, TOKENIZER, "a", grammar=Grammar.regex("yes"), min_new_tokens=9, **batching())
    broken = tiny_model(TOKENIZER)
    broken.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="NaN"):
        generate(broken, TOKENIZER, "a", do_sample=True, max_new_tokens=1, **batching())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (batching() | {"num_beams": 2}, "beam search"),
        (batching() | {"logits_processor": [lambda ids, scores: scores]}, "logits processor"),
        (batching() | {"prefix_cache": PrefixCache()}, "cache of its own"),
        (batching(use_async_batching=True), "use_async_batching"),
        ({"continuous_batching_config": {}}, "must be a ContinuousBatchingConfig"),
    ],
)
def test_what_continuous_batching_cannot_honour_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(MODEL, TOKENIZER, "a", **options)


@pytest.mark.parametrize(
    "mode", [{}, {"fast": False}, {"num_beams": 2}, {"assistant_model": tiny_model(TOKENIZER, seed=1)}]
)
def test_a_seed_repeats_a_call_whatever_torchs_generator_holds(mode):
    def sample(seed):
        torch.manual_seed(next(states))
        return ids_of(generate(MODEL, TOKENIZER, ["a", "a"], do_sample=True, max_new_tokens=8, seed=seed, **mode))

    states = iter([0, 1, 0, 5, 5, 6])
    first, again, other, drawn, drawn_again, drawn_other = map(sample, [3, 3, 4, None, None, None])
    assert first == again != other and drawn == drawn_again != drawn_other and first[0] != first[1]


def test_a_seed_gives_the_same_tokens_on_any_route_and_batch_size():
    options = {"do_sample": True, "max_new_tokens": 8, "seed": 2**64 - 1, "num_return_sequences": 2}
    routes = [*ROUTES.values(), {"batch_size": 1}, {"batch_size": 2, "fast": False}]
    results = [ids_of(generate(MODEL, TOKENIZER, ["a", "b c", "a"], **options, **route)) for route in routes]
    assert results == results[:1] * 5 and len(set(map(tuple, results[0]))) == 6


def test_greedy_and_seeded_calls_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    generate(MODEL, TOKENIZER, ["a", {"prompt": "b", "temperature": 2, "seed": 1}], max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_three_kinds_of_prompt_and_overriding_the_call():
    text = TOKENIZER.apply_chat_template(chat(), add_generation_prompt=True, tokenize=False)
    prompts = [{"messages": chat()}, {"prompt": text}, {"input_ids": torch.tensor(TOKENIZER.encode(text))}]
    greedy = generate(MODEL, TOKENIZER, chat(), max_new_tokens=6)
    assert generate(MODEL, TOKENIZER, prompts, max_new_tokens=6) == greedy * 3
    call = {"grammar": Grammar.regex("x"), "stop_strings": list("aeiou"), "max_length": 99}
    own = {"messages": chat(), "grammar": None, "watermark": None, "temperature": 0, "stop": None, "max_new_tokens": 6}
    call |= {"tools": [TOOL], "tool_choice": "required", "tool_format": "hermes"}
    assert generate(MODEL, TOKENIZER, [own | {"tools": None}], **call) == greedy


@pytest.mark.parametrize(
    ("request_", "error", "message"),
    [
        ({}, ValueError, "exactly one"),
        ({"prompt": "a", "input_ids": [1]}, ValueError, "exactly one"),
        ({"prompt": chat()}, TypeError, "raw text"),
        ({"messages": "Hi"}, TypeError, "list of messages"),
        ({"input_ids": [[1]]}, TypeError, "flat list"),
        ({"input_ids": [9999]}, ValueError, "from 0 to"),
        ({"prompt": ""}, ValueError, "empty"),
        ({"prompt": "a", "temprature": 1}, ValueError, "Did you mean 'temperature'"),
        ({"prompt": "a", "temperature": -1}, ValueError, "temperature"),
        ({"prompt": "a", "top_p": 7}, ValueError, "top_p"),
        ({"prompt": "a", "bad_words_ids": [[9999]]}, ValueError, "the id 9999"),
        ({"prompt": "a", "num_beams": 2, "num_return_sequences": 3}, ValueError, "Raise num_beams"),
        ({"prompt": "a", "batch_size": 1}, ValueError, "whole call"),
        ({"prompt": "a", "seed": "x"}, TypeError, "seed"),
        ({"prompt": "a", "max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"prompt": "a", "grammar": {"type": "wrong"}}, GrammarError, "wrong"),
        ({"prompt": "a", "grammar": Grammar.lark("start: <|nothing|>")}, GrammarError, "special token"),
        ({"prompt": "a", "watermark": MARKS[0], "do_sample": False}, ValueError, "Greedy"),
        ({"prompt": "a", "thinking_budget": 1}, ValueError, "reasoning format"),
    ],
)
def test_a_bad_request_raises_before_anything_runs_and_names_its_position(request_, error, message):
    with passes_of(MODEL) as shapes, pytest.raises(error, match=f"(?s)Prompt 2.*{message}"):
        generate(MODEL, TOKENIZER, ["a", chat(), request_], batch_size=1)
    assert not shapes


def test_a_requests_own_processors_and_drafts_stay_its_own():
    requests = [
        {"prompt": "a", "logits_processor": [Prefer(7)]},
        {"prompt": "a"},
        {"prompt": "a", "logits_processor": [Prefer(9)]},
    ]
    requests += [{"prompt": "a", "prompt_lookup_num_tokens": 2}] * 2
    [plain] = ids_of(generate(MODEL, TOKENIZER, "a", max_new_tokens=3))
    assert ids_of(generate(MODEL, TOKENIZER, requests, max_new_tokens=3)) == [[7] * 3, plain, [9] * 3, plain, plain]


@pytest.mark.parametrize(
    "options",
    [
        {"min_length": 8, "sequence_bias": [[[TOKENIZER.eos_token_id], 50.0]]},
        {
            "logits_processor": [transformers.TopKLogitsWarper(200)],
            "grammar": Grammar.regex("[a-z]+"),
            "do_sample": True,
        },
        {"logits_processor": [transformers.MinLengthLogitsProcessor(5, [7])], "sequence_bias": [[[7], 50.0]]},
        {"stopping_criteria": [transformers.MaxTimeCriteria(1e-9)]},
    ],
)
def test_transformers_own_settings_mean_the_same_on_both_routes(options):
    first, second = (
        generate(MODEL, TOKENIZER, ["a", "one two three four"], max_new_tokens=9, seed=0, fast=fast, **options)
        for fast in ("auto", False)
    )
    assert first == second


def test_a_model_that_cannot_be_paged_is_refused():
    with pytest.raises(ValueError, match="cannot run bloom"):
        generate(tiny_model(TOKENIZER, "bloom"), TOKENIZER, "a", **batching())


@pytest.mark.parametrize("setting", [{"temperature": 0.8}, {"temperature": 1}, {"top_p": 0.9}, {"top_k": 9}])
def test_a_sampling_setting_of_the_call_samples(setting):
    def ask(prompt="a", **options):
        return generate(MODEL, TOKENIZER, prompt, max_new_tokens=12, seed=1, **options)

    assert ask(**setting) == ask(do_sample=True, **setting) != ask()
    assert ask(do_sample=False, **setting) == ask({"prompt": "a", "temperature": 0}, **setting) == ask(top_k=0) == ask()
    assert ask(generation_config=transformers.GenerationConfig(do_sample=False), **setting) == ask()
    assert ask({"prompt": "a", **setting}, temperature=0) == ask({"prompt": "a", **setting})


def test_temperature_zero_on_the_call_is_greedy():
    sampler = copy.deepcopy(MODEL)
    sampler.generation_config.do_sample = True
    greedy = generate(MODEL, TOKENIZER, "a", max_new_tokens=12)
    assert generate(sampler, TOKENIZER, "a", temperature=0, max_new_tokens=12) == greedy


@pytest.mark.parametrize("how", [generate, stream])
@pytest.mark.parametrize(
    "bad",
    [
        {"epsilon_cutoff": "low", "do_sample": True},
        {"encoder_repetition_penalty": -1.0},
        {"exponential_decay_length_penalty": 3},
        {"sequence_bias": {(99_999,): 1.0}, "typical_p": 0.5, "do_sample": True},
        {"prompt_lookup_num_tokens": 2, "num_return_sequences": 2},
    ],
)
def test_a_setting_that_only_transformers_checks_raises_before_anything_runs(how, bad):
    with passes_of(MODEL) as passes, pytest.raises(ValueError, match="Prompt 2"):
        list(how(MODEL, TOKENIZER, ["a", "b", {"prompt": "c", **bad}], max_new_tokens=2, batch_size=1))
    assert not passes
