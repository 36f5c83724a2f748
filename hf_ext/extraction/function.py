"""`extract()`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.extraction.extractor import Extractor
from hf_ext.extraction.results import Extractions

_WORTH_A_BAR = 5000  # characters


def extract(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: str | Iterable[str],
    schema: object,
    *,
    instructions: str | None = None,
    examples: Iterable[tuple[str, object]] = (),
    progress: bool | None = None,
    **options: Any,
) -> Extractions:
    """Read a record from each document, with where each quote stands and how sure each value is.

    The result is a list of `Extraction`s, which also has `to_pandas()` and `evaluate(answers)`. A value that a document
    lacks is `None` or an empty list, where the schema allows that. A document that fails is an invalid `Extraction`.

    Args:
        documents: A string of any length, or an iterable of them, such as a pandas or datasets column.
        schema: A type or a JSON schema. Describe each field, and use `Quote` and `Quoted` for what stands in the text.
        instructions: Added to the prompt.
        examples: Pairs of a text and its answer, which is an instance of the schema or a dict.
        progress: Whether to show a progress bar. By default there is one for more than a few short documents.
        **options: Those of `generate()`, such as `batch_size` and `chat_template_kwargs`. With one that shapes
            decoding, such as `temperature` or `thinking_budget`, the model writes the quotes too, token by token.

    Example:
        >>> from pydantic import BaseModel, Field
        >>> from hf_ext import Quote, Quoted, extract
        >>> class Order(BaseModel):
        ...     customer: Quote = Field(description="A person's name")
        ...     quantity: Quoted[int]
        >>> [result] = extract(model, tokenizer, "Ana Lima ordered 250 lamps.", Order)
        >>> result.parsed.quantity, result.quotes["/quantity"]
        (250, (17, 20))
    """
    texts, index = _listed(documents)
    extractor = Extractor(model, tokenizer, schema, instructions, examples, **options)
    if progress is None:
        progress = len(texts) > extractor.batch_size or sum(len(t) for t in texts if isinstance(t, str)) > _WORTH_A_BAR
    done = {}
    with tqdm(total=len(texts), desc="Extracting", unit="document", disable=not progress) as bar:
        for position, extraction in extractor.run(texts, bar.refresh):
            done[position] = extraction
            bar.update()
    return Extractions((done[position] for position in range(len(texts))), extractor.schema.schema, index)


def _listed(documents: object) -> tuple[list[object], Any]:
    """The documents, and their pandas index if they have one."""
    if isinstance(documents, str):
        return [documents], None
    if isinstance(documents, Mapping) or any(hasattr(type(documents), name) for name in ("columns", "column_names")):
        raise TypeError('documents is a whole table. Pass its column of texts, such as table["text"].')
    if isinstance(documents, bytes) or not isinstance(documents, Iterable) or hasattr(documents, "read"):
        raise TypeError(
            f"documents must be a string or an iterable of them, got {type(documents).__name__}. Read files first."
        )
    texts = documents.to_pylist() if hasattr(documents, "to_pylist") else list(documents)
    return texts, documents.index if hasattr(documents, "iloc") else None  # type: ignore[attr-defined]
