"""How short the texts of rules can be. A rule without any is dropped or refused, and so is too long a one."""

import math
from collections.abc import Callable

from hf_ext.grammar import tree
from hf_ext.grammar.derivations import reachable, rebuild_rules, shortest
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.tree import Condition, Controlled, Ignored, Native, Node, Repeat, Rules, Terminal

MAX_SHORTEST = 1_000_000  # llguidance spells out forced text all at once
_MAX_EMPTY_REPEATS = 2000


def limit_forced_text(expression: Node) -> float:
    """The length of a regular expression's shortest text. Raises if any part of it forces too long a one."""
    widths = tree.widths(expression)
    _limit([least for least, _ in widths.values()])
    return widths[expression][0]


def _limit(lengths: list[float]) -> None:
    if any(MAX_SHORTEST < length < math.inf for length in lengths):
        raise GrammarError(f"The grammar's repeats force text longer than the limit of {MAX_SHORTEST:,} characters.")


def _leaf_length(leaf: Node) -> float:
    if isinstance(leaf, Ignored | Condition):
        return 0
    if isinstance(leaf, Controlled):
        return max(1, limit_forced_text(leaf.body))
    return 1 if isinstance(leaf, Native) else limit_forced_text(leaf.body if isinstance(leaf, Terminal) else leaf)


def least_lengths(rules: Rules, leaf_length: Callable[[Node], float] = _leaf_length) -> dict[Node, float]:
    return shortest([rules["start"]], tree.through(rules), leaf_length)


def limit_empty_repeats(rules: Rules) -> None:
    """The parser goes through every count of a repeat that may be empty, at each step."""
    repeats = [node for node in tree.walk(rules["start"], parts=tree.through(rules)) if isinstance(node, Repeat)]
    large = [node for node in repeats if max(node.least, node.most or 0) > _MAX_EMPTY_REPEATS]
    lengths = least_lengths(rules) if large else {}
    for node in large:
        if not lengths[node.body]:
            raise GrammarError(
                f"The grammar repeats something that can be empty up to {node.most or node.least:,} times, and the "
                f"limit for that is {_MAX_EMPTY_REPEATS:,}. Use * instead, or let it match at least one character."
            )


def productive(rules: Rules) -> Rules:
    """The rules without the branches in which an output would be stuck. A rule that never ends is an error."""
    rules = reachable(rules)
    if math.inf not in (lengths := least_lengths(rules)).values():
        _limit(list(lengths.values()))
        return rules
    ending = least_lengths(rules, lambda leaf: 0)
    for name, body in rules.items():
        if ending[body] == math.inf and tree.names_in(body):
            raise GrammarError(
                f"The rule {name.strip()} never ends: each of its alternatives leads back to it, or to another such "
                "rule. Give it an alternative that does not."
            )
    if lengths[rules["start"]] == math.inf:
        raise GrammarError("The grammar is unsatisfiable: no text matches it.")
    pruned = reachable(rebuild_rules(rules, lambda node: tree.NOTHING if lengths.get(node) == math.inf else node))
    _limit(list(least_lengths(pruned).values()))
    return pruned
