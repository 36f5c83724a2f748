"""Decide which dialect reads a regular expression, and rid it of what llguidance lacks."""

import contextlib
import functools

from hf_ext.grammar import matchers, tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.limits import StepCounter, TooComplex
from hf_ext.grammar.notations.alphabet import Alphabet
from hf_ext.grammar.notations.automata import PeeksOutside, determinise
from hf_ext.grammar.notations.lengths import limit_forced_text
from hf_ext.grammar.regexes import characters
from hf_ext.grammar.regexes.backtracking import Unenforceable
from hf_ext.grammar.regexes.python import read_python
from hf_ext.grammar.regexes.rust import read_rust
from hf_ext.grammar.tree import Both, Choice, Concat, Look, Node, Not, Regex, Repeat, Terminal

_STARTS = (characters.TEXT_START, characters.LINE_START)
_ENDS = (characters.TEXT_END, characters.LINE_END, characters.LAST_LINE_END)


@functools.lru_cache(maxsize=256)
def read_pattern(pattern: str, options: tuple[str, ...] = ()) -> Node:
    """A `Regex` if llguidance takes the pattern under these `%llguidance` options, or else the pattern's tree."""
    as_rust = None
    with contextlib.suppress(ValueError):
        as_rust = read_rust(pattern)
    if as_rust is not None:
        limit_forced_text(as_rust)
    try:
        matchers.check(Compiled({"start": Terminal(Regex(pattern))}, options=options))
    except (GrammarError, UnicodeEncodeError):
        pass
    else:  # llguidance takes anchors only at the two ends, where they always hold
        return Regex(pattern, as_rust and tree.rebuild(as_rust, lambda n: tree.EMPTY if isinstance(n, Look) else n))
    try:
        return read_python(pattern)
    except Unenforceable as error:
        raise GrammarError(f"The pattern {pattern[:80]!r} has {error}.") from None
    except ValueError as error:
        if as_rust is not None and any(isinstance(node, Look) for node in tree.walk(as_rust)):
            return as_rust
        raise GrammarError(
            f"The regex {pattern[:80]!r} does not compile, in the syntax of Rust or of Python: {error}."
        ) from None


def whole_text(expression: Node, pattern: str) -> Node:
    """The texts that match from start to end, without look-around."""
    expression = _unanchored(_unanchored(expression, _STARTS, 0), _ENDS, -1)
    limit_forced_text(expression)
    if not any(isinstance(node, Look) for node in tree.walk(expression)):
        return expression
    return _through_automaton(expression, f"The pattern {pattern[:80]!r}", as_terminal=False)


def as_terminal(expression: Node, label: str) -> Node:
    """The texts that `re.match` can return for this terminal, without look-around or lazy repeats."""
    nodes = tree.walk(plain := tree.expanded(expression))
    if any(isinstance(node, Look) or (isinstance(node, Repeat) and node.lazy) for node in nodes):
        return _through_automaton(plain, f"The terminal {label}", as_terminal=True)
    if any(isinstance(node, Both | Not) for node in nodes):
        with contextlib.suppress(GrammarError):  # the check of the whole grammar words that better
            if matchers.matches_nothing(expression):
                return tree.chars([])
    return expression


def _unanchored(node: Node, anchors: tuple[Look, ...], end: int) -> Node:
    if isinstance(node, Choice):
        return tree.choice([_unanchored(part, anchors, end) for part in node.parts])
    if isinstance(node, Concat):
        parts = list(node.parts)
        parts[end] = _unanchored(parts[end], anchors, end)
        return tree.concat(parts)
    return tree.EMPTY if node in anchors else node


def _through_automaton(expression: Node, subject: str, as_terminal: bool) -> Node:
    alphabet, counter = Alphabet([expression]), StepCounter()
    try:
        automaton = determinise(expression, alphabet, counter, as_terminal=as_terminal)
        return automaton.expression(automaton.accepting, alphabet, counter)
    except TooComplex:
        raise GrammarError(
            f"{subject} is too complex to enforce with its look-around, anchors or lazy repeats. "
            "Write it without those, or lower its counts."
        ) from None
    except PeeksOutside:
        where = "text outside the terminal" if as_terminal else "text past the end of a look-behind"
        raise GrammarError(
            f"{subject} has a look-around, an anchor or a \\b that depends on {where}. Leave that out."
        ) from None
