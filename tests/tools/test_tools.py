import copy
import itertools
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from schema_support import Judge
from support import DATA, Prefer, Script, chat, small_tokenizer, tiny_model
from tool_support import rendered, scripted, with_template

from hf_ext import ToolCall, ToolFormat, generate, stream
from hf_ext.reasoning.formats import preset
from hf_ext.reasoning.machine import markers_of
from hf_ext.tokens import TOOL_MARKERS
from hf_ext.tools.dialect import Dialect
from hf_ext.tools.grammars import AllowedCalls, tool_grammar
from hf_ext.tools.presets import PRESETS
from hf_ext.tools.reader import ToolCallReader
from hf_ext.tools.tool import Tool
from hf_ext.tools.toolbox import Toolbox


def get_weather(city: str, days: int | None = None, unit: Literal["C", "F"] = "C"):
    """Get the weather.

    Args:
        city: The city.
        days: How far ahead.
        unit: The scale.
    """


NOW = {"type": "function", "function": {"name": "now", "description": "The time."}}
MIXED = {"name": "mixed", "parameters": {"properties": {"u": {"type": ["string", "integer"]}, "any": {}}}}
TOOLS = [get_weather, NOW, MIXED]
ENFORCED = ["hermes", "qwen_xml", "k2_xml", "k2_xml_typed", "k2_json"]
TOKENIZER = small_tokenizer()


def written(dialect, name, **arguments):
    """A call as its published chat template renders it."""
    bare = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    if dialect == "hermes":
        return f"<tool_call>\n{body}\n</tool_call>"
    if dialect == "qwen_xml":
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    if dialect == "harmony":
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
        return f"{header}<|message|>{json.dumps(arguments)}<|call|>"
    if dialect != "k2_json":
        body = f"{name}\n"
        for key, value in bare.items():
            tag = f"<ifm|arg_type>{type(arguments[key]).__name__}</ifm|arg_type>\n" if "typed" in dialect else ""
            body += f"<ifm|arg_key>{key}</ifm|arg_key>\n{tag}<ifm|arg_value>{value}</ifm|arg_value>\n"
    return f"<ifm|tool_calls>\n<ifm|tool_call>{body}</ifm|tool_call>\n</ifm|tool_calls>"


def complete(dialect, script, tokenizer=TOKENIZER, **options):
    defaults = {"tools": TOOLS, "tool_format": dialect, "max_new_tokens": 400}
    return scripted(
        tokenizer, script, **defaults | ({"reasoning": "harmony"} if dialect == "harmony" else {}) | options
    )


def parsed(dialect, text):
    """Parse without a grammar, at every chunk size."""
    results, tools = [], {tool.name: tool for tool in map(Tool, TOOLS)}
    for size in (1, 7, len(text)):
        reader = ToolCallReader(Dialect(PRESETS[dialect]), tools, at_start_only=False)
        for at in range(0, len(text), size):
            reader.feed(text[at : at + size])
        reader.finish()
        results.append(reader.take())
    assert results[0] == results[1] == results[2]
    return results[0]


