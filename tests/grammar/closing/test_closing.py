"""close_at_limit through the public interface. `jsonschema` and `re` judge the text."""

import json
import re

import jsonschema
import pytest
import torch
from support import Prefer, byte_tokens, chat, run, small_tokenizer, texts, tiny_model

from hf_ext import (
    Grammar,
    GrammarLogitsProcessor,
    GumbelWatermark,
    ThinkingBudgetLogitsProcessor,
    fast_decode,
    generate,
    stream,
)
from hf_ext.reasoning.formats import PRESETS, all_markers, preset
from hf_ext.tokens import TOOL_MARKERS, vocabulary_of

pytestmark = pytest.mark.filterwarnings("error:close_at_limit", "error:Another setting")

SMALL = small_tokenizer()
MODEL = tiny_model(SMALL)
SAMPLE = {"do_sample": True, "top_k": 0, "temperature": 2.0}
TEXT = {"type": "string"}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


NOTE = record(title=TEXT, tags={"type": "array", "items": TEXT, "minItems": 1}, stars={"enum": [1, 2, 3]})
LARGE = record(**{f"field_{letter}": TEXT for letter in "abcdefghijkl"})


def close(grammar, limit, prompt="Hello", model=MODEL, tokenizer=SMALL, **options):
    return generate(model, tokenizer, prompt, grammar=grammar, close_at_limit=True, max_new_tokens=limit, **options)


def follow(tokenizer, text):
    """Favour the longest token that continues `text`, for as long as the output is a beginning of it."""
    vocabulary, target, start = vocabulary_of(tokenizer), text.encode(), []

    def processor(input_ids, scores):
        start.append(input_ids.shape[1])
        done = vocabulary.join(input_ids[0, start[0] :].tolist())
        rest, scores = target[len(done) :], scores.clone()
        if target.startswith(done):
            for token in vocabulary.prefixes_of(rest[:40]) if rest else [tokenizer.eos_token_id]:
                scores[:, token] = 100 + 20 * len(vocabulary[token])
        return scores

    return {"logits_processor": [processor]}


