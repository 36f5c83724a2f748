"""`score()`. The oracle is one plain pass over each pair."""

import pytest
import torch
from architectures import tiny
from support import chat, passes_of, small_tokenizer, tiny_model, tokens_fed

from hf_ext import PrefixCache, score

TOKENIZER = small_tokenizer()
MODEL = tiny_model(TOKENIZER)
TEXTS = [" of the work", " of the licensor and the work of you" * 40, " of", ""]


def plain(model, prompt_ids, ids):
    with torch.no_grad():
        logprobs = model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1].log_softmax(1)
    return pytest.approx(logprobs[range(len(ids)), ids].tolist(), abs=2e-3)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "bloom"])
def test_each_token_has_its_log_probability(name):
    model, prompts = tiny(name), ["the terms", "the terms", "the terms of", "a"]
    pairs = [(TOKENIZER.encode(prompt), TOKENIZER.encode(text)) for prompt, text in zip(prompts, TEXTS, strict=True)]
    assert score(model, TOKENIZER, prompts, TEXTS) == [plain(model, *pair) for pair in pairs]


def test_one_prompt_is_computed_once_and_can_be_kept():
    prompt, cache = {"input_ids": list(range(100, 200))}, PrefixCache()
    for fed in (102, 3):
        with passes_of(MODEL) as shapes:
            found = score(MODEL, TOKENIZER, prompt, [[1, 2], [3, 4], [1]], prefix_cache=cache)
        assert found == [plain(MODEL, prompt["input_ids"], ids) for ids in ([1, 2], [3, 4], [1])]
        assert tokens_fed(shapes) == fed


def test_a_chat_is_continued_as_its_answer():
    ids = TOKENIZER.apply_chat_template(chat(), add_generation_prompt=True, return_dict=False)
    assert score(MODEL, TOKENIZER, chat(), "the work") == [plain(MODEL, ids, TOKENIZER.encode("the work"))]


@pytest.mark.parametrize(
    ("prompts", "texts", "message"),
    [
        (["a", "b"], ["c"], "continuations"),
        ("a", [None], "Continuation 0 must be a string"),
        ("a", ["b", [10**6]], "Continuation 1 has an id"),
        ("a", "b c " * 2000, "context has 2048"),
        ({"prompt": "a", "temperature": 1}, "b", r"does not apply to score\(\)"),
    ],
    ids=range(5),
)
def test_bad_input(prompts, texts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        score(MODEL, TOKENIZER, prompts, texts)