def allows(dialect, schema, text):
    """Whether the grammar of one tool, `f`, accepts `text`. If so, the parser must agree."""
    tools = {"f": Tool({"name": "f", "parameters": schema})}
    accepted = Judge(tool_grammar(Dialect(PRESETS[dialect]), AllowedCalls(tools, True, True), None)).text(text)
    reader = ToolCallReader(Dialect(PRESETS[dialect]), tools, at_start_only=False)
    reader.feed(text)
    assert bool(reader.calls) == accepted, text
    return accepted


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("dialect", [*ENFORCED, "harmony"])
def test_each_syntax_is_allowed_and_parsed(dialect, special):
    tokenizer = small_tokenizer(
        special=(*sorted(TOOL_MARKERS), "<|channel|>", "<|message|>", "<|constrain|>") * special
    )
    text = written(dialect, "get_weather", city="Zürich", days=3, unit="F")
    completion = complete(dialect, text, tokenizer)
    assert completion.tool_calls == [ToolCall("get_weather", {"city": "Zürich", "days": 3, "unit": "F"})]
    assert (completion.content, completion.finish_reason, completion.valid) == ("", "tool_calls", None)
    assert tokenizer.decode(completion.token_ids[:-1]) == text


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ENFORCED)
@pytest.mark.parametrize("choice", ["required", "pick"])
def test_a_random_model_is_made_to_call_validly(dialect, choice):
    properties = {
        "word": {"type": "string", "minLength": 1, "maxLength": 4},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "day": {"type": "string", "format": "date"},
        "n": {"$ref": "#/$defs/small"},
        "either": {"anyOf": [{"enum": ["1", "x"]}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    }
    schema = {"properties": properties, "required": ["word", "n", "day"], "$defs": {"small": {"enum": [1, 2]}}}
    tools = [{"name": "pick", "parameters": schema}, NOW]
    closers = Prefer(TOKENIZER.eos_token_id, *TOKENIZER.encode("/"))
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 8, "logits_processor": [closers]}
    options |= {"tools": tools, "tool_choice": choice, "tool_format": dialect, "max_new_tokens": 900}
    completions = generate(tiny_model(TOKENIZER), TOKENIZER, chat(), **options)
    for completion in completions:
        assert completion.finish_reason == "tool_calls" and not completion.error
        assert choice == "required" or [call.name for call in completion.tool_calls] == ["pick"]
        for call in completion.tool_calls:
            expected = schema if call.name == "pick" else {"maxProperties": 0}
            jsonschema.validate(call.arguments, expected, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("dialect", ENFORCED)
def test_auto_allows_text_and_none_allows_no_call(dialect):
    call = written(dialect, "now")
    assert complete(dialect, "Just <text>.").content == "Just <text>."
    assert complete(dialect, "").content == ""
    both = complete(dialect, f"Checking.\n{call}")
    assert (both.content, both.tool_calls) == ("Checking.\n", [ToolCall("now", {})])
    refused = complete(dialect, call, tool_choice="none")
    assert not refused.tool_calls and call.partition("\n")[0] not in refused.content


@pytest.mark.parametrize("dialect", ["hermes", "qwen_xml"])
def test_parallel_calls(dialect):
    completion = complete(dialect, f"{written(dialect, 'now')}\n{written(dialect, 'get_weather', city='Oslo')}")
    assert ([call.name for call in completion.tool_calls], completion.content) == (["now", "get_weather"], "")


@pytest.mark.parametrize("dialect", [*ENFORCED, "harmony"])
def test_a_cut_off_call_is_not_runnable(dialect):
    text = written(dialect, "get_weather", city="a long name " * 30)
    completion = complete(dialect, text, max_new_tokens=130)
    assert (completion.finish_reason, completion.tool_calls, completion.valid) == ("length", [], False)
    assert "long name" in completion.content and text.startswith(completion.content) and "cut off" in completion.error


@pytest.mark.parametrize("dialect", ENFORCED)
@pytest.mark.parametrize(
    "value",
    [
        "true",
        "42",
        " padded\n",
        "",
        "a </tool_call> b <tool_call>",
        "</function></parameter> <parameter=days>x",
        "end with </parameter></function></tool_call> ok",
        "</ifm|tool_call></ifm|tool_calls> <ifm|arg_key>",
    ],
)
def test_string_values_stay_intact(dialect, value):
    text = written(dialect, "f", s=value)
    assert allows(dialect, {"properties": {"s": {"type": "string"}}}, text)
    assert parsed(dialect, written(dialect, "get_weather", city=value)) == (
        "",
        [ToolCall("get_weather", {"city": value})],
    )


@pytest.mark.parametrize("dialect", ENFORCED)
def test_tools_beside_a_schema(dialect):
    call = complete(dialect, written(dialect, "now"), grammar={"type": "string"})
    assert (call.tool_calls, call.valid, call.parsed) == ([ToolCall("now", {})], True, None)
    text = "<tool_call> <ifm|tool_calls>"
    assert complete(dialect, json.dumps(text), grammar={"type": "string"}).parsed == text
    assert complete(dialect, "Free text", grammar={"enum": [1]}).content != "Free text"


def test_a_call_inside_an_unclosed_think_block():
    completion = complete("hermes", "<think>Look it up." + written("hermes", "now"), reasoning="qwen3")
    assert (completion.reasoning, completion.tool_calls) == ("Look it up.", [ToolCall("now", {})])


def test_harmony_with_reasoning_a_preamble_and_a_schema():
    start = "<|end|><|start|>assistant"
    text = f"<|channel|>analysis<|message|>Hm{start}<|channel|>commentary<|message|>One moment.{start}"
    deltas = complete("harmony", text + written("harmony", "now"), run=stream)
    assert ["".join(getattr(d, field) for d in deltas) for field in ("reasoning", "content")] == ["Hm", "One moment."]
    assert [call for d in deltas for call in d.tool_calls] == [ToolCall("now", {})]
    tokenizer = copy.deepcopy(small_tokenizer(special=("<|call|>",)))
    tokenizer.eos_token = "<|call|>"
    text = " to=functions.now<|channel|>analysis<|message|>{}"
    assert complete("harmony", text, tokenizer, grammar={"type": "string"}).tool_calls == [ToolCall("now", {})]


def k2(body):
    return f"<ifm|tool_calls><ifm|tool_call>{body}</ifm|tool_call></ifm|tool_calls>"


def argument(key, value, tag=None):
    tag = f"<ifm|arg_type>{tag}</ifm|arg_type>" if tag else ""
    return f"<ifm|arg_key>{key}</ifm|arg_key>{tag}<ifm|arg_value>{value}</ifm|arg_value>"


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {}</tool_call>'),
        ("hermes", written("hermes", "unknown")),
        ("hermes", written("hermes", "get_weather")),
        ("hermes", written("hermes", "get_weather", city=5)),
        ("hermes", written("hermes", "get_weather", city="a", extra=1)),
        ("hermes", '<tool_call>{"name": "mixed", "arguments": {"any": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "mixed", "arguments": {"u": 1, "u": 2}}</tool_call>'),
        ("hermes", "a <tool_ca"),
        ("qwen_xml", written("qwen_xml", "get_weather", city="a", days="soon")),
        ("qwen_xml", "<tool_call><function=get_weather><parameter=city>Par"),
        ("k2_xml", k2("mixed\n" + argument("u", 1) + argument("u", 2))),
        ("k2_xml", k2("mixed\n" + argument(" ", 1))),
        ("k2_xml", k2("get weather")),
    ],
)
def test_malformed_calls_stay_text(dialect, text):
    assert parsed(dialect, text) == (text, [])


