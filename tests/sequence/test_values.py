"""Values are whole and in the source, and a bound never overrules the model in silence."""

import datetime
import json
import warnings
from decimal import Decimal
from typing import Annotated

import pytest
import torch
from pydantic import AwareDatetime, BaseModel, Field, NaiveDatetime
from support import Prefer, batching, chat, run, small_tokenizer, texts, tiny_model
from transformers import LogitsProcessor

from hf_ext import Grammar, GrammarError, GrammarLogitsProcessor, Quote, Quoted, fast_decode, generate, stream
from hf_ext.engine.passes.trial import trial_of
from hf_ext.grammar import matchers
from hf_ext.grammar.grammar import compiled_of
from hf_ext.sources.numerals import find_numerals
from hf_ext.tokens import vocabulary_of

TOKENIZER = small_tokenizer()
VOCABULARY = vocabulary_of(TOKENIZER)
MODEL = tiny_model(TOKENIZER)
PROMPT = chat("Hi")
CLOSERS = [VOCABULARY.spell(mark)[0] for mark in (b'"', b"]", b"}", b",")]


def wanting(text, prompt=PROMPT):
    """A model that writes `text` byte by byte, and after it or off it, prefers to close what is open.

    It is the logits of its head that are scripted, so every route sees them. Position tells which byte is due.
    """
    model, data = tiny_model(TOKENIZER), text.encode()
    ids = TOKENIZER.encode(prompt) if isinstance(prompt, str) else None
    start = len(ids or TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
    seen = {}

    def note(_, args, kwargs):
        seen["ids"], seen["positions"] = kwargs["input_ids"][0].tolist(), kwargs["position_ids"][0].tolist()
        seen["kept"] = kwargs.get("logits_to_keep")

    written = {}

    def script(_, args, output):
        kept = seen["kept"]
        rows = range(len(seen["ids"]))[-output.logits.shape[1] :] if kept is None or isinstance(kept, int) else kept
        written.update(zip(seen["positions"], seen["ids"], strict=True))
        output.logits.zero_()
        for row, index in enumerate(rows):
            so_far = VOCABULARY.join(written[at] for at in range(start, seen["positions"][int(index)] + 1))
            output.logits[0, row, [TOKENIZER.eos_token_id, *CLOSERS]] = torch.arange(25.0, 20, -1).to(model.device)
            if data.startswith(so_far) and so_far != data:
                output.logits[0, row, VOCABULARY.spell(data[len(so_far) :][:1])] = 50

    # The script follows one sequence, which a trial of several would upset. So it comes later, as a library's hook.
    trial_of(model)
    note.__module__ = script.__module__ = "torch.scripted"
    model.register_forward_pre_hook(note, with_kwargs=True)
    model.register_forward_hook(script)
    return model


def answer(text, grammar, prompt=PROMPT, **options):
    [completion] = generate(wanting(text, prompt), TOKENIZER, prompt, grammar=grammar, **options)
    return completion


def accepts(schema, source, value):
    return matchers.accepts(compiled_of(Grammar.json(schema, source=source)), json.dumps(value, ensure_ascii=False))


class Order(BaseModel):
    quantity: int = Field(ge=1, le=99)
    name: str = Field(max_length=5)
    tags: list[str] = Field(max_length=2)


def order(quantity="3", name="Ana", tags='["a"]'):
    return f'{{"quantity": {quantity}, "name": "{name}", "tags": {tags}}}'


OVERRULED = {
    "nothing": (Order, order(), []),
    "values that just reach their bounds": (Order, order("99", "Hanna", '["a", "b"]'), []),
    "a maximum": (Order, order(quantity="250"), ["/quantity"]),
    "a minimum": (Order, order(quantity="0"), ["/quantity"]),
    "a sign": (Order, order(quantity="-4"), ["/quantity"]),
    "a fraction for an integer": (Order, order(quantity="1.75"), ["/quantity"]),
    "a maxLength": (Order, order(name="Ana Lima"), ["/name"]),
    "a maxItems": (Order, order(tags='["a", "b", "c"]'), ["/tags"]),
    "a maxItems of numbers": (Annotated[list[int], Field(max_length=2)], "[1, 2, 3]", [""]),
    "a minItems": (Annotated[list[bool], Field(min_length=2)], "[true]", [""]),
    "an item's minimum": (list[Annotated[int, Field(ge=10)]], "[10, 5]", ["/1"]),
    "a minLength": (Annotated[str, Field(min_length=3)], '"a"', [""]),
    "a lone integer": (int, "0.75", [""]),
    "a last integer": (dict[str, int], '{"a": 0.75}', ["/a"]),
    "a lone minimum": (Annotated[int, Field(ge=10)], "5", [""]),
    "a lone maximum": (Annotated[int, Field(le=99)], "250", [""]),
    "a branch of oneOf": ({"oneOf": [{"type": "number", "maximum": 30}, {"type": "null"}]}, "45", [""]),
    "a repeat": (set[str], '["a", "a"]', ["/1"]),
}
ROUTES = {"packed": {}, "loop": {"fast": False}, "drafts": {"prompt_lookup_num_tokens": 3}}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", OVERRULED)
def test_overruled_values_are_named(case, route):
    grammar, wanted, pointers = OVERRULED[case]
    completion = answer(wanted, grammar, **ROUTES[route])
    assert completion.valid and completion.overruled == pointers
    assert (completion.content == wanted) == (not pointers)


def test_an_overruled_value_has_no_confidence():
    completion = answer(order(quantity="250"), Order, logprobs=0)
    assert completion.parsed.quantity == 25 and completion.confidence["/quantity"] == 0
    assert answer(order(), Order, logprobs=0).confidence["/quantity"] > 0.99
    assert "overruled: /quantity" in completion._repr_html_()


def test_overruling_under_beams_and_continuous_batching():
    class Digits(LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores.index_fill(1, torch.tensor(VOCABULARY.spell(b"7"), device=scores.device), 100)

    small, digit = Annotated[int, Field(ge=0, le=99)], {tuple(VOCABULARY.spell(b"7")): 100.0}
    for options in ({"num_beams": 2, "logits_processor": [Digits()]}, {"sequence_bias": digit, **batching()}):
        [completion] = generate(MODEL, TOKENIZER, PROMPT, grammar=small, length_penalty=0.0, **options)
        assert (completion.parsed, completion.overruled) == (77, [""])


@pytest.mark.parametrize("options", [{}, {"custom_generate": fast_decode}], ids=["loop", "fast_decode"])
def test_the_plug_in_warns_of_an_overruled_value(options):
    processors = [GrammarLogitsProcessor(TOKENIZER, Order)]
    with pytest.warns(UserWarning, match="'/quantity' is not what the model wanted"):
        run(wanting(order("250"), "Hi\n"), TOKENIZER, "Hi\n", processors=processors, max_new_tokens=60, **options)
    with warnings.catch_warnings(action="error"):
        run(wanting(order("25"), "Hi\n"), TOKENIZER, "Hi\n", processors=processors, max_new_tokens=60, **options)


@pytest.mark.parametrize("route", ["packed", "loop"])
@pytest.mark.parametrize("digits", ["1" + "0" * 99, "1234567890" * 10, str(7**118)])
def test_a_runaway_number_is_ended_and_never_valid(digits, route):
    completion = answer(f"[{digits}]", list[int], **ROUTES[route])
    assert completion.valid is False and "kept adding digits" in completion.error
    assert completion.overruled == ["/0"] and len(completion.content) <= 42


def test_digits_that_run_away_as_the_second_choice():
    [completion] = generate(MODEL, TOKENIZER, PROMPT, grammar=int, logits_processor=[Prefer(*VOCABULARY.spell(b"q1"))])
    assert (completion.valid, completion.overruled) == (False, [""])


@pytest.mark.parametrize(
    ("grammar", "wanted", "value"),
    [
        (int, "18446744073709551615", 2**64 - 1),
        (int, str(2**128), 2**128),
        (Annotated[int, Field(le=10**31)], str(10**30), 10**30),
        (float, "71." + "0" * 300, 71.0),
        (float, "0." + "3" * 300, 1 / 3),
        (str, f'"{"0" * 60}"', "0" * 60),
    ],
)
def test_long_numbers_that_are_no_runaways(grammar, wanted, value):
    completion = answer(wanted, grammar)
    assert (completion.parsed, completion.overruled) == (value, []) and len(completion.content) < 70


@pytest.mark.parametrize("item", ['"lamp"', '"lamp", "a, b"', '{"a": ["x", "y"], "b": 1}'])
def test_a_list_that_loops_is_ended(item):
    grammar = {"type": "object", "properties": {"items": {"type": "array"}}, "required": ["items"]}
    completion = answer('{"items": [' + ", ".join([item] * 200), grammar)
    assert completion.finish_reason == "stop" and completion.overruled == ["/items"]
    assert len(completion.content) < 260


def test_a_list_may_repeat_as_far_as_its_schema_expects():
    wanted = json.dumps(["O"] * 60)
    assert answer(wanted, Annotated[list[str], Field(max_length=60)]).content == wanted
    assert answer(json.dumps([0] * 100), list[int]).parsed == [0] * 100


@pytest.mark.parametrize(
    ("source", "whole", "parts"),
    [
        ("TOTAL RM 1,234.50", ["1,234.50", "RM 1,234.50"], ["234.50", "1,234", "50", "TOT", " RM"]),
        ("Book a table.", ["Book", "a table", "table."], ["Boo", "ook", "Book ", "a t"]),
        ("On 28/02/2018, 419060-A", ["28/02/2018", "419060-A"], ["2018", "419060", "A"]),
        ("Ana's Oslo-based firm", ["Ana", "Oslo", "Oslo-based"], ["An", "base"]),
        ("東京都に住む iPhone を", ["東京", "京都", "iPhone"], ["Phone"]),
        ("नई दिल्ली में, cafe\u0301 ฉันรักไทย", ["दिल्ली", "cafe\u0301", "ไทย"], ["दिल", "cafe"]),
        ("a\\n b\r\n\tc", ["a\\n", "b c", "b\r\n\tc"], ["b\r\n", "\tc", "bc"]),
    ],
)
def test_quotes_keep_to_whole_words(source, whole, parts):
    assert [text for text in whole + parts if accepts(Quote, source, text)] == whole


def test_a_pattern_may_take_a_part_of_a_code():
    year = Annotated[Quote, Field(pattern=r"^\d{4}$")]
    assert answer('"2018"', year, chat("12018 on 28/02/2018")).quotes == {"": (15, 19)}


@pytest.mark.parametrize("written", ["12 High Street, Leeds LS1 4AB", "12 High Street,\r\n  Leeds LS1 4AB"])
def test_a_quote_crosses_a_line_break(written):
    source = "To: 12 High Street,\r\n  Leeds LS1 4AB\nThanks"
    completion = answer(json.dumps([written]), list[Quote], chat(source))
    assert completion.parsed == [source[4:36]] == ["12 High Street,\r\n  Leeds LS1 4AB"]
    assert completion.quotes == {"/0": (4, 36)}


def test_a_tools_quote_has_the_sources_line_break():
    def post(to: Quote):
        """Send it.

        Args:
            to: Where.
        """

    prompt, options = chat("High Street\nLeeds"), {"tools": [post], "tool_choice": "post", "tool_format": "hermes"}
    wanted = '<tool_call>\n{"name": "post", "arguments": {"to": "High Street Leeds"}}\n</tool_call>'
    ids = TOKENIZER.apply_chat_template(prompt, tools=[post], add_generation_prompt=True, tokenize=False)
    [call] = [c for delta in stream(wanting(wanted, ids), TOKENIZER, prompt, **options) for c in delta.tool_calls]
    assert call.arguments == {"to": "High Street\nLeeds"}


OSLO = "Ana lives in Oslo. Bo left Oslo for Bergen. Cy flies to Oslo"


def test_a_list_points_at_successive_mentions():
    assert list(answer('["Oslo", "Oslo", "Oslo"]', list[Quote], chat(OSLO)).quotes.values()) == [
        (13, 17),
        (27, 31),
        (56, 60),
    ]
    assert answer('["Bergen", "Oslo"]', list[Quote], chat(OSLO)).quotes["/1"] == (56, 60)


@pytest.mark.parametrize(
    ("value", "source", "start"),
    [
        ({"name": "Bo", "city": "Oslo"}, OSLO, 27),
        ({"name": "Cy", "city": "Oslo"}, OSLO, 56),
        ({"name": "Oslo Bank", "city": "Oslo"}, "Oslo Bank, in Oslo", 14),
        ({"city": "Oslo"}, "Born: Oslo\nCity: Oslo", 17),
    ],
)
def test_a_lone_value_points_at_the_mention_that_was_meant(value, source, start):
    assert answer(json.dumps(value), dict[str, Quote], chat(source)).quotes["/city"][0] == start


@pytest.mark.parametrize("source", [OSLO, "Oslo", "in Oslo", "Oslo, Oslo"])
def test_a_list_quotes_no_more_often_than_the_source(source):
    wanted = json.dumps(["Oslo"] * 50)
    completion = answer(wanted, list[Quote], chat(source))
    assert completion.parsed.count("Oslo") == source.count("Oslo")
    assert len(completion.parsed) <= source.count("Oslo") + 1 and len(completion.overruled) == 1
    processors = [GrammarLogitsProcessor(TOKENIZER, Grammar.json(list[Quote], source=source))]
    with pytest.warns(UserWarning, match="not what the model wanted"):
        rows = run(wanting(wanted, "Hi\n"), TOKENIZER, "Hi\n", processors=processors, max_new_tokens=99)
    assert json.loads(texts(TOKENIZER, rows)[0]) == completion.parsed


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("TOTAL RM 1,234.50", [1234.5]),
        ("RM12.50 or $.99, 4kg", [12.5, 0.99, 4]),
        ("1.234,50 €", [1234.5]),
        ("1.234 €", [1234]),
        ("1.234 m", [1.234]),
        ("1,234 lamps", [1234]),
        ("1,234 kg at 2,50", [1.234, 2.5]),
        ("CHF 1'234.50, 1\u00a0234,5 and 1,23,456", [1234.5, 1234.5, 123456]),
        ("1 234,50", [1, 1234.5, 234.5]),
        ("(12.00) ($5) (2018)", [-12, -5, 2018]),
        ("-5 °C, −3, -$4.00, RM-0.02 and 7.50-", [-5, -3, -4, -0.02, -7.5]),
        ("10-12 days, a 5-star hotel", [10, 12, 5]),
        ("28/02/2018 22:55 2018-01-05 28.02.2018 419060-A COVID-19 v1.2.3", []),
        ("2018,2019,2020. May 5,2020", [2018, 2019, 2020, 5, 2020]),
        ("USD-5.00, EUR-1.200,00, 1,200- and 温度-5度", [-5, -1200, -1200, -5]),
        ("B12, SKU12E3, 12345678901234567.89, RM12, x2, １，２３４円", [12, 2, 1234]),
        ("٣٫٥ and １２ and 1.5e-3", [3.5, 12, 0.0015]),
    ],
)
def test_numbers_as_people_write_them(text, values):
    assert [float(numeral.readings[0]) for numeral in find_numerals(text)] == values


