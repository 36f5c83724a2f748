"""Uses of the watermark that could leak a key, or lose a mark in silence."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from support import chat, run, small_tokenizer, tiny_model

from hf_ext import GumbelLogitsProcessor, GumbelWatermark, KeyRing, fast_decode
from hf_ext.cli.detect import _read_labels
from hf_ext.cli.keygen import keygen
from hf_ext.watermark.reading import read_prompt

KEY = 9876543210123456789
IDS, SCORES = torch.tensor([[1, 2, 3, 4, 5]]), torch.zeros(1, 500)


def test_a_pickled_processor_holds_no_key(tmp_path):
    mark = GumbelWatermark(KEY)
    for holder in (GumbelLogitsProcessor(mark), mark.construct_processor(500, "cpu")):
        with pytest.raises(TypeError, match="key_file"):
            pickle.dumps(holder)
    mark.write_key_file(tmp_path / "key")
    processor = GumbelLogitsProcessor(GumbelWatermark(key_file=tmp_path / "key"), prompt_length=1)
    expected = processor(IDS, SCORES)
    saved = pickle.dumps(processor)
    assert KEY.to_bytes(8, "little") not in saved
    assert torch.equal(pickle.loads(saved)(IDS, SCORES), expected)


def test_a_copied_processor_carries_on_with_its_loop():
    processor = GumbelLogitsProcessor(GumbelWatermark(KEY), prompt_length=5)
    expected = processor(IDS, SCORES)  # an unmarked position, whose noise follows the loop's seed
    assert torch.equal(copy.deepcopy(processor)(IDS, SCORES), expected)


def test_a_key_is_not_written_to_a_stream(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(TypeError):
        GumbelWatermark(KEY).write_key_file(log.fileno())


def test_variety_warns_of_an_output_that_it_did_not_see_begin():
    tokenizer = small_tokenizer()
    model, options = tiny_model(tokenizer), {"do_sample": True, "max_new_tokens": 1}
    uses = [
        lambda processor: processor(IDS, SCORES),
        lambda processor: run(model, tokenizer, "a b", processors=[processor], **options),
        lambda processor: run(model, tokenizer, "a b", processors=[processor], custom_generate=fast_decode, **options),
    ]
    for use in uses:
        with pytest.warns(UserWarning, match="opening afresh"):
            use(GumbelLogitsProcessor(GumbelWatermark(KEY, variety=True), prompt_length=1))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*opening afresh")
            use(GumbelLogitsProcessor(GumbelWatermark(KEY), prompt_length=1))


@pytest.mark.parametrize("label", [7, "acme"])
def test_labels_may_come_from_an_array(label):
    ring = KeyRing({np.array([label])[0]: GumbelWatermark(KEY)})
    found = ring.detect(list(range(50)), p_value_threshold=0.999999).label
    assert (found, type(found)) == (label, type(label))


def test_a_prompts_text_parts_reach_the_judge_as_text():
    tokenizer = small_tokenizer()
    parts = chat([{"type": "text", "text": "Hi "}, {"type": "text", "text": "there"}])
    assert read_prompt(parts, tokenizer) == read_prompt(chat("Hi there"), tokenizer)
    for content in (None, 5, [{"type": "image", "image": "a.png"}]):
        with pytest.raises(ValueError, match="only text"):
            read_prompt(chat(content), tokenizer)
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert read_prompt(parts, tokenizer) == read_prompt(chat("Hi there"), tokenizer) == tokenizer.encode("Hi there")
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ValueError, match="rejects the prompt: Roles must"):
        read_prompt(chat(), tokenizer)


@pytest.fixture
def labels_of(tmp_path):
    def read(text):
        (tmp_path / "labels").write_bytes(text.encode())
        return _read_labels(str(tmp_path / "labels"), None)

    return read


@pytest.mark.filterwarnings("error")
def test_labels_as_spreadsheets_save_them_and_cat_joins_them(labels_of):
    saved = '\ufeff"Acme, Inc."\r\n"The ""Best"" Co"\r\n""\r\n\ufeffglobex\r\n"globex"\r\n5" disks\r\n'
    assert labels_of(saved) == ["Acme, Inc.", 'The "Best" Co', "globex", '5" disks']
    assert labels_of('"Acme, Inc."') == ["Acme, Inc."]


@pytest.mark.parametrize("saved", ["id,name\n1,acme\n", '"a";"b"', "1\tacme", '[\n"acme"\n]', '{"name": "acme"}'])
def test_a_table_given_as_labels_is_refused(labels_of, saved):
    with pytest.raises(ValueError, match="looks like a table"):
        labels_of(saved)


def test_a_key_given_as_labels_is_refused(labels_of):
    with pytest.raises(ValueError, match="looks like a key") as error:
        labels_of(f"{KEY}\n")
    assert str(KEY) not in str(error.value)


def test_keygen_refuses_a_label_that_detect_would_strip(tmp_path):
    keygen(tmp_path / "master")
    with pytest.raises(ValueError, match="line end"):
        keygen(tmp_path / "acme", str(tmp_path / "master"), "acme\r")
    assert not (tmp_path / "acme").exists()
