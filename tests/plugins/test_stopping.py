import random
import tracemalloc

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICES, Script, byte_tokens, chat, run, small_tokenizer, tiny_model

from hf_ext import StopStringCriteria, fast_decode, generate, stream
from hf_ext.tokens import vocabulary_of

WORDS = ["a", "b", "ab", "aba", "bab", "baba", " a", "\n", "終", "é", "<eos>", "<", "s>", " the", "the"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("".join)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@settings(max_examples=120)
@given(stops=st.lists(texts, min_size=1, max_size=3), data=st.data())
def test_against_a_search_of_the_bytes(kind, device, stops, data):
    tokenizer = small_tokenizer(kind, added=("aba", "baba"))
    vocabulary = vocabulary_of(tokenizer)
    runs = [vocabulary.encode(word.encode(), vocabulary.special) for word in WORDS + stops]
    runs += [[token for byte in stop.encode() for token in vocabulary.spell(bytes([byte]))] for stop in stops]
    ids = [token for part in data.draw(st.lists(st.sampled_from([*runs, [9999] * 9]), min_size=1)) for token in part]
    start = data.draw(st.integers(0, len(ids) - 1))
    direct, own_loop = StopStringCriteria(tokenizer, stops), StopStringCriteria(tokenizer, stops, prompt_length=start)
    by_machine = StopStringCriteria(tokenizer, stops, prompt_length=start, reasoning="kimi_vl")
    automaton, state, flags = direct._automata[0][0], torch.zeros(1, dtype=torch.int32, device=device), 0
    for length in range(start + 1, len(ids) + 1):
        whole, before = vocabulary.join(ids[:length]), len(vocabulary.join(ids[: length - 1]))
        in_last = any(stop.encode() in whole[max(0, before - len(stop.encode()) + 1) :] for stop in stops)
        output = vocabulary.join(ids[start:length])
        in_output = any(stop.encode() in output for stop in stops)
        row = torch.tensor([ids[:length]], device=device)
        state = automaton.step(state, row[:, -1])
        flags |= int(state) & 1
        assert (direct(row, None).item(), own_loop(row, None).item(), flags) == (in_last, in_output, in_output)
        if not output[:1].isspace():
            assert by_machine(row, None).item() == in_output


@pytest.mark.parametrize("stops", ["stop", ["op", "\n\n", "of the"], ["<|im_end|>"]])
def test_a_direct_call_agrees_with_transformers(tokenizer, stops):
    ids = tokenizer("we stop of the stopper\n\nst op<|im_end|> x", return_tensors="pt").input_ids
    ours, theirs = StopStringCriteria(tokenizer, stops), transformers.StopStringCriteria(tokenizer, stops)
    results = [ours(ids[:, :n], None).item() for n in range(1, ids.shape[1] + 1)]
    assert any(results) and results == [theirs(ids[:, :n], None).item() for n in range(1, ids.shape[1] + 1)]
    assert ours.stop_strings == theirs.stop_strings


@pytest.mark.parametrize("prompt_length", [None, 1])
def test_a_direct_call_compiles(tokenizer, prompt_length):
    criteria = StopStringCriteria(tokenizer, ["終", "stop"], prompt_length=prompt_length)
    compiled = torch.compile(criteria, backend="eager", fullgraph=True)
    ids = torch.tensor([[5, *byte_tokens(tokenizer, "終")], [5, *byte_tokens(tokenizer, "sto")]])
    assert compiled(ids, None).tolist() == [True, False]


def scripted(model, tokenizer, script, stop, prompt="Hello", **options):
    options |= {"logits_processor": [Script(tokenizer, script)], "max_new_tokens": 20}
    return generate(model, tokenizer, prompt, stop=stop, **options)[0]


def test_a_character_split_over_tokens(model, tokenizer):
    ids = byte_tokens(tokenizer, "a終b")
    criteria = [StopStringCriteria(tokenizer, "終")]
    assert run(model, tokenizer, processors=[Script(tokenizer, ids)], criteria=criteria) == [ids[:4]]
    completion = scripted(model, tokenizer, ids, "終")
    assert (completion.content, completion.stop_string, completion.token_ids) == ("a", "終", ids[:4])


def test_never_matches_into_the_prompt(model, tokenizer):
    criteria = [StopStringCriteria(tokenizer, "\n\n")]
    [row] = run(model, tokenizer, "Answer:\n", processors=[Script(tokenizer, "\nHello")], criteria=criteria)
    assert tokenizer.decode(row) == "\nHello<|im_end|>"


def test_a_stop_inside_an_accepted_draft_block(model, tokenizer):
    text = " one two STOP three four five six"
    prompt = f"go{text} seven go"
    criteria, script = [StopStringCriteria(tokenizer, "STOP")], [Script(tokenizer, text + " other" * 9)]
    [row] = run(model, tokenizer, prompt, processors=script, criteria=criteria, prompt_lookup_num_tokens=6)
    assert tokenizer.decode(row).startswith(" one two STOP three") and "other" not in tokenizer.decode(row)
    assert scripted(model, tokenizer, text, "STOP", prompt, prompt_lookup_num_tokens=6) == scripted(
        model, tokenizer, text, "STOP", prompt
    )


@pytest.mark.parametrize(
    ("script", "stop", "content", "found"),
    [
        ("Go\nObservation: x", "\nObserv", "Go", "\nObserv"),
        ("an elephant", ["ant", "lephant"], "an e", "lephant"),  # the earliest in the text wins
        ("one<|im_start|>two", "<|im_start|>", "one", "<|im_start|>"),
        ("one<|im_start|>two!", "!", "onetwo", "!"),
        ("ok ST", "STOP", "ok ST", ""),
    ],
)
def test_trimming(model, tokenizer, script, stop, content, found):
    completion = scripted(model, tokenizer, script, stop)
    assert (completion.content, completion.stop_string, completion.finish_reason) == (content, found, "stop")


@pytest.mark.parametrize(("rest", "expected"), [("OP", ["ok", " ", ""]), ("", ["ok", " ", "ST"])])
def test_streams_hold_back_a_partial_stop(model, tokenizer, rest, expected):
    script = Script(tokenizer, [token for part in ("ok", " ST", rest) for token in tokenizer.encode(part)])
    assert [d.content for d in stream(model, tokenizer, "Hi", stop="STOP", logits_processor=[script])] == expected


def test_an_id_beyond_the_vocabulary_is_skipped():
    tokenizer = small_tokenizer()
    model = tiny_model(tokenizer, vocab_size=700)
    a, b = byte_tokens(tokenizer, "ab")
    assert tokenizer.decode([a, 650, b]) == "ab"
    criteria = [StopStringCriteria(tokenizer, "ab")]
    assert run(model, tokenizer, processors=[Script(tokenizer, [a, 650, b, a])], criteria=criteria) == [[a, 650, b]]


@pytest.mark.parametrize("reasoning", [None, "think"])
def test_one_list_for_each_prompt(model, tokenizer, reasoning):
    criteria = [StopStringCriteria(tokenizer, [["b"], [], ["c", "z"]], reasoning=reasoning)]
    options = {"criteria": criteria, "num_return_sequences": 2, "do_sample": True}
    rows = run(model, tokenizer, ["x", "y", "z"], processors=[Script(tokenizer, "a b c d")], **options)
    expected = [text for text in ("a b", "a b c d", "a b c") for _ in range(2)]
    assert tokenizer.batch_decode(rows, skip_special_tokens=True) == expected
    with pytest.raises(ValueError, match="3 lists of stop strings for 2 prompt"):
        run(model, tokenizer, ["x", "y"], **options)


def test_stops_apply_to_the_answer_only(smol3_model, smol3_tokenizer):
    script = "<think>\nOne.\n\nTwo.\n</think>\n\nYes\n\nMore"
    completion = scripted(smol3_model, smol3_tokenizer, script, "\n\n", chat())
    assert (completion.reasoning, completion.content, completion.stop_string) == ("\nOne.\n\nTwo.\n", "Yes", "\n\n")
    assert smol3_tokenizer.decode(completion.token_ids[completion.answer_start :]) == "Yes\n\n"
    assert scripted(smol3_model, smol3_tokenizer, script, "\n\n", "raw text").content == "<think>\nOne."


@pytest.mark.parametrize("stops", ["", ["a", ""], [], [["a"], "b"], [b"a"], None, "x" * 5000])
def test_bad_stop_strings(tokenizer, stops):
    with pytest.raises((ValueError, TypeError), match=r"[Ss]top string"):
        StopStringCriteria(tokenizer, stops)


def test_long_lists_of_stop_strings_take_little_memory(model, tokenizer):
    rng = random.Random(0)
    lists = [
        ["".join(rng.choices("bcdfghjkqvwxz", k=4)) for _ in range(999)] + [last] for last in (" b", " c", "z!", "d")
    ]
    vocabulary_of(tokenizer)
    tracemalloc.start()
    criteria = StopStringCriteria(tokenizer, lists)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rows = run(model, tokenizer, list("wxyz"), processors=[Script(tokenizer, "a b c d e")], criteria=[criteria])
    assert tokenizer.batch_decode(rows, skip_special_tokens=True) == ["a b", "a b c", "a b c d e", "a b c d"]
    assert criteria(torch.tensor([tokenizer.encode("a b c")] * 4), None).tolist() == [False, True, False, False]
    assert peak < 8e6


def test_the_criterion_waits_for_the_answer_as_generate_does(smol3_model, smol3_tokenizer):
    script = "<think>\nOne.\n\nTwo.\n</think>\n\nYes\n\nMore"
    prompt = smol3_tokenizer.apply_chat_template(chat(), add_generation_prompt=True, tokenize=False)
    criteria = StopStringCriteria(smol3_tokenizer, "\n\n")
    rows = run(smol3_model, smol3_tokenizer, prompt, processors=[Script(smol3_tokenizer, script)], criteria=[criteria])
    assert rows == [scripted(smol3_model, smol3_tokenizer, script, "\n\n", chat()).token_ids]
    assert criteria(torch.tensor([smol3_tokenizer.encode("a\n\n")]), None).item()


@pytest.mark.parametrize(("stop", "length"), [("a", 5), ("aaa", 5), (["a", "a" * 7], 5), ("a" * 7, 7)])
@pytest.mark.parametrize("mode", [{}, {"prompt_lookup_num_tokens": 1}, {"custom_generate": fast_decode}])
def test_no_stop_string_counts_within_the_minimum_length(stop, length, mode):
    tokenizer = small_tokenizer()
    model, [a] = tiny_model(tokenizer), byte_tokens(tokenizer, "a")
    options = {"sequence_bias": {(a,): 100.0}, "max_new_tokens": 20, **mode}
    for minimum in ({"min_new_tokens": 4}, {"min_length": 5}):
        [completion] = generate(model, tokenizer, "b", stop=stop, **options, **minimum)
        assert (
            completion.token_ids == [a] * length == byte_tokens(tokenizer, completion.content + completion.stop_string)
        )
        for reasoning in (None, "think"):
            criteria = [StopStringCriteria(tokenizer, stop, reasoning=reasoning)]
            [row] = run(model, tokenizer, "b", criteria=criteria, **options, **minimum)
            assert length <= len(row) <= length + ("prompt_lookup_num_tokens" in mode)


def test_a_stop_string_within_the_minimum_length_is_text(model, tokenizer):
    for how in (generate, stream):
        options = {"logits_processor": [Script(tokenizer, "One. Two. Three.")], "min_new_tokens": 2}
        assert "".join(part.content for part in how(model, tokenizer, "Hi", stop=".", **options)) == "One. Two"
