"""`show_schema=True` tells the model the fields, early in the prompt, on every template."""

import datetime
from typing import Literal

import pytest
from input_support import prompt_ids, with_template
from pydantic import BaseModel, Field
from support import chat, small_tokenizer, tiny_model

from hf_ext import Grammar, Quote, generate

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER, max_position_embeddings=8192)


class Part(BaseModel):
    price: float = Field(ge=0, description="In euros")
    parts: list["Part"] = []


class Order(BaseModel):
    """One order."""

    buyer: Quote = Field(description="Who\n  pays")
    placed: datetime.date | None
    state: Literal["open", "paid"]
    parts: list[Part]


def shown(prompt, tokenizer=TOKENIZER, **options):
    return tokenizer.decode(prompt_ids(MODEL, tokenizer, prompt, **{"grammar": Order, "show_schema": True} | options))


def test_the_description():
    assert shown("Text").splitlines() == [
        "Answer in this JSON format:",
        '{"buyer": <Who pays>, "placed": <string, YYYY-MM-DD> | null, "state": "open" | "paid", "parts": '
        '[{"price": <In euros, at least 0>, "parts": [<like parts>, ...] <optional>}, ...]} <One order.>',
        "",
        "Text",
    ]


@pytest.mark.parametrize("schema", [{}, True, int, list[str], dict[str, Part], tuple[int, Part], Part | Order])
def test_any_schema_can_be_described(schema):
    text = shown("Text", grammar=Grammar.json(schema))
    assert "JSON" in text and ("In euros" in text) == ("Part" in repr(schema))


def test_real_templates_show_it_before_the_users_text():
    for name in ("gemma", "gemma3", "gptoss", "llama3_2", "qwen3"):
        tokenizer = with_template(name)
        for system in ([], [{"role": "system", "content": "Be brief."}]):
            try:
                plain = shown([*system, *chat("mytext")], tokenizer, show_schema=False)
            except ValueError:  # the template takes no system message
                continue
            text = shown([*system, *chat("mytext")], tokenizer)
            assert text.index("Who pays") < text.index("mytext"), name
            assert "Be brief." not in plain or text.index("Be brief.") < text.index("Who pays"), name


def test_the_description_is_no_source_of_quotes_and_the_chat_is_unchanged():
    messages = chat("k")
    [completion] = generate(MODEL, TOKENIZER, messages, grammar=Quote, show_schema=True)
    assert (completion.parsed, completion.quotes, messages) == ("k", {"": (0, 1)}, chat("k"))


@pytest.mark.parametrize(
    ("prompt", "grammar", "message"),
    [("a", None, "needs a JSON"), ("a", Grammar.regex("a"), "needs a JSON"), ({"input_ids": [1]}, int, "input_ids")],
)
def test_it_is_never_ignored(prompt, grammar, message):
    with pytest.raises(ValueError, match=message):
        generate(MODEL, TOKENIZER, prompt, grammar=grammar, show_schema=True)
