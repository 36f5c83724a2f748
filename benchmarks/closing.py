"""close_at_limit: how often a random model ends valid, and what steering costs a real one.

    python benchmarks/closing.py schemas.jsonl

Each line of the file is {"id": ..., "schema": ..., "tests": [{"valid": true, "data": ...}, ...]}, as in MaskBench.

Each schema's limit is its shortest known valid instance plus 32 tokens. That instance comes from the labelled ones,
shrunk for as long as they pass validation, which owes nothing to the steering's search. If the search knows a shorter
one, that counts instead, so it can only tighten its own limit. The exception is a schema with no labelled instance.
"""

import argparse
import json
import statistics
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from hf_ext import Grammar, GrammarError, generate
from hf_ext.grammar.closing.plan import Planner
from hf_ext.grammar.state import Constraint, GrammarState
from hf_ext.tokens import vocabulary_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARE = 32
MAX_SHRINK_TRIALS = 3000
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "string", "format": "date"},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 2, "maxItems": 4},
        "biography": {"type": "string", "maxLength": 240},
    },
    "required": ["name", "born", "hobbies", "biography"],
    "additionalProperties": False,
}


def is_valid(grammar, text):
    try:
        grammar._schema.parse(text)
    except ValueError:
        return False
    return True


def simpler(value):
    """Values with something left out, the boldest first."""
    yield from (None, 0, 1, "", "a", [], {})
    if isinstance(value, str):
        yield from (value[: len(value) // 2], value[len(value) // 2 :], "a" * len(value), value[:-1], value[1:])
    elif isinstance(value, int | float):
        yield from (int(value), int(value) // 10)
    elif isinstance(value, list):
        yield from (value[:i] + value[i + 1 :] for i in range(len(value)))
    elif isinstance(value, dict):
        yield from ({k: v for k, v in value.items() if k != key} for key in value)


def shrink(grammar, instance, count):
    """The tokens of a valid instance once nothing more can be cut from it."""
    root, trials = [instance], 0

    def text():
        return json.dumps(root[0], ensure_ascii=False)

    def visit(parent, key):
        nonlocal trials
        shrunk = True
        while shrunk and trials < MAX_SHRINK_TRIALS:
            shrunk, value = False, parent[key]
            size = count(json.dumps(value, ensure_ascii=False))
            for parent[key] in simpler(value):
                trials += 1
                if shrunk := count(json.dumps(parent[key], ensure_ascii=False)) < size and is_valid(grammar, text()):
                    break
            else:
                parent[key] = value
        value = parent[key]
        for inner in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            visit(value, inner)

    visit(root, 0)
    return count(text())


def shortest(row, grammar, tokenizer):
    """The fewest tokens known to hold a valid instance, and who found it."""

    def count(text):
        return len(tokenizer.encode(text, add_special_tokens=False))

    labelled = [test["data"] for test in row["tests"] if test["valid"] and is_valid(grammar, json.dumps(test["data"]))]
    shrunk = min((shrink(grammar, instance, count) for instance in labelled), default=None)
    vocabulary = vocabulary_of(tokenizer)
    fresh = GrammarState(Constraint(vocabulary, grammar._compiled, False), None)
    plan = Planner(fresh).find(fresh, b"", None, 1 << 14)
    searched = len(plan) if plan is not None and is_valid(grammar, vocabulary.join(plan.answer).decode()) else None
    if shrunk is None:
        return searched, "the search alone" if searched else "nobody"
    if searched is None or shrunk <= searched:
        return shrunk, "shrinking"
    return searched, "the search, shorter than shrinking"


def valid_rates(path, tokenizer, seed, key_order):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.4, eos_token_id=tokenizer.eos_token_id, **sizes)
    model = LlamaForCausalLM(config).eval()
    sources, valid, seconds, tokens = Counter(), Counter(), Counter(), Counter()
    for row in (json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()):
        try:
            grammar = Grammar.json(row["schema"], key_order=key_order)
        except GrammarError:
            continue
        size, source = shortest(row, grammar, tokenizer)
        sources[source] += 1
        if size is None:
            print(f"{row['id']}: no valid instance is known, which counts as a failure")
            continue
        # Whichever goes first builds the matcher and warms its lexer, so they take turns.
        for steer in (True, False) if sources.total() % 2 else (False, True):
            start = time.process_time()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                options = {"do_sample": True, "top_k": 0, "max_new_tokens": size + SPARE, "close_at_limit": steer}
                [result] = generate(model, tokenizer, "JSON:", grammar=grammar, **options)
            seconds[steer] += time.process_time() - start
            tokens[steer] += len(result.token_ids)
            valid[steer] += result.valid
            if steer and time.process_time() - start > 3:
                print(f"{row['id']}: slow, {time.process_time() - start:.0f} s")
            if steer and not result.valid:
                print(f"{row['id']}: {result.error[:160]!r} {result.content[-80:]!r}", *(w.message for w in caught))
    total = sources.total()
    print(f"\n{total} compilable schemas. The shortest instance came from: {dict(sources)}\n")
    print("| close_at_limit | valid | CPU time a token |\n|---|---|---|")
    for steer in (True, False):
        cost = 1000 * seconds[steer] / tokens[steer]
        print(f"| {steer} | {valid[steer]} ({valid[steer] / total:.1%}) | {cost:.1f} ms |")


def overhead(tokenizer, rounds):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = [{"role": "user", "content": "Describe a made-up person in JSON."}]

    def timed(steer, limit):
        start = time.process_time()
        [result] = generate(model, tokenizer, prompt, grammar=PERSON, close_at_limit=steer, max_new_tokens=limit)
        return time.process_time() - start, result

    _, plain = timed(False, 1024)
    timed(True, 1024)  # builds the tokenizer's tables, once
    print(f"\n{MODEL}, greedy, {len(plain.token_ids)} tokens, median of {rounds} interleaved rounds\n")
    print("| max_new_tokens | CPU time, steered / plain | same tokens |\n|---|---|---|")
    for limit in (1024, 2 * len(plain.token_ids), len(plain.token_ids)):
        pairs = [(timed(True, limit), timed(False, limit)) for _ in range(rounds)]
        ratio = statistics.median(steered[0] / other[0] for steered, other in pairs)
        same = all(steered[1].token_ids == plain.token_ids for steered, _ in pairs)
        print(f"| {limit} | {ratio:.3f} | {same} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--only", choices=["valid", "overhead"])
    parser.add_argument("--key-order", choices=["declared", "any"], default="declared")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if arguments.only != "overhead":
        valid_rates(arguments.path, tokenizer, arguments.seed, arguments.key_order)
    if arguments.only != "valid":
        overhead(tokenizer, arguments.rounds)


if __name__ == "__main__":
    main()
