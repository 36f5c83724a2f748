"""Finding marked passages in a longer document."""

import math
from itertools import pairwise

import numpy as np
import pytest
from detect_support import ALGORITHMS, KEY, PROSE, human_ids, marked, writer
from support import small_tokenizer

from hf_ext import GumbelWatermark, Span
from hf_ext.watermark.spans import search

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts almost none")


def overlap(span, start, end):
    return (min(span.end, end) - max(span.start, start)) / (max(span.end, end) - min(span.start, start))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("judged", [False, True])
def test_each_passage_is_found_in_its_place(algorithm, judged):
    human, rows = human_ids(), marked(algorithm)
    ids = rows[0] + human[:1000] + rows[1] + human[1000:2000] + rows[2]
    spans = GumbelWatermark(KEY, algorithm).locate(ids, model=writer() if judged else None)
    assert len(spans) == 3
    overlaps = [overlap(span, start, start + 150) for span, start in zip(spans, (0, 1150, 2300), strict=True)]
    assert min(overlaps) > 0.5 and np.median(overlaps) > 0.7
    assert all(span.p_value <= 0.01 for span in spans)


def test_spans_count_padding_in_ids():
    mark, tokenizer, ids = GumbelWatermark(KEY), small_tokenizer(), human_ids()[:300] + marked()[0]
    [span] = mark.locate(ids, tokenizer)
    padded = [tokenizer.pad_token_id] * 7 + ids + [tokenizer.pad_token_id] * 90
    assert mark.locate(padded, tokenizer) == [Span(span.start + 7, span.end + 7, span.p_value)]


def test_spans_count_characters_in_text(tokenizer):
    mark, rng = GumbelWatermark(KEY), np.random.default_rng(0)
    words = sorted(
        {i for i in tokenizer.encode(PROSE) if tokenizer.decode(i)[0] == " " and tokenizer.decode(i)[1:].isalpha()}
    )
    ids = words[:4]
    for _ in range(40):  # the best of a few words, as a marked sampler would choose
        ids.append(
            max(rng.choice(words, 12).tolist(), key=lambda word: mark.detect([*ids[-4:], word]).token_scores[-1])
        )
    before, passage = "終わり🙂 " * 50 + PROSE[:2000], tokenizer.decode(ids)
    [span] = mark.locate(before + passage + PROSE[2000:4000], tokenizer)
    assert overlap(span, len(before), len(before) + len(passage)) > 0.8


def test_no_text_and_human_text_have_no_spans():
    mark = GumbelWatermark(KEY)
    for text in ("", "Hi", PROSE, "ha " * 3000):
        assert mark.locate(text, small_tokenizer()) == mark.locate(text, small_tokenizer(), model=writer()) == []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_false_alarms_stay_within_the_threshold_despite_the_search(algorithm):
    ids = human_ids()[:1000]
    alarms = sum(bool(GumbelWatermark(key, algorithm).locate(ids, p_value_threshold=0.2)) for key in range(600))
    assert 0 < alarms <= 0.2 * 600


def test_the_p_value_grows_with_the_document():
    passage = np.full(10, 8.0)
    short, long = (search(np.r_[np.zeros(size - 10), passage], 0.01)[0] for size in (100, 10_000))
    assert (short.start, short.end) == (90, 100)
    assert long.p_value == pytest.approx(100 * short.p_value)
    ratio = 0.2 + 0.8 * 8  # two strengths are tried at 100 places, and every start in the passage counts
    assert short.p_value == pytest.approx(2 * 100 / sum(ratio**n for n in range(1, 11)), rel=0.25)


def test_a_long_faint_passage_is_found():
    faint = np.tile([9.0, 0, 0, 0], 200)  # three tokens in four count against the mark
    [span] = search(np.r_[np.zeros(500), faint, np.zeros(500)], 0.01)
    assert (span.start, span.end) == (500, 1297)


def test_spans_are_ordered_and_disjoint():
    ids = [
        token for row, at in zip(marked(), range(0, 800, 100), strict=True) for token in row + human_ids()[at:][:100]
    ]
    spans = GumbelWatermark(KEY).locate(ids, model=writer())
    assert len(spans) > 1
    assert all(first.start < first.end <= second.start for first, second in pairwise(spans))
    assert all(math.isfinite(span.p_value) for span in spans)
