"""If the model's free answer is in the grammar's language, the grammar changes no token of it."""

import json
import random
import re

import pytest
from support import Prefer, Script, batching, chat, ids_of, load_tokenizer, small_tokenizer, tiny_model
from transformers import T5Config, T5ForConditionalGeneration

from hf_ext import Grammar, GrammarLogitsProcessor, generate

WORDS = ["card", "card payment", "the", "work of", "Licensor", "é", "naïve", "x-1", "42"]


def cases(rng, with_json):
    """Answers, each with a grammar that has it."""
    for _ in range(6):
        options = rng.sample(WORDS, 3)
        yield options[0], Grammar.choice(options)
        yield f"{options[1]} and {options[2]}", Grammar.regex(rf"{re.escape(options[1])} (and|or) [^!]{{1,20}}")
        value = {options[0]: options[1], "n": rng.randint(-99, 999), "tags": options[: rng.randint(0, 2)]}
        kinds = dict(zip(value, ({"type": "string"}, {"type": "integer"}, {"items": {"enum": WORDS}}), strict=True))
        if with_json:
            schema = {"type": "object", "properties": kinds, "required": [*value], "additionalProperties": False}
            yield json.dumps(value, ensure_ascii=False), Grammar.json(schema)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["byte-level", "byte fallback", "t5"])
def test_the_tokenizers_own_spelling_is_left_alone(name, tokenizer):
    if name == "t5":
        tokenizer = load_tokenizer("google-t5/t5-small")
        config = T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
        model, prompt = T5ForConditionalGeneration(config), "Hi"
    else:
        tokenizer = tokenizer if name == "byte-level" else small_tokenizer("pieces")
        model, prompt = tiny_model(tokenizer), chat()
    for answer, grammar in cases(random.Random(0), with_json=name != "t5"):
        tokens = tokenizer.encode(answer, add_special_tokens=False)
        if tokenizer.unk_token_id in tokens:
            continue
        [free] = generate(model, tokenizer, prompt, logits_processor=[Script(tokenizer, tokens)])
        [bound] = generate(model, tokenizer, prompt, logits_processor=[Script(tokenizer, tokens)], grammar=grammar)
        assert (bound.token_ids, bound.content, bound.valid) == (free.token_ids, answer, True)
        plug_ins = [Script(tokenizer, tokens), GrammarLogitsProcessor(tokenizer, grammar)]
        assert ids_of(generate(model, tokenizer, prompt, logits_processor=plug_ins)) == [free.token_ids]


def test_a_space_that_is_text_stays_under_the_grammar():
    tokenizer = small_tokenizer("pieces")
    model, spaced = tiny_model(tokenizer), tokenizer.encode("the", add_special_tokens=False)
    prefilled = [*chat(), {"role": "assistant", "content": "So"}]
    for prompt, grammar, content in [(chat(), " the", " the"), ("raw", "the", "the"), (prefilled, " ?the", " the")]:
        [bound] = generate(
            model, tokenizer, prompt, logits_processor=[Script(tokenizer, spaced)], grammar=Grammar.regex(grammar)
        )
        assert (bound.content, bound.valid) == (content, True)
        assert tokenizer.convert_ids_to_tokens(bound.token_ids)[0].startswith("▁") == content.startswith(" ")


@pytest.mark.parametrize("route", ["packed", "loop", "plug-in", "continuous"])
@pytest.mark.parametrize(("wanted", "expected"), [(",", 7), (".", 7), ("\n", 7), ("q", 700), ("separator", 700)])
def test_a_number_ends_where_the_model_wants_forbidden_punctuation(route, wanted, expected):
    tokenizer = small_tokenizer()
    seven, zero, other = (tokenizer.encode(text)[0] for text in ("7", "0", "," if wanted == "separator" else wanted))
    grammar = Grammar.json(
        {"type": "array", "items": {"minimum": 1, "maximum": 999, "type": "integer"}, "minItems": 1, "maxItems": 1}
    )
    bias = [[[other], 201.0 if wanted == "separator" else 300.0], [[zero], 200.0], [[seven], 100.0]]
    options = {
        "packed": {"grammar": grammar},
        "loop": {"grammar": grammar, "fast": False},
        "plug-in": {"logits_processor": [GrammarLogitsProcessor(tokenizer, grammar)], "fast": False},
        "continuous": {"grammar": grammar, **batching()},
    }
    model = tiny_model(tokenizer, initializer_range=0.001)
    [completion] = generate(model, tokenizer, "a", sequence_bias=bias, **options[route])
    assert completion.content == f"[{expected}]"


@pytest.mark.parametrize(
    ("schema", "expected"),
    [(int, 7), ({"type": "string", "pattern": r"^\d{1,3},\d$"}, "777,7")],
    ids=["root", "string"],
)
def test_only_a_number_is_ended(schema, expected):
    tokenizer = small_tokenizer()
    prefer = Prefer(*(tokenizer.encode(text)[0] for text in ("\n", "7")))
    [completion] = generate(tiny_model(tokenizer), tokenizer, "a", grammar=schema, logits_processor=[prefer])
    assert completion.parsed == expected


def test_a_real_model_reads_past_a_thousands_separator(real_model, tokenizer):
    schema = {"properties": {"population": {"type": "integer"}}, "required": ["population"], "maxProperties": 1}
    question = chat("The town has a population of 12,500. Give the population as JSON.")
    [completion] = generate(real_model, tokenizer, question, grammar=schema | {"type": "object"}, max_new_tokens=20)
    assert completion.parsed == {"population": 12500}
