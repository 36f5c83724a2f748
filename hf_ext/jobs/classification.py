"""`hf-ext classify`'s work on rows."""

import dataclasses
import functools
from collections.abc import Iterator

from transformers import PreTrainedModel

from hf_ext.api.classify import BATCH_SIZE, Classifier, LabelQuestion
from hf_ext.jobs.chats import RowPrompt
from hf_ext.jobs.records import Record
from hf_ext.jobs.rows import InputRow
from hf_ext.tokens.chats import TokenizerOrProcessor
from hf_ext.wording import for_command

# Fields of an OpenAI request that say how to write an answer. Scoring labels writes none.
_FOR_WRITING = frozenset(
    """max_tokens max_completion_tokens temperature top_p top_k seed n stop logprobs top_logprobs logit_bias
    frequency_penalty presence_penalty response_format""".split()  # noqa: SIM905
)


class Labelling:
    """A `Method` whose items are questions."""

    batch_size = BATCH_SIZE
    memory_advice = "Shorten the prompt."

    def __init__(
        self, model: PreTrainedModel, tokenizer: TokenizerOrProcessor, probe: RowPrompt, *, labels: list[str]
    ) -> None:
        self._classifier = functools.lru_cache(4)(functools.partial(Classifier, model, tokenizer, labels))
        self._probe = probe

    def probe(self) -> None:
        list(self.run([self._classifier(BATCH_SIZE).read(self._probe, 0)], 1))

    def read(self, rows: list[InputRow]) -> list[LabelQuestion | str]:
        return list(map(self._read, rows))

    def _read(self, row: InputRow) -> LabelQuestion | str:
        prompt = row.prompt
        if isinstance(prompt, dict):
            prompt = {name: value for name, value in prompt.items() if name not in _FOR_WRITING}
        try:
            return self._classifier(BATCH_SIZE).read(prompt, row.line)
        except (ValueError, TypeError) as error:
            return for_command(error)

    def run(self, items: list[LabelQuestion], batch_size: int) -> Iterator[tuple[int, Record]]:
        questions = [question._replace(position=place) for place, question in enumerate(items)]
        for place, found in self._classifier(batch_size).run(questions):
            yield place, dataclasses.asdict(found) | {"error": ""}

    def failure(self, error: str) -> Record:
        return {"label": None, "probabilities": None, "error": error}

    def free_memory(self) -> None:
        """Nothing is kept between runs."""
