"""Turn a text or a sequence of ids into the positions that a detector scores."""

import codecs
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_ext.kernels.settings import WORD
from hf_ext.tokens import vocabulary_of
from hf_ext.tokens.chats import chat_ids, chat_text, takes_chats
from hf_ext.tokens.offsets import encode_with_offsets

TextOrIds = str | Sequence[int] | np.ndarray | torch.Tensor
JudgedPrompt = TextOrIds | Sequence[Mapping[str, Any]]  # raw text, ids or a chat

_CHUNK = 1 << 13


def chunks(length: int) -> list[slice]:
    """Parts small enough that the temporary arrays of a long text stay in the processor's cache."""
    return [slice(first, first + _CHUNK) for first in range(0, length, _CHUNK)]


@dataclass(frozen=True)
class Reading:
    """An input without its padding. Nothing here depends on the key.

    Attributes:
        ids: The tokens between any padding.
        padding: How many tokens were dropped before and after them.
        contexts: Each token's predecessors, with -1 before the first.
        positions: The tokens to score, in order. Their contexts are new, as a repeated one would repeat its evidence.
        offsets: For text, each of `ids`' first and past-the-last character.
        pieces: Gives the text of each token, padding included. It can be pickled.
        scorable: Which of `ids` may be scored, or None for all, as in vLLM.
        surprises: How much choice the writer seems to have had at each of `ids`, if their text is known.
    """

    ids: np.ndarray
    padding: tuple[int, int]
    contexts: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray | None
    pieces: Callable[[], list[str]]
    scorable: np.ndarray | None = None
    surprises: np.ndarray | None = None

    @property
    def markable(self) -> np.ndarray:
        """`positions` without the first few. Generation leaves those unmarked, and excerpts lack their contexts."""
        return self.positions[self.positions >= self.contexts.shape[1]]

    def with_width(self, width: int) -> Self:
        if width == self.contexts.shape[1]:
            return self
        contexts = _contexts(self.ids, width)
        wider = replace(self, contexts=contexts, positions=_first_of_each(contexts))
        return wider if self.scorable is None else wider.only(self.scorable)

    def only(self, scorable: np.ndarray) -> Self:
        """Score only these tokens, and only where they can have been marked."""
        return replace(self, positions=self.markable[scorable[self.markable]], scorable=scorable)

    def place(self, start: int, end: int) -> tuple[int, int]:
        """Where `ids[start:end]` lies in the input: in characters for text, in tokens for ids."""
        if self.offsets is None:
            return start + self.padding[0], end + self.padding[0]
        return int(self.offsets[start, 0]), int(self.offsets[end - 1, 1])


def read(text_or_ids: TextOrIds, tokenizer: PreTrainedTokenizerBase | None, width: int) -> Reading:
    offsets = None
    if isinstance(text_or_ids, str):
        ids, offsets = _tokenize(text_or_ids, tokenizer)
        pieces = functools.partial(_cut, text_or_ids, offsets[:, 1])
    else:
        ids = _check_ids(text_or_ids)
        pieces = functools.partial(_number, ids)

    start, end = 0, len(ids)
    if tokenizer is not None:
        vocabulary = vocabulary_of(tokenizer)
        real = np.flatnonzero((ids != tokenizer.pad_token_id) & (ids != tokenizer.eos_token_id))
        start, end = (int(real[0]), int(real[-1]) + 1) if real.size else (0, 0)
        if offsets is None:
            spelled = list(map(vocabulary.__getitem__, ids[start:end].tolist()))
            pieces = functools.partial(_decode, [b""] * start + spelled + [b""] * (len(ids) - end))
        else:
            offsets = offsets[start:end]
    padding, ids = (start, len(ids) - end), ids[start:end]
    contexts = _contexts(ids, width)
    return Reading(ids, padding, contexts, _first_of_each(contexts), offsets, pieces)


