"""Keys in any order, and keys and items that must not repeat. `jsonschema` and `json` judge the text."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest
from schema_support import Judge, repeats_a_key
from support import Prefer, byte_tokens, chat, run, small_tokenizer, texts, tiny_model

from hf_ext import Grammar, GrammarError, GrammarLogitsProcessor, Quote, ToolFormat, fast_decode, generate
from hf_ext.grammar.closing.plan import Planner
from hf_ext.grammar.grammar import compiled_of
from hf_ext.grammar.state import Constraint, EosMasks, GrammarState
from hf_ext.tokens import vocabulary_of
from hf_ext.tools.dialect import Dialect
from hf_ext.tools.grammars import AllowedCalls, tool_grammar
from hf_ext.tools.presets import PRESETS
from hf_ext.tools.reader import ToolCallReader
from hf_ext.tools.tool import Tool

pytestmark = pytest.mark.filterwarnings("error:close_at_limit")

# Tokens that cross from one key or item to the next, as real vocabularies have.
CROSSING = r'",|", |", "|a"|a",|b", "|", "a|", "a"|"]|a"]|["|["a", |""|"",|'
CROSSING += r'":|": |a":|": 1, "a"|1,|1]|, 1|.0|\"|\u00|61"|},|}]|{}|e,'
TOKENIZER = small_tokenizer(added=tuple(CROSSING.split("|")))
MODEL = tiny_model(TOKENIZER)
TEXT, BOOLEAN = {"type": "string"}, {"type": "boolean"}


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def wide(size, required, value=BOOLEAN, **more):
    keys = [f"k{index}" for index in range(size)]
    return record(keys[:required], **dict.fromkeys(keys, value)) | more


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        ('"a"', r'"\u0061"', r'"\u0062"'),
        ('"😀/"', r'"\ud83d\uDE00\/"', r'"\ud83d\ude01/"'),
        ('""', '""', '" "'),
        ("1", "1.0", "true"),
        ("100", "1e2", "1e3"),
        ("0", "-0.0", "false"),
        ("1", "0.99999999999999999999", "0.999999999999999"),
        ("null", "null", '"null"'),
        ("[1, []]", "[1.0, []]", "[1, {}]"),
        ('{"a": 1, "b": [2]}', '{"b": [2], "a": 1}', '{"a": 1}'),
    ],
)
def test_items_are_compared_by_value(first, same, other):
    judge = Judge(Grammar.json(unique({})))
    assert judge.text(f"[{first}, {other}]")
    assert not judge.text(f"[{first}, {same}]")
    assert not judge.text(f"[{same}, {other}, {first}]")


@pytest.mark.parametrize("key_order", ["declared", "any"])
def test_an_undeclared_key_cannot_come_again(key_order):
    judge = Judge(Grammar.json({"properties": {"a": {}}, "minProperties": 2}, key_order=key_order))
    assert judge.text('{"x": {"x": 1, "y": 1}, "y": [{"x": 1}, {"x": 1}], "xy": 1}')
    for text in ('{"x": 1, "x": 2}', '{"a": {"x": 1, "\\u0078": 2}, "b": 1}', '{"a": 1, "x": 1, "y": 1, "x": 1}'):
        assert not judge.text(text)


def test_a_repeat_rules_out_only_the_branches_that_forbid_it():
    listed = {"type": "array", "items": TEXT}
    branches = [record(["tags", "kind"], tags=tags, kind={"const": n}) for n, tags in enumerate([unique(TEXT), listed])]
    judge = Judge(Grammar.json({"anyOf": branches}))
    accepted = [
        (tags, kind) for tags in ("ab", "aa") for kind in (0, 1) if judge.value({"tags": [*tags], "kind": kind})
    ]
    assert accepted == [("ab", 0), ("ab", 1), ("aa", 1)]
    assert not judge.text('{"tags": ["a"\x1f], "kind": 1}')
    assert Judge(Grammar.json({"anyOf": [unique(TEXT), {"const": ["a", "a"]}]})).value(["a", "a"])


SCARCE = {
    "free strings": unique(TEXT),
    "a pattern": unique(TEXT | {"pattern": "^(a|b|ab)$"}, minItems=2),
    "short strings": unique(TEXT | {"maxLength": 1}),
    "a range": unique({"type": "integer", "minimum": 1, "maximum": 12}, minItems=11),
    "whole numbers": unique({"type": "number", "multipleOf": 1, "minimum": 0, "maximum": 2}),
    "a long enum": unique({"enum": [*("a" * size for size in range(1, 4)), *range(65), None]}, maxItems=12),
    "objects": unique(record(a=BOOLEAN, b={"const": 1})),
    "arrays": unique(unique({"type": ["boolean", "null"]}, maxItems=2), minItems=4),
    "a tuple": unique(TEXT, prefixItems=[{"enum": ["a", "b"]}, {"enum": ["a", "b"]}], minItems=3),
    "contains": unique({"enum": ["a", "b", "c", 1]}, contains=TEXT, minContains=2),
    "either kind": {"anyOf": [unique(TEXT | {"pattern": "^[ab]$"}), {"type": "array", "items": {"enum": ["a", 1]}}]},
    "free keys": {"type": "object", "additionalProperties": {"const": 1}, "minProperties": 3},
    "few keys": {"type": "object", "propertyNames": {"pattern": "^(a|b|ab)$"}, "additionalProperties": {"const": 1}},
    "patterns over all keys": {
        "type": "object",
        "patternProperties": {"^(a|b|ab)$": {"const": 1}},
        "additionalProperties": {"const": 1, "type": "integer"},
        "minProperties": 3,
    },
    "few keys that have a value": {
        "type": "object",
        "patternProperties": {"^(a|b|ab)$": {"const": 1}},
        "additionalProperties": {"type": "integer", "minimum": 2, "maximum": 1},
    },
    "all of few keys": {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 2},
    "70 keys": wide(70, 67, {"const": 1}, maxProperties=69),
}


def walk(state, rng, limit):
    """Take random tokens from the masks, the shortest letters and crossing tokens most often, and check each mask."""
    vocabulary = state.vocabulary
    ends = EosMasks(vocabulary, len(vocabulary), [TOKENIZER.eos_token_id], ())
    mask, written = np.empty(ends.words, np.int32), b""
    for step in range(limit):
        forced = state.matcher.compute_ff_bytes()
        state.fill(mask, ends)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        if allowed == ends.eos:
            return written.decode()
        allowed = [token for token in allowed if token not in ends.eos]
        if not forced and step < 20:
            ordinary = (token for token in range(len(vocabulary)) if token not in vocabulary.special)
            assert allowed == [token for token in ordinary if state.matcher.validate_tokens([token])], written
        likely = [token for token in allowed if set(vocabulary[token]) <= set(b'ab1k", :[]{}')]
        token = rng.choice(likely if likely and rng.random() < 0.95 else allowed)
        written += vocabulary[token]
        state.try_token(token)
        assert state.bound, written
    return None


@pytest.mark.parametrize("name", SCARCE)
def test_masks_allow_no_repeat_and_lead_to_no_dead_end(name, rounds=2):
    rng, finished = random.Random(name), 0
    for whitespace, key_order in (("fixed", "any"), ("flexible", "declared")):
        grammar = Grammar.json(SCARCE[name], whitespace=whitespace, key_order=key_order)
        constraint = Constraint(vocabulary_of(TOKENIZER), compiled_of(grammar), False)
        for _ in range(1 if name == "70 keys" else rounds):
            if text := walk(GrammarState(constraint, None), rng, 900 if name == "70 keys" else 150):
                finished += 1
                jsonschema.validate(json.loads(text), SCARCE[name])
                assert not repeats_a_key(text)
    assert finished


def test_every_valid_array_of_a_small_pattern_is_reachable():
    judge = Judge(Grammar.json(SCARCE["a pattern"]))
    for size in range(5):
        for items in itertools.product(["a", "b", "ab"], repeat=size):
            assert judge.value(items) == (len(set(items)) == size >= 2)


@pytest.mark.parametrize("items", [TEXT | {"pattern": "^[ab]$"}, BOOLEAN, {"type": "integer", "enum": [1, 2]}])
def test_too_few_values_for_min_items(items):
    with pytest.raises(GrammarError, match="unsatisfiable"):
        Grammar.json(unique(items, minItems=3))


def test_items_that_could_use_up_a_later_one_are_refused():
    with pytest.raises(GrammarError, match=r"#/uniqueItems, because earlier items"):
        Grammar.json(unique(False, prefixItems=[{"enum": ["a", "b"]}, {"const": "a"}], minItems=2))


@pytest.mark.parametrize(
    ("required", "more"),
    [
        (100, {"minProperties": 150, "maxProperties": 180}),
        (0, {"dependentRequired": {"k199": ["k198"], "k0": ["k197"]}}),
    ],
)
def test_200_properties_in_any_order(required, more):
    schema, rng = wide(200, required, **more), random.Random(0)
    judge, oracle = Judge(Grammar.json(schema, key_order="any")), jsonschema.Draft202012Validator(schema)
    keys, verdicts = list(schema["properties"]), set()
    for left_out in ([], keys[170:197], keys[60:61] + keys[170:197], keys[99:100], keys[170:199], keys[140:197]):
        value = dict.fromkeys(rng.sample([key for key in keys if key not in left_out], 200 - len(left_out)), True)
        verdicts.add(valid := oracle.is_valid(value))
        assert judge.value(value) == valid
        for key in ("k0", "k99", "k130") if valid else ():
            assert key not in value or not judge.text(json.dumps(value).replace("{", f'{{"{key}": true, '))
    assert True in verdicts


def test_key_order_is_checked():
    with pytest.raises(ValueError, match='key_order must be "declared" or "any"'):
        Grammar.json({}, key_order="sorted")


class Post(pydantic.BaseModel):
    tags: set[str] = pydantic.Field(min_length=4)
    marks: dict[str, bool] = pydantic.Field(min_length=2)


MODES = {
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "assisted": {"assistant_model": tiny_model(TOKENIZER, seed=1)},
    "lookup": {"prompt_lookup_num_tokens": 4},
    "fast_decode": {"custom_generate": fast_decode, "do_sample": True, "num_return_sequences": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_wants_to_repeat_itself_cannot(mode):
    grammar = GrammarLogitsProcessor(TOKENIZER, Grammar.json(Post, key_order="any"), close_at_limit=True)
    processors = [grammar] if mode == "fast_decode" else [Prefer(*byte_tokens(TOKENIZER, '",a')), grammar]
    rows = run(MODEL, TOKENIZER, '["a", "a", "a"]', processors=processors, max_new_tokens=52, **MODES[mode])
    for text in texts(TOKENIZER, rows):
        tags = json.loads(text)["tags"]
        assert len(set(tags)) == len(tags) >= 4
        assert len(Post.model_validate_json(text).marks) >= 2 and not repeats_a_key(text)


@pytest.mark.parametrize("name", ["a range", "arrays", "contains", "free keys", "all of few keys"])
def test_closing_at_the_limit(name):
    options = {"do_sample": True, "top_k": 0, "temperature": 2.0, "close_at_limit": True, "max_new_tokens": 55}
    [result] = generate(MODEL, TOKENIZER, "Hi", grammar=Grammar.json(SCARCE[name], key_order="any"), **options)
    jsonschema.validate(json.loads(result.content), SCARCE[name])


def test_an_ending_is_found_for_200_required_keys():
    schema = wide(200, 200, TEXT)
    state = GrammarState(
        Constraint(vocabulary_of(TOKENIZER), compiled_of(Grammar.json(schema, key_order="any")), False), None
    )
    plan = Planner(state).find(state, b"", None, 5000)
    jsonschema.validate(json.loads(state.vocabulary.join(plan.answer)), schema)


def test_a_set_of_quotes():
    grammar = Grammar.json(unique(TEXT | {"x-quote": True}, minItems=3), source="a b")
    assert {frozenset(json.loads(Judge(grammar).walk(random.Random(n)))) for n in range(4)} == {
        frozenset(["a", "b", "a b"])
    }
    with pytest.raises(GrammarError, match="fewer than 3 different spans"):
        Grammar.json(unique(TEXT | {"x-quote": True}, minItems=3), source="a a")
    wish = Prefer(*byte_tokens(TOKENIZER, '",'))
    [result] = generate(MODEL, TOKENIZER, chat("a b c"), grammar=set[Quote], logits_processor=[wish], max_new_tokens=60)
    # The list ends with the first item at which the model wanted a repeat.
    items = json.loads(result.content)
    assert sorted(items) == sorted(result.parsed) and result.overruled == [f"/{len(items) - 1}"]


ELEMENT = "<$key>$value</$key>"
FORMATS = {
    **{name: PRESETS[name] for name in ("hermes", "qwen_xml", "k2_xml_typed")},
    "python": ToolFormat("[$name($arguments)]", argument="$key=$value", argument_separator=", ", notation="python"),
    "own quotes": ToolFormat("<call>$name$arguments</call>", quote='<|"|>'),
    "elements": ToolFormat("<call $name>$arguments</call>", argument=ELEMENT, string_argument=ELEMENT, separator=""),
}


@pytest.mark.parametrize("name", FORMATS)
def test_tool_arguments_in_every_notation(name):
    """Every key and item is written, and so each is tried again when it has been used."""
    tags = unique(TEXT | {"pattern": "^(a|b|ab)$"}, minItems=3)
    many = wide(66, 66, {"const": 1})
    schema = record(["tags", *many["required"]], tags=tags, k={"const": "a"}, **many["properties"])
    tools = {tool.name: tool for tool in map(Tool, [{"name": "f", "parameters": schema}])}
    dialect = Dialect(FORMATS[name])
    text = Judge(tool_grammar(dialect, AllowedCalls(tools, True, False), None)).walk(random.Random(0), 20_000)
    reader = ToolCallReader(dialect, tools, at_start_only=False)
    reader.feed(text)
    reader.finish()
    assert not reader.problem, text
    [call] = reader.calls
    jsonschema.validate(call.arguments, schema)


def test_each_tool_and_the_answer_keep_their_own_rules():
    listed = {"type": "array", "items": TEXT}
    schemas = {"f": record(tags=unique(TEXT)), "ff": record(tags=listed)}
    tools = {name: Tool({"name": name, "parameters": schema}) for name, schema in schemas.items()}
    unmarked = Dialect(ToolFormat('{"name": "$name", "parameters": $arguments}'))
    judge = Judge(tool_grammar(unmarked, AllowedCalls(tools, False, False), Grammar.json(record(words=unique(TEXT)))))
    for items, distinct in ((["a", "b"], True), (["a", "a"], False)):
        assert judge.value({"name": "f", "parameters": {"tags": items}}) == distinct
        assert judge.value({"name": "ff", "parameters": {"tags": items}})
        assert judge.value({"words": items}) == distinct
