"""Score extractions against answers that someone has checked."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hf_ext.display import html_safe
from hf_ext.extraction.threshold import Judged, documents_needed, find_threshold, more_documents_needed
from hf_ext.extraction.values import comparable
from hf_ext.grammar.schema.spans import Path, pointer_of


class Score(NamedTuple):
    """Over (field, value) pairs. `expected` is how many the answers have."""

    precision: float
    recall: float
    f1: float
    expected: int


@dataclass(frozen=True)
class Report:
    """What `results.evaluate(answers)` found.

    Attributes:
        fields: The scores of each field, by its keys joined with dots.
        threshold: At most `max_error` of the values at or above it are wrong, with 95% confidence. `None` if the
            sample supports no threshold.
        accepted: The share of the values that reach it.
        documents_needed: Without a threshold, about how many labelled documents would give one, if any number would.
        note: The same in words.
    """

    precision: float
    recall: float
    f1: float
    fields: dict[str, Score]
    threshold: float | None
    accepted: float
    documents_needed: int | None
    note: str

    def __str__(self) -> str:
        rows = {**self.fields, "all fields": (self.precision, self.recall, self.f1)}
        width = max(map(len, rows))
        lines = [f"{name:<{width}}  {row[0]:9.2f}  {row[1]:6.2f}  {row[2]:4.2f}" for name, row in rows.items()]
        return "\n".join([f"{'':<{width}}  precision  recall    F1", *lines, self.note])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre-wrap">{html_safe(str(self))}</pre>'


class Prediction(NamedTuple):
    """A valid extraction's JSON data, and the confidence of each value by JSON pointer."""

    data: Any
    confidence: Mapping[str, float]


def evaluate(predictions: Sequence[Prediction | None], answers: Sequence[Any], max_error: float) -> Report:
    """None stands for an invalid extraction, which asserts nothing."""
    if isinstance(max_error, bool) or not 0 < max_error < 1:
        raise ValueError(f"max_error is a share between 0 and 1, such as 0.05. Got {max_error!r}.")
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for prediction, answer in zip(predictions, answers, strict=True):
        found, expected = _pairs(prediction.data) if prediction else set(), _pairs(answer)
        for kind, pairs in {"found": found, "expected": expected, "right": found & expected}.items():
            for name, value in pairs:
                counts[name][kind] += value is not None
    values = judge(predictions, answers)
    threshold = find_threshold(values, max_error)
    accepted = 0.0 if threshold is None else sum(value.confidence >= threshold for value in values) / len(values)
    needed = None
    if threshold is None:
        least = documents_needed(max_error)
        needed = more_documents_needed(values, len(answers), max_error)
        needed = least if needed is None and least is not None and len(answers) < least else needed
    order = dict.fromkeys(_name(path) for answer in answers for path, _ in scalars(answer))
    names = [name for name in order | counts if not any(other.startswith(f"{name}.") for other in counts)]
    fields = {name: _score(counts[name]) for name in names}
    note = _note(threshold, accepted, needed, len(answers), max_error)
    return Report(*_score(sum(counts.values(), Counter()))[:3], fields, threshold, accepted, needed, note)


def judge(predictions: Sequence[Prediction | None], answers: Sequence[Any]) -> list[Judged]:
    """Each value that has a confidence. An absent one is right if the answer has nothing there."""
    values = []
    for document, (prediction, answer) in enumerate(zip(predictions, answers, strict=True)):
        if prediction is None:
            continue
        expected, found = _pairs(answer), {pointer_of(path): (path, value) for path, value in scalars(prediction.data)}
        stated = [pointer_of(path) + "/" for path, value in scalars(answer) if value is not None]
        for pointer, confidence in prediction.confidence.items():
            path, value = found.get(pointer, ((), None))
            if value is None and not any(isinstance(step, int) for step in path):
                right = not any(other.startswith(pointer + "/") for other in stated)
            else:
                right = (_name(path), comparable(value)) in expected
            values.append(Judged(confidence, document, right))
    return values


def scalars(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """An empty list or object counts as None."""
    if not isinstance(data, list | dict) or not data:
        yield path, None if isinstance(data, list | dict) else data
    else:
        for key, inner in data.items() if isinstance(data, dict) else enumerate(data):
            yield from scalars(inner, (*path, key))


def _name(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str)) or "value"


def _pairs(data: Any) -> set[tuple[str, Hashable]]:
    return {(_name(path), comparable(value)) for path, value in scalars(data)}


def _score(count: Counter[str]) -> Score:
    """Where there was nothing to find and nothing was found, all is right."""
    right, found, expected = count["right"], count["found"], count["expected"]
    if not found and not expected:
        return Score(1.0, 1.0, 1.0, 0)
    return Score(right / (found or 1), right / (expected or 1), 2 * right / (found + expected), expected)


def _note(threshold: float | None, accepted: float, needed: int | None, documents: int, max_error: float) -> str:
    limit = f"{100 * max_error:g}%"
    if threshold is not None:
        return (
            f"Of the values with a confidence of {threshold:.4g} or more, at most {limit} are wrong, with 95% "
            f"confidence. They are {accepted:.0%} of all values."
        )
    if needed is not None:
        return (
            f"{documents} labelled documents are too few to show that any threshold keeps errors within {limit}. "
            f"That needs at least {needed}."
        )
    return (
        f"No threshold keeps errors within {limit}: even the surest values are wrong more often. "
        "Add examples, use a larger model, or raise max_error."
    )
