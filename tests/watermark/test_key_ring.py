"""Tracing a text to one key among many."""

import copy
import math
import pickle
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import torch
from detect_support import ALGORITHMS, KEY, human_ids, marked, writer
from scipy import stats
from support import passes_of, small_tokenizer

from hf_ext import GumbelWatermark, KeyRing, generate
from hf_ext.watermark.spans import may_hold_span, search

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts almost none")
MASTER = GumbelWatermark(9876543210123456789, variety=False)  # so that a short passage is marked throughout
MARKS = {f"c{number}": MASTER.derive(f"c{number}") for number in range(500)}
RING = KeyRing(MARKS)


def written(marks, length=150):
    tokenizer = small_tokenizer()
    requests = [{"input_ids": [300 + row], "watermark": mark} for row, mark in enumerate(marks)]
    options = {
        "do_sample": True,
        "temperature": 0.7,
        "max_new_tokens": length,
        "suppress_tokens": tokenizer.all_special_ids,
    }
    return [done.token_ids for done in generate(writer(), tokenizer, requests, seed=0, **options)]


@pytest.mark.parametrize("judged", [False, True])
def test_the_ring_names_the_key_and_pays_for_the_others(judged):
    labels, judge = ["c0", "c250", "c499"], writer() if judged else None
    for label, ids in zip(labels, written(map(MARKS.get, labels)), strict=True):
        with passes_of(writer()) as passes:
            found = RING.detect(ids, model=judge)
        alone = MARKS[label].detect(ids, model=judge)
        assert (found.label, alone.label, len(passes)) == (label, None, judged)
        assert found.token_scores == alone.token_scores and label in found._repr_html_()
        assert found.log10_p_value == pytest.approx(alone.log10_p_value + math.log10(500))
        assert KeyRing({7: MARKS[label]}).detect(ids, model=judge).p_value == alone.p_value


@pytest.mark.parametrize("judged", [False, True])
def test_settings_may_differ(judged):
    marks = {
        "narrow": GumbelWatermark(1, context_width=2),
        "wide": GumbelWatermark(2, context_width=7),
        "dual": GumbelWatermark(3, "dual_key_gumbel", alpha=0.3),
        "usual": GumbelWatermark(4),
    }
    ring, rows, judge = KeyRing(marks), written(marks.values()), writer() if judged else None
    with passes_of(writer()) as passes:
        assert [ring.detect(ids, model=judge).label for ids in rows] == list(marks)
    assert len(passes) == 4 * judged
    assert [span.label for span in ring.locate(np.concatenate(rows), model=judge)] == list(marks)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("judged", [False, True])
def test_the_p_value_is_for_the_whole_ring(algorithm, judged):
    ids, judge = marked(algorithm)[0][:50], writer() if judged else None  # marked with a stranger's key
    rings = (KeyRing({n: GumbelWatermark(20 * ring + n, algorithm) for n in range(20)}) for ring in range(100))
    found = [ring.detect(ids, model=judge, p_value_threshold=0.2) for ring in rings]
    assert stats.kstest([each.p_value for each in found], "uniform").pvalue > 0.01
    assert all((each.label is None) != each.is_watermarked for each in found)


def test_locating_pays_for_the_ring():
    ids = human_ids()[:200]
    rings = (KeyRing({n: GumbelWatermark(50 * ring + n) for n in range(50)}) for ring in range(100))
    assert sum(bool(ring.locate(ids, p_value_threshold=0.2)) for ring in rings) <= 20
    [ids] = written([MARKS["c3"]])
    [alone], [span] = MARKS["c3"].locate(ids), RING.locate(ids)
    assert (alone.label, span.label) == (None, "c3") and span.p_value == pytest.approx(500 * alone.p_value, 1e-9, 0)


def test_the_quick_filter_drops_no_span():
    densities = np.random.default_rng(0).gamma(1, 1.15, (400, 60))
    found = np.array([bool(search(row, 0.3, 100)) for row in densities])
    kept = may_hold_span(densities, 0.3, 100)
    assert kept[found].all() and 10 < found.sum() <= kept.sum() < 200


def test_a_passage_inside_another_keys_keeps_its_own_label():
    first, second, third, fourth = written(map(MARKS.get, ["c1", "c2", "c1", "c2"]))
    ids = first + second[:35] + third[:35] + fourth
    assert len(MARKS["c1"].locate(ids, model=writer(), p_value_threshold=1e-6)) == 1  # which bridges the second
    spans = KeyRing({label: MARKS[label] for label in ("c1", "c2")}).locate(ids, model=writer(), p_value_threshold=1e-6)
    assert [span.label for span in spans] == ["c1", "c2", "c1", "c2"]
    assert [span.start for span in spans] == pytest.approx([0, 150, 185, 220], abs=8)
    assert all(one.end <= two.start for one, two in pairwise(spans))


@pytest.mark.parametrize("ids", [[], [5, 6], [5, 6, 7, 8, 9]])
def test_next_to_no_text(ids):
    for judge in (None, writer()):
        found = RING.detect(ids, model=judge)
        assert found.too_short and found.label is None and RING.locate(ids, model=judge) == []


def test_a_ring_needs_more_text_before_a_miss_means_much():
    assert RING.detect(human_ids()[:80]).too_short and not MASTER.detect(human_ids()[:80]).too_short


def test_memory_does_not_grow_with_the_keys():
    ids, peaks = human_ids()[:2000], []
    for ring in (KeyRing(dict(list(MARKS.items())[:50])), RING):
        ring.detect(ids[:9])
        tracemalloc.start()
        ring.detect(ids), ring.locate(ids)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({}, "at least one"),
        ([MASTER], "dict from labels"),
        ({"a": 9876543210123456789}, "Expected a GumbelWatermark"),
        ({None: MASTER}, "string or an integer"),
        ({"a": MASTER, "b": GumbelWatermark(9876543210123456789, context_width=2)}, "'a' and 'b' have the same key"),
    ],
)
def test_bad_rings(marks, message):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        KeyRing(marks)
    assert "98765" not in str(error.value)


def test_no_key_is_shown_or_saved(tmp_path):
    assert repr(RING) == "KeyRing(<secret keys: 500>)" and copy.deepcopy(RING) is RING
    with pytest.raises(TypeError, match="key_file"):
        pickle.dumps(RING)
    (tmp_path / "key").write_text(str(KEY))
    saved = pickle.dumps(KeyRing({"a": GumbelWatermark(key_file=tmp_path / "key")}))
    assert KEY.to_bytes(4, "little") not in saved
    assert pickle.loads(saved).detect(torch.tensor(marked()[0])).label == "a"
