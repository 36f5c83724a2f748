"""`classify()`."""

import functools
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.api.framing import Framer
from hf_ext.checks import check_count
from hf_ext.engine.label_scores import Continuations, label_scores
from hf_ext.engine.label_trie import LabelTrie
from hf_ext.engine.model import evaluating
from hf_ext.prompts import Prompt, list_prompts
from hf_ext.prompts.labels import Frame, read_labels, spell_labels
from hf_ext.results import Classification
from hf_ext.tokens.chats import tokenizer_of

BATCH_SIZE = 32


def classify(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: object,
    labels: object,
    *,
    batch_size: int = BATCH_SIZE,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> list[Classification]:
    """For each prompt, how likely the model is to answer with each label and then end its turn.

    Args:
        tokenizer: The model's tokenizer, or its processor if messages hold images or audio.
        prompts: As for `generate()`, though a request takes no options. A label continues raw text as it is,
            so give it a leading space if it needs one.
        labels: Strings, an `Enum` or a `Literal`. The model sees them only if the prompt lists them.
        batch_size: The most prompts in one pass, or on a model that cannot be packed, the most labels.
        chat_template_kwargs: Passed to `apply_chat_template`.
        progress: Whether to show a progress bar. By default there is one past `batch_size` prompts.

    Example:
        >>> from hf_ext import classify
        >>> chat = [{"role": "user", "content": "Is the sea salty? Answer Yes or No."}]
        >>> [result] = classify(model, tokenizer, chat, ["Yes", "No"])
        >>> list(result.probabilities)
        ['Yes', 'No']
    """
    classifier = Classifier(model, tokenizer, labels, batch_size, chat_template_kwargs)
    questions = [classifier.read(prompt, position) for position, prompt in enumerate(list_prompts(prompts))]
    shown = len(questions) > batch_size if progress is None else progress
    with closing(classifier.run(questions)) as results:
        done = dict(iter(tqdm(results, total=len(questions), desc="Classifying", unit="prompt", disable=not shown)))
    return [done[question.position] for question in questions]


class LabelQuestion(NamedTuple):
    """A checked prompt."""

    position: int
    prompt: Prompt
    frame: Frame


class Classifier:
    """All of `classify`'s arguments but its prompts."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        labels: object,
        batch_size: int = BATCH_SIZE,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._framer = model, Framer(model, tokenizer, chat_template_kwargs, "classify")
        check_count("batch_size", batch_size, 1)
        self._batch_size, self._labels = batch_size, read_labels(labels)
        texts = list(self._labels.values())
        self._trie = functools.cache(lambda frame: LabelTrie(spell_labels(tokenizer_of(tokenizer), texts, frame)))

    def read(self, item: object, position: int) -> LabelQuestion:
        prompt, frame = self._framer.read(item, position)
        self._framer.check_length(position, prompt, frame, max(map(len, self._trie(frame).labels)), "the longest label")
        return LabelQuestion(position, prompt, frame)

    def run(self, questions: list[LabelQuestion]) -> Generator[tuple[int, Classification], None, None]:
        """Yield each question's position and result, in any order."""
        asked = {at: Continuations(prompt, list(frame.lead), self._trie(frame)) for at, prompt, frame in questions}
        with evaluating(self._model):
            for position, scores in label_scores(self._model, asked, self._batch_size):
                probabilities = dict(zip(self._labels, asked[position].trie.probabilities(scores), strict=True))
                yield position, Classification(max(probabilities, key=probabilities.__getitem__), probabilities)
