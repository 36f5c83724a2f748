import asyncio
import copy
import json
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, Script, chat, small_tokenizer
from transformers import TextIteratorStreamer

from hf_ext import ReasoningFormat, ReasoningSplitter
from hf_ext.reasoning.detect import detect_format
from hf_ext.reasoning.formats import PRESETS, all_markers, preset


def lines(name):
    return [json.loads(line) for line in (DATA / name).read_text(encoding="utf-8").splitlines()]


CASES, TRANSCRIPTS = lines("cases.jsonl"), lines("smollm3_transcripts.jsonl")


def joined(deltas):
    deltas = list(deltas)
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas)


def with_template(template, **attributes):
    tokenizer = copy.copy(small_tokenizer())
    tokenizer.chat_template = template
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    return tokenizer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_cases_whole_by_character_and_at_every_cut(case):
    text, expected = case["text"], (case["reasoning"], case["content"])
    options = [case["options"]]
    if "effort" in case["options"] and case["prompt"].endswith(">\n"):  # then the prompt shows the effort
        options.append({name: value for name, value in case["options"].items() if name != "effort"})
    for given_options in options:
        splitter = ReasoningSplitter(case["format"], prompt=case["prompt"], **given_options)
        assert splitter.split(text) == joined(splitter.stream(text)) == expected
        for cut in range(len(text) + 1):
            assert joined(splitter.stream([text[:cut], "", text[cut:]])) == expected


def test_the_cases_cover_all_presets():
    assert {case["format"] for case in CASES} == set(PRESETS) and len(PRESETS) == 24


