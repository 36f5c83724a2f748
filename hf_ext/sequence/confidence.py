"""A probability for each leaf value of a JSON answer."""

import math

from hf_ext.grammar.schema.spans import pointer_of
from hf_ext.results import TokenScore
from hf_ext.sequence.nesting import leaves

_MAJORITY = math.log(0.5)


def confidence(
    text: bytes, owners: list[int], scores: list[TokenScore], steered_from: int, cut: bool
) -> dict[str, float]:
    """The product of each value's token probabilities, each taken among the tokens that were allowed.

    `owners` has the index of the token that wrote each byte of `text`, and then that of the token after it.

    From token `steered_from` on, `close_at_limit` may have forbidden what the model preferred. Only a token that has
    most of the probability is sure to be the model's own choice there. `cut` says that the text was cut off.
    """
    found = {}
    for path, start, end in leaves(text):
        is_number = text[end - 1 : end].isdigit()  # which ends only with the token after it
        tokens = range(owners[start], min(owners[end - 1 + is_number] + 1, len(scores)))
        steered = any(token >= steered_from and scores[token].logprob <= _MAJORITY for token in tokens)
        total = sum(min(0.0, scores[token].logprob - scores[token].allowed) for token in tokens)
        found[pointer_of(path)] = 0.0 if steered or (cut and end == len(text)) else math.exp(total)
    return found
