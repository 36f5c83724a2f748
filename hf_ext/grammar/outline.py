"""Refuse the Lark grammars that llguidance accepts and then crashes, hangs or never finishes on."""

import math
import re
from collections.abc import Iterable, Mapping

from hf_ext.grammar.errors import GrammarError

MAX_CHAIN = 1000  # llguidance recurses from rule to rule, and a few thousand overflow its stack
MAX_SHORTEST = 1_000_000  # it spells out forced text all at once

_QUANTIFIER = r"\{ *\d* *(?:, *\d* *)?\}"
_TOKEN = re.compile(
    r'(?P<skip>(?://|#).*|^[ \t]*%(?!json).*|%if[^|\n]*|::[\w]*(?:\([^)]*\))?)|"(?:[^"\\\n]|\\.)*"i?'
    r"|/(?:[^/\\]|\\[\s\S])+/[a-z]*|<[^<>\s]*>|@[\w-]+"
    r"|^[ \t]*[?!]?(?P<head>[\w-]+)(?:::_|\.\d+)?(?:\[[^\n]*?\])?[ \t]*:(?!:)"
    rf"|(?P<inline>%\w+)|{_QUANTIFIER}|[A-Za-z_][\w-]*|[][()|?*+&~]|\.\.",
    re.MULTILINE,
)
_REGEX_TOKEN = re.compile(
    rf"\\[pPxu]\{{\w+\}}|\\.|\[\^?\]?(?:[^\]\\]|\\.)*\]|\((?:\?[^:>)]*[:>])?|{_QUANTIFIER}|.", re.DOTALL
)


def depth_first(graph: Mapping[str, Iterable[str]], root: str) -> tuple[list[str], int]:
    """The names that `root` leads to, each after those it uses, and how deep the search went."""
    order, seen, path, deepest = [], {root}, [(root, iter(graph[root]))], 1
    while path:
        name = next((name for name in path[-1][1] if name in graph and name not in seen), None)
        if name is None:
            order.append(path.pop()[0])
        else:
            seen.add(name)
            path.append((name, iter(graph[name])))
            deepest = max(deepest, len(path))
    return order, deepest


def limit_chain(graph: Mapping[str, Iterable[str]]) -> list[str]:
    order, deepest = depth_first(graph, "start")
    if deepest > MAX_CHAIN:
        raise GrammarError(f"The grammar's rules lead from one to the next past the limit of {MAX_CHAIN:,}. Split it.")
    return order


def _definitions(lark: str) -> dict[str, list[str]]:
    definitions: dict[str, list[str]] = {}
    body: list[str] = []
    for token in _TOKEN.finditer(lark):
        if token["head"]:
            body = definitions[token["head"]] = []
        elif token["inline"]:
            body = []  # an embedded schema or grammar, which counts as possibly empty
        elif not token["skip"]:
            body.append(token[0])
    return definitions


def _shortest(tokens: list[str], lengths: Mapping[str, float] | None) -> float:
    """A lower bound on the length of a rule's text, or with no `lengths`, of a regex's."""
    groups: list[list[list[float]]] = [[[0]]]  # for each open group, its alternatives' parts
    negated = False
    for token in tokens:
        parts = groups[-1][-1]
        if token[0] == "(" or (token == "[" and lengths):
            groups.append([[0]])
        elif (token == ")" or (token == "]" and lengths)) and len(groups) > 1:
            length = min(map(sum, groups.pop()))
            groups[-1][-1].append(length if token == ")" else 0)
        elif token == "|":
            groups[-1].append([0])
        elif token in "?*":
            parts[-1] = 0
        elif token[0] == "{" and len(token) > 1:
            times = float(token[1:-1].partition(",")[0].strip() or 0)
            parts[-1] = parts[-1] and times and parts[-1] * times
        elif token in ("~", "&", "..") and lengths:
            negated = True
        elif token == "+":
            continue
        elif not lengths:
            parts.append(1)
        elif token[0] == "/":
            parts.append(_shortest(_REGEX_TOKEN.findall(token[1 : token.rindex("/")]), None))
        else:
            parts.append(lengths.get(token, token != '""'))
    return 0 if negated else min(map(sum, groups[0]))


def check_outline(lark: str) -> None:
    """Errors of syntax are left for llguidance to report."""
    definitions = _definitions(lark)
    if "start" not in definitions:
        return
    order = limit_chain(definitions)
    lengths = dict.fromkeys(order, math.inf)
    while True:
        before = dict(lengths)
        for name in order:
            lengths[name] = _shortest(definitions[name], lengths)
        if lengths == before:
            break
    if lengths["start"] == math.inf:
        raise GrammarError(f"The grammar is unsatisfiable: the rule {max(order, key=lengths.__getitem__)} never ends.")
    if any(MAX_SHORTEST < length < math.inf for length in lengths.values()):
        raise GrammarError(f"The grammar's repeats force text longer than the limit of {MAX_SHORTEST:,} characters.")