@pytest.mark.parametrize("name", PRESETS)
@settings(max_examples=40)
@given(data=st.data())
def test_chunking_never_matters(name, data):
    format_ = preset(name)
    markers = [*all_markers(format_), *format_.turn]
    parts = st.sampled_from([*markers, *(m[: len(m) // 2] for m in markers), " ", "\n", "a", "終", "analysis", "to="])
    prompt, text = ("".join(data.draw(st.lists(parts, max_size=size))) for size in (3, 12))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    splitter = ReasoningSplitter(name, prompt=prompt)
    chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert joined(splitter.stream(chunks)) == joined(splitter.stream(text)) == splitter.split(text)


@pytest.mark.parametrize("transcript", TRANSCRIPTS, ids=lambda transcript: transcript["name"])
def test_real_transcripts(smol3_tokenizer, transcript):
    before, closer, after = transcript["text"].partition("</think>")
    expected = (before.removeprefix("<think>"), after) if closer else ("", before)
    splitter = ReasoningSplitter(smol3_tokenizer, prompt=transcript["prompt"])
    assert joined(splitter.stream(transcript["streamer_chunks"])) == expected
    streamer = TextIteratorStreamer(smol3_tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
    for token in [0, *transcript["generated_ids"]]:
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert joined(splitter.stream(streamer)) == expected


def test_over_a_running_generate(model, tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=60)
    script = Script(tokenizer, "Easy: 6 × 7.</ifm|think_faster>42")
    options = {"logits_processor": [script], "streamer": streamer, "max_new_tokens": 30}
    thread = threading.Thread(target=model.generate, args=[torch.tensor([[5]])], kwargs=options)
    thread.start()
    assert joined(ReasoningSplitter("k2_horizon", effort="low").stream(streamer)) == ("Easy: 6 × 7.", "42")
    thread.join()


def test_async():
    async def chunks():
        for chunk in ("<thi", "nk>a</th", "ink>b<"):
            yield chunk

    async def read():
        return [delta async for delta in ReasoningSplitter("qwen3").astream(chunks())]

    assert joined(asyncio.run(read())) == ("a", "b<")


def test_text_is_released_as_soon_as_it_is_certain():
    deltas = ReasoningSplitter("think", prompt="<think>").stream(["a <", "b </th", "ink>c"])
    assert [(d.reasoning, d.content) for d in deltas] == [("a ", ""), ("<b ", ""), ("", "c")]


def test_a_streamer_that_would_swallow_the_markers():
    tokenizer = small_tokenizer(special=("<think>", "</think>"))
    with pytest.raises(ValueError, match="skip_special_tokens=False"):
        ReasoningSplitter("think").stream(TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    with pytest.raises(ValueError, match="skip_prompt=True"):
        ReasoningSplitter("think").stream(TextIteratorStreamer(tokenizer))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("<|im_start|>assistant\n<think>\nFirst,", " add.</think>5", (" add.", "5")),
        ("<|im_start|>assistant\n<think>a</thi", "nk>5", ("", "5")),
        ("<|im_start|>assistant\n<think>a</thi", "s</think>5", ("s", "5")),
        ("<|im_start|>assistant\n<think>a</think>It is", " </think>", ("", " </think>")),
        ("<|im_start|>user\nWhat is <think>?<|im_end|><|im_start|>assistant\n", "A tag", ("", "A tag")),
    ],
)
def test_prefills(prompt, text, expected):
    assert ReasoningSplitter("qwen3", prompt=prompt).split(text) == expected


def test_a_users_own_format():
    format_ = ReasoningFormat("[[", ["]]", "]]!"], wrap=[("«", "»")], drop="#")
    assert ReasoningSplitter(format_).split("[[a]]! «b#»»") == ("a", " b»")


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "hy"])
def test_each_preset_is_detected_from_a_template_with_its_markers(name):
    extra = {"glm": "<arg_key>", "muse": "to=self"}.get(name, "")
    assert detect_format(with_template(" ".join(all_markers(preset(name))) + extra))[0] == name


def test_detection_reads_rendered_prompts_and_response_templates():
    assembled = with_template("{{ messages[0].content }}{% if add_generation_prompt %}A:<{{ 'think' }}:x>{% endif %}")
    assert ReasoningSplitter(assembled, prompt="HiA:").split("<think:x>a</think:x>b") == ("a", "b")
    declared = {"start_anchor": "A:", "fields": {"reasoning_content": {"open": "<r>", "close": "</r>"}}}
    tokenizer = with_template("<think>", response_template=declared)
    assert ReasoningSplitter(tokenizer, prompt="A:<r>So").split("</think></r>b") == ("</think>", "b")


def test_auto_leaves_raw_text_and_unknown_formats_alone(tokenizer, smol3_tokenizer):
    text = "<think>a</think>b"
    assert ReasoningSplitter(smol3_tokenizer, prompt="Once upon").split(text) == ("", text)
    prompt = smol3_tokenizer.apply_chat_template(chat(), add_generation_prompt=True, tokenize=False)
    assert ReasoningSplitter(smol3_tokenizer, prompt=prompt).split(text) == ("a", "b")
    with pytest.warns(UserWarning, match="no known reasoning format"):
        assert ReasoningSplitter(tokenizer).split(text) == ("", text)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ReasoningSplitter("k2_horizon", effort="max"), "Unknown effort"),
        (lambda: ReasoningSplitter("k2_horizon", effort="low", prompt="<ifm|think>\n"), "opens high effort"),
        (lambda: ReasoningSplitter("qwen3", effort="low"), "applies only"),
        (lambda: ReasoningSplitter("qwen4"), "Unknown reasoning format"),
        (lambda: ReasoningSplitter("auto"), "needs a tokenizer"),
        (lambda: ReasoningSplitter("harmony", extra_end=["x"]), "channels"),
        (lambda: ReasoningFormat("", "x"), "empty marker"),
        (lambda: ReasoningFormat([], "x"), "at least one"),
        (lambda: ReasoningFormat("a", "b", wrap=["c", "d"]), "pairs"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("ending", "text"),
    [("<think>\n", "a</think>b"), ("<think>\n", "<think>a</think>b"), ("<think></think>", "<think>a</think>b")],
)
def test_without_a_prompt_reasoning_is_open_if_the_template_opens_it(ending, text):
    tokenizer = with_template("{{ messages[0].content }}{% if add_generation_prompt %}A:" + ending + "{% endif %}")
    assert ReasoningSplitter(tokenizer).split(text) == ("a", "b")
