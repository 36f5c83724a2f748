"""Calls that a model writes a little differently from its template, and markers that begin alike."""

import pytest
from support import Script, chat, run, small_tokenizer, tiny_model
from tool_support import CLOCK, INTEGER, STRING, TOOLS, rendered, scripted, tool, with_template

from hf_ext import Grammar, GrammarLogitsProcessor, ReasoningSplitter, ToolCall, ToolFormat, generate, stream

BEGIN, END, CALL, CLOSE = (
    f"<|tool_{name}|>" for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_end")
)
SECTIONS = ToolFormat(f"{CALL}$name $arguments{CLOSE}", begin=BEGIN, separator="", end=END)


def written_as_is(tokenizer, text, **options):
    """The calls in `text`, which the grammar must let pass and the splitter must read alike."""
    reply = scripted(tokenizer, text, **options)
    assert (tokenizer.decode(reply.token_ids[:-1]), reply.error) == (text, "")
    splitter = ReasoningSplitter(
        tokenizer, tools=options.get("tools", TOOLS), tool_format=options.get("tool_format", "auto")
    )
    assert splitter.parse(text).tool_calls == reply.tool_calls
    return reply.tool_calls


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("count", [1, 2])
def test_markers_that_begin_alike_stay_tokens(kind, count):
    tokenizer = small_tokenizer(**{kind: (BEGIN, END, CALL, CLOSE)})
    text = BEGIN + f"{CALL}clock {{}}{CLOSE}" * count + END
    reply = scripted(tokenizer, text, tool_format=SECTIONS)
    assert reply.token_ids[:-1] == tokenizer.encode(text) and reply.tool_calls == [CLOCK] * count
    plugin = GrammarLogitsProcessor(tokenizer, tools=TOOLS, tool_format=SECTIONS)
    rows = run(tiny_model(tokenizer), tokenizer, processors=[Script(tokenizer, text), plugin], max_new_tokens=40)
    assert rows == [reply.token_ids]


@pytest.mark.parametrize("reasoning", [None, "think_response"])
@pytest.mark.parametrize("lead", ["", "So "])
@pytest.mark.parametrize("fast", [True, False])
def test_any_grammar_may_choose_between_such_markers(reasoning, lead, fast):
    tokenizer = small_tokenizer(added=(END, CALL))
    marker = tokenizer.convert_tokens_to_ids(CALL)
    options = {"sequence_bias": {(marker,): 100.0}, "reasoning": reasoning, "fast": fast, "max_new_tokens": 40}
    options |= {"suppress_tokens": [i for i in range(len(tokenizer)) if tokenizer.decode(i)[:1] in "\r\n"]}
    [reply] = generate(
        tiny_model(tokenizer), tokenizer, chat(), grammar=Grammar.choice([lead + END, lead + CALL]), **options
    )
    assert (reply.content, reply.token_ids[-2]) == (lead + CALL, marker)


@pytest.mark.parametrize("name", ["qwen3_coder", "nemotron_3_nano"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "Oslo", "Oslo"),
        (STRING, "", ""),
        (STRING, "a </parameter> b", "a </parameter> b"),
        ({"type": "string", "enum": ["C", "F"]}, "F", "F"),
        ({"type": "string", "pattern": "^[a-z]+$"}, "ab", "ab"),
        (INTEGER, "3", 3),
        ({"type": "array", "items": INTEGER}, "[1, 2]", [1, 2]),
        ({"type": ["string", "integer"]}, "3", 3),
    ],
)
def test_a_closing_tag_needs_no_line_break_before_it(name, schema, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}</parameter>\n<parameter=b>\nx\n</parameter>\n</function>"
    calls = written_as_is(with_template(name), call + "\n</tool_call>", tools=[tool("f", a=schema, b=STRING)])
    assert calls == [ToolCall("f", {"a": value, "b": "x"})]


def test_an_argument_that_was_closed_on_its_line_cannot_come_again():
    tools = [{"name": "f", "parameters": {"properties": {}, "additionalProperties": STRING}}]
    text = "<tool_call>\n<function=f>\n" + "<parameter=a>\nx</parameter>\n" * 2 + "</function>\n</tool_call>"
    reply = scripted(small_tokenizer(), text, tools=tools, tool_format="qwen_xml", close_at_limit=True)
    assert reply.error == "" and reply.tool_calls[0].arguments["a"] == "x"


@pytest.mark.parametrize("name", ["gemma4", "qwen3_coder", "glm4moe"])
@pytest.mark.parametrize("declared", [False, True])
def test_keys_of_several_words(name, declared):
    members = {"Basic Chain": 1, "Basic": 2, "Price (USD)": 3}
    properties = dict.fromkeys(members, INTEGER) if declared else {}
    inner = {"type": "object", "properties": properties, "additionalProperties": INTEGER}
    tools = [tool("f", at=inner, **properties)]
    tools[0]["function"]["parameters"]["additionalProperties"] = INTEGER
    tokenizer, call = with_template(name), ToolCall("f", {"at": members, **members})
    text = rendered(tokenizer, [call], tools=tools).partition("<|im_end|>")[0].partition("<|tool_response>")[0]
    assert written_as_is(tokenizer, text, tools=tools) == [call]


