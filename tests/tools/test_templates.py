"""Tool calls in syntaxes that are learned from chat templates."""

import json

import pytest
from support import chat, small_tokenizer
from tool_support import CLOCK, SEARCH, TEMPLATES, TOOLS, VARIED, rendered, scripted, tool, with_template

from hf_ext import GrammarLogitsProcessor, ReasoningSplitter, ToolCall, ToolFormat, stream

# One of TRL's templates for each syntax. benchmarks/tool_formats.py runs them all.
SAMPLE = [
    "deepseekv3",
    "deepseekv4_1_flash",
    "gemma4",
    "glm4moe",
    "gptoss",
    "inkling",
    "lfm2_2_5",
    "lfm2_2_5_v3",
    "llama3_1",
    "mistral_medium_3_5",
    "muse_spark",
    "nemotron_3_nano",
    "olmo3_instruct",
    "qwen3_coder_v2",
]
BRIEF = ToolCall("search", {"limit": 10115, "query": "</p>"})


def template(call, begin="", separator="", end="", argument=None, reasoning=""):
    """A template for a kind of syntax that none of TRL's has. It has a call `c`, its function `f`, and `k`, `v`."""
    arguments = "{{ f.arguments | tojson }}"
    if argument:
        arguments = "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"
    call = call.replace("NAME", "{{ f.name }}").replace("ARGUMENTS", arguments)
    loop = (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{{ '' if loop.last else separator }}{% endfor %}"
    )
    return (
        f"{{% set separator = {separator!r} %}}"
        "{% for m in messages %}<|{{ m.role }}|>" + reasoning + "{{ m.content }}"
        "{% if m.tool_calls %}" + begin + loop + end + "{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


BARE = "{{ v if v is string else v | tojson }}"
KINDS = {
    "list": template('{"name": "NAME", "arguments": ARGUMENTS}', "<tool_calls>[", ", ", "]</tool_calls>")
    + "{# not <tool_call> #}",
    "id last": template('{"name": "NAME", "arguments": ARGUMENTS, "id": "{{ c.id }}"}', "[CALLS][", ", ", "]"),
    "id in the header": template("[CALLS]NAME[ID]{{ c.id }}[ARGS]ARGUMENTS"),
    "counter": template(
        '    {"call_id": "{{ loop.index0 }}", "tool": "NAME", "input": ARGUMENTS}',
        "<|ACTION|>[\n",
        ",\n",
        "\n]<|DONE|>",
    ),
    "name only in the id": template("<|call|>{{ c.id }}<|arguments|>ARGUMENTS<|/call|>", "<|calls|>", "", "<|/calls|>"),
    "name as a key": template('{{ "{" }}"NAME": ARGUMENTS}', "<|tools|>[", ", ", "]<|/tools|>"),
    "name last": template('<call>{"arguments": ARGUMENTS, "name": "NAME"}</call>', separator="\n"),
    "indented, after prose": template(
        "{{ {'tool': f.name, 'input': f.arguments} | tojson(indent=4) }}", "Action:\n```json\n[\n", ",\n", "\n]\n```"
    ),
    "bare list": template('{"name": "NAME", "arguments": ARGUMENTS}', "[", ", ", "]"),
    "bare keywords": template(
        "NAME(ARGUMENTS)", "[", ", ", "]", "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}"
    ),
    "Python's repr": template('<call>{"name": "NAME", "arguments": {{ f.arguments }}}</call>'),
    "attributes": template(
        '<invoke name="NAME">\nARGUMENTS</invoke>\n',
        "\n<x:calls>\n",
        "",
        "</x:calls>",
        '<param name="{{ k }}">' + BARE + "</param>\n",
    ),
    "keys as tags": template("<call NAME>ARGUMENTS</call>", argument="<{{ k }}>" + BARE + "</{{ k }}>"),
    "type tags": template(
        '<|open|>call tool="NAME" index="{{ loop.index }}"<|sep|>ARGUMENTS<|close|>call<|sep|>',
        "<|open|>tools<|sep|>",
        end="<|close|>tools<|sep|>",
        argument="<|open|>argument key=\"{{ k }}\" type=\"{{ 'string' if v is string else 'null' if v is none else "
        "'boolean' if v is boolean else 'number' if v is number else 'object' if v is mapping else 'array' }}\"<|sep|>"
        + BARE
        + "<|close|>argument<|sep|>",
    ),
    "CDATA": template(
        '<function name="NAME">ARGUMENTS</function>',
        argument='<p name="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>'
        "{% else %}{{ v }}{% endif %}</p>",
    ),
}


def check_read(tokenizer, call=BRIEF):
    calls = [call, CLOCK] if rendered(tokenizer, [call, CLOCK]) else [call]
    reply = scripted(tokenizer, rendered(tokenizer, calls))
    assert (reply.tool_calls, reply.content, reply.error, reply.finish_reason) == (calls, "", "", "tool_calls")
    assert "10115" in tokenizer.apply_chat_template([*chat(), reply.message], tools=TOOLS, tokenize=False)
    return reply


@pytest.mark.parametrize("name", SAMPLE)
def test_what_a_real_template_writes_is_read(name):
    check_read(with_template(name, special=SAMPLE.index(name) % 2 == 0), VARIED)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "name only in the id"])
