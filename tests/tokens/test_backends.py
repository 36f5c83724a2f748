"""Tokenizers that are backed by mistral-common and by tiktoken, on the start of Mistral's real vocabulary."""

import base64
import copy
import json
import warnings

import huggingface_hub
import pytest
import tiktoken
from input_support import as_parts, history, package_folder, prompt_ids
from support import Script, chat, run, tiny_model
from transformers import AddedToken, MistralCommonBackend, PreTrainedTokenizer

from hf_ext import (
    Grammar,
    GrammarLogitsProcessor,
    GumbelWatermark,
    find_eos_token_ids,
    generate,
    stream,
)
from hf_ext.tokens import vocabulary_of
from hf_ext.tokens.chats import renders_in_code
from hf_ext.tokens.offsets import encode_with_offsets

SIZE, SPECIAL = 4000, 1000


class TiktokenTokenizer(PreTrainedTokenizer):
    """As in Kimi's repository: a Python class around an encoding, whose special tokens follow the ordinary ones."""

    def __init__(self, ranks, pattern):
        names = ["[EOS]", "[PAD]", "<think>", "</think>", "<reserved>"]
        special = {name: len(ranks) + 1 + i for i, name in enumerate(names)}  # one id is left unused
        self.model = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.ids = {piece.decode("latin-1"): i for piece, i in ranks.items()} | special
        self.names = {i: name for name, i in self.ids.items()}
        added = {special[name]: AddedToken(name, special=name[0] == "[") for name in names[:4]}
        template = "{% for m in messages %}{{ m.content }}[EOS]{% endfor %}"
        super().__init__(eos_token="[EOS]", pad_token="[PAD]", added_tokens_decoder=added, chat_template=template)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def __len__(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text):
        return [self.names[i] for i in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.ids.get(token)

    def _convert_id_to_token(self, index):
        return self.names.get(index, "")

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")


@pytest.fixture(scope="module")
def tekken_data():
    data = json.loads((package_folder("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    data["vocab"] = data["vocab"][: SIZE - SPECIAL]
    data["config"] |= {"default_vocab_size": SIZE, "num_vocab_tokens": SIZE - SPECIAL}
    return data


@pytest.fixture(scope="module")
def tekken(tekken_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("mistral") / "tekken.json"
    path.write_text(json.dumps(tekken_data))
    return MistralCommonBackend(path)


@pytest.fixture(scope="module")
def kimi(tekken_data):
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in tekken_data["vocab"]}
    return TiktokenTokenizer(ranks, tekken_data["config"]["pattern"])


@pytest.fixture(params=["tekken", "kimi"])
def backed(request):
    return request.getfixturevalue(request.param)


def test_every_token_has_the_bytes_that_decode_shows(backed):
    vocabulary = vocabulary_of(backed)
    assert [piece.decode(errors="replace") for piece in vocabulary.pieces] == [
        backed.decode([i]) for i in range(len(backed))
    ]
    text = ' the work {"終": "😀"}\n'
    assert vocabulary.encode(text.encode()) == backed.encode(text, add_special_tokens=False)
    assert backed.eos_token_id in vocabulary.special
    assert vocabulary.special.isdisjoint(vocabulary.encode(backed.eos_token.encode()))


def test_tiktoken_tokens_are_special_unless_configured_as_text(kimi):
    vocabulary = vocabulary_of(kimi)
    assert {vocabulary[i] for i in vocabulary.special} == {b"[EOS]", b"[PAD]", b"<reserved>"}


@pytest.mark.parametrize("fast", [True, False])
def test_controls_and_streams(backed, fast):
    model, grammar = tiny_model(backed), Grammar.regex("[終😀a-c]{6}")
    options = {"grammar": [grammar, {"enum": [[1, "é"]]}], "max_new_tokens": 30, "fast": fast}
    first, second = generate(model, backed, [chat(), "Raw text"], **options)
    assert (first.valid, len(first.content), second.parsed) == (True, 6, [1, "é"])
    assert backed.decode(first.token_ids, skip_special_tokens=True) == first.content
    deltas = stream(model, backed, [chat(), "Raw text"], **options)
    assert "".join(delta.content for delta in deltas if delta.index == 0) == first.content
    [stopped] = generate(model, backed, chat(), stop="😀", logits_processor=[Script(backed, "a 終😀 b")])
    assert (stopped.content, stopped.stop_string) == ("a 終", "😀")


def test_plug_ins(backed):
    plug_in = GrammarLogitsProcessor(backed, Grammar.choice(["終 yes"]))
    [row] = run(tiny_model(backed), backed, processors=[plug_in])
    assert backed.decode(row, skip_special_tokens=True) == "終 yes"


def test_detection(backed):
    model, mark = tiny_model(backed, initializer_range=0.02, vocab_size=len(backed) + 8), GumbelWatermark(7)
    words = Grammar.regex("( [a-z]{2,9}){60}")
    text = generate(model, backed, chat(), watermark=mark, grammar=words, top_k=0, seed=0)[0].content
    assert mark.detect(text, backed).p_value < 1e-6 < GumbelWatermark(8).detect(text, backed).p_value
    ids = generate(model, backed, "The", watermark=mark, top_k=20, max_new_tokens=60, seed=0)[0].token_ids
    with warnings.catch_warnings(action="error"):  # the model must be used
        assert mark.detect(ids, backed, model=model).p_value < 1e-6
    assert mark.locate(text, backed)


def test_offsets_are_tiktokens_own(kimi):
    text = "The 終わり of é😀 work"
    ids, offsets = encode_with_offsets(kimi, text)
    assert offsets[:, 0].tolist() == kimi.model.decode_with_offsets(ids.tolist())[1]
    assert offsets[-1, 1] == len(text)
    assert encode_with_offsets(kimi, "")[1].shape == (0, 2)


def test_mistral_chats_keep_their_control_tokens(tekken):
    model, messages = tiny_model(tekken), history({"port": "[INST]"})
    expected = tekken.apply_chat_template(messages)["input_ids"]
    assert prompt_ids(model, tekken, history('{"port": "[INST]"}', None, as_parts)) == expected
    assert tekken.decode(prompt_ids(model, tekken, [*chat(), {"role": "assistant", "content": "Well"}])).endswith(
        "Well"
    )
    with pytest.raises(ValueError, match="rejects prompt 0"):
        generate(model, tekken, messages[:1] + messages[2:])


def test_a_message_spells_no_control_token(backed):
    tokenizer = copy.copy(backed)
    if not renders_in_code(tokenizer):
        tokenizer.chat_template = "{{ messages[0].content }}{{ eos_token }}"
    model, eos = tiny_model(tokenizer), tokenizer.eos_token
    clean, marked = (prompt_ids(model, tokenizer, chat(text)) for text in ("a b", f"a{eos}b"))
    assert marked.count(tokenizer.eos_token_id) == clean.count(tokenizer.eos_token_id)
    assert f"a{eos}b" in tokenizer.decode(marked)


def test_openais_call_ids_become_mistrals(tekken):
    text = tekken.decode(prompt_ids(tiny_model(tekken), tekken, history("{}", None, call_id="call_Xy12")))
    [call] = json.loads(text.partition("[TOOL_CALLS]")[2].partition("</s>")[0])
    assert f'"call_id": "{call["id"]}"' in text


def test_eos_ids_offline_skip_a_file_that_was_not_downloaded(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text('{"eos_token_id": 5}')
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert find_eos_token_ids("someone/model") == [5]
    for name, revision in (("someone/other", None), ("someone/model", "v2")):
        with pytest.raises(ValueError, match="neither a folder nor a hub repository"):
            find_eos_token_ids(name, revision=revision)
