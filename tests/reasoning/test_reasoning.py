"""Grammars and budgets around the reasoning."""

import json
import re

import jsonschema
import pytest
import torch
from support import DATA, Prefer, Script, byte_tokens, chat, run, small_tokenizer, tiny_model

from hf_ext import Grammar, GrammarLogitsProcessor, ReasoningSplitter, ThinkingBudgetLogitsProcessor, generate
from hf_ext.reasoning.formats import PRESETS, ChannelFormat, preset

SCHEMA = {
    "type": "object",
    "properties": {"answer": {"enum": [4, 51]}},
    "required": ["answer"],
    "additionalProperties": False,
}
TRANSCRIPTS = {
    row["name"]: row for row in map(json.loads, (DATA / "smollm3_transcripts.jsonl").read_text("utf-8").splitlines())
}


@pytest.fixture
def smol3(smol3_model, smol3_tokenizer):
    def complete(script, prompt=None, **options):
        options = {"logits_processor": [Script(smol3_tokenizer, script)], "max_new_tokens": 60} | options
        return generate(smol3_model, smol3_tokenizer, prompt or chat(), **options)[0]

    return complete


def test_the_model_thinks_freely_and_the_grammar_binds_the_answer(smol3):
    completion = smol3("<think>\nHm {oops\n</think>\n\nIt is 4", grammar=SCHEMA)
    assert completion.reasoning == "\nHm {oops\n" and completion.valid and completion.content.startswith("{")


def test_a_real_transcript_passes_untouched(smol3, smol3_tokenizer):
    transcript = TRANSCRIPTS["think_budget_json"]
    completion = smol3(transcript["generated_ids"], transcript["prompt"], grammar=SCHEMA, thinking_budget=30)
    assert completion.token_ids == transcript["generated_ids"]
    assert (completion.content, completion.parsed) == ('{"answer": 51}', {"answer": 51})
    assert smol3_tokenizer.decode(completion.token_ids[completion.answer_start :]) == '{"answer": 51}<|im_end|>'


def test_real_transcripts_without_controls(smol3):
    natural, plain = TRANSCRIPTS["think_natural"], TRANSCRIPTS["no_think"]
    completion = smol3(natural["generated_ids"], natural["prompt"], max_new_tokens=len(natural["generated_ids"]))
    assert (completion.content, completion.finish_reason) == ("2 + ", "length")
    assert natural["text"].startswith(f"<think>{completion.reasoning}</think>")
    completion = smol3(plain["generated_ids"], plain["prompt"])
    assert (completion.reasoning, completion.content, completion.answer_start) == (
        "",
        "The capital of France is Paris.",
        0,
    )


@pytest.mark.parametrize("script", ["\n\nSure", "<think>a</think>", "Sure"])
def test_thinking_off_is_bound_from_the_first_token(smol3, smol3_tokenizer, script):
    completion = smol3(script, grammar=SCHEMA, chat_template_kwargs={"enable_thinking": False})
    jsonschema.validate(json.loads(smol3_tokenizer.decode(completion.token_ids[:-1])), SCHEMA)


def test_thinking_skipped_or_prefilled(smol3):
    skipped = smol3('{"answer": 4}', grammar=SCHEMA)
    assert (skipped.reasoning, skipped.parsed) == ("", {"answer": 4})
    prefilled = smol3(" add.</think>no", [*chat(), {"role": "assistant", "content": "<think>\nFirst"}], grammar=SCHEMA)
    assert (prefilled.reasoning, prefilled.valid) == (" add.", True)


def test_eos_cannot_end_the_output_inside_reasoning(smol3, smol3_tokenizer):
    completion = smol3("<think>a", grammar=SCHEMA, max_new_tokens=12)
    assert smol3_tokenizer.eos_token_id not in completion.token_ids
    assert (completion.finish_reason, completion.valid, completion.answer_start) == ("length", False, 12)
    assert smol3("<think>a", grammar=SCHEMA, thinking_budget=5).valid


def test_blank_lines_before_the_answer_are_bounded(smol3, smol3_tokenizer):
    newline = [Prefer(*smol3_tokenizer.encode("\n"))]
    completion = smol3("", "<think>a</think>", grammar=SCHEMA, logits_processor=newline)
    assert completion.valid and completion.answer_start == 8
    assert smol3("", "<think>a</think>", grammar=Grammar.regex(r"\nx"), logits_processor=newline).parsed == "\nx"


def test_a_token_that_spans_the_marker_and_the_answer(tokenizer):
    ids = torch.tensor([tokenizer.encode("<think>a</think")])
    processor = GrammarLogitsProcessor(tokenizer, Grammar.regex('"x"'), reasoning="think", prompt_length=0)
    scores = processor(ids, torch.zeros(1, len(tokenizer)))[0]
    allowed = {
        token: bool(scores[tokenizer.convert_tokens_to_ids(token)].isfinite()) for token in ('>"', ">", ">,", "er")
    }
    assert allowed == {'>"': True, ">": True, ">,": False, "er": True}