def test_other_kinds_of_syntax_are_learned(kind):
    reply = check_read(with_template(KINDS[kind]))
    ids = {"id last": "call00001", "id in the header": "call00001", "counter": "1", "type tags": "2"}
    assert reply.tool_calls[1].id == ids.get(kind)
    assert reply.message["tool_calls"][1].get("id") == ids.get(kind)


def test_a_name_that_the_template_takes_from_the_id():
    tokenizer = with_template(KINDS["name only in the id"])
    text = "<|calls|><|call|>functions.clock:0<|arguments|>{}<|/call|><|/calls|>"
    reply = scripted(tokenizer, text)
    assert (reply.tool_calls, reply.tool_calls[0].id) == ([CLOCK], "functions.clock:0")
    assert text in tokenizer.apply_chat_template([*chat(), reply.message], tokenize=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gptoss", "lfm2_2_5_v3", "llama3_1", "muse_spark", "qwen3_coder"])
def test_a_random_model_is_made_to_call_within_the_limit(name):
    options = {"tool_choice": "search_all", "close_at_limit": True, "max_new_tokens": 170, "do_sample": True}
    reply = scripted(with_template(name, special=True), "", logits_processor=[], **options)
    assert ([call.name for call in reply.tool_calls], reply.error) == (["search_all"], "")


@pytest.mark.parametrize(
    "argument",
    [
        "<p {{ k }}>{{ v | string | replace('<', '&lt;') }}</p>",
        "{{ k }}={{ v }};",
        "<p {{ k }}>{{ v if v is string or v is number else '...' }}</p>",
    ],
)
def test_a_template_that_loses_information_is_refused(argument):
    tokenizer = with_template(template("<tool_call>NAME ARGUMENTS</tool_call>", argument=argument))
    with pytest.raises(ValueError, match=r"It writes .*<tool_call>plan_trip .*ToolFormat"):
        scripted(tokenizer, "")
    assert scripted(tokenizer, "Hello", tool_choice="none").content == "Hello"
    own = ToolFormat("<tool_call>$name $arguments</tool_call>")
    assert scripted(tokenizer, "<tool_call>clock {}</tool_call>", tool_format=own).tool_calls == [CLOCK]


def test_a_template_that_loses_only_nested_values_serves_flat_tools():
    argument = "<{{ k }}>{{ v if v is string or v is number else '...' }}</{{ k }}>"
    tokenizer = with_template(template("<call NAME>ARGUMENTS</call>", argument=argument))
    text = rendered(tokenizer, [SEARCH])
    assert scripted(tokenizer, text, tools=[TOOLS[0], TOOLS[2]]).tool_calls == [SEARCH]
    assert scripted(tokenizer, text, tool_choice="search").tool_calls == [SEARCH]
    open_ended = {"name": "note", "parameters": {"properties": {}, "additionalProperties": True}}
    for nested in (TOOLS[1], tool("note", value={}), open_ended):
        with pytest.raises(ValueError, match="only tools that take no array or object"):
            scripted(tokenizer, text, tools=[TOOLS[0], nested])


@pytest.mark.parametrize("argument", ["{{ k }}={{ v | tojson }}", "{{ k }}=\"{{ v }}\"{{ '' if loop.last else ', ' }}"])
def test_a_proper_python_call_is_read_where_the_template_writes_a_sloppy_one(argument):
    tokenizer = with_template(template("NAME(ARGUMENTS)", "[", ", ", "]", argument))
    for text in (rendered(tokenizer, [SEARCH]), '[search(limit=3, query="Zürich")]'):
        assert scripted(tokenizer, text).tool_calls == [SEARCH]


def test_instructions_that_the_template_adds_to_every_chat_are_not_part_of_a_call():
    source = template("<call>NAME ARGUMENTS</call>").replace(
        "{% endif %}<|stop|>", "{% else %}{{ eos_token }}{% endif %}"
    )
    afterword = "<|system|>Be brief.{{ eos_token }}{% if add_generation_prompt"
    tokenizer = with_template(source.replace("{% if add_generation_prompt", afterword))
    reply = scripted(tokenizer, "<call>clock {}</call>")
    assert (reply.tool_calls, tokenizer.decode(reply.token_ids[:-1])) == ([CLOCK], "<call>clock {}</call>")


def test_a_closing_tag_is_not_taken_for_the_end_of_the_turn():
    tokenizer = with_template(KINDS["list"].replace("<|stop|>", ""))
    text = rendered(tokenizer, [CLOCK])
    assert scripted(tokenizer, text).tool_calls == [CLOCK]
    assert "cut off" in scripted(tokenizer, text, stop="</tool_calls>").error


def test_a_template_that_looks_into_the_schema_of_an_object():
    listing = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() if p.type == 'object' %}"
    listing += "{{ p.additionalProperties.type }}{% endfor %}{% endfor %}"
    tokenizer = with_template(listing + template("<call>NAME ARGUMENTS</call>"))
    assert scripted(tokenizer, "<call>clock {}</call>", tools=TOOLS[2:]).tool_calls == [CLOCK]


