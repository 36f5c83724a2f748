"""Each shape of a chat gives the prompt that transformers renders from the shape that the template was written for."""

import copy
import json

import numpy as np
import pandas as pd
import pydantic
import pytest
from input_support import as_parts, history, prompt_ids, with_template
from support import chat, small_tokenizer, tiny_model

from hf_ext import generate

ARGUMENTS = {"port": "Brést", "days": [1, 2]}
TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
MODEL = tiny_model(small_tokenizer(), max_position_embeddings=8192)


def ours(tokenizer, prompt):
    return tokenizer.decode(prompt_ids(MODEL, tokenizer, prompt))


def theirs(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, ARGUMENTS) for name in ("qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "glm4moe")],
        ("deepseekv3", TEXT),
    ],
)
def test_every_shape_gives_the_templates_own_prompt(name, expected):
    tokenizer = with_template(name)
    prompt = theirs(tokenizer, history(expected))
    assert "Brést" in prompt
    for messages in (history(ARGUMENTS), history(TEXT, None), history(TEXT, [], as_parts)):
        before = copy.deepcopy(messages)
        assert ours(tokenizer, messages) == prompt
        assert messages == before


def test_a_template_that_reads_only_parts_gets_them():
    tokenizer = with_template("llava_next")
    prompt = theirs(tokenizer, chat([{"type": "text", "text": "Hello there"}]))
    assert "Hello there" in prompt
    assert ours(tokenizer, chat("Hello there")) == prompt


def test_a_clients_objects_and_a_tables_rows_are_messages():
    class Reply(pydantic.BaseModel):
        role: str
        content: str
        tool_calls: list | None = None

    tokenizer, reply = with_template("llama3_1"), {"role": "assistant", "content": "Yes?"}
    prompt = theirs(tokenizer, [*chat(), reply, *chat()])
    assert ours(tokenizer, [*chat(), Reply(**reply), *chat()]) == prompt
    assert ours(tokenizer, {"messages": np.array([*chat(), reply | {"tool_calls": []}, *chat()])}) == prompt


@pytest.mark.parametrize(("name", "role"), [("qwen2_5", "system"), ("smollm2", "developer")])
def test_a_developer_message_is_never_dropped(name, role):
    tokenizer = with_template(name)
    prompt = theirs(tokenizer, [{"role": role, "content": "Be brief."}, *chat()])
    assert ours(tokenizer, [{"role": "developer", "content": "Be brief."}, *chat()]) == prompt


def test_a_tools_result_may_be_any_json():
    tokenizer, messages = with_template("llama3_1"), history(ARGUMENTS)
    messages[2]["content"] = [{"type": "image", "size": 3}, {"type": "tide"}]
    assert ours(tokenizer, messages) == theirs(tokenizer, messages)


def test_broken_arguments_pass_only_where_the_template_copies_text():
    assert '{"port": }' in ours(with_template("qwen3"), history('{"port": }'))
    with pytest.raises(ValueError, match=r"Prompt 0: .* tide are not a JSON object"):
        ours(with_template("qwen3_coder"), history('{"port": }'))


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (chat([{"type": "image", "path": "a.png"}]), "Pass the processor"),
        (chat([{"type": "image_url", "image_url": {"url": "a.png"}}]), "Pass the processor"),
        (chat([{"audio": np.zeros(3)}]), "Pass the processor"),
        (chat([{"type": "image"}]), "holds no image"),
        (chat([{"type": "file", "file": {}}]), "parts of type 'file'"),
        (chat([{"type": "text"}]), "needs a string"),
        (chat([3]), "holds a int"),
        ([{"role": "user", "content": "Hi", "images": ["a.png"]}], "beside its content"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "A tool call must be"),
        (pd.DataFrame({"prompt": ["a", "b"]}), "DataFrame. Pass one column"),
    ],
)
def test_what_would_be_lost_is_refused(prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(MODEL, small_tokenizer(), prompts)


def test_a_tables_column_and_records_are_prompts():
    table = pd.DataFrame({"prompt": ["the", "a work"], "max_tokens": [2, 3]})
    assert len(generate(MODEL, small_tokenizer(), table["prompt"], max_new_tokens=1)) == 2
    assert [len(c.token_ids) for c in generate(MODEL, small_tokenizer(), table.to_dict("records"))] == [2, 3]
