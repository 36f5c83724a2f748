"""The one form that every kind of grammar is compiled to, and that everything else reads."""

import functools
from dataclasses import dataclass, field
from typing import Self

from hf_ext.grammar.lark_writer import write_lark
from hf_ext.grammar.places import CallSyntax, Places
from hf_ext.grammar.tree import Rules


@dataclass(frozen=True, eq=False)
class Compiled:
    """Rules over terminals, and what the rest of the library must know beyond their language. It needs no tokenizer.

    Two are equal if they are enforced alike, so that equal grammars share what is built for a tokenizer.

    Attributes:
        outlines: Plainer definitions that `closing` reads in place of the rules of the same names, or besides them.
        tracked: Where keys or items could repeat, which is left to `tracking`. None if they cannot.
        source: The text that fills each `Slot`, such as a quote's. With None, a slot takes any text.
        options: The JSON of Lark's `%llguidance` lines.
        is_free_form: Whether it is GBNF or Lark, where no brackets need show the way to the end.
    """

    rules: Rules
    outlines: Rules = field(default_factory=dict)
    tracked: Places | CallSyntax | None = None
    source: str | None = None
    options: tuple[str, ...] = ()
    is_free_form: bool = False

    @property
    def lark(self) -> str:
        """The grammar as llguidance reads it. The tokens that it names are placeholders, for want of their ids."""
        return self._written[0]

    @property
    def tokens(self) -> tuple[str, ...]:
        """The references of its `Token` nodes."""
        return self._written[1]

    @functools.cached_property
    def _written(self) -> tuple[str, tuple[str, ...]]:
        placeholders: dict[str, str] = {}
        lark = write_lark(self, lambda token: placeholders.setdefault(token, f"<token:{token.encode().hex()}>"))
        return lark, tuple(placeholders)

    def _key(self) -> tuple[object, ...]:
        return self.lark, self.tracked, self.source, self.is_free_form

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.lark)

    def __deepcopy__(self, memo: object) -> Self:
        return self
