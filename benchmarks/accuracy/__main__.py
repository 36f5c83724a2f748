"""Print `extract`'s accuracy beside a peer's: `python benchmarks/accuracy --data FOLDER [SET[:ROWS] ...]`.

docs/extraction.md has the method.
"""

import argparse
import random
import re
import time

import numpy as np
import peer
import sets
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ext
from hf_ext.extraction.results import Extractions

LONG = "articles"  # the set that is compared with its own sentences, and not with the peer
SPLITS, MAX_ERROR = 200, 0.3


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def promise_kept(results, rows, schema):
    """Of random splits in which one half gives a threshold, how many keep its promise on the other half."""
    rng, kept, found = random.Random(0), 0, 0
    for _ in range(SPLITS):
        order = rng.sample(range(len(rows)), len(rows))
        first, second = order[: len(rows) // 2], order[len(rows) // 2 :]
        report = Extractions([results[i] for i in first], schema).evaluate(
            [rows[i]["answer"] for i in first], MAX_ERROR
        )
        if report.threshold is not None:
            values = (sets.judged(results[i].parsed, results[i].confidence, rows[i]["answer"]) for i in second)
            accepted = [right for own in values for confidence, right in own if confidence >= report.threshold]
            found, kept = found + 1, kept + (not accepted or 1 - np.mean(accepted) <= MAX_ERROR)
    return f"{kept} of {found}"


def compare(model, tokenizer, documents, rows, examples, prompt):
    texts, shown, schema = [row["text"] for row in rows], documents.examples(examples), documents.schema
    ours, our_time = timed(hf_ext.extract, model, tokenizer, texts, schema, examples=shown, progress=False)
    theirs, their_time = timed(peer.extract, model, tokenizer, texts, schema, shown, prompt)
    records = [result.parsed for result in ours]
    values = [v for r, row in zip(ours, rows, strict=True) for v in sets.judged(r.parsed, r.confidence, row["answer"])]
    (absent, present), (their_absent, their_present) = (sets.absent_and_present(r, rows) for r in (records, theirs))
    return [
        f"{sets.f1(records, rows):.3f}, {sets.f1(theirs, rows):.3f}",
        f"{absent:.1%}, {their_absent:.1%}",
        f"{present:.1%}, {their_present:.1%}",
        f"{sets.auroc(values):.3f}",
        promise_kept(ours, rows, schema),
        f"{our_time:.0f}, {their_time:.0f}",
    ]


def against_sentences(model, tokenizer, documents, rows, words):
    """Each document is cut to so many words, and its answer to the values that stand in those."""
    whole, pieced, shortened = [], [], []
    for row in rows:
        text = " ".join(row["text"].split(" ")[:words])
        answer = {key: [item for item in items if f" {item} " in f" {text} "] for key, items in row["answer"].items()}
        sentences = re.split(r"(?<= [.!?]) ", text)
        first, *parts = hf_ext.extract(model, tokenizer, [text, *sentences], documents.schema, progress=False)
        whole.append(first.parsed)
        pieced.append({key: [item for part in parts if part.valid for item in part.parsed[key]] for key in answer})
        shortened.append({"answer": answer})
    (right, _, expected), (right_in_pieces, *_) = (sets.counts(records, shortened) for records in (whole, pieced))
    return (
        f"{documents.name}: recall {right / expected:.3f} whole and {right_in_pieces / expected:.3f} in sentences, of "
        f"{expected} values. F1 {sets.f1(whole, shortened):.3f} and {sets.f1(pieced, shortened):.3f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET[:ROWS]", help="default: every set, and its whole half")
    parser.add_argument("--data", required=True, help="a folder of NAME.jsonl and NAME.schema.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--examples", type=int, nargs="+", choices=range(sets.EXAMPLES + 1), default=[0, 3])
    parser.add_argument("--words", type=int, help=f"of each of the {LONG} (default: all)")
    parser.add_argument("--prompt", choices=peer.PROMPTS, default=peer.BEST, help="the peer's")
    parser.add_argument("--tuning", action="store_true", help="use the first half of each set, and not the second")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, device_map="auto")
    found = sets.read_sets(arguments.data)
    print(f"{arguments.model}. Pairs are ours and the peer's.\n")
    print("| Set | Rows | Examples | F1 | Absent | Present | AUROC | Promise kept | Seconds |\n" + "|---" * 9 + "|")
    for name, _, count in (choice.partition(":") for choice in arguments.sets or found):
        rows = found[name].half(arguments.tuning)[: int(count) if count else None]
        if name == LONG:
            print(against_sentences(model, tokenizer, found[name], rows, arguments.words), flush=True)
        for examples in arguments.examples if name != LONG else ():
            cells = compare(model, tokenizer, found[name], rows, examples, arguments.prompt)
            print("| " + " | ".join([name, str(len(rows)), str(examples), *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
