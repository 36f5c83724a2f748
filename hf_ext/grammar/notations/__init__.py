"""Compile GBNF, Lark and regular expressions, each with its own meaning.

`gbnf`, `lark` with `linking`, and `patterns` make the rules. `lengths` drops those that derive nothing, and `regular`
gives the lexer as much of the rest as it can take. `greed` and `lexer` then see to it that llguidance's lexer, which
never goes back, still finds every text. They work on the `automata` of the `terminals`. `translate` puts the steps in
order.
"""

from hf_ext.grammar.notations.translate import from_gbnf, from_lark, from_regex

__all__ = ["from_gbnf", "from_lark", "from_regex"]
