"""Run documents through the search and the writer, a few windows at a time."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_ext.devices import input_device
from hf_ext.engine.label_scores import RoutedScorer
from hf_ext.engine.model import evaluating
from hf_ext.extraction.asking import Speller
from hf_ext.extraction.competition import Candidate, settle
from hf_ext.extraction.fields import Division, Field
from hf_ext.extraction.options import read_examples, read_options
from hf_ext.extraction.prompt import Example, Prompter, search_examples, search_task, writing_task
from hf_ext.extraction.reader import Excerpt, Reader
from hf_ext.extraction.records import build_record
from hf_ext.extraction.results import Extraction
from hf_ext.extraction.windows import Window, cut_windows
from hf_ext.extraction.writing import Writer, Written
from hf_ext.grammar.grammar import Grammar, as_grammar, quoted_text, schema_of
from hf_ext.grammar.schema import CompiledSchema
from hf_ext.grammar.schema.description import describe_fields
from hf_ext.options.settings import context_length
from hf_ext.tokens import vocabulary_of
from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of
from hf_ext.tokens.offsets import encode_with_offsets

# In tokens. A model lists only the first few items of a long text, so lists are read in much smaller windows.
_WINDOW, _LIST_WINDOW, _LEAST_WINDOW = 768, 72, 24
_TOKENIZED_AT_ONCE = 100_000  # characters; a tokenizer needs over 100 bytes of memory for each
_HELD_CPU, _HELD_ACCELERATOR = 1024, 8192  # tokens of the windows that are under way at once


class _Document(NamedTuple):
    text: str
    windows: list[Window]
    list_windows: list[Window]
    tokens: int


class Extractor:
    """All of `extract`'s arguments but its documents. A bad one raises before the model runs."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: TokenizerOrProcessor,
        schema: object,
        instructions: str | None = None,
        examples: Iterable[object] = (),
        **given: Any,
    ) -> None:
        if not isinstance(instructions, str | None):
            raise TypeError(f"instructions must be a string, got {type(instructions).__name__}.")
        options, grammar = read_options(model, tokenizer, given), _json_grammar(schema)
        self._model, self._tokenizer, self.batch_size = model, tokenizer_of(tokenizer), options.batch_size
        self.schema = _schema(grammar)
        self._division = division = Division(self.schema, may_search=not options.shapes_decoding)
        shown, vocabulary = read_examples(examples, division), vocabulary_of(self._tokenizer)
        self._writer, self.reader, prompters = None, None, []
        if division.written is not None:
            grammar = Grammar.json(division.written, strict=False) if division.searched else grammar
            task = writing_task(describe_fields(_schema(grammar)), instructions or "")
            written = [Example(text, division.written_part(answer)) for text, answer in shown]
            prompters.append(Prompter(tokenizer, options.template_kwargs, task, written))
            self._writer = Writer(options.arguments, grammar, division, prompters[-1], vocabulary)
        if fields := division.searched:
            task = search_task(fields, instructions or "")
            prompters.append(Prompter(tokenizer, options.template_kwargs, task, search_examples(fields, shown)))
        context = context_length(model.config.get_text_config())
        overhead = max(len(prompter.encode("").ids) for prompter in prompters)
        self._window = min(_WINDOW, (context - overhead) * 2 // 5)  # the answer may be as long again
        if self._window < _LEAST_WINDOW:
            raise ValueError(
                f"The schema, instructions and examples take {overhead:,} tokens, which leaves too little of the "
                f"model's context of {context:,}. Use fewer or shorter examples."
            )
        if fields:
            scorer = RoutedScorer(model, overhead + 5 * self._window // 2, self.batch_size, options.may_pack)
            self.reader = Reader(scorer, Speller(vocabulary), prompters[-1], fields, shown)
        self._held = _HELD_CPU if input_device(model).type == "cpu" else _HELD_ACCELERATOR

    def run(
        self, texts: Sequence[object], tick: Callable[[], object] = lambda: None
    ) -> Iterator[tuple[int, Extraction]]:
        """Yield each document's position and record, nearly in order. `tick` is called after every few windows."""
        group: dict[int, _Document] = {}
        for position, text in enumerate(texts):
            if problem := _problem(text):
                yield position, Extraction(error=problem)
                continue
            group[position] = self._cut(str(text))
            if len(group) == self.batch_size or sum(document.tokens for document in group.values()) >= self._held:
                yield from self._isolated(group, tick)
                group = {}
        yield from self._isolated(group, tick)

    def probe(self) -> None:
        """Raises if no document could run."""
        self._extract([self._cut("Hello 1")], lambda: None)

    def _cut(self, text: str) -> _Document:
        starts = []
        for first in range(0, len(text), _TOKENIZED_AT_ONCE):
            offsets = encode_with_offsets(self._tokenizer, text[first : first + _TOKENIZED_AT_ONCE])[1]
            starts += (offsets[:, 0] + first).tolist()
        starts = list(itertools.accumulate([0, *starts[1:]], max))
        windows, small = (cut_windows(text, starts, min(size, self._window)) for size in (_WINDOW, _LIST_WINDOW))
        return _Document(text, windows, small, len(starts))

    def _isolated(self, group: dict[int, _Document], tick: Callable[[], object]) -> list[tuple[int, Extraction]]:
        try:
            return list(zip(group, self._extract(list(group.values()), tick), strict=True)) if group else []
        except Exception as error:
            problem = f"The document failed: {type(error).__name__}: {error}"
        if len(group) > 1:
            return [result for position in group for result in self._isolated({position: group[position]}, tick)]
        self.probe()
        return [(position, Extraction(error=problem, _document=document.text)) for position, document in group.items()]

    def _extract(self, documents: list[_Document], tick: Callable[[], object]) -> list[Extraction]:
        candidates: list[list[Candidate]] = [[] for _ in documents]
        written: list[list[Written]] = [[] for _ in documents]
        with evaluating(self._model):
            for batch in self._batches(documents, self._division.searched) if self.reader else ():
                assert self.reader is not None
                for (number, _), found in zip(batch, self.reader.read([excerpt for _, excerpt in batch]), strict=True):
                    candidates[number] += found
                tick()
        if self._writer is not None:
            windows = [(n, d.text[w.start : w.end], w.start) for n, d in enumerate(documents) for w in d.windows]
            for (number, *_), answer in zip(windows, self._writer.write([w[1:] for w in windows]), strict=True):
                written[number].append(answer)
        return [
            build_record(self.schema, self._division, d.text, settle(self._division.searched, found, d.text), own)
            for d, found, own in zip(documents, candidates, written, strict=True)
        ]

    def _batches(self, documents: list[_Document], fields: list[Field]) -> Iterator[list[tuple[int, Excerpt]]]:
        batch: list[tuple[int, Excerpt]] = []
        held = 0.0
        for number, (text, windows, list_windows, tokens) in enumerate(documents):
            wanted: dict[Window, list[Field]] = {}
            for field in fields:
                for window in windows if field.array is None else list_windows:
                    wanted.setdefault(window, []).append(field)
            for window, own in wanted.items():
                batch.append((number, Excerpt(text, window, own)))
                held += tokens * (window.end - window.start) / len(text)
                if len(batch) == self.batch_size or held >= self._held:
                    yield batch
                    batch, held = [], 0
        if batch:
            yield batch


def _json_grammar(schema: object) -> Grammar:
    grammar = None if isinstance(schema, str | list | tuple) else as_grammar(schema)
    if grammar is None or schema_of(grammar) is None:
        raise TypeError(
            f"schema must be a type, such as a pydantic model, or a JSON schema as a dict. Got {schema!r:.80}."
        )
    if quoted_text(grammar) is not None:
        raise ValueError("Each document is the source of its own quotes. Leave out source=.")
    return grammar


def _schema(grammar: Grammar) -> CompiledSchema:
    schema = schema_of(grammar)
    assert schema is not None
    return schema


def _problem(text: object) -> str:
    """Why a document cannot be read, if it cannot."""
    is_missing = text is None or (isinstance(text, float) and text != text) or type(text).__name__ == "NAType"
    if is_missing or (isinstance(text, str) and not text.strip("\ufeff\u200b").strip()):
        return "The document is empty."
    if not isinstance(text, str):
        return f"The document must be a string, got {type(text).__name__}."
    if half := re.search("[\ud800-\udfff]", text):
        return f"The document holds half a surrogate pair at {half.start()}. Remove it."
    return ""
