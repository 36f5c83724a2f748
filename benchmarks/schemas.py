"""Schema coverage, compile time and mask time: hf_ext against llguidance's own JSON compiler and XGrammar.

    python benchmarks/schemas.py schemas.jsonl           # coverage and compile time
    python benchmarks/schemas.py schemas.jsonl --masks   # mask time
    python benchmarks/schemas.py schemas.jsonl --walks   # random output: does any grammar give up, or allow a fault?

Each line of the file is {"id": ..., "schema": ..., "tests": [{"valid": true, "data": ...}, ...]}, as in MaskBench.
A schema passes when it compiles and every instance, as json.dumps writes it, is judged as labelled.
"""

import argparse
import copy
import json
import random
import statistics
import time
from collections import Counter, deque
from functools import partial
from pathlib import Path

import llguidance
import llguidance.hf
import numpy as np
from transformers import AutoTokenizer

from hf_ext import Grammar, GrammarError
from hf_ext.grammar.grammar import compiled_of, schema_of
from hf_ext.grammar.state import Constraint, EosMasks, GrammarState
from hf_ext.tokens import vocabulary_of

OUTCOMES = ["passed", "refused", "valid rejected", "invalid accepted"]
WALK_TOKENS = 150


class Ours:
    """Masks and takes tokens as generation does, with the tracker."""

    def __init__(self, tokenizer, key_order):
        self.tokenizer = copy.deepcopy(tokenizer)  # so that no other engine has warmed its caches
        self.vocabulary, self.key_order = vocabulary_of(self.tokenizer), key_order
        self.ends = EosMasks(self.vocabulary, len(tokenizer), [tokenizer.eos_token_id], ())
        self.mask = np.empty(self.ends.words, np.int32)
        # Like the peers' tables, ours are built once for a tokenizer, before anything is timed.
        self.build({"items": {"pattern": "^(a|b)$"}, "uniqueItems": True})
        self.time_masks(self.vocabulary.encode(b'["a", "b"]'))

    def build(self, schema):
        self.grammar = Grammar.json(schema, key_order=self.key_order)
        self.constraint = Constraint(self.vocabulary, compiled_of(self.grammar), False)

    def accepts(self, tokens):
        state = GrammarState(self.constraint, None)
        for token in tokens:
            state.feed(token, None)
        return state.bound and state.matcher.is_accepting()

    def time_masks(self, tokens):
        state, start = GrammarState(self.constraint, None), time.thread_time()
        for token in tokens:
            state.fill(self.mask, self.ends)
            state.feed(token, None)
        return time.thread_time() - start

    def walk(self, rng, is_plain):
        """Random output, half of it from tokens with punctuation. None if it does not end in time."""
        state, tokens = GrammarState(self.constraint, None), []
        for _ in range(WALK_TOKENS):
            state.fill(self.mask, self.ends)
            allowed = np.flatnonzero(np.unpackbits(self.mask.view(np.uint8), bitorder="little"))
            punctuated = allowed[~is_plain[allowed]]
            token = int(rng.choice(punctuated if len(punctuated) and rng.random() < 0.5 else allowed))
            if token in self.ends.eos:
                return self.vocabulary.join(tokens).decode()
            state.feed(token, None)
            tokens.append(token)
            if not state.bound:
                raise GrammarError("a token of the mask was refused")
        return None


class Llguidance:
    def __init__(self, tokenizer, fixed_whitespace=False):
        self.tokens = llguidance.hf.from_tokenizer(tokenizer)
        self.mask = np.empty((self.tokens.vocab_size + 31) // 32, np.int32)
        fixed = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        self.options = fixed if fixed_whitespace else {}

    def build(self, schema):
        source = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=self.options or None)
        self.matcher = llguidance.LLMatcher(self.tokens, source, log_level=0)
        if self.matcher.is_error():
            raise ValueError(self.matcher.get_error())

    def accepts(self, tokens):
        matcher = self.matcher.deep_copy()
        return all(map(matcher.consume_token, tokens)) and matcher.is_accepting()

    def time_masks(self, tokens):
        matcher, start = self.matcher.deep_copy(), time.thread_time()
        for token in tokens:
            matcher.unsafe_compute_mask_ptr(self.mask.ctypes.data, self.mask.nbytes)
            matcher.consume_token(token)
        return time.thread_time() - start


class XGrammar:
    def __init__(self, tokenizer):
        import xgrammar

        self.compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer), max_threads=1)
        self.new_matcher, self.eos = xgrammar.GrammarMatcher, tokenizer.eos_token_id

    def build(self, schema):
        # Its strict mode forbids the extra keys that the standard allows.
        self.compiled = self.compiler.compile_json_schema(json.dumps(schema), strict_mode=False)

    def accepts(self, tokens):
        return all(map(self.new_matcher(self.compiled).accept_token, [*tokens, self.eos]))


