"""Detection without a model, and how a result is shown."""

import dataclasses
import math
import pickle
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from detect_support import ALGORITHMS, KEY, PROSE, human_ids, marked
from hypothesis import given
from hypothesis import strategies as st
from support import small_tokenizer

from hf_ext import GumbelWatermark
from hf_ext.display import terminal_safe
from hf_ext.kernels import reference


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_p_value(tokenizer, side):
    text = "The ferry leaves at nine, weather permitting."
    padded = tokenizer(text, padding="max_length", max_length=200, padding_side=side, return_tensors="pt").input_ids
    assert padded.shape == (1, 200)
    for key in range(40):
        mark = GumbelWatermark(key)
        assert mark.detect(padded[0], tokenizer).p_value == mark.detect(text, tokenizer).p_value


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_empty_text_and_two_tokens_are_no_evidence(tokenizer, algorithm):
    mark = GumbelWatermark(42, algorithm)
    for empty in (mark.detect("", tokenizer), mark.detect([])):
        assert (empty.score, empty.p_value, empty.log10_p_value, empty.num_scored_tokens) == (0, 1, 0, 0)
        assert empty.too_short and not empty.is_watermarked
    two = mark.detect("Hello there", tokenizer)
    assert (two.num_scored_tokens, mark.detect(tokenizer.encode("Hello there")).num_scored_tokens) == (0, 2)
    assert two.too_short and not two.is_watermarked


@given(
    ids=st.lists(st.sampled_from([0, 1, 2, 70_000, 2**32 - 2]), max_size=60),
    width=st.integers(1, 9),
    key=st.integers(0, 2**64 - 1),
)
def test_scores_follow_the_format(ids, width, key):
    expected, seen = [], set()
    for at, token in enumerate(ids):
        context = tuple(([-1] * width + ids)[at : at + width])
        streams = reference.context_streams(key, torch.tensor([context]))
        uniform = reference.uniforms(streams, torch.tensor([[token]])).item() if context not in seen else 0
        expected.append(-math.log1p(-uniform))
        seen.add(context)
    found = GumbelWatermark(key, context_width=width).detect(ids)
    assert found.token_scores == pytest.approx(expected, rel=1e-12)
    assert found.num_scored_tokens == len(seen)


def test_scores_of_a_long_text_depend_only_on_their_contexts():
    ids = np.random.default_rng(0).integers(150_000, size=70_000)
    mark = GumbelWatermark(KEY)
    assert mark.detect(ids).token_scores[60_004:] == mark.detect(ids[60_000:]).token_scores[4:]


def test_token_scores_line_up_with_padded_ids():
    tokenizer, ids = small_tokenizer(), marked()[0]
    mark = GumbelWatermark(KEY)
    padded = mark.detect([tokenizer.pad_token_id] * 3 + ids + [tokenizer.eos_token_id] * 2, tokenizer)
    assert padded.token_scores == (0, 0, 0, *mark.detect(ids, tokenizer).token_scores, 0, 0)


def test_too_short_tells_little_text_from_no_watermark():
    mark, ids = GumbelWatermark(KEY), human_ids()
    assert mark.detect(ids[:20]).too_short
    assert mark.detect(ids[:5] * 200).too_short
    assert mark.detect(ids[:60], p_value_threshold=1e-6).too_short
    for enough in (mark.detect(ids[:60]), mark.detect(ids)):
        assert not enough.too_short and not enough.is_watermarked
    assert not mark.detect(marked()[0]).too_short


@pytest.mark.parametrize("method", ["detect", "locate"])
@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ("text", {}, "needs the tokenizer"),
        ("text", {"tokenizer": "gpt2"}, "AutoTokenizer"),
        (["two", "texts"], {}, "each row"),
        ([[1, 2], [3]], {}, "each row"),
        (torch.ones(1, 5, dtype=torch.long), {}, "each row"),
        ([1.5], {}, "integer"),
        (None, {}, "one text"),
        ([5, -100], {}, "-100 is not a token id"),
        ([5], {"p_value_threshold": 1}, "between 0 and 1"),
        ([5], {"p_value_threshold": math.nan}, "between 0 and 1"),
        ([5], {"p_value_threshold": "0.01"}, "must be a number"),
        ([5], {"model": "gpt2"}, "AutoModelForCausalLM"),
    ],
)
def test_bad_input_is_named(method, value, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(GumbelWatermark(KEY), method)(value, **options)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_html_shows_the_text_as_text(kind, as_ids):
    tokenizer = small_tokenizer(kind)
    text = "<script>alert(1)</script>  &amp; <img src=x onerror=y>\n終わり 🙂 costs $5 or $6 "
    source = tokenizer.encode(text, add_special_tokens=False) if as_ids else text
    page = Page(GumbelWatermark(KEY).detect(source, tokenizer)._repr_html_())
    assert text in page.text
    assert page.tags == {"div", "p", "strong", "span"}
    assert "strong evidence" in page.text


def test_html_gives_the_verdict_and_shades_by_evidence():
    mark, tokenizer = GumbelWatermark(KEY), small_tokenizer()
    assert "Too little text" in mark.detect("Hi", tokenizer)._repr_html_()
    assert "No watermark found" in mark.detect(PROSE, tokenizer)._repr_html_()
    ids = marked()[0]
    found = mark.detect(ids)
    assert "Watermarked (p = " in found._repr_html_()
    tints = re.findall(r'([\d.]+)\)">(\d+) <', found._repr_html_())
    shaded = [(score, token) for score, token in zip(found.token_scores, ids, strict=True) if score >= 1.03]
    assert [int(token) for _, token in tints] == [token for _, token in shaded]
    by_score = [float(tint) for _, (tint, _) in sorted(zip(shaded, tints, strict=True))]
    assert by_score == sorted(by_score) and by_score[0] < by_score[-1]


def test_a_detection_is_plain_data_without_key_or_text():
    found = GumbelWatermark(KEY).detect(PROSE[:300], small_tokenizer())
    assert len(dataclasses.asdict(found)) == 8
    assert "License" not in repr(found)
    saved = pickle.dumps(found)
    assert KEY.to_bytes(4, "little") not in saved and b"tokeniz" not in saved
    assert pickle.loads(saved)._repr_html_() == found._repr_html_()


def test_terminal_safe_spells_out_controls():
    assert terminal_safe("a\x1b[2J\r\x9b\u202e\n\tné") == "a\\x1b[2J\\r\\x9b\\u202e\n\tné"
