"""The steps from each notation's text to a `Compiled` grammar."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace

from hf_ext.grammar import tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.derivations import rebuild_rules
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.limits import TooComplex, limit_chain
from hf_ext.grammar.notations import greed, patterns, regular
from hf_ext.grammar.notations.alphabet import bits
from hf_ext.grammar.notations.automata import union
from hf_ext.grammar.notations.gbnf import read_gbnf
from hf_ext.grammar.notations.lark import Document, read_lark
from hf_ext.grammar.notations.lengths import limit_empty_repeats, productive
from hf_ext.grammar.notations.lexer import Lexer, settled
from hf_ext.grammar.notations.linking import Linked
from hf_ext.grammar.notations.neighbours import Neighbours
from hf_ext.grammar.notations.recursion import without_tail_recursion
from hf_ext.grammar.notations.terminals import Terminals
from hf_ext.grammar.tree import Controlled, Name, Native, Node, Regex, Rules, Terminal, Token

_MAX_CUT_STARTS = 12
_MAX_CUT_STRETCHES = 48


@contextlib.contextmanager
def _limited_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise GrammarError("The grammar's groups are nested too deeply. Give the inner ones names.") from None


@_limited_nesting()
def from_regex(pattern: str) -> Compiled:
    expression = patterns.read_pattern(pattern) if pattern else tree.EMPTY
    if isinstance(expression, Regex):
        return Compiled({"start": Terminal(expression)})
    return Compiled(productive({"start": Terminal(patterns.whole_text(expression, pattern))}))


@_limited_nesting()
def from_gbnf(text: str) -> Compiled:
    rules = read_gbnf(text)
    limit_chain({name: tree.names_in(body) for name, body in rules.items()})
    rules = without_tail_recursion(productive(rules))
    _refuse_wildcards_beside_text(regular.with_largest_terminals(rules))
    try:
        return _without_greed(rules)
    except TooComplex:
        _warn_of_single_characters()
        return _compiled(regular.with_single_characters(rules))


@_limited_nesting()
def from_lark(text: str) -> Compiled:
    return _from_document(read_lark(text))


def _from_document(document: Document) -> Compiled:
    grammar = Linked(document, _from_document)
    rules = without_tail_recursion(productive(grammar.rules))
    try:
        compiled = _with_greed(rules, grammar)
    except TooComplex:
        warnings.warn(
            "This Lark grammar is too large to check for terminals that overlap. Where two may come next, the one "
            "that runs on longer always wins, so some texts that Lark accepts may be out of reach.",
            stacklevel=5,
        )
        rules = greed.with_gaps(rules, grammar.ignored, grammar.ignore_once, None)
        compiled = _compiled(rebuild_rules(rules, greed.filled))
    return replace(compiled, options=grammar.options)


def _compiled(rules: Rules, outlines: Rules | None = None) -> Compiled:
    limit_empty_repeats(rules)
    return Compiled(rules, outlines or {}, is_free_form=True)


def _leaves(rules: Rules) -> list[Node]:
    return [
        node
        for node in tree.walk(rules["start"], parts=tree.through(rules))
        if isinstance(node, Terminal | Controlled | Native)
    ]


def _is_one_terminal(rules: Rules) -> bool:
    return all(isinstance(node, Name | Terminal) for node in tree.walk(rules["start"], parts=tree.through(rules)))


def _from_lexer(lexer: Lexer) -> Compiled:
    compiled = _compiled(*lexer.rules())
    if lexer.ends_at_every_letter:
        _warn_of_single_characters()
    return compiled


def _warn_of_single_characters() -> None:
    warnings.warn(
        "This grammar's free text has to be parsed one character at a time, so masks are slow. If the same text can "
        "also be split in many ways, they get slower as it grows, until the engine gives up. Where rules recurse, end "
        'free text with a character that it cannot contain, as in [^;]+ ";".',
        stacklevel=2,
    )


def _without_greed(rules: Rules) -> Compiled:
    fused = regular.with_largest_terminals(rules)
    if _is_one_terminal(fused):
        return _compiled(fused)
    lexer = settled(fused, Terminals(_leaves(fused)))
    if lexer.ends_at_every_letter:
        with contextlib.suppress(TooComplex):
            fused = regular.with_largest_terminals(rules, across_rules=True)
            terminals = Terminals(_leaves(fused))
            other = settled(fused, terminals, _is_no_faster)
            if not _is_no_faster(other):
                return _compiled(*other.rules())
    return _from_lexer(lexer)


def _is_no_faster(lexer: Lexer) -> bool:
    """Whether larger terminals are cut so often that masks would gain nothing on single characters."""
    return lexer.cut_starts > _MAX_CUT_STRETCHES or lexer.ends_at_every_letter


def _affordable_lexer(rules: Rules, ignored: tuple[Terminal, ...], terminals: Terminals) -> Lexer:
    """To read `notx` as `not x` too, a name is cut after each keyword. With many such cuts, masks would crawl.

    So where an ignored space can part two terminals that could be read as one, it may be asked for: always before a
    comment, then between words, and if that is not enough, everywhere.
    """
    words, first = terminals.word_characters, terminals.next_characters
    spaces = union(first(each) for each in ignored if not union(terminals.automata[each].next_characters) & words)
    if spaces:
        terminals.spaced_before = union(map(first, ignored)) & ~spaces
        for terminals.spaced_words in (0, words):
            with contextlib.suppress(TooComplex):
                return settled(rules, terminals, lambda lexer: lexer.cut_starts > _MAX_CUT_STARTS)
        terminals.spaced_before = terminals.alphabet.everything & ~spaces
    return settled(rules, terminals)


def _with_greed(rules: Rules, grammar: Linked) -> Compiled:
    if _is_one_terminal(rules) and not grammar.ignored:
        return _compiled(rules)
    leaves = _leaves(rules)
    terminals = Terminals([*leaves, *grammar.ignored])
    if not all(each in terminals.automata for each in grammar.ignored):
        raise TooComplex
    swallows = list(greed.swallows(rules, grammar.ignored, terminals))
    for terminal, closer, states in swallows:
        for state in states:
            terminals.give_way(terminal, state, terminals.next_characters(closer))
    rules = greed.with_gaps(rules, grammar.ignored, grammar.ignore_once, terminals)
    lexer = _affordable_lexer(rules, grammar.ignored, terminals)
    if lexer.cuts_beside_native:
        for swallow in swallows:
            greed.refuse_if_endless(swallow, terminals)
        return _compiled(rebuild_rules(rules, greed.filled))
    if (
        (lexer.cut_starts or lexer.ends_at_every_letter)
        and not lexer.waived
        and not grammar.ignored
        and all(leaf in terminals.automata for leaf in leaves)
    ):
        # Greed changes nothing here, so terminals can be joined, which often leaves none to cut.
        with contextlib.suppress(TooComplex):
            return _without_greed(rules)
    return _from_lexer(lexer)


def _refuse_wildcards_beside_text(rules: Rules) -> None:
    """Where a token fits both a wildcard and text, llguidance follows only the wildcard."""
    neighbours = Neighbours(rules)
    wildcards = [leaf for leaf in neighbours.leaves if isinstance(leaf, Token) and leaf.is_wildcard]
    for before in (None, *neighbours.leaves) if wildcards else ():
        row = [neighbours.leaves[i] for i in bits(neighbours.first if before is None else neighbours.follow[before])]
        wildcard = next((leaf for leaf in wildcards if leaf in row), None)
        if wildcard and (
            any(isinstance(leaf, Terminal) for leaf in row) or (isinstance(before, Terminal) and _can_run_on(before))
        ):
            raise GrammarError(
                f"The grammar allows both {wildcard.reference} and text in one place, and only one of them can be "
                "followed. Put a token between them, as in (!</think>)* </think>, or use characters, as in [^<]*."
            )


def _can_run_on(terminal: Terminal) -> bool:
    """Whether one of its texts may be the beginning of another."""
    try:
        automaton = Terminals([terminal]).automata[terminal]
    except TooComplex:
        return True
    return any(automaton.edges[state] for state in automaton.accepting)
