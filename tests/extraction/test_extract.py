"""`extract()`: right on a real model, and sound on a random one, whatever the schema and the document."""

import copy
import itertools
import json
import random
import re
from decimal import Decimal
from typing import Annotated, Literal

import datasets
import pandas as pd
import pytest
import torch
from architectures import tiny
from pydantic import BaseModel, Field
from support import passes_of, small_tokenizer, tiny_model, tokens_fed

from hf_ext import Quote, Quoted, extract
from hf_ext.engine.label_scores import RoutedScorer
from hf_ext.engine.token_tree import Question
from hf_ext.extraction.extractor import Extractor
from hf_ext.extraction.merging import merge
from hf_ext.extraction.passage import Passage
from hf_ext.extraction.values import Leaf, Variant, data_of
from hf_ext.extraction.windows import cut_windows
from hf_ext.sources import Stretch

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER, initializer_range=0.05)
WORDS = [
    "the",
    "work",
    "of",
    "licensor",
    "12.50",
    "Ana",
    "Oslo",
    "notice,",
    "patent.",
    "copy\n",
    "7",
    "(a)",
    "日本",
    "any",
]


class Order(BaseModel):
    customer: Quote = Field(description="A person's name")
    quantity: int = Field(ge=1, le=99)


class Trip(BaseModel):
    city: Quote | None = Field(description="A city")
    day: Quote | None = Field(description="A day of the week")


class Place(BaseModel):
    town: Quote
    code: Quote | None = Field(None, pattern=r"^\d+$")


class Everything(BaseModel):
    place: Place
    total: Quoted[Decimal] = Field(alias="grand/total")
    names: list[Quote] = Field(min_length=1)
    kind: Literal["a", "b"]
    paid: bool | None


def text_of(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def test_absent_values_are_none_and_present_ones_are_found(real_model, tokenizer):
    texts = ["We fly to Lisbon on Friday.", "Will it rain in Oslo?", "Thanks, that is all."]
    full, partial, empty = extract(real_model, tokenizer, texts, Trip)
    assert (full.parsed, partial.parsed) == (Trip(city="Lisbon", day="Friday"), Trip(city="Oslo", day=None))
    assert empty.parsed == Trip(city=None, day=None) and empty.quotes == {}
    assert partial.quotes == {"/city": (16, 20)} and partial.confidence.keys() == {"/city", "/day"}


def test_lists_compete_for_their_items(real_model, tokenizer):
    class Names(BaseModel):
        people: list[Quote] = Field(description="Names of people")
        places: list[Quote] = Field(description="Names of places")

    full, empty = extract(real_model, tokenizer, ["Maria Lopez met Tom Berg in Lisbon.", "It was very cold."], Names)
    assert full.parsed == Names(people=["Maria Lopez", "Tom Berg"], places=["Lisbon"])
    assert empty.parsed == Names(people=[], places=[]) and empty.confidence.keys() == {"/people", "/places"}


def test_a_value_past_its_bound_makes_an_invalid_record_that_names_it(real_model, tokenizer):
    texts = ["Ana Lima ordered 3 lamps.", "Ana Lima ordered 250 lamps."]
    good, bad = extract(real_model, tokenizer, texts, Order)
    assert good.parsed == Order(customer="Ana Lima", quantity=3) and good.overruled == []
    assert (bad.valid, bad.parsed, bad.overruled, bad.confidence["/quantity"]) == (False, None, ["/quantity"], 0)
    assert "/quantity" in bad.error and "maximum of 99" in bad.error


@pytest.mark.slow
def test_a_long_document_has_offsets_into_the_whole(real_model, tokenizer):
    filler = "The rest of the meeting was spent on the budget, and nothing was decided. " * 8
    text = f"Maria Lopez opened it. {filler}Tom Berg took the notes. {filler}Maria Lopez closed it."
    people = {"type": "array", "items": {"type": "string", "x-quote": True}, "description": "Names of people"}
    schema = {"type": "object", "properties": {"people": people}, "required": ["people"]}
    [result] = extract(real_model, tokenizer, text, schema)
    assert result.parsed == {"people": ["Maria Lopez", "Tom Berg"]}
    assert result.quotes["/people/1"][0] == text.index("Tom Berg")


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 0}], ids=["searched", "written"])
def test_every_quote_is_the_documents_own_text(options):
    texts = [text_of(words, seed) + " 3.10" for seed, words in enumerate([1, 9, 30, 500])]
    results = extract(MODEL, TOKENIZER, texts[: 2 if options else 4], Everything, **options)
    assert any(result.valid for result in results) or options
    for text, result in zip(texts, results, strict=False):
        assert result.valid or result.error
        assert all(0 <= confidence <= 1 for confidence in result.confidence.values())
        if result.valid:
            quoted = {pointer: text[start:end] for pointer, (start, end) in result.quotes.items()}
            assert quoted["/place/town"] == result.parsed.place.town
            assert Decimal(quoted["/grand~1total"]) == result.parsed.total
            assert [quoted[f"/names/{n}"] for n in range(len(result.parsed.names))] == result.parsed.names
            assert {"/place/code", "/kind", "/paid"} <= result.confidence.keys()


