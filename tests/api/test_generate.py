import asyncio
import contextlib
import copy
import dataclasses
import threading

import accelerate
import pytest
import torch
from support import Script, byte_tokens, chat, load_tokenizer, run, small_tokenizer, tiny_model
from transformers import GenerationConfig, T5Config, T5ForConditionalGeneration

from hf_ext import Completion, Grammar, GumbelWatermark, astream, generate, stream

TOKENIZER = small_tokenizer()
MARK = GumbelWatermark(77)


@pytest.fixture(scope="module")
def small():
    return tiny_model(TOKENIZER)


def test_strings_are_raw_and_messages_are_chats(model, tokenizer):
    rendered = tokenizer.apply_chat_template(chat(), add_generation_prompt=True, tokenize=False)
    expected = run(model, tokenizer, ["Hi", rendered], max_new_tokens=5)
    assert [c.token_ids for c in generate(model, tokenizer, ["Hi", chat()], max_new_tokens=5)] == expected
    assert [c.token_ids for c in generate(model, tokenizer, chat(), max_new_tokens=5)] == expected[1:]
    assert generate(model, tokenizer, []) == []


def test_batches_keep_order_and_show_progress(small, capsys):
    prompts = ["a", "the work of the licensor", "one two", "b", "c"]
    results = []
    for batch_size, fast in ((5, False), (2, True), (1, False)):
        torch.manual_seed(0)
        options = {"watermark": MARK, "num_return_sequences": 2, "max_new_tokens": 12}
        results.append(generate(small, TOKENIZER, prompts, batch_size=batch_size, fast=fast, **options))
        assert ("10/10" in capsys.readouterr().err) == (batch_size < 5)
    assert results[0] == results[1] == results[2] and len({c.content for c in results[0]}) == 10


def test_the_same_watermarked_tokens_as_model_generate(small):
    torch.manual_seed(4)
    expected = run(small, TOKENIZER, do_sample=True, watermarking_config=MARK)
    for option in ("watermark", "watermarking_config"):
        torch.manual_seed(4)
        assert [
            c.token_ids for c in generate(small, TOKENIZER, "Hello", max_new_tokens=24, **{option: MARK})
        ] == expected


def test_finish_reasons(model, tokenizer):
    def complete(**options):
        return generate(model, tokenizer, "Hi", logits_processor=[Script(tokenizer, "a b c")], **options)[0]

    assert complete(max_new_tokens=4) == Completion(content="a b c", token_ids=[*tokenizer.encode("a b c"), 2])
    assert complete(max_new_tokens=3).finish_reason == complete(max_length=3).finish_reason == "length"
    assert complete(max_new_tokens=3, stop="c").finish_reason == "stop"
    assert complete(stop_strings=["b"]).content == "a "
    assert complete(generation_config=GenerationConfig(max_new_tokens=1)).content == "a"
    with pytest.raises(dataclasses.FrozenInstanceError):
        complete().content = ""


def test_a_stop_string_that_cuts_the_grammar_is_not_valid(model, tokenizer):
    [completion] = generate(model, tokenizer, "Hi", grammar=Grammar.regex("ab!c"), stop="!")
    assert (completion.content, completion.valid, completion.parsed) == ("ab", False, None)
    assert "stop string" in completion.error


def test_every_known_eos_ends_the_output(tokenizer):
    model = tiny_model(tokenizer, eos_token_id=0)
    completions = generate(model, tokenizer, ["a", "b"], logits_processor=[Script(tokenizer, [99, 0], [99, 99, 2])])
    assert [c.token_ids for c in completions] == [[99, 0], [99, 99, 2]]


def test_a_callers_criterion_leaves_no_padding(small):
    def first_row_only(input_ids, scores):
        return torch.tensor([True, False])

    first, second = generate(small, TOKENIZER, ["a", "b"], stopping_criteria=[first_row_only], max_new_tokens=4)
    assert [(len(c.token_ids), c.finish_reason) for c in (first, second)] == [(1, "stop"), (4, "length")]


def test_the_length_limit(small):
    endless = {"suppress_tokens": [TOKENIZER.eos_token_id]}
    assert len(generate(small, TOKENIZER, "a", **endless)[0].token_ids) == 1024
    short = tiny_model(TOKENIZER, "gpt2", max_position_embeddings=16)
    assert len(generate(short, TOKENIZER, "a", **endless)[0].token_ids) == 15
    with pytest.warns(UserWarning, match="only 15 of 99"):
        generate(short, TOKENIZER, "a", max_new_tokens=99)
    with pytest.raises(ValueError, match=r"Prompt 1 has 20 tokens.* context of 16"):
        generate(short, TOKENIZER, ["a", "#" * 20])
    with pytest.warns(UserWarning, match="only 2 of 9"):
        neighbours = generate(short, TOKENIZER, ["a", "#" * 14, "b"], max_new_tokens=9, **endless)
    assert [len(completion.token_ids) for completion in neighbours] == [9, 2, 9]
    short.generation_config.max_new_tokens = 3
    assert len(generate(short, TOKENIZER, "a", **endless)[0].token_ids) == 3