def framing(name):
    """What a model of this format writes before its reasoning, between it and the answer, and after."""
    format_ = preset(name)
    if isinstance(format_, ChannelFormat):
        opener = {"harmony": "<|channel|>analysis<|message|>", "muse": " to=self<|message|>"}
        return (
            opener.get(name, "<|content_thinking|>"),
            format_.body_end[0] + format_.answer_header,
            format_.body_end[0],
        )
    wrap = format_.wrap[0] if format_.wrap else ("", "")
    return format_.start[0], format_.end[0] + "\n" + wrap[0], wrap[1] + "".join(format_.drop)


@pytest.mark.slow
@pytest.mark.parametrize("special", [False, True], ids=["spelled", "special-tokens"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_format_with_a_grammar_and_a_budget(name, special):
    before, between, after = framing(name)
    tags = re.findall(r"<[^<>]+>|\[/?[A-Z]+\]", before + between + after)
    tokenizer = small_tokenizer(special=tuple(dict.fromkeys(tags)) if special else ())
    model = tiny_model(tokenizer)
    options = {"reasoning": name, "grammar": Grammar.regex("[<a-z]{2}!"), "max_new_tokens": 200}

    script = tokenizer.encode(f"{before}so <{between}") + byte_tokens(tokenizer, "<b!") + tokenizer.encode(after)
    [completion] = generate(model, tokenizer, "Q", logits_processor=[Script(tokenizer, script)], **options)
    assert (completion.reasoning, completion.parsed, completion.token_ids[:-1]) == ("so <", "<b!", script)

    # A random model thinks until it is made to stop. Channels let it choose what comes next, so script that.
    script = tokenizer.encode(before) + byte_tokens(tokenizer, "abc")
    if isinstance(preset(name), ChannelFormat):
        script += tokenizer.encode(preset(name).body_end[0]) + tokenizer.encode(before)
    lead = [lambda ids, scores: follow(ids, scores) if ids.shape[1] <= len(script) else scores]
    follow = Script(tokenizer, script)
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": 4}
    for completion in generate(model, tokenizer, "Q", logits_processor=lead, thinking_budget=3, **options, **sampling):
        assert completion.valid and completion.reasoning == "abc"
        text = tokenizer.decode(completion.token_ids[:-1])
        assert ReasoningSplitter(name, prompt="Q").split(text)[1].lstrip("\r\n") == completion.content


def test_the_budget_forces_the_closer_after_n_tokens(smol3, smol3_tokenizer):
    completion = smol3("<think>" + " word" * 30, thinking_budget=5, thinking_lead_in="\nEnough.\n", max_new_tokens=14)
    assert completion.reasoning == " word" * 5 + "\nEnough.\n"
    assert "</think>" in smol3_tokenizer.decode(completion.token_ids) and completion.content.startswith(" word")


def test_nothing_is_injected_after_a_natural_close(smol3, smol3_tokenizer):
    script = "<think> a b c d</think>" + " word" * 20
    assert smol3(script, thinking_budget=10).token_ids[:-1] == smol3_tokenizer.encode(script)


def test_budget_zero_with_an_open_prompt(smol3, smol3_tokenizer):
    completion = smol3("More thought", "<|im_start|>assistant\n<think>\n", thinking_budget=0)
    assert smol3_tokenizer.decode(completion.token_ids[0]) == "</think>"


@pytest.mark.parametrize("spelled", [False, True])
def test_reopening_does_not_escape_the_budget(smol3, smol3_tokenizer, spelled):
    opener = byte_tokens(smol3_tokenizer, "<think>") if spelled else smol3_tokenizer.encode("<think>")
    completion = smol3(smol3_tokenizer.encode("<think> a b c") + opener * 2, thinking_budget=2)
    assert completion.reasoning == " a b" and "<think>" not in completion.content


def test_a_grammar_may_still_spell_the_start_marker(smol3):
    assert smol3("<think> a b c", thinking_budget=1, grammar=Grammar.choice(["x<think>"])).valid


def test_the_budget_never_closes_inside_a_character(smol3, smol3_tokenizer):
    script = smol3_tokenizer.encode("<think>") + byte_tokens(smol3_tokenizer, "終😀終")
    reasonings = [smol3(script, thinking_budget=budget).reasoning for budget in range(1, 9)]
    assert reasonings == ["終"] * 3 + ["終😀"] * 4 + ["終😀終"]


def test_counting_stops_at_a_tool_call(smol3, smol3_model, smol3_tokenizer):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": [1, 2, 3, 4]}}\n</tool_call>'
    options = {"tools": [{"name": "f", "parameters": {"properties": {"a": {}}}}], "thinking_budget": 4}
    completion = smol3(f"<think>Go{call}", [{"role": "system", "content": "Call."}, *chat()], **options)
    assert (completion.reasoning, completion.tool_calls[0].arguments) == ("Go", {"a": [1, 2, 3, 4]})
    plugin = ThinkingBudgetLogitsProcessor(smol3_tokenizer, 4, reasoning="qwen3")
    script = Script(smol3_tokenizer, f"<think>Go{call}")
    [row] = run(smol3_model, smol3_tokenizer, processors=[script, plugin], max_new_tokens=60)
    assert smol3_tokenizer.decode(row[:-1]) == f"<think>Go{call}"


@pytest.mark.parametrize("tag", ["think", "think_fast", "think_faster"])
def test_the_budget_follows_k2s_effort(model, tokenizer, tag):
    options = {"reasoning": "k2_horizon", "thinking_budget": 2, "logits_processor": [Script(tokenizer, " a" * 30)]}
    [completion] = generate(model, tokenizer, f"<|ifm|im_start|>assistant\n<ifm|{tag}>\n", max_new_tokens=20, **options)
    assert tokenizer.decode(completion.token_ids).startswith(f" a a</ifm|{tag}> a")


def test_a_closer_under_way_is_completed(model, tokenizer):
    options = {"reasoning": "think", "thinking_budget": 3, "thinking_lead_in": "Done."}
    script = Script(tokenizer, byte_tokens(tokenizer, "a</xxxxx"))
    [completion] = generate(model, tokenizer, "<think>", logits_processor=[script], **options)
    assert completion.reasoning == "a"


def test_a_budget_needs_a_format(tokenizer, smol3_tokenizer, smol3):
    with pytest.raises(ValueError, match="needs a reasoning format"):
        ThinkingBudgetLogitsProcessor(tokenizer, 5)
    with pytest.raises(ValueError, match="needs a reasoning format"):
        ThinkingBudgetLogitsProcessor(smol3_tokenizer, 5, reasoning=None)
    with pytest.raises(ValueError, match="at least 0"):
        ThinkingBudgetLogitsProcessor(smol3_tokenizer, -1)
    completion = smol3("<think> one two three four", "Once upon a time", thinking_budget=2)
    assert completion.reasoning == " one two"


def test_a_lead_in_may_hold_the_closer(smol3):
    completion = smol3("<think>" + " a" * 9, thinking_budget=2, thinking_lead_in="Time.\n</think>\n\n")
    assert completion.reasoning == " a aTime.\n" and "think" not in completion.content


QUOTING = "<think>A call is <tool_call>{...} in full.</think>4"


@pytest.mark.parametrize("options", [{}, {"grammar": int}, {"tools": [{"name": "f"}], "tool_choice": "none"}])
def test_a_calls_marker_is_only_text_where_nothing_may_be_called(smol3, options):
    completion = smol3(QUOTING, **options)
    assert (completion.reasoning, completion.content) == ("A call is <tool_call>{...} in full.", "4")


def test_the_plug_ins_and_the_splitter_keep_a_mentioned_marker_in_the_reasoning():
    tokenizer = small_tokenizer(added=("<think>", "</think>", "<tool_call>"))
    model, text = tiny_model(tokenizer), "<think>Use <tool_call> for the work of the owner</think>4"

    def written(plugin):
        [row] = run(model, tokenizer, processors=[Script(tokenizer, text), plugin], max_new_tokens=40)
        return row

    assert tokenizer.decode(written(GrammarLogitsProcessor(tokenizer, int, reasoning="qwen3"))[:-1]) == text
    budgeted = written(ThinkingBudgetLogitsProcessor(tokenizer, 6, reasoning="qwen3"))
    assert tokenizer.decode(budgeted[7]) == "</think>"
    assert ReasoningSplitter("qwen3").split(text)[1] == ReasoningSplitter("qwen3", tools=[]).split(QUOTING)[1] == "4"


def test_the_default_limit_leaves_room_for_an_answer_after_the_budget():
    tokenizer = small_tokenizer(added=("<think>", "</think>"))
    model, endless = tiny_model(tokenizer), {"sequence_bias": {(70,): 100.0}, "reasoning": "think"}
    model.generation_config.max_new_tokens = 8
    [completion] = generate(model, tokenizer, "<think>", thinking_budget=20, grammar=bool, **endless)
    assert completion.valid and completion.answer_start == 21
    with pytest.warns(UserWarning, match="no room for an answer"):
        generate(model, tokenizer, "<think>", thinking_budget=20, max_new_tokens=8, **endless)
    with pytest.warns(UserWarning, match="no room for an answer"):
        run(model, tokenizer, processors=[ThinkingBudgetLogitsProcessor(tokenizer, 99, reasoning="think")])
