"""What the output must look like, independent of any tokenizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Self

from hf_ext.grammar import matchers, notations, tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema import CompiledSchema, compile_schema
from hf_ext.grammar.schema.quoting import check_source
from hf_ext.grammar.tree import Terminal, Text
from hf_ext.grammar.wrappers import is_plain_text, unwrap_schema


class Grammar:
    """An immutable constraint on the output. Build one with `json`, `regex`, `choice`, `lark` or `gbnf`.

    Each raises `GrammarError` at once if the grammar is bad.

    Example:
        >>> from hf_ext import Grammar, generate
        >>> [completion] = generate(model, tokenizer, "The year is ", grammar=Grammar.regex("[0-9]{4}"))
        >>> completion.content.isdigit()
        True
    """

    def __init__(self, recipe: "partial[Grammar]", compiled: Compiled, schema: CompiledSchema | None = None) -> None:
        self._recipe, self._compiled, self._schema = recipe, compiled, schema
        if schema is None:
            matchers.check(compiled)
            matchers.rehearse(compiled)

    @classmethod
    def json(
        cls,
        schema_or_type: object = None,
        *,
        whitespace: str = "fixed",
        key_order: str = "declared",
        strict: bool = True,
        source: str | None = None,
    ) -> "Grammar":
        """JSON that fits a schema or a Python type. With neither, any JSON value.

        `whitespace="fixed"` is `json.dumps`'s spacing, and `"flexible"` allows bounded runs. With
        `key_order="any"`, an object's keys need not keep their declared order. A keyword that no
        grammar can enforce raises `GrammarError`; `strict=False` lists it in `unenforced` instead. Either way,
        finished output is validated against the whole schema. `source` is the text that `Quote` fields are spans of,
        in place of the last user message or the raw prompt.
        """
        given = unwrap_schema(schema_or_type)
        schema = compile_schema(given, whitespace=whitespace, key_order=key_order, strict=strict)
        kept = schema.schema if isinstance(given, Mapping) else given  # the caller may yet change a dict
        recipe = partial(cls.json, kept, whitespace=whitespace, key_order=key_order, strict=strict)
        grammar = cls(recipe, schema.grammar, schema)
        if source is not None and not schema.quotes:
            raise GrammarError('source= is the text to quote, but the schema has no Quote or "x-quote": true.')
        return grammar if source is None else quoting(grammar, source)

    @classmethod
    def regex(cls, pattern: str) -> "Grammar":
        """Text that matches `pattern` from start to end, as Rust's regex crate reads it, or else Python's `re`."""
        return cls(partial(cls.regex, pattern), notations.from_regex(_text("pattern", pattern)))

    @classmethod
    def choice(cls, options: Iterable[str]) -> "Grammar":
        """Exactly one of `options`."""
        if isinstance(options, str):
            raise TypeError("Grammar.choice takes a list of strings, not one string.")
        texts = [_text("Each option", option) for option in options]
        if not texts:
            raise GrammarError("Grammar.choice needs at least one option.")
        return cls(partial(cls.choice, texts), Compiled({"start": Terminal(tree.choice(map(Text, texts)))}))

    @classmethod
    def lark(cls, text: str) -> "Grammar":
        """A context-free grammar in Lark, with llguidance's additions, beginning at the rule `start`."""
        return cls(partial(cls.lark, text), notations.from_lark(_text("text", text)))

    @classmethod
    def gbnf(cls, text: str) -> "Grammar":
        """A grammar in llama.cpp's GBNF, beginning at the rule `root`."""
        return cls(partial(cls.gbnf, text), notations.from_gbnf(_text("text", text)))

    @property
    def unenforced(self) -> list[str]:
        """JSON pointers to the keywords that output may break, such as `#/properties/code/pattern`."""
        return list(self._schema.unenforced) if self._schema else []

    def __repr__(self) -> str:
        return f"<Grammar.{self._recipe.func.__name__}>"

    def __reduce__(self) -> tuple["partial[Grammar]", tuple[()]]:
        """Another process builds it anew, since the nodes of a tree compare by identity."""
        return self._recipe, ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {type(value).__name__}.")
    if len(value) > matchers.MAX_SOURCE:
        raise GrammarError(f"{name} is too long: the limit is {matchers.MAX_SOURCE:,} characters.")
    return value


def as_grammar(value: object) -> Grammar | None:
    """Read a `grammar=` argument for one prompt: a schema or a type means `Grammar.json` of it."""
    if isinstance(value, str):
        raise TypeError(
            "A string is not a grammar. Say what it is: Grammar.regex(...), Grammar.lark(...), "
            "Grammar.gbnf(...) or Grammar.json(json.loads(...))."
        )
    if is_plain_text(value):
        return None
    return value if value is None or isinstance(value, Grammar) else Grammar.json(value)


def needs_source(grammar: Grammar | None) -> bool:
    """Whether it has quotes, and has not been told what they quote."""
    return grammar is not None and bool(grammar._schema and grammar._schema.quotes) and not quoted_text(grammar)


def quoting(grammar: Grammar, source: str) -> Grammar:
    """A JSON grammar whose quotes are spans of `source`. The costly part is left until it is enforced."""
    assert grammar._schema is not None
    compiled = grammar._schema.grammar_for(check_source(source))
    return Grammar(partial(grammar._recipe, source=source), compiled, grammar._schema)


def quoted_text(grammar: Grammar) -> str | None:
    return grammar._compiled.source


def compiled_of(grammar: Grammar) -> Compiled:
    """With quotes it is a copy, so that the long Lark text of each prompt is kept only while it is in use."""
    return grammar._compiled if quoted_text(grammar) is None else replace(grammar._compiled)


def schema_of(grammar: Grammar) -> CompiledSchema | None:
    """What validates and parses the answers of a JSON grammar."""
    return grammar._schema


def read_grammars(grammar: object) -> tuple[list[Grammar | None], bool]:
    """Return the grammars of a `grammar=` argument, and whether there is one for each prompt."""
    if isinstance(grammar, list | tuple):
        return [as_grammar(item) for item in grammar], True
    return [as_grammar(grammar)], False