def test_a_template_that_demands_reasoning_in_every_reply():
    demand = "{% if m.role == 'assistant' and m.reasoning_content is undefined %}{{ raise_exception('no') }}{% endif %}"
    tokenizer = with_template(template("<call>NAME ARGUMENTS</call>", reasoning=demand))
    reply = scripted(tokenizer, "<call>clock {}</call>")
    assert tokenizer.apply_chat_template([*chat(), reply.message], tokenize=False).count("<call>clock {}</call>") == 1


def test_channels_where_the_model_writes_its_own_first_header():
    tokenizer = with_template(TEMPLATES["inkling"].read_text("utf-8").replace("if add_generation_prompt", "if false"))
    thought = "<|message_model|><|content_thinking|>Hm.<|end_message|>"
    reply = scripted(tokenizer, thought + rendered(tokenizer, [CLOCK]))
    assert (reply.reasoning, reply.content, reply.tool_calls) == ("Hm.", "", [CLOCK])


def test_a_newline_after_the_call_does_not_force_another():
    tokenizer = with_template("nemotron_3_nano")
    text = rendered(tokenizer, [SEARCH]).partition("<|im_end|>")[0]
    assert text.endswith("</tool_call>\n")
    reply = scripted(tokenizer, text)
    assert (reply.tool_calls, tokenizer.decode(reply.token_ids[:-1])) == ([SEARCH], text)


def test_text_that_only_resembles_an_unmarked_call():
    tokenizer = with_template("llama3_1")
    for text in ['{"name": "Ada"}', 'Write {"name": "clock", "parameters": {}} to call it.']:
        reply = scripted(tokenizer, text)
        assert (reply.content, reply.tool_calls, reply.error) == (text, [], "")
    person = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    assert scripted(tokenizer, '{"name": "clock"}', grammar=person).parsed == {"name": "clock"}
    assert scripted(tokenizer, '{"name": "clock", "parameters": {}}', grammar=person).tool_calls == [CLOCK]
    assert scripted(tokenizer, '<|python_tag|>{"name": "clock", "parameters": {}}').tool_calls == [CLOCK]


def test_calls_are_streamed_one_by_one_after_text():
    tokenizer = with_template("mistral_medium_3_5", special=True)
    text = rendered(tokenizer, [SEARCH, CLOCK], "Looking.")
    deltas = scripted(tokenizer, text, run=stream)
    assert [delta.tool_calls for delta in deltas if delta.tool_calls] == [[SEARCH], [CLOCK]]
    assert "".join(delta.content for delta in deltas) == "Looking."
    assert scripted(tokenizer, text, parallel_tool_calls=False).tool_calls == [SEARCH]


