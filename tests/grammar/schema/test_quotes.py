"""A quote is exactly a span of its source, in whole words: every such span is possible, and nothing else."""

import json
import re
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from support import Script, chat, run, small_tokenizer, texts, tiny_model

from hf_ext import Grammar, GrammarError, GrammarLogitsProcessor, Quote, generate
from hf_ext.grammar import matchers
from hf_ext.grammar.grammar import compiled_of, schema_of
from hf_ext.grammar.schema import compiled
from hf_ext.grammar.schema.spans import find_spans

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
SOURCE = 'He said "a\\b"\n\tto 日本 😀, it\'s <b>\x01 5 of 25'
QUOTE = {"type": "string", "x-quote": True}


class Facts(BaseModel):
    first: Quote = Field(min_length=3, max_length=9)
    maybe: Quote | None
    many: list[Quote] = Field(min_length=2, max_length=3)
    own: str = Field(max_length=2)


def at(value, pointer):
    for step in pointer.split("/")[1:]:
        value = value[int(step) if isinstance(value, list) else step]
    return value


def test_the_language_is_the_spans():
    source = compiled_of(Grammar.json(QUOTE | {"maxLength": 6}, source=SOURCE))
    edges = [at for at in range(len(SOURCE) + 1) if not re.fullmatch("[a-zH0-9]{2}", SOURCE[max(0, at - 1) : at + 1])]
    spans = {text for a in edges for b in edges if 0 < len(text := SOURCE[a:b]) <= 6 and text == text.strip()}
    spans |= {re.sub(r"\s", " ", text) for text in spans}
    for text in {SOURCE[start : start + size] for start in range(len(SOURCE)) for size in range(8)} | spans:
        assert matchers.accepts(source, json.dumps(text, ensure_ascii=False)) == (text in spans), text
    assert not any(matchers.accepts(source, text) for text in ('"n"', '"u0001"', '"\\"'))  # parts of escapes


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=["sampled", "beams"])
@pytest.mark.parametrize("limit", [52, 60, 200])
def test_a_random_model_can_only_quote_and_ends_valid(kind, options, limit):
    tokenizer, sources = small_tokenizer(kind), [SOURCE, "the work of the licensor " * 9]
    chats = [
        [{"role": "system", "content": "zzzz"}, *chat("qqqq"), {"role": "assistant", "content": "?"}, *chat(s)]
        for s in sources
    ]
    options = options | {"max_new_tokens": limit, "close_at_limit": True, "num_return_sequences": 2}
    for index, completion in enumerate(generate(tiny_model(tokenizer), tokenizer, chats, grammar=Facts, **options)):
        assert completion.valid, completion
        value = completion.parsed.model_dump()
        pointers = ["/first", *["/maybe"] * bool(value["maybe"]), *(f"/many/{i}" for i in range(len(value["many"])))]
        quoted = {pointer: sources[index // 2][start:end] for pointer, (start, end) in completion.quotes.items()}
        assert quoted == {pointer: at(value, pointer) for pointer in pointers}


def test_the_schema_is_translated_once_for_all_prompts(monkeypatch):
    calls, translate = [], compiled.translate
    monkeypatch.setattr(compiled, "translate", lambda *args: calls.append(1) or translate(*args))
    monkeypatch.setattr(compiled, "_retranslate", compiled.translate)
    completions = generate(MODEL, TOKENIZER, ["aaa", "bbb", "ccc"], grammar=QUOTE | {"minLength": 3, "title": "once"})
    assert [c.parsed for c in completions] == ["aaa", "bbb", "ccc"] and calls == [1]


def test_the_source_may_be_given_or_be_parts_or_ids():
    parts = [{"role": "user", "content": [{"type": "text", "text": "kkk"}]}]
    prompts = [
        {"prompt": "zzz", "grammar": Grammar.json(QUOTE, source="j")},
        parts,
        {"input_ids": TOKENIZER.encode("v")},
    ]
    completions = generate(MODEL, TOKENIZER, prompts, grammar=QUOTE)
    assert [set(c.parsed) for c in completions] == [{"j"}, {"k"}, {"v"}]
    processor = GrammarLogitsProcessor(TOKENIZER, Grammar.json(Quote, source="j"))
    assert texts(TOKENIZER, run(MODEL, TOKENIZER, processors=[processor])) == ['"j"']


def test_offsets_prefer_a_whole_word_and_a_notebook_shows_them():
    source = "<b> 25 and 5"
    [completion] = generate(MODEL, TOKENIZER, source, grammar=Quote, logits_processor=[Script(TOKENIZER, '"5"')])
    assert completion.quotes == {"": (11, 12)}
    assert '&lt;b&gt; 25 and <mark title="">5</mark>' in completion._repr_html_()


def test_a_quote_that_no_span_fits_is_left_out_where_it_can_be():
    mail = Annotated[Quote, Field(pattern="^[a-z]+@[a-z]+$")]
    missing, found = generate(
        MODEL,
        TOKENIZER,
        ["no mail", "to: a@b"],
        grammar=Annotated[list[mail], Field(max_length=1)] | None,
        do_sample=True,
    )
    assert missing.valid and not missing.parsed and found.valid and found.parsed in (None, [], ["a@b"])
    with pytest.raises(GrammarError, match="Prompt 1: No span of the source, which has 7 characters"):
        generate(MODEL, TOKENIZER, ["to: a@b", "no mail"], grammar=mail)


@pytest.mark.parametrize("syntax", ["hermes", "qwen_xml"])
def test_tool_arguments(syntax):
    def note(where: Annotated[Quote, Field(min_length=4)], more: Quote | None = None):
        """Note a place.

        Args:
            where: A place.
            more: Another.
        """

    options = {
        "tools": [note],
        "tool_choice": "note",
        "tool_format": syntax,
        "max_new_tokens": 90,
        "close_at_limit": True,
    }
    for completion in generate(MODEL, TOKENIZER, chat(SOURCE), do_sample=True, num_return_sequences=4, **options):
        [call] = completion.tool_calls
        quoted = {pointer: SOURCE[start:end] for pointer, (start, end) in completion.quotes.items()}
        assert quoted == {f"/tool_calls/0/arguments/{key}": text for key, text in call.arguments.items() if text}
        assert len(call.arguments["where"]) >= 4


def test_a_string_that_is_not_in_the_source_is_not_valid():
    with pytest.raises(ValueError, match="'/many/1' is not in the source"):
        find_spans(
            schema_of(Grammar.json(Facts)).root,
            {"first": "abc", "maybe": None, "many": ["abc", "z"], "own": "z"},
            "abc",
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grammar.json(Quote, source=""), "source is empty"),
        (lambda: generate(MODEL, TOKENIZER, chat(""), grammar=Quote), "Prompt 0: .* source is empty"),
        (lambda: Grammar.json(Facts, source="ab"), "fits the quote at #/properties/first"),
        (lambda: Grammar.json(Quote, source="a" * 500_001), "limit of 500,000"),
        (lambda: Grammar.json({"type": "array", "x-quote": True}), "put it in its items"),
        (lambda: Grammar.json(str, source="a"), "no Quote"),
        (lambda: Grammar.json(QUOTE | {"enum": ["a"]}), "cannot also be one of"),
        (lambda: GrammarLogitsProcessor(TOKENIZER, Quote), "source=text"),
    ],
)
def test_errors(build, message):
    with pytest.raises(GrammarError, match=message):
        build()