def read_prompt(prompt: Any, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """The ids that `generate()` gives a model for raw text or a chat. Ids lose their padding."""
    is_chat = isinstance(prompt, list | tuple) and len(prompt) > 0 and all(isinstance(m, Mapping) for m in prompt)
    if is_chat or isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("A prompt that is not token ids needs the tokenizer: mark.detect(text, tokenizer, ...).")
        ids = _chat_prompt(list(prompt), tokenizer) if is_chat else list(tokenizer(prompt, verbose=False)["input_ids"])
    else:
        try:
            ids = _check_ids(prompt).tolist()
        except ValueError:
            raise ValueError("prompt must be one string, one list of messages, or one sequence of token ids.") from None
        ids = list(dropwhile(lambda token: token == getattr(tokenizer, "pad_token_id", None), ids)) or ids[-1:]
    if not ids:
        raise ValueError("The prompt is empty. Leave it out.")
    return ids


def _chat_prompt(chat: list[Mapping[str, Any]], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    if not takes_chats(tokenizer):
        raise ValueError("The tokenizer has no chat template. Pass the prompt as a string.")
    if not all("role" in message for message in chat):
        raise ValueError('Each message of the prompt needs a "role".')
    texts, prefilled = list(map(_text_of, chat)), chat[-1]["role"] == "assistant"
    try:
        # Most templates print a list of parts as Python does, and some show nothing of a plain string.
        needs_parts = "Zebra" not in chat_text(tokenizer, [{"role": "user", "content": "Zebra"}])
        contents = [[{"type": "text", "text": text}] if needs_parts else text for text in texts]
        messages = [{**message, "content": content} for message, content in zip(chat, contents, strict=True)]
        return chat_ids(tokenizer, messages, add_generation_prompt=not prefilled, continue_final_message=prefilled)
    except ImportError:
        raise
    except Exception as error:  # templates raise many types
        raise ValueError(f"The chat template rejects the prompt: {error!s:.500}") from error


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return content or ""
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    raise ValueError('The judge reads only text, so each message of the prompt needs that as its "content".')


def _contexts(ids: np.ndarray, width: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(np.concatenate([np.full(width, -1, np.int64), ids]), width)[:-1]


def _tokenize(text: str, tokenizer: PreTrainedTokenizerBase | None) -> tuple[np.ndarray, np.ndarray]:
    if tokenizer is None:
        raise ValueError("Text needs the tokenizer it was generated with: mark.detect(text, tokenizer).")
    return encode_with_offsets(tokenizer, text)


def _check_ids(value: object) -> np.ndarray:
    problem = "Expected one text or one sequence of integer token ids. For a batch, pass each row by itself."
    try:
        ids = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except ValueError as error:  # rows of different lengths
        raise ValueError(problem) from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(problem)
    if ids.size and not 0 <= ids.min() <= ids.max() < WORD:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise ValueError(f"{wrong} is not a token id. Pass only the generated tokens, without masked labels.")
    return ids.astype(np.int64)


def _first_of_each(contexts: np.ndarray) -> np.ndarray:
    """Where each distinct row first appears. Rows are packed into integers, which sort far faster."""
    if not len(contexts):
        return np.zeros(0, np.int64)
    base = int(contexts[:, -1].max()) + 2
    labels, limit = np.zeros(len(contexts), np.uint64), 1
    for column in contexts.T:
        if limit * base > 2**64:
            limit = _rank(labels)
        labels *= np.uint64(base)
        labels += column.view(np.uint64)  # -1 wraps, which keeps the labels distinct
        limit *= base
    return np.flatnonzero(_is_first(labels))


def _rank(labels: np.ndarray) -> int:
    """Replace the labels by their ranks among the distinct ones, and return a bound on those."""
    order = labels.argsort()
    ordered = labels[order]
    ordered[0], ordered[1:] = 0, ordered[1:] != ordered[:-1]
    labels[order] = np.cumsum(ordered, out=ordered)
    return int(ordered[-1]) + 1


def _is_first(labels: np.ndarray) -> np.ndarray:
    order = labels.argsort()
    ordered = labels[order]
    first = np.zeros(len(labels), bool)
    first[np.minimum.reduceat(order, np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]]))] = True
    return first


def _cut(text: str, ends: np.ndarray) -> list[str]:
    cuts = [0, *np.maximum.accumulate(ends[:-1]).tolist(), len(text)] if len(ends) else []
    return [text[start:end] for start, end in pairwise(cuts)]


def _decode(pieces: list[bytes]) -> list[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(piece, final=count == len(pieces)) for count, piece in enumerate(pieces, 1)]


def _number(ids: np.ndarray) -> list[str]:
    return [f"{token} " for token in ids.tolist()]
