"""Read a tokenizer's tokens from the library behind it: tokenizers, mistral-common or tiktoken.

The last two are reached through the tokenizer's own objects, so neither has to be installed for the others.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from hf_ext.tokens.pieces import piece_reader, sentencepiece_bytes


@dataclass(frozen=True)
class Backend:
    """Holds no reference to the tokenizer, so a table that is cached for it does not keep it alive.

    Attributes:
        pieces: The bytes of each id.
        added: For each token that is matched whole, before the text is split, whether it is special.
        encode: Tokenizes text without looking for added tokens.
        strips_space: Whether decoding drops a text's first space.
    """

    pieces: list[bytes]
    added: dict[int, bool]
    encode: Callable[[str], list[int]]
    strips_space: bool = False


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, bool]:
    """The part of a vocabulary that can change after loading: each added id, and whether it is special."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(
            f"Expected a transformers tokenizer, got {type(tokenizer).__name__}. "
            "Use AutoTokenizer.from_pretrained(...), or processor.tokenizer."
        )
    if _mistral_tokenizer(tokenizer) is not None:
        return dict.fromkeys(tokenizer.all_special_ids, True)
    return {index: token.special for index, token in tokenizer.added_tokens_decoder.items()}


def read_backend(tokenizer: PreTrainedTokenizerBase) -> Backend:
    if hasattr(tokenizer, "backend_tokenizer"):
        return _from_tokenizers(tokenizer.backend_tokenizer, added_tokens(tokenizer))
    if (mistral := _mistral_tokenizer(tokenizer)) is not None:
        return _from_mistral(mistral, added_tokens(tokenizer))
    # Each repository's class keeps its tiktoken.Encoding under a name of its own.
    for value in vars(tokenizer).values():
        if hasattr(value, "decode_single_token_bytes"):
            return _from_tiktoken(value, tokenizer)
    raise TypeError(
        f"{type(tokenizer).__name__} is backed by none of tokenizers, mistral-common and tiktoken, so the bytes of its "
        "tokens are unknown. Load the model's tokenizer.json with PreTrainedTokenizerFast.from_pretrained(...)."
    )


def _mistral_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Any:
    instruct = getattr(vars(tokenizer).get("tokenizer"), "instruct_tokenizer", None)
    return None if instruct is None else instruct.tokenizer


def _table(pieces: dict[int, bytes]) -> list[bytes]:
    return [pieces.get(index, b"") for index in range(max(pieces) + 1)]


def _from_tokenizers(backend: Tokenizer, added: dict[int, bool]) -> Backend:
    read, strips_space = piece_reader(backend)
    pieces = {index: read(token) for token, index in backend.get_vocab(with_added_tokens=True).items()}
    # Shares the model, but not the padding and truncation that a user's calls leave switched on.
    encoder = Tokenizer(backend.model)
    encoder.normalizer, encoder.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return Backend(_table(pieces), added, lambda text: encoder.encode(text, add_special_tokens=False).ids, strips_space)


def _from_mistral(mistral: Any, added: dict[int, bool]) -> Backend:
    is_tekken = hasattr(mistral, "id_to_byte_piece")  # the older models have SentencePiece
    pieces = [
        mistral.id_to_byte_piece(index) if is_tekken and index not in added else sentencepiece_bytes(token)
        for index, token in enumerate(mistral.vocab())
    ]
    if not is_tekken:
        added = added | {mistral.unk_id: True}
    return Backend(pieces, added, lambda text: mistral.encode(text, bos=False, eos=False), not is_tekken)


def _from_tiktoken(encoding: Any, tokenizer: PreTrainedTokenizerBase) -> Backend:
    pieces = {index: token.content.encode() for index, token in tokenizer.added_tokens_decoder.items()}
    for index in range(encoding.n_vocab):
        with contextlib.suppress(KeyError):  # encodings leave some ids unused
            pieces[index] = encoding.decode_single_token_bytes(index)
    sample = "Plain text, 123."
    if tokenizer(sample, add_special_tokens=False)["input_ids"] != encoding.encode_ordinary(sample):
        raise ValueError(
            f"{type(tokenizer).__name__} numbers its tokens differently from its tiktoken encoding, so their bytes are "
            "unknown. Convert it to a tokenizer.json, and load that with PreTrainedTokenizerFast."
        )
    # tiktoken calls every added token special. The tokenizer's configuration says which of them are text.
    special = dict.fromkeys(map(encoding.encode_single_token, encoding.special_tokens_set), True)
    return Backend(_table(pieces), special | added_tokens(tokenizer), encoding.encode_ordinary)
