"""Fit `extract`'s weights on the tuning halves: `python benchmarks/accuracy/fit.py --data FOLDER --clues FOLDER`.

What the models say is kept in `--clues`, so an interrupted run resumes. Empty it after a change to the search.
"""

import argparse
import itertools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import sets
from scipy.optimize import minimize
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ext.extraction import evidence, reader
from hf_ext.extraction.extractor import Extractor
from hf_ext.extraction.passage import Passage

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
KINDS = ["optional", "required", "item"]
# The weights are a sum: some for all fields, some for the kind, and some for having examples. These are their ridges.
RIDGES = [0.3, 4, 4, 4, 6, 6]


def parts_of(name):
    """Which of those the weights of this name have."""
    kind, shown = name.split()[0], name.endswith("examples")
    return np.array(
        [1, *(kind == other for other in KINDS), shown and kind != "required", shown and kind == "required"]
    )


def contests(model, tokenizer, documents, examples, rows):
    """Each has the name of its weights, and rival spans: the evidence for each, and whether it is right."""
    found = Extractor(model, tokenizer, documents.schema, examples=documents.examples(examples)).reader
    for row in documents.half(tuning=True)[:rows]:
        with mock.patch.object(reader, "_NOT_WORTH_ASKING", -np.inf):
            [clues] = found.clues([(Passage(row["text"]), found.fields)])
        for field, own in itertools.groupby(clues, lambda clue: clue.field):
            spans = [
                (c.evidence._asdict(), (field.key, sets.folded(c.value)) in sets.pairs(row["answer"])) for c in own
            ]
            groups = [spans] if field.array is None else [[span] for span in spans]
            yield from ((evidence.weights_name(field, examples > 0), group) for group in groups)


def fit(found):
    """A conditional logit, in which choosing no span scores 0."""
    names = evidence.Evidence._fields
    inputs = np.array(
        [np.kron(parts_of(name), [e[n] for n in names]) for name, spans in found for e, _ in spans], float
    )
    right = np.array([is_right for _, spans in found for _, is_right in spans])
    contest = np.repeat(range(len(found)), [len(spans) for _, spans in found])
    ridge = np.repeat(RIDGES, len(names))
    ridge[:: len(names)] = RIDGES[0]  # the biases

    def loss(weights):
        odds = np.exp(np.clip(inputs @ weights, -40, 40))
        total = 1 + np.bincount(contest, odds)
        chosen = np.where(np.bincount(contest, right) > 0, np.bincount(contest, odds * right), 1)
        slope = inputs.T @ (odds / total[contest] - odds * right / chosen[contest]) + ridge * weights
        return np.log(total / chosen).sum() + ridge @ weights**2 / 2, slope

    weights = minimize(loss, np.zeros(len(ridge)), jac=True, method="L-BFGS-B").x.reshape(len(RIDGES), -1)
    labels = [kind + shown for kind in KINDS for shown in ("", " with examples")]
    return {label: dict(zip(names, (parts_of(label) @ weights).round(2).tolist(), strict=True)) for label in labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--clues", required=True, type=Path)
    parser.add_argument("--rows", type=int, help="of each tuning half (default: all)")
    arguments = parser.parse_args()
    arguments.clues.mkdir(exist_ok=True)
    short, found = [own for own in sets.read_sets(arguments.data).values() if own.name != "articles"], []
    for name, documents, examples in itertools.product(MODELS, short, (0, sets.EXAMPLES)):
        path = arguments.clues / f"{Path(name).name} {documents.name} {examples}.json"
        if not path.exists():
            model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", device_map="auto")
            own = contests(model, AutoTokenizer.from_pretrained(name), documents, examples, arguments.rows)
            path.write_text(json.dumps(list(own)))
        found += json.loads(path.read_text())
    Path(evidence.__file__).with_name("weights.json").write_text(json.dumps(fit(found), indent=1) + "\n")


if __name__ == "__main__":
    main()