MODES = {
    "greedy": {},
    "sampling": SAMPLE | {"num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "assisted": {"assistant_model": tiny_model(SMALL, seed=1)},
    "lookup": {"prompt_lookup_num_tokens": 3},
    "fast_decode": SAMPLE | {"custom_generate": fast_decode, "num_return_sequences": 3},
    "watermark": SAMPLE | {"watermarking_config": GumbelWatermark(7)},
}


@pytest.mark.parametrize("mode", MODES)
def test_every_decoding_mode_ends_valid_with_eos(mode):
    processor = GrammarLogitsProcessor(SMALL, NOTE, close_at_limit=True)
    rows = run(MODEL, SMALL, '{"title": "the", "tags"', processors=[processor], max_new_tokens=45, **MODES[mode])
    for row, text in zip(rows, texts(SMALL, rows), strict=True):
        jsonschema.validate(json.loads(text), NOTE)
        assert SMALL.eos_token_id in row


def test_modes_that_promise_the_same_tokens_give_them():
    [plain] = close(NOTE, 45, fast=False)
    assert (plain.valid, plain.finish_reason) == (True, "length")
    assert not generate(MODEL, SMALL, "Hello", grammar=NOTE, max_new_tokens=45)[0].valid
    for options in ({"fast": True}, MODES["assisted"], MODES["lookup"]):
        assert close(NOTE, 45, **options) == [plain]


def test_a_stream_says_what_generate_says():
    [whole] = close(NOTE, 45)
    deltas = list(stream(MODEL, SMALL, "Hello", grammar=NOTE, close_at_limit=True, max_new_tokens=45))
    assert "".join(delta.content for delta in deltas) == whole.content
    assert deltas[-1].finish_reason == "length"


SCHEMAS = {
    "formats": record(**{name: TEXT | {"format": name} for name in ("date-time", "email", "uri", "ipv6", "uuid")}),
    "patterns": record(a=TEXT | {"pattern": r"^.*\.json$"}, b=TEXT | {"pattern": "^[a-z]+@[a-z]+$", "minLength": 9}),
    "lengths": record(a=TEXT | {"minLength": 40}, b={"type": "array", "items": {"minimum": 10}, "minItems": 18}),
    "numbers": record(a={"type": "integer", "minimum": 700, "multipleOf": 7}, b={"type": "number", "maximum": -2.5}),
    "undeclared keys": {"type": "object", "required": ["first", "second"], "additionalProperties": TEXT},
    "recursive": record(["name"], name=TEXT, kids={"type": "array", "items": {"$ref": "#"}}),
    "unique": {"type": "array", "items": {"enum": ["north", "south", "east"]}, "uniqueItems": True, "minItems": 3},
    "union": {"anyOf": [LARGE, record(x=TEXT)]},
    "any": {},
}


@pytest.mark.parametrize(
    ("name", "whitespace"),
    [*((name, "fixed") for name in SCHEMAS), ("recursive", "flexible"), ("patterns", "flexible")],
)
def test_schemas(name, whitespace):
    limit = {"formats": 170, "lengths": 140}.get(name, 48)
    grammar = Grammar.json(SCHEMAS[name], whitespace=whitespace)
    for result in close(grammar, limit, **SAMPLE):
        assert result.valid, result
        jsonschema.validate(json.loads(result.content), SCHEMAS[name], format_checker=jsonschema.FormatChecker())


PATTERNS = [r"(ab)+c", r"\w+@\w+\.(com|org)", r"[a-z ]*(X[0-9]{60})?!", r"[^#]*#end", r"[一-龥]+。", r"(\w+ ){4}\d{3}"]
SUMS = 'start: sum "=" NUMBER\nsum: sum "+" term | term\nterm: NUMBER | "(" sum ")"\nNUMBER: /[0-9]+/'
BLOCKS = 'root ::= "begin " (root | [a-z]+ ";")* "end."'
GRAMMARS = [
    *((Grammar.regex(pattern), pattern) for pattern in PATTERNS),
    (Grammar.choice(["no", "a far longer answer " * 5]), "no"),
    (Grammar.lark(SUMS), r"[0-9+()]+=[0-9]+"),
    (Grammar.lark('start: "x" %json {"type": "object", "required": ["key"]} "y"'), r'x\s*\{.*"key".*\}\s*y'),
    (Grammar.lark('start: text "ok"\ntext[lazy]: /.*STOP/'), ".*STOPok"),
    (Grammar.gbnf(BLOCKS), r"begin .*end\."),
]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(("grammar", "pattern"), GRAMMARS)
def test_other_grammars(grammar, pattern, kind):
    tokenizer = small_tokenizer(kind)
    for result in close(
        grammar, 20, model=tiny_model(tokenizer), tokenizer=tokenizer, num_return_sequences=3, **SAMPLE
    ):
        assert result.valid, result
        assert re.fullmatch(pattern.replace(r"\w", r"[^@ ]"), result.content, re.DOTALL)


def test_a_model_that_only_opens_brackets_closes_them_all():
    [result] = close(Grammar.json(), 121, logits_processor=[Prefer(*byte_tokens(SMALL, "["))])
    assert result.content == "[" * 60 + "]" * 60


@pytest.mark.parametrize("extra_keys", [False, True])
def test_a_late_token_cannot_open_a_large_object(model, tokenizer, extra_keys):
    schema = record(["text"], text=TEXT, details=LARGE) | {"additionalProperties": extra_keys}
    script = json.dumps({"text": "so " * 30, "details": dict.fromkeys(LARGE["properties"], "")})
    size = len(tokenizer.encode(script))
    for limit in (45, size + 1):
        [result] = close(schema, limit, model=model, tokenizer=tokenizer, **follow(tokenizer, script))
        assert result.valid
        assert result.parsed["text"] == "so " * 30
        assert ("details" in result.parsed) == (limit > size)


@pytest.mark.parametrize("key_order", ["declared", "any"])
def test_a_key_that_only_begins_like_a_required_one(model, tokenizer, key_order):
    schema = {"type": "object", "required": ["z"], "additionalProperties": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}
    for limit in range(7, 16, 2):
        script = follow(tokenizer, '{"zebra and then some more words, which go on and on and on for ever')
        [result] = close(Grammar.json(schema, key_order=key_order), limit, model=model, tokenizer=tokenizer, **script)
        jsonschema.validate(json.loads(result.content), schema)


def test_output_that_fits_is_unchanged(model, tokenizer):
    script = json.dumps(
        {"title": 'A "naïve" title, 结束', "tags": ["one", "two words"], "stars": 3}, ensure_ascii=False
    )
    [plain] = generate(model, tokenizer, "Hello", grammar=NOTE, **follow(tokenizer, script))
    assert plain.content == script
    for spare in (0, 12, 1000):
        [result] = close(
            NOTE, len(plain.token_ids) + spare, model=model, tokenizer=tokenizer, **follow(tokenizer, script)
        )
        assert result.token_ids == plain.token_ids
        assert spare < 12 or result.finish_reason == "stop"


def test_a_real_model(real_model, tokenizer):
    prompt = chat("Write a long story about a cat, in JSON.")
    [result] = close(
        record(story=TEXT | {"minLength": 30}, words={"type": "integer"}), 26, prompt, real_model, tokenizer
    )
    assert (result.valid, result.finish_reason) == (True, "length")
    assert json.loads(result.content).keys() == {"story", "words"}


def test_a_limit_too_small_is_reported_and_other_rows_go_on():
    with pytest.warns(UserWarning, match=r"needs \d+ tokens.* leaves 45") as caught:
        large, note, free = close([LARGE, NOTE, None], 45, ["a", "b", "c"])
    assert (large.valid, large.finish_reason, note.valid, free.valid) == (False, "length", True, None)
    needed = int(re.search(r"needs (\d+)", str(caught[0].message))[1])
    assert close(LARGE, needed)[0].token_ids[-1] == SMALL.eos_token_id
    assert close(LARGE, needed - 1)[0].valid  # the text fits, though EOS does not
    with pytest.warns(UserWarning, match=f"needs {needed} "):
        assert not close(LARGE, needed - 2)[0].valid


def test_an_ending_too_far_to_find_is_reported():
    with pytest.warns(UserWarning, match="found no text"):
        [result] = close(Grammar.regex("a{9000}"), 8)
    assert result.valid is False


def test_own_loop_is_refused():
    processor = GrammarLogitsProcessor(SMALL, NOTE, close_at_limit=True, prompt_length=1)
    with pytest.raises(ValueError, match="close_at_limit"):
        processor(torch.tensor([[5]]), torch.zeros(1, len(SMALL)))


THOUGHTS = {
    "harmony": "<|channel|>analysis<|message|>Hm, 结.<|end|><|start|>assistant<|channel|>final<|message|>",
    "muse": " to=self<|message|>Hm, 结.<|eom|><|start|>assistant to=user<|message|>",
    "inkling": "<|content_thinking|>Hm, 结.<|end_message|><|message_model|><|content_text|>",
}


SWEPT = ["think", "cohere", "kimi_k3", "gemma4", "granite_3_2", *THOUGHTS]  # one of each kind


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_reasoning_is_closed_wherever_the_limit_falls(name):
    """Markers are spelled in many tokens here, so a limit can fall inside each of them."""
    form, grammar = preset(name), Grammar.regex(r"\{[a-z ]*\}")
    opener, closer = form.wrap[0] if getattr(form, "wrap", None) else ("", "")
    thought = THOUGHTS.get(name) or f"{form.start[0]}Hm, 结.{form.end[0]}\n\n{opener}"
    script = f"{thought}{{so it is}}{closer or (form.body_end[0] if name in THOUGHTS else '')}"
    prompt = "Hi" + (form.turn[0] if form.turn else "")
    size = len(SMALL.encode(script))
    thoughts = set()
    # At this limit the shortest answer still fits, but not after the whole thought.
    cutting = len(SMALL.encode(thought.removesuffix(f"\n\n{opener}"))) + 1
    swept = range(size + 2, 30 if name in THOUGHTS else 3, -max(1, size // 4))
    for limit in swept if name in SWEPT else (size + 2, cutting):
        [result] = close(grammar, limit, prompt, reasoning=name, **follow(SMALL, script))
        assert result.valid, (limit, result)
        assert re.fullmatch(r"\{[a-z ]*\}", result.content)
        thoughts.add(result.reasoning.strip())
    assert "Hm, 结." in thoughts
    assert len(thoughts) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["think", "cohere", *THOUGHTS])
@pytest.mark.parametrize("special", [False, True])
def test_a_random_model_ends_its_reasoning(name, special):
    form = preset(name)
    markers = re.findall(r"<[^<>]+>", "".join(all_markers(form))) if special else ()
    tokenizer = small_tokenizer(special=tuple(dict.fromkeys(markers)))
    prompt = form.turn[0] + ("" if name in THOUGHTS else form.start[0])
    options = SAMPLE | {"reasoning": name, "num_return_sequences": 3, "eos_token_id": tokenizer.eos_token_id}
    for result in close(record(a=TEXT), 60, prompt, tiny_model(tokenizer), tokenizer, **options):
        assert result.valid, result


@pytest.mark.parametrize("limit", range(16, 20))
def test_a_character_under_way_is_finished(limit):
    options = follow(SMALL, "😀" * 20)
    options["logits_processor"].insert(0, Prefer(*byte_tokens(SMALL, "a")))  # where no further emoji fits
    [result] = close(Grammar.choice(["y"]), limit, "<think>", reasoning="think", **options)
    assert result.valid
    assert "😀" in result.reasoning
    assert "\ufffd" not in SMALL.decode(result.token_ids)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("budget", [3, 24, 100])
def test_beside_a_thinking_budget(budget, fast):
    options = {"thinking_budget": budget, "fast": fast}
    [result] = close(record(a=TEXT), 40, "<think>", reasoning="think", **options)
    assert result.valid
    assert 0 < result.answer_start <= budget + 3 + len(SMALL.encode("</think>"))


TOOL = {"name": "note", "parameters": NOTE}


@pytest.mark.slow
@pytest.mark.parametrize("special", [(), tuple(sorted(TOOL_MARKERS))], ids=["spelled", "special"])
@pytest.mark.parametrize("dialect", ["hermes", "qwen_xml", "k2_xml", "k2_xml_typed", "k2_json"])
def test_a_required_call_is_finished(dialect, special):
    tokenizer = small_tokenizer(special=special)
    options = SAMPLE | {"tools": [TOOL], "tool_choice": "required", "tool_format": dialect}
    limit = 260 if dialect.startswith("k2_xml") and not special else 130
    [result] = close(None, limit, chat(), tiny_model(tokenizer), tokenizer, **options)
    assert not result.error
    assert result.tool_calls
    for call in result.tool_calls:
        jsonschema.validate(call.arguments, NOTE)


@pytest.mark.parametrize("added", [(), ("<tool_call>", "</tool_call>")])
def test_a_call_that_could_not_be_finished_is_not_begun(added):
    tokenizer = small_tokenizer(added=added)
    call = json.dumps({"name": "note", "arguments": {"title": "t", "tags": ["a"], "stars": 1}})
    script = f"Let me see.<tool_call>\n{call}\n</tool_call>"
    for limit, calls in ((30, 0), (len(tokenizer.encode(script)) + 6, 1)):
        options = {"tools": [TOOL], "tool_format": "hermes"} | follow(tokenizer, script)
        [result] = close(None, limit, chat(), tiny_model(tokenizer), tokenizer, **options)
        assert (result.error, len(result.tool_calls)) == ("", calls)
        assert result.content.startswith("Let me see.")


@pytest.mark.parametrize("loop", [None, fast_decode])
def test_a_long_lead_in_gives_way_whatever_the_order_of_the_plug_ins(loop):
    grammar = GrammarLogitsProcessor(SMALL, record(a=TEXT), reasoning="think", close_at_limit=True)
    budget = ThinkingBudgetLogitsProcessor(SMALL, 2, reasoning="think", lead_in=" and so on" * 20)
    first, second = (
        run(MODEL, SMALL, "<think>", processors=order, max_new_tokens=40, custom_generate=loop)
        for order in ([grammar, budget], [budget, grammar])
    )
    thought, _, answer = texts(SMALL, first)[0].partition("</think>")
    assert first == second and "and so on" in thought and json.loads(answer).keys() == {"a"}