ENGINES = {
    "hf_ext": partial(Ours, key_order="declared"),
    "hf_ext-any": partial(Ours, key_order="any"),
    "llguidance": Llguidance,
    "llguidance-fixed": partial(Llguidance, fixed_whitespace=True),
    "XGrammar": XGrammar,
}


def instances(row, valid, tokenizer):
    texts = (json.dumps(test["data"], ensure_ascii=False) for test in row["tests"] if test["valid"] == valid)
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def judge(engine, row, tokenizer):
    """The outcome, a detail, and the CPU seconds from the schema to a ready matcher."""
    start = time.process_time()
    try:
        engine.build(row["schema"])
    except (ValueError, RuntimeError) as error:
        return "refused", str(error), None
    seconds = time.process_time() - start
    for label, outcome in ((False, "invalid accepted"), (True, "valid rejected")):
        for tokens in instances(row, label, tokenizer):
            if engine.accepts(tokens) != label:
                return outcome, tokenizer.decode(tokens), seconds
    return "passed", "", seconds


def coverage(rows, engines, tokenizer):
    lines = []
    for name, engine in engines.items():
        counts, times = Counter(), []
        for row in rows:
            outcome, detail, seconds = judge(engine, row, tokenizer)
            counts[outcome] += 1
            times += [] if seconds is None else [1000 * seconds]
            if isinstance(engine, Ours) and outcome != "passed":
                print(f"{name}: {row['id']}: {outcome}: {detail[:160]!r}")
        cells = [f"{counts['passed']} ({counts['passed'] / len(rows):.1%})", *(str(counts[k]) for k in OUTCOMES[1:])]
        lines.append(f"| {name} | {' | '.join(cells)} | {statistics.median(times):.1f} ms |")
    print(f"\n| Engine | {' | '.join(OUTCOMES)} | median compile |", "|---" * 6 + "|", *lines, sep="\n")


def mask_times(rows, engines, tokenizer):
    """A mask and then the token, for each token of each valid instance, on the schemas that every engine passes."""
    seconds, count, schemas = Counter(dict.fromkeys(engines, 0.0)), 0, 0
    order = deque(engines)
    for row in rows:
        if all(judge(engine, row, tokenizer)[0] == "passed" for engine in engines.values()):
            schemas += 1
            for tokens in instances(row, True, tokenizer):
                count += len(tokens)
                order.rotate()  # whichever engine goes first finds the processor's caches cold
                seconds.update({name: engines[name].time_masks(tokens) for name in order})
    peers = [name for name in engines if name.startswith("llguidance")]
    print(f"{schemas} schemas, {count} tokens\n\n| Engine | mean | {' | '.join(f'to {peer}' for peer in peers)} |")
    print("|---" * (2 + len(peers)) + "|")
    for name, total in seconds.items():
        ratios = " | ".join(f"{total / seconds[peer]:.2f}" for peer in peers)
        print(f"| {name} | {1e6 * total / count:.0f} µs | {ratios} |")


def walks(rows, engines, tokenizer):
    for name, engine in engines.items():
        counts, rng = Counter(), random.Random(0)
        pieces = map(engine.vocabulary.__getitem__, range(32 * len(engine.mask)))
        is_plain = np.array([set(piece).isdisjoint(b'",]}') for piece in pieces])
        for row in rows:
            try:
                engine.build(row["schema"])
            except GrammarError:
                continue
            try:
                if (text := engine.walk(rng, is_plain)) is not None:
                    schema_of(engine.grammar).parse(text)
                counts["still going" if text is None else "valid"] += 1
            except ValueError as error:
                counts["gave up" if isinstance(error, GrammarError) else "invalid"] += 1
                print(f"{name}: {row['id']}: {error}"[:300])
        print(name, dict(counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", nargs="+", choices=ENGINES)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--masks", dest="measure", action="store_const", const=mask_times, default=coverage)
    mode.add_argument("--walks", dest="measure", action="store_const", const=walks)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.path.read_text(encoding="utf-8").splitlines() if line.strip()]
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    peers = {coverage: ["llguidance", "XGrammar"], mask_times: ["llguidance", "llguidance-fixed"], walks: []}
    names = arguments.engines or ["hf_ext", "hf_ext-any", *peers[arguments.measure]]
    print(f"{len(rows)} schemas")
    arguments.measure(rows, {name: ENGINES[name](tokenizer) for name in names}, tokenizer)


if __name__ == "__main__":
    main()