def test_a_quoted_number_is_one_that_the_source_has():
    source, tried = "3 at RM 1,234.50, less (12.00)", [3, 3.0, 1234.5, -12, 12, 1, 234.5, 1234, 50, 1234.51, -3]
    assert [value for value in tried if accepts(Quoted[float], source, value)] == [3, 3.0, 1234.5, -12, 12]
    assert [value for value in tried if accepts(Annotated[Quoted[int], Field(gt=0)], source, value)] == [3, 12]
    completion = answer("1234.50", Quoted[Decimal], chat(source))
    assert (completion.parsed, completion.quotes) == (Decimal("1234.50"), {"": (8, 16)})
    assert answer("7", Quoted[int] | None, chat("none")).parsed is None
    with pytest.raises(GrammarError, match="No span of the source"):
        Grammar.json(Quoted[int], source="0.5 of it")


@pytest.mark.parametrize("prompt", ["The answer is", [*chat(), {"role": "assistant", "content": "The answer is"}]])
def test_json_may_follow_a_sentence_after_a_space(prompt):
    text = (
        prompt
        if isinstance(prompt, str)
        else TOKENIZER.apply_chat_template(prompt, tokenize=False, continue_final_message=True)
    )
    [completion] = generate(wanting(" 15", text), TOKENIZER, prompt, grammar=int)
    assert (completion.parsed, completion.content) == (15, "15")
    processors = [GrammarLogitsProcessor(TOKENIZER, int)]
    assert texts(TOKENIZER, run(wanting(" 15", text), TOKENIZER, text, processors=processors)) == [" 15"]
    assert answer(" 15", int).parsed != 15  # a reply begins without one


