"""Ask a model which tokens each observed token had to beat, and how likely it was to beat them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import special
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.devices import input_device
from hf_ext.tokens import as_ids, vocabulary_of
from hf_ext.watermark.reading import chunks
from hf_ext.watermark.writer import among_rivals, fit_temperatures, log_weights

_RIVALS = 32
_WINDOW = 512  # bounds the memory for logits, whatever the model's context


@dataclass(frozen=True)
class Candidates:
    """The race at each scored position. Nothing here depends on the key.

    Attributes:
        positions: Indices into the reading's ids.
        tokens: The observed token, then its rivals.
        shares: Each rival's probability, scaled so that a row sums to 1.
        log_odds: The observed token against all its rivals. NaN where it is less likely than every one of
            them: it was edited in, or the judge is lost, so the rivals tell nothing.
        prompted: Whether the judge saw the prompt.
    """

    positions: np.ndarray
    tokens: np.ndarray
    shares: np.ndarray
    log_odds: np.ndarray
    prompted: bool = False

    def at(self, positions: np.ndarray) -> Self:
        """The races at some of the positions."""
        if len(positions) == len(self.positions):
            return self
        rows = np.searchsorted(self.positions, positions)
        return type(self)(positions, self.tokens[rows], self.shares[rows], self.log_odds[rows], self.prompted)


def without_rivals(ids: np.ndarray, positions: np.ndarray) -> Candidates:
    count = len(positions)
    return Candidates(positions, ids[positions, None], np.empty((count, 0), np.float32), np.full(count, np.nan))


def rank_candidates(
    ids: np.ndarray,
    positions: np.ndarray,
    tokenizer: PreTrainedTokenizerBase | None,
    model: PreTrainedModel,
    prompt: list[int] | None = None,
) -> Candidates | None:
    """Run the judge over the text. Returns None if it predicts so little that it is set aside."""
    vocab_size = _check_fit(model, tokenizer, max([int(ids.max(initial=0)), *(prompt or ())]))
    shape = len(positions), min(1 + _RIVALS, vocab_size)
    tokens, logits = np.empty(shape, np.int64), np.empty(shape, np.float32)
    lead, size = _layout(model, tokenizer, vocab_size, prompt)
    with _evaluating(model):
        for first, start, end in _windows(len(ids), size):
            rows = slice(*np.searchsorted(positions, [start, end]))
            if rows.start < rows.stop:
                window = lead + ids[first:end].tolist()
                tokens[rows], logits[rows] = _judge_window(model, window, positions[rows] - end, shape[1] - 1)

    judged = among_rivals(logits)
    # This does not depend on the key, so it needs no correction.
    if len(judged) >= 20 and judged.mean() < 0.2:
        return None
    temperatures = fit_temperatures(logits)
    shares, log_odds = np.empty((shape[0], shape[1] - 1), np.float32), np.empty(shape[0])
    for part in chunks(len(positions)):
        weights = log_weights(logits[part], temperatures[part])
        shares[part] = special.softmax(weights[:, 1:], axis=1)
        log_odds[part] = weights[:, 0] - special.logsumexp(weights[:, 1:], axis=1)
    return Candidates(positions, tokens, shares, np.where(judged, log_odds, np.nan), prompt is not None)


def _layout(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int, prompt: list[int] | None
) -> tuple[list[int], int]:
    """The tokens that lead every window, and how many of the text's follow them."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if prompt is None:
        total = min(_WINDOW, context or _WINDOW)
        lead = [token for token in _lead(tokenizer) if token < vocab_size][: total // 4]
        return lead, total - len(lead)
    if not context:
        return prompt, _WINDOW
    # A prompt that leaves the text less than a quarter of a window loses its beginning.
    size = min(_WINDOW, max(context - len(prompt), min(_WINDOW, context) // 4))
    return prompt[size - context :], size


def _windows(length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Yield (first, start, end): the judge reads from `first`, and scores from `start` to `end`."""
    first = start = 0
    while start < length:
        end = min(first + size, length)
        yield first, start, end
        first, start = end - max(size // 4, 1), end


def _judge_window(
    model: PreTrainedModel, window: list[int], targets: np.ndarray, rivals: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and logits of each target and its rivals. `targets` are negative indices into the window."""
    ids = torch.tensor([window], device=input_device(model))
    trims = "logits_to_keep" in inspect.signature(model.forward).parameters  # a long prompt's would fill the memory
    options = {"logits_to_keep": 1 - int(targets[0])} if trims else {}
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options).logits[0]
    at = torch.from_numpy(targets).to(logits.device)
    observed = ids[0].to(logits.device)[at, None]
    logits = logits[at - 1]
    own = logits.gather(1, observed)
    values, others = logits.scatter_(1, observed, -torch.inf).topk(rivals)
    found = torch.cat([own, values], 1).float().cpu().numpy()
    if not (np.isfinite(found[:, 1]) & (found[:, 0] < np.inf)).all():
        raise ValueError("The model's logits are not finite. Load it in float32 or bfloat16.")
    return torch.cat([observed, others], 1).cpu().numpy(), found


def _lead(tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """What stands in for the unknown prompt: BOS if the tokenizer adds it, and the opening of a chat reply."""
    if tokenizer is None:
        return []
    lead = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "?"}]
        closed, opened = (
            tokenizer.apply_chat_template(chat, add_generation_prompt=reply, tokenize=False) for reply in (False, True)
        )
        if opened.startswith(closed):
            lead += tokenizer(opened[len(closed) :], add_special_tokens=False).input_ids
    return lead


def _check_fit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, highest_id: int) -> int:
    """Return the size of the model's vocabulary, or raise if it cannot be the text's."""
    if not hasattr(model, "can_generate") or not model.can_generate() or model.config.is_encoder_decoder:
        raise TypeError(
            f"model must be a loaded causal language model, got {type(model).__name__}. "
            "Use AutoModelForCausalLM.from_pretrained(...), or leave it out."
        )
    config = model.config.get_text_config()
    size: int = config.vocab_size
    if tokenizer is not None and size != len(tokenizer):
        # Models pad their tables and users add tokens, so near sizes pass if they agree on what ends a text.
        near = tokenizer.vocab_size <= size <= 1.1 * len(tokenizer)
        if not near or not set(as_ids(getattr(config, "eos_token_id", None))) <= vocabulary_of(tokenizer).added:
            raise ValueError(
                f"The model's vocabulary ({size:,} tokens) does not fit the tokenizer's ({len(tokenizer):,}). "
                "Use a model that shares the tokenizer the text was generated with, or none."
            )
    if highest_id >= size:
        raise ValueError(
            f"Token {highest_id} is beyond the model's vocabulary ({size:,} tokens). Use the model's own tokenizer."
        )
    return size


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    """Switch dropout off for the while, so that a text always gets the same verdict."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