def test_work_grows_linearly_with_the_document():
    def fed(words):
        with passes_of(MODEL) as shapes:
            extract(MODEL, TOKENIZER, text_of(words), Place)
        return tokens_fed(shapes)

    assert fed(4000) < 4.5 * fed(1000)


@pytest.mark.parametrize(
    "text", [text_of(400), "日本語" * 200, "a" * 900, "One. " * 200, " \n" * 300 + "x" + " " * 300]
)
def test_windows_overlap_and_cover_the_text(text):
    windows = cut_windows(text, list(range(0, len(text), 3)), 40)
    assert all(0 < window.end - window.start <= 120 for window in windows)
    assert all(a.start < b.start < a.end for a, b in itertools.pairwise(windows))
    assert text[windows[0].start : windows[-1].end] == text.strip()


def test_merging_keeps_true_repeats_and_mixes_no_variants():
    tea = [[{"price": Leaf(2.5, 0.9, Stretch(start, start + 4))}] for start in (4, 4, 900)]
    assert data_of(merge(tea)) == [{"price": 2.5}] * 2
    assert data_of(merge([[Leaf("1.5 mg", 1)], [Leaf("15 mg", 1)]])) == ["1.5 mg", "15 mg"]
    assert data_of(merge([{"tax": Leaf(1, 0.9)}, {"total": Leaf(2, 0.9)}])) == {"tax": 1, "total": 2}
    branches = [Variant(k=Leaf("invoice", 0.9), n=Leaf(100, 0.7)), Variant(k=Leaf("refund", 0.2), n=Leaf(7, 0.9))]
    assert data_of(merge(branches)) == {"k": "invoice", "n": 100}


@pytest.mark.parametrize("options", [{"temperature": 0, "top_p": 0.9}, {"do_sample": False, "temperature": 0.7}])
def test_options_that_mean_greedy(options):
    assert extract(MODEL, TOKENIZER, text_of(9), Place, **options) == extract(MODEL, TOKENIZER, text_of(9), Place)


def test_a_quote_may_begin_with_a_sign():
    signed = Annotated[Quote, Field(description=".")]
    assert "-12.50" in [clue.value for clue in clues_of(signed, "-12.50")]


def clues_of(schema, text):
    reader = Extractor(MODEL, TOKENIZER, schema).reader
    return reader.clues([(Passage(text), reader.fields)])[0]


def test_the_table_and_the_scores_go_by_the_parsed_record():
    class Item(BaseModel):
        code: Quoted[int] = Field(validation_alias="Code", serialization_alias="other")
        count: Quoted[int] = 1

    results = extract(MODEL, TOKENIZER, pd.Series(["9007199254740993123", ""], index=["a", "b"]), Item)
    frame = results.to_pandas()
    assert (frame.Code["a"], frame["count"]["a"]) == (9007199254740993123, results[0].parsed.count)
    assert results[:1].evaluate([results[0].parsed]).f1 == results.evaluate(frame[::-1]).f1 == 1


def test_windows_are_merged():
    def window(name, chance, items, paid):
        listed = [Leaf(item, 0.5) for item in items] or Leaf([], 0.9)
        return {"name": Leaf(name, chance), "items": listed, "paid": Leaf(paid, 0.6 if paid else 0.9)}

    windows = [
        window(None, 0.99, [], False),
        window("a", 0.4, ["x", "x", "y"], True),
        window("b", 0.7, ["Y", "z"], False),
    ]
    assert data_of(merge(windows)) == {"name": "b", "items": ["x", "x", "y", "z"], "paid": True}


@pytest.mark.parametrize(
    ("name", "may_pack"), [("gemma3_text", True), ("llama", False), ("bloom", True), ("rwkv", True)]
)
def test_the_scorers_agree_with_plain_passes(name, may_pack):
    model, rng = tiny(name), random.Random(0)
    scorer = RoutedScorer(model, 99, 4, may_pack)
    nodes = [scorer.root.then([5, 6, 7, 8, 9, 10, 11])]
    for turn in range(3):
        nodes += [rng.choice(nodes).then(rng.choices(range(4), k=rng.randint(1, 3))) for _ in range(5)]
        questions = [Question(node, (turn, 20 + turn)) for node in nodes]
        scorer.answer(questions)
        for question in questions:
            ids = torch.tensor([[step.token for step in question.node.path()]], device=model.device)
            expected = model(ids).logits[0, -1].log_softmax(0)[list(question.choice)].logsumexp(0)
            assert question.logprob == pytest.approx(expected.item(), abs=1e-3)
        if turn == 1:
            scorer.keep_only(nodes[-1])
            nodes = nodes[-1:]


def test_a_result_does_not_depend_on_its_neighbours_or_its_line_ends():
    texts = [text_of(12, seed) for seed in range(5)]
    together = extract(MODEL, TOKENIZER, texts, Place)
    for text, result in zip(texts, together, strict=True):
        [alone] = extract(MODEL, TOKENIZER, text.replace("\n", "\r\n"), Place)
        assert alone.parsed.town.split() == result.parsed.town.split()
        assert alone.confidence == pytest.approx(result.confidence, abs=1e-3)


