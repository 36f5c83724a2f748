"""Sets of documents with answers, and how a run on one is scored. The scoring shares no code with `hf_ext`."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

EXAMPLES = 3  # the first rows of a set, which are never scored


class DocumentSet(NamedTuple):
    name: str
    schema: dict
    rows: list[dict]

    def examples(self, count):
        return [(row["text"], row["answer"]) for row in self.rows[:count]]

    def half(self, tuning):
        middle = len(self.rows) // 2
        return self.rows[EXAMPLES:middle] if tuning else self.rows[middle:]


def read_sets(folder):
    """Each is `NAME.jsonl`, with a `text` and an `answer` on each line, and `NAME.schema.json`."""
    return {
        path.stem: DocumentSet(
            path.stem,
            json.loads(path.with_suffix(".schema.json").read_bytes()),
            [json.loads(line) for line in path.read_bytes().splitlines()],
        )
        for path in sorted(Path(folder).glob("*.jsonl"))
    }


def folded(value):
    return re.sub(r"[\W_]", "", value.lower()) if isinstance(value, str) else value


def pairs(answer):
    """What an answer asserts: a pair for each value or item, and none for null."""
    listed = {key: value if isinstance(value, list) else [value] for key, value in (answer or {}).items()}
    return {(key, folded(item)) for key, items in listed.items() for item in items if item is not None}


def counts(records, rows):
    """The pairs that are right, found and expected. A record is None if it is not valid."""
    both = [(pairs(record), pairs(row["answer"])) for record, row in zip(records, rows, strict=True)]
    return np.sum([(len(found & expected), len(found), len(expected)) for found, expected in both], axis=0)


def f1(records, rows):
    right, found, expected = counts(records, rows)
    return 2 * right / (found + expected)


def absent_and_present(records, rows):
    """The share of absent values that are None or empty, and that of the present ones that are right."""
    absent = [
        record is not None and record[key] in (None, [])
        for record, row in zip(records, rows, strict=True)
        for key, value in row["answer"].items()
        if value in (None, [])
    ]
    right, _, expected = counts(records, rows)
    return np.mean(absent) if absent else np.nan, right / expected


def judged(record, confidence, answer):
    """Each value's confidence, and whether it is right."""
    for pointer, probability in confidence.items() if record else ():
        key, *index = pointer.split("/")[1:]
        value = record[key][int(index[0])] if index else record[key]
        yield probability, answer[key] in (None, []) if value in (None, []) else (key, folded(value)) in pairs(answer)


def auroc(values):
    right, wrong = ([confidence for confidence, is_right in values if is_right == side] for side in (True, False))
    return mannwhitneyu(right, wrong).statistic / len(right) / len(wrong) if right and wrong else np.nan