@pytest.mark.parametrize(
    ("dialect", "text", "arguments"),
    [
        ("qwen_xml", written("qwen_xml", "mixed", u=7, any="a"), {"u": 7, "any": "a"}),
        ("qwen_xml", written("qwen_xml", "mixed", u="True", any="True"), {"u": "True", "any": True}),
        ("qwen_xml", written("qwen_xml", "mixed", u="007", any="None"), {"u": "007", "any": None}),
        ("k2_xml_typed", k2("mixed" + argument("u", 7, "String") + argument("any", 7, "any")), {"u": "7", "any": "7"}),
        (
            "k2_xml_typed",
            k2("mixed\n" + argument("u", "true", "boolean") + argument("any", "[1]", "list[int]")),
            {"u": "true", "any": [1]},
        ),
    ],
)
def test_bare_values_take_their_types_from_the_schema(dialect, text, arguments):
    assert complete(dialect, text).tool_calls == [ToolCall("mixed", arguments)]


def test_whole_calls_are_kept_when_a_later_one_is_cut_off():
    first = "<ifm|tool_calls><ifm|tool_call>now</ifm|tool_call>"
    assert parsed("k2_xml", first + "<ifm|tool_call>mix") == ("<ifm|tool_call>mix", [ToolCall("now", {})])
    completion = complete("k2_xml", first + "\n</ifm|tool_calls>", stop="</ifm|tool_calls>")
    assert (completion.tool_calls, completion.valid) == ([ToolCall("now", {})], False)


NUMBER = {"type": "integer"}
ONE_OF = [
    {"properties": {"kind": {"const": "a"}, "v": NUMBER}, "required": ["kind", "v"]},
    {"properties": {"kind": {"const": "b"}, "w": NUMBER}, "required": ["kind"], "additionalProperties": False},
]


@pytest.mark.parametrize("dialect", ["hermes", "qwen_xml"])
@pytest.mark.parametrize(
    "schema",
    [
        {
            "properties": {"kind": {}, "v": NUMBER, "w": NUMBER},
            "required": ["w", "kind"],
            "additionalProperties": False,
        },
        {"properties": {"v": NUMBER}, "required": ["v"], "additionalProperties": {"type": "integer"}},
        {"properties": {"kind": {}, "v": {}, "w": {}}, "minProperties": 2, "dependentRequired": {"v": ["w"]}},
        {"properties": {"kind": {}, "v": {}, "w": False}, "maxProperties": 1},
        {"oneOf": ONE_OF},
    ],
)
def test_arguments_come_in_any_order(dialect, schema):
    validator = jsonschema.Draft202012Validator(schema)
    for kind, size in itertools.product("ab", range(4)):
        for pairs in itertools.permutations([("kind", kind), ("v", 1), ("w", 2)], size):
            assert allows(dialect, schema, written(dialect, "f", **dict(pairs))) == validator.is_valid(dict(pairs))


def test_a_short_constant_beside_a_long_string():
    schema = {"properties": {"s": {"type": ["string", "null"], "minLength": 9}}}
    assert allows("qwen_xml", schema, written("qwen_xml", "f", s=None))
    assert not allows("qwen_xml", schema, written("qwen_xml", "f", s="nul"))