def test_a_bad_document_does_not_stop_the_others():
    texts = ["", " \n", None, float("nan"), b"bytes", "half \ud800", "no digits", "costs 4", "poison 5"]
    model, poison = copy.deepcopy(MODEL), TOKENIZER.encode("5")[0]

    def fail(_, ids):
        if poison in ids[0]:
            raise RuntimeError("broken")

    model.get_input_embeddings().register_forward_pre_hook(fail)
    results = extract(model, TOKENIZER, texts, Quoted[int])
    reasons = [*["is empty"] * 4, "got bytes", "surrogate", "has no number", "", "broken"]
    assert all(reason in result.error for reason, result in zip(reasons, results, strict=True))
    assert [result.parsed for result in results if result.valid] == [4]


def test_a_broken_model_is_an_error_and_not_a_list_of_failures():
    model = copy.deepcopy(MODEL)
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    with pytest.raises(RuntimeError, match="NaN"):
        extract(model, TOKENIZER, "a", Quote)


@pytest.mark.parametrize(
    ("schema", "text", "bound"),
    [
        ({"type": "integer", "x-quote": True}, "0.75", "an integer"),
        ({"type": "number", "x-quote": True, "exclusiveMinimum": 5}, "5", "exclusiveMinimum of 5"),
        ({"type": "string", "x-quote": True, "maxLength": 3}, "licensor", "maxLength of 3"),
        ({"type": "array", "items": {"type": "integer", "x-quote": True}, "minItems": 2}, "7", "minItems of 2"),
    ],
)
def test_each_bound_is_named(schema, text, bound):
    [result] = extract(MODEL, TOKENIZER, text, schema)
    assert not result.valid and result.overruled == [""] and bound in result.error


def test_the_prompt_has_the_fields_the_instructions_and_the_examples():
    seen, examples = [], [("paid 1,200.50 in Oslo", {"town": "Oslo", "paid": 1200.5})]
    quote = {"x-quote": True, "description": "Where it was"}
    schema = {"properties": {"town": {"type": "string"} | quote, "paid": {"type": "number", "x-quote": True}}}
    with MODEL.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0][0].tolist())):
        extract(MODEL, TOKENIZER, ["1 a", "2 b"], schema, instructions="Be exact.", examples=examples, batch_size=1)
    text = TOKENIZER.decode(seen)
    for part in ("- town: Where it was", "Be exact.", "Text: paid 1,200.50", '{"town": "Oslo", "paid": "1,200.50"}'):
        assert text.count(part) == 1


def test_a_model_without_a_chat_template():
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = None
    assert extract(MODEL, tokenizer, "only 7", Quoted[int], examples=[("a 2", 2)])[0].parsed == 7


def test_columns_go_in_and_a_frame_comes_out():
    column = pd.Series(["Oslo", None, "Oslo"], index=[7, 8, 9])
    results = extract(MODEL, TOKENIZER, column, Place)
    frame = results.to_pandas()
    assert list(frame.columns) == ["town", "code", "valid", "error", "confidence.town", "confidence.code"]
    assert frame.valid.to_dict() == {7: True, 8: False, 9: True} and frame.town[9] == "Oslo"
    assert list(results[1:].to_pandas().index) == [8, 9]
    for documents in (datasets.Dataset.from_dict({"text": ["Oslo"]})["text"], iter(["Oslo"])):
        assert extract(MODEL, TOKENIZER, documents, Place)[0].parsed.town == "Oslo"
    assert extract(MODEL, TOKENIZER, [], Place).to_pandas().shape == (0, 6)


def test_a_notebook_highlights_the_spans_and_keeps_text_as_text():
    html = extract(MODEL, TOKENIZER, ["<script> 7", ""], Quoted[int])._repr_html_()
    assert '&lt;script&gt; <mark title="">7</mark>' in html and "<script>" not in html and "is empty" in html


def test_progress(capsys):
    extract(MODEL, TOKENIZER, ["1", "2"], Quoted[int], batch_size=1)
    assert re.search(r"Extracting.*2/2", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"documents": pd.DataFrame({"text": ["a"]})}, "whole table"),
        ({"documents": datasets.Dataset.from_dict({"text": ["a"]})}, "whole table"),
        ({"documents": b"a"}, "got bytes"),
        ({"schema": json.dumps({"type": "string"})}, "JSON schema as a dict"),
        ({"schema": None}, "schema must be"),
        ({"examples": ["a"]}, "Example 0 must be a pair"),
        ({"examples": [("a", {"twon": "a"})]}, "Example 0: The schema has no field 'twon'"),
        ({"examples": [("a", {"town": "a", "code": "x"})]}, "Example 0: .*code"),
        ({"examples": [(text_of(2000), {"town": "a"})]}, "Use fewer or shorter examples"),
        ({"stop": "a"}, "stop= does not apply"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        extract(MODEL, TOKENIZER, **{"documents": "a", "schema": Place} | arguments)
