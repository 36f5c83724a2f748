"""`score()`."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.api.classify import BATCH_SIZE
from hf_ext.api.framing import Framer
from hf_ext.checks import check_count, check_per_prompt
from hf_ext.engine.label_scores import Continuations, label_scores
from hf_ext.engine.label_trie import LabelTrie
from hf_ext.engine.model import evaluating, logits_width
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.prompts import list_prompts
from hf_ext.prompts.encoder import MAX_CHARACTERS
from hf_ext.prompts.labels import Frame, spell_labels
from hf_ext.tokens.chats import tokenizer_of


def score(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: object,
    continuations: str | Iterable[str | Iterable[int]],
    *,
    batch_size: int = BATCH_SIZE,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    prefix_cache: PrefixCache | None = None,
    progress: bool | None = None,
) -> list[list[float]]:
    """The model's log-probability of each token of each continuation, after its prompt. No EOS is added.

    Args:
        prompts: As for `classify()`: one for each continuation, or one for all. What they share is computed once.
        continuations: Texts, each tokenized by itself, or lists of token ids. After raw text, give one a leading
            space if it needs one. After a chat, it stands where the template puts an answer.
        batch_size: The most pairs under way at once.
        chat_template_kwargs: Passed to `apply_chat_template`.
        prefix_cache: Keeps what was computed for later calls.
        progress: Whether to show a progress bar. By default there is one past `batch_size` pairs.

    Example:
        >>> from hf_ext import score
        >>> paris, rome = score(model, tokenizer, "The capital of France is", [" Paris", " Rome"])
        >>> len(paris), max(paris) <= 0
        (1, True)
    """
    check_count("batch_size", batch_size, 1)
    if not isinstance(prefix_cache, PrefixCache | None):
        raise TypeError(f"prefix_cache must be a PrefixCache, got {type(prefix_cache).__name__}.")
    framer, given = Framer(model, tokenizer, chat_template_kwargs, "score"), list_prompts(prompts)
    texts = [continuations] if isinstance(continuations, str) else list(continuations)
    if len(given) != 1:
        check_per_prompt("continuations", len(texts), len(given))
    framed, asked = [framer.read(item, position) for position, item in enumerate(given)], {}
    for position, text in enumerate(texts):
        prompt, frame = framed[position if len(framed) > 1 else 0]
        if tokens := _tokens(model, tokenizer_of(tokenizer), text, frame, position):
            framer.check_length(position, prompt, frame, len(tokens), "its continuation")
            asked[position] = Continuations(prompt, list(frame.lead), LabelTrie([tokens]))
    hidden = not (len(texts) > batch_size if progress is None else progress)
    with evaluating(model), closing(label_scores(model, asked, batch_size, prefix_cache)) as results:
        done = dict(iter(tqdm(results, total=len(asked), desc="Scoring", unit="text", disable=hidden)))
    found: list[list[float]] = [done[position].tolist() if position in done else [] for position in range(len(texts))]
    if any(logprob != logprob for own in found for logprob in own):
        raise RuntimeError("The model's scores are NaN. Check its dtype.")
    return found


def _tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: object, frame: Frame, position: int
) -> tuple[int, ...]:
    if isinstance(text, str):
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"Continuation {position} is past the limit of {MAX_CHARACTERS:,} characters. Split it.")
        return spell_labels(tokenizer, [text], frame)[0][:-1] if text else ()
    ids = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(ids, list | tuple) or not all(type(token) is int for token in ids):
        raise TypeError(f"Continuation {position} must be a string or a list of token ids, got {text!r:.80}.")
    if not all(0 <= token < logits_width(model) for token in ids):
        raise ValueError(f"Continuation {position} has an id that the model lacks. Use this model's tokenizer.")
    return tuple(ids)