@pytest.mark.parametrize(
    ("kind", "local", "zoned"),
    [
        (datetime.datetime, True, True),
        (datetime.time, True, True),
        (AwareDatetime, False, True),
        (NaiveDatetime, True, False),
    ],
)
def test_a_zone_only_where_the_type_demands_one(kind, local, zoned):
    text, grammar = "10:30:00" if kind is datetime.time else "2026-01-05T10:30:00", compiled_of(Grammar.json(kind))
    assert [matchers.accepts(grammar, f'"{text}{zone}"') for zone in ("", "+01:00")] == [local, zoned]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"type": "integer"}}}, {"a": 1}, "text"),
        ({"type": "object", "properties": {"a": {"properties": {"b": {"const": 1}}}}}, {"a": {}}, {"a": 1}),
        ({"type": "string", "max_length": 2}, "ab", "abc"),
        ({"type": "array", "max_length": 1}, [1], [1, 2]),
        ({"type": "integer", "le": 5, "colour": "red"}, 5, 6),
        ({"type": "object", "properties": {"max_length": {"type": "integer"}}}, {"max_length": 1}, {"max_length": ""}),
    ],
)
def test_a_slip_in_a_schema_is_read_as_it_was_meant(schema, good, bad):
    grammar = compiled_of(Grammar.json(schema))
    assert matchers.accepts(grammar, json.dumps(good)) and not matchers.accepts(grammar, json.dumps(bad))


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "string"},
        {"name": {"type": "string"}},
        {"title": "str", "tags": ["str"]},
        {"total": "number", "items": [{"name": "string"}]},
    ],
)
def test_fields_without_a_schema_around_them_are_refused(schema):
    with pytest.raises(GrammarError, match=r'lists its fields at the top.*"properties"'):
        Grammar.json(schema)