def test_nested_keys_come_in_any_order_and_only_once():
    inner = {"properties": {"x": NUMBER, "y": NUMBER, "z": NUMBER}, "required": ["y"]}
    text = written("hermes", "f", at=[{"z": 1, "other": 0, "y": 2, "x": 3}])
    schema = {"properties": {"at": {"items": inner}}}
    assert allows("hermes", schema, text)
    assert not allows("hermes", schema, text.replace('"x"', '"z"'))
    assert not allows("hermes", schema, text.replace('"y"', '"w"'))


def test_a_tool_with_more_keys_than_a_rule_has_bits():
    keys = [f"k{number}" for number in range(70)]
    schema = {"properties": dict.fromkeys(keys, NUMBER), "required": ["k69"]}
    text = written("hermes", "f", **dict.fromkeys(reversed(keys), 1))
    assert allows("hermes", schema, text)
    assert not allows("hermes", schema, text.replace('"k69": 1, ', ""))
    assert not allows("hermes", schema, text.replace('"k1": 1', '"k68": 1'))


@pytest.mark.parametrize("name", ["gemma4", "lfm2_2_5_v3", "qwen3_coder"])
def test_patterns_hold_between_any_quotes(name):
    tokenizer, value = with_template(name), "'\\\"é"
    tools = [
        {"name": "f", "description": "", "parameters": {"properties": {"s": {"type": "string", "pattern": "^\\W{4}$"}}}}
    ]
    for text, fits in ((value, True), ("abcd", False)):
        script = rendered(tokenizer, [ToolCall("f", {"s": text})])
        [call, *_] = scripted(tokenizer, script, tools=tools, close_at_limit=True).tool_calls
        assert (call.arguments == {"s": text}) == fits


def test_a_tuple_has_its_length():
    def f(point: tuple[int, int]):
        """Move.

        Args:
            point: Where.
        """

    tool = Tool(f)
    assert [not tool.problem({"point": point}) for point in ([], [1, 2], [1, 2, "x"])] == [False, True, False]
    [call] = complete(
        "hermes", written("hermes", "f", point=[]), tools=[f], tool_choice="f", close_at_limit=True
    ).tool_calls
    assert len(call.arguments["point"]) == 2


def test_mcp_tools_and_openais_tool_choice():
    class Listed(pydantic.BaseModel):
        name: str
        input_schema: dict = pydantic.Field(alias="inputSchema")

    schema = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    function = {"type": "function", "function": {"name": "f"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [function]}}
    for tool, choice in [
        ({"name": "f", "title": "F", "inputSchema": schema}, function),
        (Listed(name="f", inputSchema=schema), {"type": "function", "name": "f"}),
        ({"name": "f", "parameters": schema}, allowed),
    ]:
        options = {"tools": [NOW, tool], "tool_choice": choice, "parallel_tool_calls": False}
        assert complete("hermes", written("hermes", "now"), **options).tool_calls == [ToolCall("f", {"n": 1})]


@pytest.mark.parametrize(
    ("call", "fields", "message"),
    [
        ("<c>$name</c>", {}, "needs \\$name and \\$arguments"),
        ("$arguments $name;", {}, "where the call .* begins"),
        ("<c>$name $arguments", {"argument": "$key=$value;"}, "where the call .* ends"),
        ("<c>$name $arguments</c>", {"argument": "$value;"}, "needs \\$key"),
        ("<c>$name $arguments</c>", {"argument": "$key=$value", "string_argument": "$key=$value"}, "where the string"),
        ("<c>$name $arguments</c>", {"begin": "$id"}, "cannot hold"),
        ("<c>$name $arguments</c>", {"notation": "yaml"}, "notation must be"),
        ("<c>$name $arguments</c>", {"id_pattern": "("}, "not a regular expression"),
    ],
)
def test_a_bad_format_names_its_fault(call, fields, message):
    with pytest.raises(ValueError, match=message):
        ToolFormat(call, **fields)


@pytest.mark.parametrize(
    ("template", "prompt", "dialect"),
    [
        ("<tool_call>", "<function=", "hermes"),
        ("<tool_call><function=", "", "qwen_xml"),
        ("", "Use <tool_call>", "hermes"),
        ("<ifm|tool_calls><ifm|arg_type>", "<ifm|arg_key>", "k2_xml"),
        ("<ifm|tool_calls>", "<ifm|arg_key><ifm|arg_type>", "k2_xml_typed"),
        ("<ifm|tool_calls><ifm|arg_key>", '<ifm|tool_call>{"name": x, "arguments": y}', "k2_json"),
        ("<|channel|>", "", "harmony"),
    ],
)
def test_the_syntax_is_inferred(template, prompt, dialect):
    tokenizer = copy.copy(TOKENIZER)
    tokenizer.chat_template = template
    assert Toolbox.of(tokenizer, TOOLS, "auto", "auto").format(prompt.encode()) == PRESETS[dialect]


