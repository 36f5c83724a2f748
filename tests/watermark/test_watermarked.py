"""Nothing unmarked passes as marked."""

import pytest
from cli_support import KEY, command, read_records, save_model, write_rows
from support import small_tokenizer, tiny_model
from transformers import GenerationConfig

from hf_ext import Grammar, GumbelLogitsProcessor, GumbelWatermark, generate

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
MARK = GumbelWatermark(KEY)
SYMBOLS = "[!#$%&+<=>?@^|~]{60}"  # a token each, so the text gives the same tokens back
LONG = {"grammar": Grammar.regex(SYMBOLS), "max_new_tokens": 61, "do_sample": True, "seed": 0}


@pytest.mark.parametrize("fast", [True, False])
def test_a_completion_says_whether_its_mark_can_be_found(fast):
    requests = [
        {"prompt": "a", "watermark": MARK},
        {"prompt": "a", "watermark": MARK, "max_new_tokens": 4},
        {"prompt": "a", "watermark": MARK, "grammar": bool},
        {"prompt": "a", "watermark": MARK, "top_p": 1e-6},
        {"prompt": "a"},
    ]
    done = generate(MODEL, TOKENIZER, requests, fast=fast, **LONG)
    assert [completion.watermarked for completion in done] == [True, False, False, False, None]
    assert [MARK.detect(completion.content, TOKENIZER).is_watermarked for completion in done] == [True] + [False] * 4
    assert "too little watermark" in done[1]._repr_html_()


@pytest.mark.parametrize("fast", [True, False])
def test_dictated_text_is_not_marked_even_under_a_key_that_flags_it(fast):
    text = "the work and any other work that you may copy under the terms of this license"
    unlucky = next(mark for mark in map(GumbelWatermark, range(999)) if mark.detect(text, TOKENIZER).is_watermarked)
    [done] = generate(MODEL, TOKENIZER, "a", grammar=Grammar.choice([text]), watermark=unlucky, fast=fast)
    assert (done.content, done.watermarked) == (text, False)


@pytest.mark.parametrize(
    "call",
    [
        {"watermark": MARK},
        {"watermarking_config": MARK},
        {"generation_config": GenerationConfig(watermarking_config=MARK)},
    ],
)
def test_a_request_cannot_remove_the_calls_mark(call):
    fields = {}, {"watermark": None}, {"watermarking_config": None}, {"logits_processor": None}
    done = generate(MODEL, TOKENIZER, [{"prompt": "a", "seed": 1} | each for each in fields], **LONG, **call)
    assert done == done[:1] * 4 and done[0].watermarked
    for each in ({"watermark": False}, {"watermarking_config": {}}, {"watermarking_config": {"bias": 0}}):
        with pytest.raises(TypeError, match="cannot remove"):
            generate(MODEL, TOKENIZER, [{"prompt": "a"} | each], **LONG, **call)
    for each in ({"temperature": 0}, {"do_sample": False}, {"top_k": 1}):
        with pytest.raises(ValueError, match="cannot be watermarked"):
            generate(MODEL, TOKENIZER, [{"prompt": "a", "watermark": None} | each], **LONG, **call)


def test_the_plug_in_is_refused_and_never_dropped():
    plug_in = {"logits_processor": [GumbelLogitsProcessor(MARK)], "do_sample": True}
    for own, call in [({}, plug_in), ({"logits_processor": None}, plug_in), (plug_in, {})]:
        with pytest.raises(TypeError, match="pass its mark as watermark="):
            generate(MODEL, TOKENIZER, [{"prompt": "a"} | own], **call)


def test_the_command_counts_the_answers_that_carry_no_mark(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MARK.write_key_file("key")
    bodies = [{"prompt": "a"}, {"prompt": "a", "stop": list("!#$%&+<=>?@^|~")}]
    write_rows([{"custom_id": n, "body": body} for n, body in enumerate(bodies)])
    flags = "generate", "--model", save_model(tmp_path / "model"), "--key-file", "key", "--seed", 0
    for _ in range(2):  # the second run only counts
        ran = command(*flags, "--regex", SYMBOLS, "--input", "in.jsonl", "--output", "out.jsonl")
        assert [record["watermarked"] for record in read_records()] == [True, False]
        assert "1 of 2 rows are too short or too constrained" in ran.err
    assert "too short or too constrained" in command(*flags, "--choice", "Yes", "--choice", "No", "Hi").err
