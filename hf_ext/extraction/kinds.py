"""Ask the model what kind of thing a span is. This is where fields compete: each is a way to finish one sentence."""

from typing import NamedTuple

import numpy as np

from hf_ext.engine.token_tree import Node
from hf_ext.extraction.asking import Asking, Speller, logprob
from hf_ext.extraction.fields import Field

_LONGEST_LABEL = 8  # words of a description; the rest adds cost, and tells little more


class Kinds(NamedTuple):
    """The log-probability of each way to finish the two sentences. That of no field, `None`, is among the first's."""

    refers_to: dict[Field | None, float]
    one_of: dict[Field, float]


def ask_kinds(speller: Speller, node: Node, quoted: str, fields: list[Field], claiming: list[Field]) -> Asking[Kinds]:
    """`node` is where the model's answer begins. The second sentence is finished only by the `claiming` fields."""
    first, second = (speller.after(node, f'In the text, "{quoted}" {verb}') for verb in ("refers to", "is one of the"))
    labels: dict[Field | None, str] = {field: _label(field) for field in fields} | {None: "something else"}
    refers_to = {field: speller.questions(first, f" {label}") for field, label in labels.items()}
    one_of = {field: speller.questions(second, f" {field.name}") for field in claiming}
    yield [question for questions in (*refers_to.values(), *one_of.values()) for question in questions]
    return Kinds(
        {f: logprob(asked) for f, asked in refers_to.items()}, {f: logprob(asked) for f, asked in one_of.items()}
    )


def _label(field: Field) -> str:
    sentence = field.description.split(". ")[0].strip(". ")
    words = (sentence or f"the {field.name}").split()[:_LONGEST_LABEL]
    return " ".join([words[0].lower() if words[0][1:].islower() or len(words[0]) == 1 else words[0], *words[1:]])


def share(scores: dict[Field | None, float], field: Field) -> float:
    """The logarithm of the field's part of the probability."""
    return float(scores[field] - np.logaddexp.reduce(list(scores.values())))