def test_smollm3s_real_call_and_the_next_turn(smol3_model, smol3_tokenizer):
    transcript = json.loads((DATA / "smollm3_transcripts.jsonl").read_text("utf-8").splitlines()[1])
    messages = [{"role": "system", "content": "Be brief. /no_think"}, *chat("Weather in Zürich?")]
    script = Script(smol3_tokenizer, transcript["generated_ids"])
    [completion] = generate(smol3_model, smol3_tokenizer, messages, tools=[get_weather], logits_processor=[script])
    assert completion.token_ids == transcript["generated_ids"]
    function = {"name": "get_weather", "arguments": {"city": "Zürich"}}
    assert completion.message["tool_calls"] == [{"type": "function", "function": function}]
    # This template ignores `tool_calls`, so the message must carry the call as text too.
    assert transcript["text"] in smol3_tokenizer.apply_chat_template([*messages, completion.message], tokenize=False)


def test_a_template_that_renders_calls_gets_them_once():
    assert complete("auto", "Wait." + written("hermes", "now"), with_template("qwen2_5")).message["content"] == "Wait."


def test_bad_arguments(model, tokenizer):
    def undocumented(a): ...

    for options, message in [
        ({"tools": [undocumented]}, "docstring"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "input_schema"),
        ({"tools": [NOW, NOW]}, "same name"),
        ({"tools": [NOW], "tool_choice": "later"}, "tool_choice must be"),
        ({"tools": [NOW], "tool_format": "yaml"}, "tool_format must be"),
        ({"tools": [NOW], "tool_choice": {"type": "function", "function": {"name": "later"}}}, "tool_choice must be"),
        ({"tools": [NOW], "tool_choice": {"type": "web_search"}}, "tool_choice must be"),
        ({"tools": [NOW], "tool_format": "harmony"}, 'reasoning="harmony"'),
        ({"tools": [NOW]}, "pass tool_format="),
        ({"tool_choice": "required"}, "need tools="),
        ({"tools": [{"name": "f", "parameters": {"properties": 3}}]}, "bad schema"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(model, tokenizer, "Hi", **options)
    with pytest.raises(TypeError, match="parallel_tool_calls"):
        generate(model, tokenizer, chat(), tools=[NOW], parallel_tool_calls="no")


def test_a_keyword_that_cannot_be_enforced_is_checked_afterwards():
    tools = [{"name": "f", "parameters": {"properties": {"twice": {"pattern": r"^(.)\1$"}}}}]
    with pytest.warns(UserWarning, match="twice/pattern"):
        completion = complete("hermes", written("hermes", "f", twice="ab"), tools=tools)
    assert (completion.tool_calls, completion.valid) == ([], False)


def test_a_stop_string_under_way_does_not_spoil_a_harmony_call():
    text = "<|channel|>commentary<|message|>Let me check.<|end|><|start|>assistant" + written("harmony", "now")
    completion = complete("harmony", text, stop=".\n\n")
    assert (completion.content, completion.tool_calls) == ("Let me check.", [ToolCall("now", {})])


def test_an_optional_argument_named_like_a_keyword():
    tools = [{"name": "f", "parameters": {"properties": {"enum": {"type": "string", "nullable": True}}}}]
    assert complete("hermes", written("hermes", "f", enum=None), tools=tools).tool_calls == [
        ToolCall("f", {"enum": None})
    ]


def test_no_syntax_is_needed_if_nothing_may_be_called():
    assert complete("auto", "Hello", tool_choice="none").content == "Hello"


def test_the_128_tools_that_openai_allows_fit_in_a_channel_format():
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    tools = {f"get_{n}": Tool({"name": f"get_{n}", "parameters": parameters}) for n in range(128)}
    dialect = Dialect(PRESETS["harmony"], markers_of(preset("harmony")))
    judge = Judge(tool_grammar(dialect, AllowedCalls(tools, True, True), None))
    call = dialect.format.begin[0] + dialect.format.call[0].replace("$arguments", '{"a": "b"}') + dialect.format.end[0]
    assert judge.text(call.replace("$name", "get_127")) and not judge.text(call.replace("$name", "get_128"))
