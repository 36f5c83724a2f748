"""`classify()`."""

import functools
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.api.request_dicts import split_request
from hf_ext.checks import check_count
from hf_ext.engine.label_scores import label_scores
from hf_ext.engine.label_trie import LabelTrie
from hf_ext.engine.model import evaluating
from hf_ext.options.settings import context_length
from hf_ext.prompts import Prompt, PromptEncoder, list_prompts
from hf_ext.prompts.labels import Frame, read_labels, reply_frame, spell_labels
from hf_ext.results import Classification
from hf_ext.tokens import model_eos_ids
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


class Question(NamedTuple):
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
        if not hasattr(model, "generate"):
            raise TypeError(f"Expected a loaded model that can generate, got {type(model).__name__}.")
        check_count("batch_size", batch_size, 1)
        self._model, self._batch_size, self._template_kwargs = model, batch_size, chat_template_kwargs or {}
        self._labels, self._encoder, text_tokenizer = (
            read_labels(labels),
            PromptEncoder(tokenizer),
            tokenizer_of(tokenizer),
        )
        self._eos_ids = eos_ids = model_eos_ids(model, text_tokenizer)
        if not eos_ids:
            raise ValueError("A label ends with an EOS token, and this model has none. Set eos_token_id in its config.")
        texts = list(self._labels.values())
        self._trie = functools.cache(lambda frame: LabelTrie(spell_labels(text_tokenizer, texts, frame)))
        self._chat_frame = functools.cache(
            functools.partial(reply_frame, text_tokenizer, self._template_kwargs, eos_ids)
        )

    def read(self, item: object, position: int) -> Question:
        try:
            (given, *others), options = split_request(item, self._model)
        except (ValueError, TypeError) as error:
            raise type(error)(f"Prompt {position}: {error}") from error
        if others:
            raise ValueError(
                f"Prompt {position}: a list of prompts does not apply to classify(). Give each its own place."
            )
        if options:
            raise ValueError(f"Prompt {position}: {next(iter(options))} does not apply to classify(). Leave it out.")
        prompt, config = self._encoder.encode(given, position, None, self._template_kwargs), self._model.config
        is_raw = isinstance(given, str | Prompt)
        frame = (
            Frame((), "", self._eos_ids[0]) if is_raw else self._chat_frame(prompt.begins_text, prompt.media is None)
        )
        prompt = replace(prompt, ids=frame.after(prompt.ids))
        if config.is_encoder_decoder:
            frame = Frame((self._decoder_start(),), "", frame.end, is_target=True)
        longest = max(map(len, self._trie(frame).labels))
        needed = max(len(prompt.ids), longest) if frame.is_target else len(prompt.ids) + len(frame.lead) + longest - 1
        if needed > (context := context_length(config.get_text_config())):
            raise ValueError(
                f"Prompt {position} and the longest label need {needed} tokens, but the model's context has {context}. "
                "Shorten the prompt."
            )
        return Question(position, prompt, frame)

    def run(self, questions: list[Question]) -> Generator[tuple[int, Classification], None, None]:
        """Yield each question's position and result, in any order."""
        by_frame: dict[Frame, dict[int, Prompt]] = defaultdict(dict)
        for position, prompt, frame in questions:
            by_frame[frame][position] = prompt
        with evaluating(self._model):
            for frame, prompts in by_frame.items():
                trie, lead = self._trie(frame), list(frame.lead)
                for position, scores in label_scores(self._model, prompts, lead, trie, self._batch_size):
                    probabilities = dict(zip(self._labels, trie.probabilities(scores), strict=True))
                    yield position, Classification(max(probabilities, key=probabilities.__getitem__), probabilities)

    def _decoder_start(self) -> int:
        config = self._model.generation_config
        return config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
