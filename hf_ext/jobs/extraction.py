"""`hf-ext extract`'s work on rows."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from hf_ext.extraction.extractor import Extractor
from hf_ext.extraction.results import Extraction
from hf_ext.jobs.chats import RowPrompt
from hf_ext.jobs.records import Record
from hf_ext.jobs.rows import InputRow
from hf_ext.tokens.chats import TokenizerOrProcessor


class Extracting:
    """A `Method` whose items are rows with a document. The extractor fits its batches to the memory by itself."""

    memory_advice = "Use fewer or shorter examples."

    def __init__(
        self, model: PreTrainedModel, tokenizer: TokenizerOrProcessor, probe: RowPrompt, /, **arguments: Any
    ) -> None:
        self._extractor = Extractor(model, tokenizer, **arguments)
        self.batch_size = self._extractor.batch_size

    def probe(self) -> None:
        self._extractor.probe()

    def read(self, rows: list[InputRow]) -> list[InputRow | str]:
        return list(rows)

    def run(self, items: list[InputRow], batch_size: int) -> Iterator[tuple[int, Record]]:
        for place, extraction in self._extractor.run([row.prompt for row in items]):
            yield place, record_of(extraction)

    def failure(self, error: str) -> Record:
        return record_of(Extraction(error=error))

    def free_memory(self) -> None:
        """Only the prompt's prefix is kept between runs."""


def record_of(extraction: Extraction) -> Record:
    names = ("parsed", "confidence", "quotes", "overruled", "valid", "error")
    return {name: getattr(extraction, name) for name in names}