def test_harmony_is_enforced():
    tokenizer = with_template("gptoss", special=True)
    thought = "<|channel|>analysis<|message|>Let me think about it<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.search <|constrain|>json<|message|>{"limit":3,"query":"Zürich"}<|call|>'
    answer = "<|channel|>final<|message|>No need."
    assert scripted(tokenizer, thought + call).tool_calls == [SEARCH]
    assert scripted(tokenizer, thought + answer).content == "No need."
    closing = {"close_at_limit": True, "max_new_tokens": 80}
    assert not scripted(tokenizer, thought + call, tool_choice="none", **closing).tool_calls
    assert scripted(tokenizer, thought + answer, tool_choice="clock", **closing).tool_calls == [CLOCK]
    assert scripted(tokenizer, thought + call.replace("search", "erase"), **closing).error == ""
    cut = scripted(tokenizer, thought + answer, tool_choice="clock", thinking_budget=2, **closing)
    assert cut.tool_calls == [CLOCK] and "Let me think".startswith(cut.reasoning)
    beams = scripted(tokenizer, "", tool_choice="clock", num_beams=2, logits_processor=[], **closing)
    assert beams.tool_calls == [CLOCK]
    GrammarLogitsProcessor(tokenizer, tools=TOOLS, tool_choice="required")
    with pytest.raises(ValueError, match='reasoning="harmony"'):
        scripted(tokenizer, "", reasoning=None)


@pytest.mark.parametrize(
    "rest", ["final<|message|>Sunny.", "commentary<|message|>Sunny.<|end|><|start|>assistant{}", "{}"]
)
def test_gpt_oss_gets_its_reasoning_back(rest):
    tokenizer = with_template("gptoss")
    call = rendered(tokenizer, [CLOCK])
    rest = call if rest == "{}" else "<|channel|>" + rest.format(call)
    reply = scripted(tokenizer, f"<|channel|>analysis<|message|>Ponder.<|end|><|start|>assistant{rest}")
    again = tokenizer.apply_chat_template([*chat(), reply.message], tokenize=False)
    assert "Ponder." in again and reply.content in again and (call in again) == bool(reply.tool_calls)


def test_a_template_that_needs_ids_gets_them():
    demand = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    tokenizer = with_template(template(demand + "[CALLS]NAME[ARGS]ARGUMENTS"))
    reply = check_read(tokenizer)
    assert [call.id for call in reply.tool_calls] == [None, None]
    assert len({entry["id"] for entry in reply.message["tool_calls"]}) == 2


def test_a_call_ends_reasoning_that_the_prompt_opened():
    tokenizer = with_template("deepseekv3")
    reply = scripted(tokenizer, "Ask it." + rendered(tokenizer, [CLOCK]))
    assert (reply.reasoning, reply.tool_calls) == ("Ask it.", [CLOCK])


def test_template_options_choose_the_syntax():
    tokenizer = with_template(
        "{% if style == 'list' %}" + KINDS["list"] + "{% else %}" + KINDS["name last"] + "{% endif %}"
    )
    text = '<tool_calls>[{"name": "clock", "arguments": {}}]</tool_calls>'
    assert scripted(tokenizer, text, chat_template_kwargs={"style": "list"}).tool_calls == [CLOCK]
    assert scripted(tokenizer, text).content == text


def test_the_response_template_serves_where_the_chat_template_writes_no_calls():
    tokenizer = with_template("smollm2")
    field = {"open": "<act>", "close": "</act>", "repeats": True, "content": "json"}
    field["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field, "content": {}}}
    text = f"<act>{json.dumps({'name': 'clock', 'arguments': {}})}</act>"
    assert scripted(tokenizer, text).tool_calls == [CLOCK]


def test_reasoning_markers_are_learned():
    reasoning = "{% if m.thought %}<|muse|>\n{{ m.thought }}\n<|/muse|>\n{% endif %}"
    tokenizer = with_template(template("<call>NAME ARGUMENTS</call>", reasoning=reasoning))
    reply = scripted(tokenizer, "<|muse|>Hm.<|/muse|><call>clock {}</call>")
    assert (reply.reasoning, reply.tool_calls) == ("Hm.", [ToolCall("clock", {})])
    assert "Hm." in tokenizer.apply_chat_template([*chat(), reply.message], tokenize=False)


@pytest.mark.parametrize("name", ["qwen3", "glm4_7", "deepseekv4_1_flash", "laguna", "nemotron_3_nano"])
def test_real_templates_with_unknown_reasoning_markers(name):
    tokenizer = with_template(TEMPLATES[name].read_text("utf-8").replace("think>", "ponder>"))
    assert ReasoningSplitter(tokenizer).split("<ponder>a</ponder>b") == ("a", "b")


def test_a_template_that_only_lists_the_tools_writes_no_calls():
    tokenizer = with_template(small_tokenizer().chat_template + "{# <tool_call> #}")
    text = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    assert scripted(tokenizer, text).message["content"] == text
