"""The time to build a GBNF grammar: hf_ext against llguidance's converter, which does not look for overlaps.

python benchmarks/gbnf_build.py c.gbnf
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from hf_ext import Grammar


def convert(text):
    if problem := LLMatcher.validate_grammar(gbnf_to_lark(text)):
        raise ValueError(problem)


def seconds(build, text):
    started = time.process_time()
    build(text)
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    text = arguments.path.read_text(encoding="utf-8")
    with warnings.catch_warnings(action="ignore"):
        rounds = [(seconds(Grammar.gbnf, text), seconds(convert, text)) for _ in range(arguments.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"median of {arguments.rounds}: hf_ext {ours:.2f} s, converter {theirs:.4f} s, ratio {ours / theirs:.0f}")


if __name__ == "__main__":
    main()
