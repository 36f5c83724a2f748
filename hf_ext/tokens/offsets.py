"""Where each token of a text lies in it."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_ext.tokens.vocabulary import vocabulary_of


def encode_with_offsets(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The text's ids, and each one's first and past-the-last character. Tokens that share a character overlap."""
    data = text.encode()  # names a lone surrogate, which the tokenizer would only call a wrong type
    if hasattr(tokenizer, "backend_tokenizer"):
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return np.array(encoding.input_ids, np.int64), np.array(encoding.offset_mapping, np.int64).reshape(-1, 2)
    vocabulary, ids = vocabulary_of(tokenizer), tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    sizes = np.array([len(vocabulary[token]) for token in ids], np.int64)
    ends = sizes.cumsum() - vocabulary.strips_space  # SentencePiece's first space is not in the text
    first_and_last_bytes = np.stack([ends - sizes, ends - 1], axis=1)
    character_of_byte = (np.frombuffer(data, np.uint8) >> 6 != 0b10).cumsum() - 1
    return np.array(ids, np.int64), character_of_byte.take(first_and_last_bytes, mode="clip") + np.array([0, 1])
