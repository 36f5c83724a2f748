"""From a schema or a type to a checked grammar, through a bounded cache."""

import functools
import json
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pydantic

from hf_ext.grammar import matchers
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema import python_types, subschemas, validation
from hf_ext.grammar.schema.builder import PUNCTUATION
from hf_ext.grammar.schema.quoting import QuoteTerminal, no_span_error, unquotable
from hf_ext.grammar.schema.slips import read_as_meant
from hf_ext.grammar.schema.translate import translate
from hf_ext.grammar.style import Style
from hf_ext.wording import Term, Wording

MAX_DEPTH = 128
MAX_SIZE = 8_000_000  # characters, with 8 for each value besides its text
CACHE_SIZE = 128


@dataclass(frozen=True)
class CompiledSchema:
    """Shared through the cache: do not change its dicts."""

    grammar: Compiled  # known to compile
    schema: Any  # the JSON schema that `grammar` enforces: a copy of the user's, or the one made for a type
    unenforced: tuple[str, ...]
    root: subschemas.Schema
    style: Style
    quotes: tuple[QuoteTerminal, ...]  # `grammar` takes any text for these, until it has a source
    _adapter: pydantic.TypeAdapter[Any] | None = None

    def parse(self, text: str) -> Any:
        """The value of JSON text, or the instance for a type. Raises `ValueError` with the reason if it is invalid."""
        value = validation.parse(self.root, text)
        return value if self._adapter is None else python_types.instantiate(self._adapter, text)

    def grammar_for(self, source: str) -> Compiled:
        """The grammar whose quotes are spans of `source`, without those that no span fits."""
        impossible = unquotable(self.quotes, source)
        try:
            grammar = _retranslate(self.root, self.style, impossible).grammar if impossible else self.grammar
        except GrammarError:
            raise no_span_error(impossible, source) from None
        return replace(grammar, source=source)


_retranslate = functools.lru_cache(maxsize=CACHE_SIZE)(translate)


def compile_schema(
    schema_or_type: object, *, whitespace: str = "fixed", key_order: str = "declared", strict: bool = True
) -> CompiledSchema:
    if not isinstance(whitespace, str) or whitespace not in PUNCTUATION:
        raise ValueError(f'whitespace must be "fixed" or "flexible", got {whitespace!r}.')
    if key_order not in ("declared", "any"):
        raise ValueError(f'key_order must be "declared" or "any", got {key_order!r}.')
    style = Style(whitespace, any_order=key_order == "any")
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, got {strict!r}.")
    if schema_or_type is None or isinstance(schema_or_type, Mapping | bool):
        written = json.loads(_as_text({} if schema_or_type is None else schema_or_type))
        return _from_text(json.dumps(read_as_meant(written)), style, strict)
    if not (callable(schema_or_type) or typing.get_origin(schema_or_type) or hasattr(schema_or_type, "__value__")):
        hint = " Read JSON text with json.loads first." if isinstance(schema_or_type, str | bytes) else ""
        raise TypeError(
            f"Expected a schema (a dict) or a type, got an instance of {type(schema_or_type).__name__}.{hint}"
        )
    return _from_type(_Identity(schema_or_type), style, strict)


class _Identity:
    """A cache key for any type. `Annotated` may be unhashable, and `int | float` equals `float | int`."""

    def __init__(self, python_type: object) -> None:
        self.type, self._text = python_type, repr(python_type)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and (self._text, self.type) == (other._text, other.type)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _from_type(key: _Identity, style: Style, strict: bool) -> CompiledSchema:
    schema, adapter = python_types.describe(key.type)
    return replace(_from_text(_as_text(schema), style, strict), _adapter=adapter)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _from_text(text: str, style: Style, strict: bool) -> CompiledSchema:
    schema = json.loads(text)
    try:
        root = subschemas.read(schema)
        grammar, unenforced, quotes = translate(root, style)
    except RecursionError:
        raise GrammarError("The schema nests its combinations or its patterns too deeply. Flatten it.") from None
    except GrammarError:
        raise
    except ValueError as error:  # a malformed URI, or a pattern that takes too long on an enum's value
        raise GrammarError(f"The schema is unusable: {error}") from error
    reasons = dict(unenforced)
    if strict and reasons:
        listed = "; ".join(f"{where[:300]}, because {reason}" for where, reason in list(reasons.items())[:10])
        raise GrammarError(
            Wording(
                f"The grammar cannot enforce {listed}. Change the schema, or use ",
                Term("Grammar.json(..., strict=False)", "--no-strict"),
                ": it skips what it cannot enforce, and the output is still validated against the whole schema.",
            )
        )
    # Checking costs more than everything above. Patterns have had theirs, so only size, llguidance's own
    # multiples and a surrogate without its pair can still fail.
    if len(lark := grammar.lark) > matchers.SURELY_SMALL or "%json" in lark or "\\ud" in lark:
        matchers.check(grammar)
    return CompiledSchema(grammar, schema, tuple(sorted(reasons)), root, style, quotes)


def _as_text(schema: Any) -> str:
    """Measured before it is serialised: a small Python object can contain itself, or one part many times."""
    size, level = 0, [schema]
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple | Mapping):
                size += 8 * len(value)
                inner += value if isinstance(value, list | tuple) else [*value, *value.values()]
            if size > MAX_SIZE:
                raise GrammarError(f"The schema is too large: the limit is about {MAX_SIZE:,} characters. Split it.")
        if not (level := inner):
            break
    else:
        raise GrammarError(f"The schema is nested past the limit of {MAX_DEPTH} levels. Use $defs and $ref.")
    try:
        return json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The schema is not JSON: {error}") from None


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.80}.")
    return dict(value)