def test_model_and_tokenizer_are_left_as_found():
    tokenizer = copy.deepcopy(load_tokenizer("openai-community/gpt2"))  # has no padding token
    tokenizer.padding_side = "right"
    model = tiny_model(tokenizer, "gpt2").train()
    model.transformer.h[0].eval()

    def state():
        modes = [module.training for module in model.modules()]
        return (
            modes,
            model.generation_config.to_dict(),
            model.config.to_dict(),
            tokenizer.pad_token,
            tokenizer.padding_side,
        )

    before = state()
    first, second = (generate(model, tokenizer, ["a", "b c d"], max_new_tokens=8) for _ in range(2))
    assert first == second, "dropout was on"
    with pytest.raises(ZeroDivisionError):
        generate(model, tokenizer, "a", watermark=MARK, logits_processor=[lambda ids, scores: 1 / 0])
    assert state() == before


def test_an_encoder_decoder_and_sentencepieces_first_space():
    tokenizer = load_tokenizer("google-t5/t5-small")
    config = T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config)
    options = {"logits_processor": [Script(tokenizer, "Das Haus. Ende")], "stop": "."}
    assert [c.content for c in generate(model, tokenizer, ["a", "b c d"], **options)] == ["Das Haus"] * 2
    raw = generate(tiny_model(tokenizer), tokenizer, "Ein", logits_processor=[Script(tokenizer, "Haus")])
    assert raw[0].content == " Haus"


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "Prompt 0 is empty"),
        ([1, 2], {}, "must be a string"),
        (None, {}, "prompts must be"),
        ([{"role": "user"}], {}, "content"),
        ("a\ud800", {}, "surrogate"),
        ("a", {"watermark": MARK, "do_sample": False}, "do_sample=False"),
        ("a", {"watermark": 5}, "GumbelWatermark"),
        ("a", {"grammar": [None, None]}, "2 grammars for 1"),
        ("a", {"stop": [["a"], ["b"]]}, "2 lists of stop strings for 1"),
        ("a", {"stop": ""}, "empty stop string"),
        ("a", {"batch_size": 0}, "batch_size"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"fast": "yes"}, "fast must be"),
        ("a", {"output_logits": True}, "no place"),
        ("a", {"close_at_limit": True}, "needs grammar="),
        ("a", {"input_ids": torch.ones(1, 1)}, "does not go with prompts"),
        (["a", "b"], {"cache": object(), "batch_size": 1}, "one batch"),
        ("a", {"cache_params": object()}, "Use cache="),
        ("a", {"schema": {}}, "Use grammar="),
        ("a", {"temprature": 1}, "temprature"),
    ],
)
def test_bad_arguments(small, prompts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(small, TOKENIZER, prompts, **options)


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "hf_ext.stream"]


@pytest.mark.parametrize(
    "mode",
    [{"fast": True}, {"fast": False, "num_return_sequences": 2}, {"prompt_lookup_num_tokens": 3, "batch_size": 1}],
)
def test_deltas_add_up_to_the_completions(small, mode):
    prompts = ["a <think>", "raw", "<think>", "the the the <think>", "b"]
    grammars = [Grammar.regex("[終😀a-z]{12}"), None, None, {"enum": [[1, 2]]}, Grammar.regex("[a-z]{99}")]
    options = {"grammar": grammars, "stop": ["e t", "qq"], "reasoning": "think", "thinking_budget": 9, "batch_size": 3}
    options |= {"watermark": MARK, "top_k": 0, "max_new_tokens": 50, **mode}
    torch.manual_seed(0)
    completions = generate(small, TOKENIZER, prompts, **options)
    torch.manual_seed(0)
    deltas = list(stream(small, TOKENIZER, prompts, **options))
    assert {delta.index for delta in deltas} == set(range(len(completions))) and not workers()
    for index, completion in enumerate(completions):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.reasoning for delta in own) == completion.reasoning
        assert "".join(delta.content for delta in own) == completion.content
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [completion.finish_reason]


