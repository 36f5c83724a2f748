"""`results.evaluate`: the scores, and a threshold that keeps its promise."""

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from hf_ext import Extraction, Quote, Quoted
from hf_ext.extraction.results import Extractions
from hf_ext.extraction.threshold import Judged, find_threshold


class Sale(BaseModel):
    shop: Quote | None
    total: Quoted[float]
    items: list[Quote]


def results_of(*records):
    def extraction(data):
        pointers = ["/shop", "/total", *([f"/items/{n}" for n in range(len(data["items"]))] or ["/items"])]
        return Extraction(Sale(**data), True, confidence=dict.fromkeys(pointers, 0.9))

    found = [extraction(data) if data else Extraction(error="failed") for data in records]
    return Extractions(found, Sale.model_json_schema())


RIGHT = {"shop": "A. Berg & Co", "total": 1200.5, "items": ["tea", "mug"]}


def test_scores_by_field():
    results = results_of(RIGHT, {"shop": "Oslo", "total": 3, "items": ["pen", "ink"]}, None)
    answers = [Sale(shop="a berg co", total=1200.50, items=["mug", "tea"]), {"total": 4, "items": ["pen"]}, RIGHT]
    report = results.evaluate(answers)
    assert report.fields == {"shop": (0.5, 0.5, 0.5, 2), "total": (0.5, 1 / 3, 0.4, 3), "items": (0.75, 0.6, 2 / 3, 5)}
    assert (report.precision, report.recall, report.f1) == (5 / 8, 5 / 10, 10 / 18)


def test_answers_as_a_spreadsheet_has_them():
    frame = pd.DataFrame({"shop": ["A. BERG & CO", None], "total": ["1.200,50 €", 3], "items": ["tea; mug", np.nan]})
    assert results_of(RIGHT, {"shop": None, "total": 3.0, "items": []}).evaluate(frame).f1 == 1


def test_a_small_sample_says_how_many_documents_are_needed():
    report = results_of(*[RIGHT] * 20).evaluate([RIGHT] * 20)
    # 0.95 ** 59 is the first power below 0.05. The 80 values of these documents do not count as 80.
    assert (report.threshold, report.accepted, report.documents_needed) == (None, 0, 59) and "59" in str(report)
    assert results_of(*[RIGHT] * 58).evaluate([RIGHT] * 58).threshold is None
    report = results_of(*[RIGHT] * 59).evaluate([RIGHT] * 59)
    assert (report.threshold, report.accepted, report.documents_needed) == (0.9, 1, None)


def test_a_wrong_none_counts_against_the_threshold():
    report = results_of(*[RIGHT | {"shop": None}] * 200).evaluate([RIGHT] * 200)
    assert report.precision == 1 and report.threshold is None and "No threshold" in report.note


@pytest.mark.parametrize("values", [1, 6])
def test_the_threshold_keeps_its_promise_when_a_documents_values_fail_together(values):
    rng, broken, found = np.random.default_rng(0), 0, 0
    for _ in range(100):
        confidence = rng.uniform(0.5, 1, 300)
        right = rng.uniform(size=300) < confidence
        sample = [Judged(confidence[n], n, right[n]) for n in range(300) for _ in range(values)]
        if (threshold := find_threshold(sample, 0.15)) is not None:
            found, broken = found + 1, broken + ((1 - threshold) / 2 > 0.15)
    assert broken <= 5 and found > 50


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ([], {}, "1 results"),
        ([{"shoop": "a"}], {}, "Answer 0: The schema has no field 'shoop'"),
        ([{"total": "3 or 4"}], {}, "'total' must be one number"),
        ([RIGHT], {"max_error": 5}, "between 0 and 1"),
    ],
)
def test_mistakes(answers, options, message):
    with pytest.raises(ValueError, match=message):
        results_of(RIGHT).evaluate(answers, **options)
