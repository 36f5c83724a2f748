import json
import random

import pytest
from support import SMOL2, SMOL3, load_tokenizer, small_tokenizer, tiny_model
from transformers import AutoTokenizer, BertTokenizer

from hf_ext import find_eos_token_ids
from hf_ext.tokens import vocabulary_of

TOKENIZERS = {
    "smollm2": lambda: load_tokenizer(SMOL2),
    "smollm3": lambda: load_tokenizer(SMOL3),
    "gpt2": lambda: load_tokenizer("openai-community/gpt2"),
    "t5": lambda: load_tokenizer("google-t5/t5-small"),
    "byte-fallback": lambda: small_tokenizer("sentencepiece", ("<｜end▁x｜>",), ("<think>", "a b")),
    "added": lambda: small_tokenizer("bytes", ("<｜end▁x｜>",), ("◁think▷", "a b", "café")),
}


@pytest.fixture(params=TOKENIZERS)
def any_tokenizer(request):
    return TOKENIZERS[request.param]()


def test_every_token_has_the_bytes_that_decode_shows(any_tokenizer):
    vocabulary = vocabulary_of(any_tokenizer)
    anchor = any_tokenizer.convert_tokens_to_ids("a")  # in mid-text, where no leading space is dropped
    ids = range(len(any_tokenizer) + 3)
    decoded = any_tokenizer.backend_tokenizer.decode_batch([[anchor, i] for i in ids], skip_special_tokens=False)
    for i, text in zip(ids, decoded, strict=True):
        assert (b"a" + vocabulary[i]).decode(errors="replace") == text, i


def test_whole_texts_have_the_bytes_that_decode_shows(any_tokenizer):
    vocabulary = vocabulary_of(any_tokenizer)
    rng = random.Random(0)
    for _ in range(100):
        text = "x" + "".join(
            rng.choices(["the", " ", "\n", "終", "😀", "é", " .", "<think>", any_tokenizer.eos_token], k=9)
        )
        ids = any_tokenizer.encode(text)
        joined = vocabulary.join(ids).decode()
        expected = any_tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        assert (joined.removeprefix(" ") if vocabulary.strips_space else joined) == expected


@pytest.mark.parametrize("name", ["smollm3", "byte-fallback"])
@pytest.mark.parametrize("text", ["the work", " the work", '{"a": "終"}', "<think>\n", "<|im_end|></s>"])
def test_encoding_adds_no_space_and_no_special_token(name, text):
    vocabulary = vocabulary_of(TOKENIZERS[name]())
    ids = vocabulary.encode(text.encode())
    assert vocabulary.join(ids) == text.encode()
    assert vocabulary.special.isdisjoint(ids)


def test_table_is_built_once_and_follows_added_tokens():
    tokenizer = AutoTokenizer.from_pretrained(SMOL2)
    assert vocabulary_of(tokenizer) is vocabulary_of(tokenizer)
    tokenizer.add_tokens(["<new>"])
    assert vocabulary_of(tokenizer)[len(tokenizer) - 1] == b"<new>"


def test_tokenizers_without_fixed_bytes_are_refused():
    with pytest.raises(ValueError, match="WordPiece"):
        vocabulary_of(BertTokenizer())
    with pytest.raises(TypeError, match="AutoTokenizer"):
        vocabulary_of(SMOL2)


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.mark.parametrize("eos_token", ["<end>", {"content": "<end>", "special": True}])
def test_eos_ids_come_in_order_of_priority(tmp_path, eos_token):
    write(
        tmp_path,
        generation_config={"eos_token_id": [7, 0]},
        tokenizer_config={"eos_token": eos_token, "added_tokens_decoder": {"5": {"content": "<end>"}}},
        config={"eos_token_id": 7, "text_config": {"eos_token_id": 9}},
    )
    assert find_eos_token_ids(tmp_path) == find_eos_token_ids(str(tmp_path)) == [7, 0, 5, 9]


def test_eos_token_is_looked_up_in_the_vocabulary(tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    assert find_eos_token_ids(write(tmp_path, generation_config={})) == [tokenizer.eos_token_id]


def test_eos_ids_of_hub_names_and_loaded_models(tokenizer):
    assert find_eos_token_ids(SMOL2, revision="main", token=False) == [2]
    assert find_eos_token_ids("openai-community/gpt2") == [50256]
    model = tiny_model(tokenizer, eos_token_id=9)
    model.generation_config.eos_token_id = [4, 5]
    assert find_eos_token_ids(model) == [4, 5, 9]
    assert find_eos_token_ids(model, tokenizer) == [4, 5, 2, 9]


def test_eos_files_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "config.json").write_text('{\r\n"eos_token_id": 3}\r\n', encoding="utf-8-sig")
    assert find_eos_token_ids(tmp_path) == [3]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config": {"eos_token_id": None}}, "names no EOS token"),
        ({"generation_config": "{oops", "config": {"eos_token_id": 1}}, "generation_config.json .* is broken"),
        ({"config": {"eos_token_id": "two"}}, "config.json .* is broken"),
        ({"config": []}, "config.json .* is broken"),
        ({"tokenizer_config": {"eos_token": "<end>"}}, "tokenizer_config.json .* is broken"),
        ({"tokenizer_config": {"eos_token": "<end>", "tokenizer_class": "GPT2Tokenizer"}}, "tokenizer_config.json"),
    ],
)
def test_eos_errors_say_which(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        find_eos_token_ids(write(tmp_path, **files))


def test_bad_name_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="neither a folder nor a hub repository"):
        find_eos_token_ids(tmp_path / "missing")
