"""What `extract()` returns."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from hf_ext.display import SHOWN, card, cards, highlighted
from hf_ext.extraction.answers import read_answer, unpacked
from hf_ext.extraction.evaluation import Prediction, Report, evaluate
from hf_ext.extraction.fields import Division
from hf_ext.extras import import_extra
from hf_ext.grammar.schema import compile_schema
from hf_ext.grammar.schema.spans import pointer_of

if TYPE_CHECKING:
    import pandas

_OWN_COLUMN = re.compile(r"(result\.)?(valid|error|confidence\..*)")


@dataclass(frozen=True)
class Extraction:
    """One document's record.

    Attributes:
        parsed: An instance of the schema's type, or JSON data. `None` unless it is valid.
        valid: Whether the document could be read, and its record fits the schema with no value overruled.
        error: Why it is not valid.
        quotes: Where each quoted value stands in the document, as `(start, end)` in characters, by JSON pointer.
        confidence: For each value, by JSON pointer, an estimate of the chance that it is right. `None` and an empty
            list have one too.
        overruled: The JSON pointers of the values that a bound of the schema does not allow.

    Example:
        >>> from hf_ext import Quoted, extract
        >>> [result] = extract(model, tokenizer, "Total: RM 1,234.50", Quoted[float])
        >>> result.parsed, result.quotes
        (1234.5, {'': (10, 18)})
    """

    parsed: Any = None
    valid: bool = False
    error: str = ""
    quotes: dict[str, tuple[int, int]] = field(default_factory=dict, repr=False)
    confidence: dict[str, float] = field(default_factory=dict, repr=False)
    overruled: list[str] = field(default_factory=list, repr=False)
    _document: str = field(default="", repr=False, compare=False, kw_only=True)

    def _repr_html_(self) -> str:
        notes = ["valid" if self.valid else f"not valid: {self.error}"]
        if self.confidence:
            pointer = min(self.confidence, key=self.confidence.__getitem__)
            notes.append(f"least sure of {pointer or 'the value'}: {self.confidence[pointer]:.0%}")
        content = (
            json.dumps(unpacked(self.parsed), ensure_ascii=False, default=str, skipkeys=True) if self.valid else ""
        )
        return card("", content, (), notes, highlighted(self._document, self.quotes) if self._document else "")


def cells_of(
    data: Any, confidence: Mapping[str, float], columns: Iterable[tuple[str, ...]]
) -> Iterator[tuple[Any, float | None]]:
    """Each column's value, and the lowest confidence in it."""
    for keys in columns:
        value, pointer = data, pointer_of(keys) + "/"
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        related = (
            c for own, c in confidence.items() if (own + "/").startswith(pointer) or pointer.startswith(own + "/")
        )
        yield value, min(related, default=None)


def column_name(keys: tuple[str, ...]) -> str:
    return ".".join(keys) or "value"


class Extractions(list[Extraction]):
    """A list with an `Extraction` for each document. A slice of it has its methods too."""

    def __init__(self, extractions: Iterable[Extraction], schema: Any, index: Any = None) -> None:
        super().__init__(extractions)
        self._schema, self._index = schema, index

    @overload
    def __getitem__(self, which: SupportsIndex) -> Extraction: ...
    @overload
    def __getitem__(self, which: slice) -> "Extractions": ...
    def __getitem__(self, which: SupportsIndex | slice) -> "Extraction | Extractions":
        if not isinstance(which, slice):
            return super().__getitem__(which)
        return Extractions(
            super().__getitem__(which), self._schema, None if self._index is None else self._index[which]
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each document: its fields, `valid`, `error`, and each field's confidence.

        A list's confidence is that of its least sure item. If the documents were a pandas column, its index is kept.
        """
        columns = self._division().columns()
        names = list(map(column_name, columns))
        own = ["valid", "error", *(f"confidence.{name}" for name in names)]
        rows = []
        for extraction in self:
            values, confidences = zip(
                *cells_of(unpacked(extraction.parsed), extraction.confidence, columns), strict=True
            )
            rows.append([*values, extraction.valid, extraction.error, *confidences])
        header = [*names, *(f"result.{name}" if name in names else name for name in own)]
        pandas = import_extra("pandas", "pandas", "to_pandas()")
        frame = pandas.DataFrame(rows, columns=header, index=self._index)
        for place, name in enumerate(names):  # one missing value would turn integers into floats
            if {type(row[place]) for row in rows} == {int, type(None)}:
                frame[name] = pandas.array([row[place] for row in rows])
        return frame

    def evaluate(self, answers: Iterable[object], max_error: float = 0.05) -> Report:
        """Score these results, and find the confidence above which at most `max_error` of the values are wrong.

        `answers` has an instance of the schema or a dict for each document, or is a DataFrame with a column for each
        field. The documents should be a random sample of yours, and none should have served as an example.
        """
        listed = self._in_order(answers)
        if isinstance(answers, Mapping | str) or len(listed) != len(self):
            raise ValueError(
                f"There are {len(self)} results, and answers must be a list of as many. "
                "To score only some, slice the results: results[:50].evaluate(answers)."
            )
        division, read = self._division(), []
        for position, answer in enumerate(listed):
            try:
                read.append(read_answer(answer, division))
            except (TypeError, ValueError) as error:
                raise type(error)(f"Answer {position}: {error}") from None
        found = [Prediction(read_answer(e.parsed, division), e.confidence) if e.valid else None for e in self]
        return evaluate(found, read, max_error)

    def _in_order(self, answers: Any) -> list[object]:
        """pandas' rows go by their index, if it has the same labels as the documents'."""
        if hasattr(answers, "iloc") and self._index is not None and answers.index.is_unique:
            answers = answers.loc[self._index] if set(answers.index) == set(self._index) else answers
        if not hasattr(answers, "columns"):
            return list(answers)
        fields = list(map(column_name, self._division().columns()))
        ours = [name for name in answers.columns if name not in fields and _OWN_COLUMN.fullmatch(str(name))]
        return (
            answers["value"].tolist()
            if self._division().columns() == [()]
            else answers.drop(columns=ours).to_dict("records")
        )

    def _division(self) -> Division:
        return Division(compile_schema(self._schema, strict=False))

    def _repr_html_(self) -> str | None:
        return cards((extraction._repr_html_() for extraction in self[:SHOWN]), len(self)) or None
