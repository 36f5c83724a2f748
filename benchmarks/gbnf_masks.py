"""Mask time on JSON grammars in GBNF: hf_ext's translation against llguidance's converter, on the same engine.

    python benchmarks/gbnf_masks.py schemas.jsonl

The texts are the valid instances in that file (see schemas.py) that are objects, on one line and indented by turns.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark
from transformers import AutoTokenizer

from hf_ext import Grammar
from hf_ext.grammar import matchers
from hf_ext.grammar.grammar import compiled_of
from hf_ext.tokens import vocabulary_of

# Each token takes the space after it, as in llama.cpp's examples.
SPACE_AFTER = r"""
root    ::= object
value   ::= object | array | string | number | keyword
object  ::= "{" space (member ("," space member)*)? "}" space
member  ::= string ":" space value
array   ::= "[" space (value ("," space value)*)? "]" space
keyword ::= ("true" | "false" | "null") space
string  ::= "\"" char* "\"" space
char    ::= [^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})
number  ::= "-"? ("0" | [1-9] [0-9]{0,18}) ("." [0-9]+)? ([eE] [-+]? [0-9]+)? space
space   ::= | " " | "\n" [ \t]{0,20}
"""
# Space on both sides of each value, so that runs of it meet.
SPACE_AROUND = r"""
root    ::= element
element ::= space (object | array | string | number | "true" | "false" | "null") space
object  ::= "{" (member ("," member)* | space) "}"
member  ::= space string space ":" element
array   ::= "[" (element ("," element)* | space) "]"
string  ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number  ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
space   ::= [ \t\n]*
"""
RECURSIVE_SPACE = SPACE_AFTER.replace(r'| " " | "\n" [ \t]{0,20}', r"([ \t\n] space)?")
GRAMMARS = {"space after": SPACE_AFTER, "space around": SPACE_AROUND, "recursive space": RECURSIVE_SPACE}


def seconds(fresh, texts):
    started = time.perf_counter()
    for tokens in texts:
        matcher = fresh.deep_copy()
        for token in tokens:
            matcher.compute_bitmask()
            matcher.consume_token(token)
        if not matcher.is_accepting():
            raise RuntimeError(matcher.get_error())
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--texts", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    vocabulary = vocabulary_of(tokenizer)
    cases = map(json.loads, args.schemas.read_text(encoding="utf-8").splitlines())
    values = [test["data"] for case in cases for test in case["tests"][:1] if test["valid"]]
    values = [value for value in values if isinstance(value, dict) and len(json.dumps(value)) < 500][: args.texts]
    written = [json.dumps(value, ensure_ascii=False, indent=2 if i % 2 else None) for i, value in enumerate(values)]
    texts = [tokenizer.encode(text, add_special_tokens=False) for text in written]
    masks = sum(map(len, texts))
    print(f"{len(texts)} texts, {masks} masks, median of {args.rounds} interleaved rounds")
    for name, gbnf in GRAMMARS.items():
        converted = LLMatcher(vocabulary.derived(matchers.tokenizer_for), gbnf_to_lark(gbnf), log_level=0)
        fresh = matchers.new_matcher(vocabulary, compiled_of(Grammar.gbnf(gbnf))), converted
        rounds = [[seconds(matcher, texts) for matcher in fresh] for _ in range(args.rounds)]
        ours, theirs = (statistics.median(column) / masks * 1e6 for column in zip(*rounds, strict=True))
        print(f"{name:16} hf_ext {ours:7.1f} us   converter {theirs:7.1f} us   ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