@pytest.mark.parametrize("again", ["a b:2", "a b :2"])
def test_a_key_of_several_words_comes_once(again):
    tools = [tool("f", at={"type": "object", "additionalProperties": INTEGER})]
    text = f"<|tool_call>call:f{{at:{{a b:1,{again}}}}}<tool_call|>"
    reply = scripted(with_template("gemma4"), text, tools=tools, close_at_limit=True)
    assert reply.error == "" and reply.tool_calls[0].arguments["at"]["a b"] == 1


def test_a_key_with_a_colon_is_quoted_where_a_colon_ends_keys():
    tools = [tool("f", ["dc:title"], **{"dc:title": {"type": "integer", "const": 1}})]
    reply = scripted(
        with_template("gemma4"), "<|tool_call>call:f{dc:title:1}", tools=tools, close_at_limit=True, max_new_tokens=80
    )
    assert reply.tool_calls == [ToolCall("f", {"dc:title": 1})]


def python_call(name, value):
    tokenizer = with_template(name)
    text = rendered(tokenizer, [ToolCall("f", {"a": 7, "b": 8})], tools=[tool("f", a=INTEGER, b=INTEGER)])
    return tokenizer, text.replace("a=7", f"a={value}").partition("<|im_end|>")[0]


ARRAY = {"type": "array"}


@pytest.mark.parametrize("name", ["lfm2_2_5", "lfm2_2_5_v3", "olmo3_instruct"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (ARRAY | {"items": INTEGER}, "(1, 2)", [1, 2]),
        (ARRAY, "((1,), [()])", [[1], [[]]]),
        (ARRAY | {"items": INTEGER, "uniqueItems": True}, "(1, 2)", [1, 2]),
        (ARRAY | {"items": {"enum": [1, 2]}, "uniqueItems": True}, "(2,)", [2]),
        (ARRAY | {"const": [1, 2]}, "(1, 2)", [1, 2]),
    ],
)
def test_a_tuple_is_a_list(name, schema, text, value):
    calls = written_as_is(*python_call(name, text), tools=[tool("f", a=schema, b=INTEGER)])
    assert calls == [ToolCall("f", {"a": value, "b": 8})]


@pytest.mark.parametrize("text", ["(1, 1)", "(1, 2]", "[1, 2)"])
def test_a_tuple_is_checked_as_a_list_is(text):
    tools = [tool("f", a=ARRAY | {"items": INTEGER, "uniqueItems": True}, b=INTEGER)]
    tokenizer, call = python_call("olmo3_instruct", text)
    reply = scripted(tokenizer, call, tools=tools, close_at_limit=True)
    assert reply.error == "" and text not in tokenizer.decode(reply.token_ids)


def test_json_has_no_tuples():
    text = '<tool_call>\n{"name": "f", "arguments": {"a": (1, 2)}}\n</tool_call>'
    splitter = ReasoningSplitter(small_tokenizer(), tools=[tool("f", a=ARRAY)], tool_format="hermes")
    assert (splitter.parse(text).valid, splitter.parse(text).content) == (False, text)


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss", "llama3_1", "mistral_medium_3_5"])
def test_the_splitter_reads_what_generate_reads(name):
    tokenizer = with_template(name, special=True)
    reply = scripted(tokenizer, rendered(tokenizer, [ToolCall("search", {"query": "Zürich"})]))
    text = tokenizer.decode([*reply.token_ids, tokenizer.pad_token_id])
    splitter = ReasoningSplitter(tokenizer, tools=TOOLS)
    parsed = splitter.parse(text)
    assert reply.tool_calls and (parsed.message, parsed.finish_reason, parsed.error) == (
        reply.message,
        "tool_calls",
        "",
    )
    assert [call for delta in splitter.stream(text) for call in delta.tool_calls] == reply.tool_calls
    with pytest.raises(TypeError, match="Pass the tokenizer"):
        ReasoningSplitter("qwen3", tools=TOOLS)


@pytest.mark.parametrize("how", [generate, stream])
def test_the_call_names_the_format_and_each_request_its_tools(how):
    tokenizer = small_tokenizer()
    requests = [{"messages": chat(), "tools": [{"name": name}]} for name in "fg"]
    options = {"tool_format": "hermes", "tool_choice": "required", "parallel_tool_calls": False, "max_new_tokens": 80}
    replies = list(how(tiny_model(tokenizer), tokenizer, requests, **options))
    assert sorted(call.name for reply in replies for call in reply.tool_calls) == ["f", "g"]
    assert list(how(tiny_model(tokenizer), tokenizer, [*requests, chat()], tool_format="hermes", max_new_tokens=1))
    with pytest.raises(ValueError, match=r"Prompt 2: .*need tools="):
        how(tiny_model(tokenizer), tokenizer, [*requests, chat()], **options)
