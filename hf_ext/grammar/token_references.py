"""The ids of the tokens that a grammar names. A grammar is built without a tokenizer, so they are looked up last."""

import re
from collections.abc import Iterable

from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.lark_writer import write_lark
from hf_ext.grammar.tree import Token
from hf_ext.tokens import Vocabulary

_IDS = re.compile(r"<\[(\^?)((?:\d{1,10}(?:-\d{1,10})?,?)+)\]>", re.ASCII)


def single_tokens(grammar: Compiled, vocabulary: Vocabulary) -> list[int]:
    """The ids that the grammar names one at a time."""
    return sorted(min(ids) for reference in grammar.tokens if len(ids := _ids(reference, vocabulary)) == 1)


def lark_with_ids(grammar: Compiled, vocabulary: Vocabulary) -> str:
    if not grammar.tokens:
        return grammar.lark
    ids = {reference: _ids(reference, vocabulary) for reference in grammar.tokens}
    # llguidance gives a token to only one of the ranges that hold it, so no two ranges may overlap in part.
    parts = [set().union(*ids.values())]
    for named in ids.values():
        parts = [half for part in parts for half in (part & named, part - named) if half]
    spelled = {key: " | ".join(_ranges(part) for part in parts if part <= named) for key, named in ids.items()}
    return write_lark(grammar, lambda reference: f"({spelled[reference]})")


def _ids(reference: str, vocabulary: Vocabulary) -> set[int]:
    name, ids = reference.removeprefix("!"), set[int]()
    if found := _IDS.fullmatch(name):
        for span in filter(None, found[2].split(",")):
            ends = list(map(int, span.split("-")))
            if not ends[0] <= ends[-1] < len(vocabulary):
                raise GrammarError(f"The grammar names {name}, but this tokenizer's ids are 0-{len(vocabulary) - 1}.")
            ids.update(range(ends[0], ends[-1] + 1))
    elif name != "<[*]>":
        data = name.encode()
        matching = [token for token in vocabulary.prefixes_of(data) if vocabulary[token] == data]
        if not matching:
            raise GrammarError(
                f"The grammar names {name}, which is neither a special token nor any other single token of this "
                "tokenizer. To ask for that text, put it in quotes."
            )
        ids.add(max(matching, key=vocabulary.added.__contains__))
    # llguidance's own wildcards would take in the stand-in for EOS, and let the output end early.
    return set(range(len(vocabulary))) - ids if Token(reference).is_wildcard else ids


def _ranges(ids: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for token in sorted(ids):
        if spans and spans[-1][1] == token - 1:
            spans[-1][1] = token
        else:
            spans.append([token, token])
    return "<[" + ",".join(f"{low}-{high}" for low, high in spans) + "]>"
