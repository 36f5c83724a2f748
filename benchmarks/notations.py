"""Check GBNF, Lark and regular expressions on more inputs than the tests have time for. Needs the `test` extra.

python benchmarks/notations.py oracles   # acceptance of every short text, against independent judges
python benchmarks/notations.py fuzz      # damaged grammars build or raise GrammarError, within caps
python benchmarks/notations.py walks     # does the engine give up or crawl on random tokens of a real tokenizer?
"""

import argparse
import random
import resource
import signal
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import notation_support as support
from schema_support import Judge

from hf_ext import Grammar, GrammarError
from hf_ext.grammar import matchers
from hf_ext.grammar.closing.phrases import Phrases
from hf_ext.grammar.grammar import compiled_of
from hf_ext.tokens import vocabulary_of

MAX_SECONDS, MAX_BYTES = 20, 3 << 30
KINDS = ("gbnf", "lark", "regex")
COUNTS = ["*", "+", "{9999}", "{0,99999}", "{1,40}", "{0,300}", "{99999999999}", "{0,99999999999}", "~300"]
SPLICES = [*'()[]{}|*+?~&^$.,:-<>!#%@/\\"\n \0é\ud800😀']
SPLICES += [
    "::=",
    "root",
    "start",
    "item",
    "X",
    r"\x",
    r"\U0011FFFF",
    r"\p{L}",
    r"\b",
    r"\w",
    "(?",
    "(?i)",
    "(?<=",
    "(?!",
]
SPLICES += ["%ignore ", "%json {}", '%regex {"substring_chars": "ab"}', "%lark {", "%if ", "%llguidance {}\n", "[lazy]"]
SPLICES += ["::_", "{x}", "<[1]>", "!<a>", "<[^1]>", "%extend ", "\n%import common.WS\n", '[stop="a"]', '""', "[^a]*"]


def random_source(kind, rng):
    if kind == "gbnf":
        return support.gbnf_source(support.random_gbnf(rng, rng.choice(support.ALPHABETS)))
    return support.random_lark(rng) if kind == "lark" else support.random_pattern(rng)


def damaged(kind, rng):
    source = random_source(kind, rng).removesuffix("(?#)")
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        # Most damage goes between words, where it has a chance to get past the syntax.
        places = [at for at, char in enumerate(source) if char in " ):"] if rng.random() < 0.7 else []
        at = rng.choice(places or range(len(source) + 1))
        piece = rng.choice(
            [rng.choice(SPLICES)] * 4 + [rng.choice(COUNTS)] * 3 + ["", source[at : at + 12] * rng.choice([2, 50])]
        )
        source = source[:at] + piece + source[at + rng.choice([0, 0, 0, 1, 4]) :]
    return source


def oracles(seeds, _):
    warnings.simplefilter("ignore")
    for kind, faults in (("gbnf", support.gbnf_faults), ("regex", support.regex_faults)):
        found = [fault for seed in seeds for fault in faults(random.Random(seed))]
        print(f"{kind}: {len(found)} of {len(seeds)} differ", *found, sep="\n")
    counts = Counter()
    for seed in seeds:
        source, ours, theirs, underivable = support.lark_verdicts(random.Random(seed))
        outcome = "fault" if theirs - ours or underivable else "equal" if ours == theirs else "splits a terminal early"
        counts[outcome] += 1
        if outcome == "fault":
            print(repr(source), theirs - ours, underivable)
    print("lark:", dict(counts))


def build(kind, source):
    """In the worker: build, read as close_at_limit does, and write a little."""
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # of CPU time, after which the worker is ended
    started = time.process_time()
    try:
        grammar = getattr(Grammar, kind)(source)
    except GrammarError:
        return "refused", time.process_time() - started
    Phrases(compiled_of(grammar))
    if not compiled_of(grammar).tokens:
        Judge(grammar).walk(random.Random(0), limit=40)
    return "built", time.process_time() - started


def capped():
    warnings.simplefilter("ignore")
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + MAX_BYTES,) * 2)


def fuzz(seeds, _):
    pool = ProcessPoolExecutor(1, initializer=capped)
    for kind in KINDS:
        counts, slowest = Counter(), 0.0
        for seed in seeds:
            source = damaged(kind, random.Random(seed))
            try:
                outcome, seconds = pool.submit(build, kind, source).result()
            except Exception as error:  # or the worker crashed, or met a cap
                outcome, seconds = "FAILED", 0.0
                print(seed, ascii(source), repr(error))
                pool.shutdown()
                pool = ProcessPoolExecutor(1, initializer=capped)
            counts[outcome] += 1
            slowest = max(slowest, seconds)
        print(f"{kind}: {dict(counts)}, slowest {slowest:.1f} s", flush=True)
    pool.shutdown()


def walks(seeds, args):
    from transformers import AutoTokenizer

    vocabulary = vocabulary_of(AutoTokenizer.from_pretrained(args.tokenizer))
    for kind in KINDS:
        counts, slowest = Counter(), 0.0
        for seed in seeds:
            rng = random.Random(seed)
            try:
                with warnings.catch_warnings(record=True, action="always") as warned:
                    grammar = getattr(Grammar, kind)(source := random_source(kind, rng))
            except GrammarError:
                counts["refused"] += 1
                continue
            matcher = matchers.new_matcher(vocabulary, compiled_of(grammar))
            outcome = "fine"
            for step in range(args.tokens):  # never choosing to end
                started = time.process_time()
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(vocabulary)])
                slowest = max(slowest, seconds := time.process_time() - started)
                if matcher.is_error() or seconds > 1:
                    outcome = "gave up" if matcher.is_error() else "over a second"
                    print(seed, step, outcome, "warned" if warned else ascii(source))
                if outcome != "fine" or not len(allowed):
                    break
                matcher.consume_token(int(rng.choice(allowed)))
            counts[outcome + ", warned" * bool(warned)] += 1
        print(f"{kind}: {dict(counts)}, slowest mask {slowest:.2f} s", flush=True)


if __name__ == "__main__":
    checks = {"oracles": oracles, "fuzz": fuzz, "walks": walks}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--count", type=int, default=1000, help="inputs for each notation")
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="the length of a walk")
    arguments = parser.parse_args()
    checks[arguments.check](range(arguments.first_seed, arguments.first_seed + arguments.count), arguments)