def test_deltas_show_no_half_character_marker_or_stop_string(small):
    script = Script(TOKENIZER, byte_tokens(TOKENIZER, "<think>終<</think>\n\n😀结x结束"))
    deltas = stream(small, TOKENIZER, "Q", reasoning="think", stop="结束", logits_processor=[script])
    expected = [("終", ""), ("<", ""), ("", "😀"), ("", "结x"), ("", "")]
    assert [(delta.reasoning, delta.content) for delta in deltas] == expected
    script = Script(TOKENIZER, byte_tokens(TOKENIZER, "a終"))
    assert [d.content for d in stream(small, TOKENIZER, "Q", logits_processor=[script], max_new_tokens=3)] == ["a", ""]


def test_an_exception_reaches_the_reader(small):
    def broken(input_ids, scores):
        if input_ids.shape[1] > 3:
            raise MemoryError("from the model")
        return scores

    with pytest.raises(MemoryError, match="from the model"):
        list(stream(small, TOKENIZER, "a", logits_processor=[broken]))

    async def read():
        return [delta async for delta in astream(small, TOKENIZER, "a", logits_processor=[broken])]

    with pytest.raises(MemoryError, match="from the model"):
        asyncio.run(read())
    assert not workers()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("how", ["break", "interrupt", "close", "async", "cancel"])
def test_leaving_stops_generation_and_joins_the_thread(how, fast):
    model, passes = tiny_model(TOKENIZER), []
    model.register_forward_hook(lambda *_: passes.append(1))
    arguments = model, TOKENIZER, "a"
    options = {"fast": fast, "min_new_tokens": 2000, "max_new_tokens": 2000}

    async def leave():
        async with contextlib.aclosing(astream(*arguments, **options)) as deltas:
            async for _ in deltas:
                if how == "async":
                    break
                asyncio.current_task().cancel()

    deltas = stream(*arguments, **options)  # held by a variable, as in a notebook
    with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        if how in ("async", "cancel"):
            asyncio.run(leave())
        elif how == "close":
            next(deltas)
            deltas.close()
        else:
            for _ in deltas:
                if how == "break":
                    break
                raise KeyboardInterrupt
    assert not workers() and 0 < len(passes) < 1000


def test_streams_refuse_at_once(small):
    for function in (stream, astream):
        with pytest.raises(ValueError, match="num_beams=1"):
            function(small, TOKENIZER, "a", num_beams=2)
        with pytest.raises(ValueError, match="streamer="):
            function(small, TOKENIZER, "a", streamer=object())


def test_the_main_job_on_the_real_model(real_model, tokenizer):
    schema = {"type": "object", "properties": {"story": {"type": "string", "minLength": 200, "maxLength": 240}}}
    schema |= {"required": ["story"], "additionalProperties": False}
    options = {"grammar": schema, "watermark": MARK, "stop": "\n\n"}
    [completion] = generate(real_model, tokenizer, chat("Tell a story about a fox."), **options)
    assert completion.valid and len(completion.parsed["story"]) >= 200
    assert MARK.detect(completion.content, tokenizer).p_value < 1e-4
    assert not GumbelWatermark(78).detect(completion.content, tokenizer).is_watermarked


@pytest.mark.parametrize("fast", [False, True])
def test_a_model_whose_first_weights_are_offloaded(small, fast):
    offloaded = accelerate.cpu_offload(copy.deepcopy(small), execution_device="cpu")
    assert offloaded.device.type == "meta"
    [expected] = generate(small, TOKENIZER, "Hi", max_new_tokens=9)
    assert generate(offloaded, TOKENIZER, "Hi", max_new_tokens=9, fast=fast) == [expected]
    text = "the work of the licensor"
    assert MARK.detect(text, TOKENIZER, model=offloaded) == MARK.detect(text, TOKENIZER, model=small)


def test_max_length_counts_each_prompt_alone(small):
    completions = generate(small, TOKENIZER, ["#", "#" * 5], max_length=8)
    assert [len(completion.token_ids) for completion in completions] == [7, 3]


def test_an_assistant_with_another_tokenizer(small):
    other = copy.copy(load_tokenizer("openai-community/gpt2"))
    options = {
        "grammar": Grammar.regex("[a-z]{12}"),
        "assistant_model": tiny_model(other),
        "assistant_tokenizer": other,
    }
    assert generate(small, TOKENIZER, "Hi", **options) == generate(small, TOKENIZER, "Hi", grammar=options["grammar"])


def test_a_stream_does_not_repeat_itself_when_the_fast_loop_gives_up():
    model = tiny_model(TOKENIZER, vocab_size=640)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits[..., :620])
    deltas = stream(model, TOKENIZER, "Hi", grammar=Grammar.regex("The License is [0-9]"))
    assert "".join(delta.content for delta in deltas)[:-1] == "The License is "
