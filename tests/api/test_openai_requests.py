"""An OpenAI request gives what our own keywords give."""

import warnings

import pydantic
import pytest
from support import Script, chat, ids_of, passes_of, small_tokenizer, tiny_model

from hf_ext import Grammar, GrammarError, GumbelWatermark, ToolCall, generate
from hf_ext.api.arguments import Arguments

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
NAMED = {"name": "answer", "description": "The answer.", "strict": True, "schema": SCHEMA}
FORMAT = {"type": "json_schema", "json_schema": NAMED}


class Answer(pydantic.BaseModel):
    a: bool


def ask(fields, **options):
    return generate(MODEL, TOKENIZER, {"messages": chat(), **fields}, **{"max_new_tokens": 20} | options)


@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({"max_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_completion_tokens": 4, "max_tokens": None}, {"max_new_tokens": 4}),
        ({"n": 3, "seed": 5}, {"num_return_sequences": 3, "do_sample": True, "top_k": 0, "seed": 5}),
        (
            {"temperature": 0.5, "top_p": 0.9, "seed": 1},
            {"do_sample": True, "temperature": 0.5, "top_p": 0.9, "top_k": 0, "seed": 1},
        ),
        ({"stop": ["e", "t"]}, {"stop": ["e", "t"]}),
        ({"logit_bias": {"70": 100}}, {"sequence_bias": {(70,): 100.0}}),
        ({"response_format": FORMAT}, {"grammar": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"grammar": {"type": "object"}}),
        ({"response_format": Answer}, {"grammar": Answer}),
    ],
)
def test_fields_mean_our_options(fields, keywords):
    assert ask(fields) == ask({}, **keywords) != ask({})


@pytest.mark.parametrize("fast", [True, False])
def test_temperature_zero_is_greedy(fast):
    greedy = ask({})
    assert ask({"temperature": 0, "top_p": 0.5}, do_sample=True, temperature=2.0, fast=fast) == greedy
    assert ask({"temperature": 0.0, "n": 2}, fast=fast) == greedy * 2


def test_harmless_and_neutral_fields_change_nothing():
    harmless = {"model": "m", "user": "u", "stream": True, "stream_options": {}, "metadata": {"a": 1}, "store": True}
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False, "modalities": ["text"]}
    nulls = dict.fromkeys(["temperature", "seed", "stop", "tools", "tool_choice", "response_format", "top_logprobs"])
    assert ask(harmless | neutral | nulls) == ask({})
    assert ask({"response_format": {"type": "text"}}, grammar=SCHEMA) == ask({})


def test_tools_pass_through():
    tool = {"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}
    script = Script(TOKENIZER, '<tool_call>\n{"name": "pick", "arguments": {"a": 7}}\n</tool_call>')
    fields = {"tools": [tool], "tool_choice": "required", "tool_format": "hermes", "max_tokens": 90}
    assert ask(fields, logits_processor=[script], close_at_limit=True)[0].tool_calls[0] == ToolCall("pick", {"a": 7})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"verbosity": "low"}, "verbosity='low' is not supported"),
        ({"moderation": {"model": "any"}}, "moderation=.* is not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "both max_tokens and max_completion_tokens"),
        ({"grammar": int, "response_format": FORMAT}, "both grammar and response_format"),
        ({"response_format": SCHEMA}, "A bare schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "has no schema"),
        ({"n": 0}, "n must be at least 1"),
        ({"logit_bias": {"the": 1}}, "logit_bias must map"),
        ({"temperature": 0, "watermark": GumbelWatermark(1)}, "cannot be watermarked"),
    ],
)
def test_other_fields_are_refused_by_name(fields, message):
    with pytest.raises((TypeError, ValueError), match=f"Prompt 0: .*{message}"):
        ask(fields)


@pytest.mark.parametrize(
    "wrapper",
    [
        NAMED,
        FORMAT,
        {"type": "json_schema", **NAMED},
        {"format": {"type": "json_schema", **NAMED}},
        {"response_format": FORMAT},
        {"type": "function", "function": {"name": "f", "parameters": SCHEMA}},
    ],
)
def test_wrappers_give_their_schema(wrapper):
    assert ask({}, grammar=wrapper)[0].parsed == ask({}, grammar=Grammar.json(wrapper))[0].parsed == {"a": 7}


def test_only_a_dict_without_keywords_warns():
    with pytest.warns(UserWarning, match="no keyword 'name'"):
        Grammar.json({"name": "Order", "description": "Anything."})
    with pytest.raises(GrammarError, match="type"):
        Grammar.json({"type": "json_schema", "name": "a"})
    with warnings.catch_warnings(action="error"):
        for schema in ({}, {"description": "Anything.", "$comment": ""}, {"format": "date"}):
            Grammar.json(schema)
        assert ask({}, grammar={"const": 1, "schema": SCHEMA})[0].parsed == 1


def test_newer_fields_and_a_negative_seed_are_accepted():
    assert ask({"prompt_cache_options": {"ttl": "30m"}, "moderation": None}) == ask({})
    first, again, other = (ask({"seed": seed, "temperature": 2}) for seed in (-7, -7, 7))
    assert first == again != other


@pytest.mark.parametrize("fast", [True, False])
def test_a_request_may_hold_a_list_of_prompts(fast):
    texts, fields = ["the", "a work of", "You"], {"n": 2, "seed": 3, "max_tokens": 6}
    apart = generate(MODEL, TOKENIZER, [*({"prompt": text, **fields} for text in texts), "b"], max_new_tokens=2)
    for prompts in (texts, list(map(TOKENIZER.encode, texts))):
        with passes_of(MODEL) as passes:
            together = generate(
                MODEL, TOKENIZER, [{"prompt": prompts, **fields}, "b"], max_new_tokens=2, fast=fast, batch_size=1
            )
        assert ids_of(together) == ids_of(apart) and max(rows for rows, _ in passes) <= 2
    assert generate(MODEL, TOKENIZER, {"prompt": TOKENIZER.encode("the"), **fields}) == apart[:2]
    with pytest.raises(TypeError, match="at least one"):
        generate(MODEL, TOKENIZER, {"prompt": []})


@pytest.mark.parametrize("fast", [True, False])
def test_top_k_applies_only_if_someone_set_it(fast):
    fields, model = {"temperature": 5, "seed": 1}, tiny_model(TOKENIZER)
    assert ask(fields, fast=fast) == ask(fields | {"top_k": 0}) != ask(fields, top_k=50, fast=fast)
    model.generation_config.top_k = 50
    assert generate(model, TOKENIZER, {"messages": chat(), **fields}, max_new_tokens=20) == ask(fields, top_k=50)


def test_the_descriptions_of_a_response_format_reach_the_model():
    class Described(pydantic.BaseModel):
        a: bool = pydantic.Field(description="Whether it rains")

    def prompt(format_, **fields):
        [request] = Arguments(MODEL, TOKENIZER).requests({"messages": chat(), "response_format": format_, **fields})
        return TOKENIZER.decode(request.prompt.ids)

    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": Described.model_json_schema()}}
    assert "Whether it rains" in prompt(wrapped) and prompt(wrapped) == prompt(Described)
    assert "The answer." in prompt(FORMAT)
    assert prompt(Answer) == prompt(wrapped, show_schema=False) == prompt({"type": "text"}) == prompt(None)
    assert generate(MODEL, TOKENIZER, {"input_ids": [5], "response_format": FORMAT})[0].valid
