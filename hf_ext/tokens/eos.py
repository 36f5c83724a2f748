"""Find every id that ends a model's output."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_ext.tokens.chats import TokenizerOrProcessor, tokenizer_of

if TYPE_CHECKING:  # slow to import, and a grammar needs no model
    from transformers import PreTrainedModel

_FILES = ("generation_config.json", "tokenizer_config.json", "config.json")


def as_ids(value: object) -> tuple[int, ...]:
    """Read `None`, an id, or a list or tensor of ids."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    ids = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(type(token) is int for token in ids):
        raise ValueError(f"expected a token id or a list of ids, got {value!r}")
    return ids


def model_eos_ids(model: "PreTrainedModel", tokenizer: PreTrainedTokenizerBase | None = None) -> tuple[int, ...]:
    """The EOS ids of a loaded model and its tokenizer, which may be none at all."""
    sources = (
        getattr(model, "generation_config", None),
        tokenizer,
        model.config,
        model.config.get_text_config(),
    )
    return tuple(dict.fromkeys(i for source in sources for i in as_ids(getattr(source, "eos_token_id", None))))


def find_eos_token_ids(
    model_or_name_or_folder: "PreTrainedModel | str | os.PathLike[str]",
    tokenizer: TokenizerOrProcessor | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
) -> list[int]:
    """Return every EOS id of a loaded model, a hub repository or a folder.

    The order is `generation_config.json`, `tokenizer_config.json`, then `config.json`. Missing files and
    fields are skipped. A `tokenizer` stands in for `tokenizer_config.json`; a loaded model has none without it.

    Raises:
        ValueError: the name is wrong, a file is broken, or no file names an EOS token.

    Example:
        >>> from hf_ext import find_eos_token_ids
        >>> find_eos_token_ids("HuggingFaceTB/SmolLM2-135M-Instruct")
        [2]
    """
    source, tokenizer = model_or_name_or_folder, tokenizer_of(tokenizer)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        ids = _from_files(name, tokenizer, revision, token)
    elif hasattr(source, "config"):
        if revision is not None or token is not None:
            raise ValueError("revision= and token= apply to a hub name, not to a loaded model.")
        name, ids = type(source).__name__, model_eos_ids(source, tokenizer)
    else:
        raise TypeError(f"Expected a model, a hub name or a folder, got {type(source).__name__}.")
    if not ids:
        raise ValueError(
            f"{name} names no EOS token in generation_config.json, tokenizer_config.json or config.json. "
            "Set eos_token_id in its generation config."
        )
    return list(dict.fromkeys(ids))


def _from_files(
    name: str, tokenizer: PreTrainedTokenizerBase | None, revision: str | None, token: str | bool | None
) -> tuple[int, ...]:
    def from_file(filename: str, read: Callable[[Any], tuple[int, ...]]) -> tuple[int, ...]:
        path = _locate(name, filename, revision, token)
        if path is None:
            return ()
        try:
            return read(json.loads(path.read_bytes()))
        except (ValueError, AttributeError, KeyError, TypeError, OSError) as error:
            raise ValueError(f"{filename} of {name} is broken: {error}. Repair or replace it.") from error

    def from_config(config: Any) -> tuple[int, ...]:
        nested = config.get("text_config") or {}
        return as_ids(config.get("eos_token_id")) + as_ids(nested.get("eos_token_id"))

    def from_tokenizer_config(config: Any) -> tuple[int, ...]:
        eos = config.get("eos_token")
        if eos is None:
            return ()
        eos = eos["content"] if isinstance(eos, dict) else eos
        for index, added in config.get("added_tokens_decoder", {}).items():
            if added["content"] == eos:
                return (int(index),)
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, token=token, trust_remote_code=False)
        if loaded.vocab_size <= len(loaded.all_special_ids):  # what transformers makes of missing files
            raise ValueError(f"it names {eos!r}, but no vocabulary file gives that token's id")
        return (loaded.get_vocab()[eos],)

    return (
        from_file("generation_config.json", from_config)
        + (
            from_file("tokenizer_config.json", from_tokenizer_config)
            if tokenizer is None
            else as_ids(tokenizer.eos_token_id)
        )
        + from_file("config.json", from_config)
    )


def _locate(name: str, filename: str, revision: str | None, token: str | bool | None) -> Path | None:
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.exists() else None
    try:
        # Checked first, so that a file known to be absent is skipped offline too.
        cached = try_to_load_from_cache(name, filename, revision=revision)
        if cached is not None and not isinstance(cached, str):
            return None
        return Path(hf_hub_download(name, filename, revision=revision, token=token))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, HFValidationError) as error:
        if isinstance(error, LocalEntryNotFoundError) and _is_downloaded(name, revision):
            return None  # the hub is out of reach, and a download does not record which files the repository lacks
        at = f" at revision {revision!r}" if revision else ""
        raise ValueError(
            f"{name!r} is neither a folder nor a hub repository that can be read{at} "
            f"({type(error).__name__}). Check the name, the revision, your token and the connection."
        ) from error


def _is_downloaded(name: str, revision: str | None) -> bool:
    return any(isinstance(try_to_load_from_cache(name, filename, revision=revision), str) for filename in _FILES)
