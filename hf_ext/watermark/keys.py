"""Read, check, derive and create keys. No message here may quote one."""

import functools
import hashlib
import hmac
import operator
import os
import re
import secrets
import unicodedata

_RANGE = "an integer from 0 to 2**64 - 1"
_MAX_FILE_CHARACTERS = 4096
_FEWEST_RANDOM_DIGITS = 15  # all but five in a million random keys have as many


class Key(int):
    """An integer that does not show itself, as it would among the local variables of a traceback."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<secret key>"


def check_key(key: object) -> Key:
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise TypeError(f"The key must be {_RANGE}, got a {type(key).__name__}. For a file, use key_file=.")
    if not 0 <= operator.index(key) < 2**64:
        raise ValueError(f"The key is out of range: it must be {_RANGE}.")
    return Key(operator.index(key))


def read_key_file(path: str | os.PathLike[str]) -> Key:
    name = os.fspath(path)
    if name.strip().isdigit() and not os.path.exists(name):
        raise ValueError("The key file's name is a number and no such file exists. Give a path, not the key.")
    try:
        with open(name, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(
            f"Cannot read the key file {name}: {error.strerror}. `hf-ext keygen PATH` creates one."
        ) from None
    digits = re.fullmatch(r"\s*([0-9]{1,20})\s*", text)
    if digits is None or len(text) > _MAX_FILE_CHARACTERS or int(digits[1]) >= 2**64:
        raise ValueError(f"The key file {name} must hold only {_RANGE}, in ASCII digits, saved as UTF-8.")
    return Key(digits[1])


def looks_like_key(name: str, text: str) -> bool:
    """Whether a file holds only a number that could be a key, and is long for anything else or is named as one."""
    digits = re.fullmatch(r"\s*([0-9]{1,20})\s*", text)
    if digits is None or int(digits[1]) >= 2**64:
        return False
    return len(digits[1]) >= _FEWEST_RANDOM_DIGITS or "key" in re.split(r"[^a-z]", os.path.basename(name).lower())


@functools.lru_cache(16)  # each mark of a pickled ring asks for its master's
def key_check(key: Key, salt: str) -> str:
    """Tells whether a key is the same as before, and may be stored.

    Testing a guess at the key against marked text takes microseconds. Testing it here takes a salted, memory-hard
    hash, and yields only half of the key's bits.
    """
    salted = salt.encode(errors="surrogateescape")
    return hashlib.scrypt(key.to_bytes(8, "big"), salt=salted, n=2**14, r=8, p=1, dklen=4).hex()


def create_key_file(path: str | os.PathLike[str], key: Key | None = None) -> None:
    """Write the key, or a random one, where only its owner can read it. An existing file raises `FileExistsError`."""
    name = os.fspath(path)  # `open` would take a number for a stream, such as standard output
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(f"{secrets.randbits(64) if key is None else key:d}\n")
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        os.unlink(name)  # the first digits alone would pass for a key, and a weak one
        raise


def labelled_key(master: int, label: str) -> Key:
    """The key of `GumbelWatermark.derive`. This is a stored format: texts in the world depend on it."""
    if not isinstance(label, str):
        raise TypeError(f"A label must be a string, got {type(label).__name__}. For a number, pass str(number).")
    if not label:
        raise ValueError("A label must not be empty.")
    message = unicodedata.normalize("NFC", label).encode()
    return Key.from_bytes(hmac.digest(master.to_bytes(8, "big"), message, "sha256")[:8], "big")


def derive_key(key: int, label: str) -> Key:
    """One of the two keys of vLLM's `dual_key_gumbel`."""
    return Key.from_bytes(hashlib.sha256(label.encode() + key.to_bytes(8, "big")).digest()[:8], "big")
