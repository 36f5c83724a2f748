"""What makes two runs the same job: their settings, input, model and key."""

import hashlib
import json
from pathlib import Path
from typing import Any

Identity = dict[str, Any]  # JSON values, under the names of the options that gave them

# Known only once the model has loaded. "adapter" covers what "model" does not: its settings, and its base's files.
LOADED = ("model", "adapter", "dtype")

_MODEL_FILES = (
    "adapter_model.safetensors",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def digest(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def describe(settings: Identity, input_digest: str, key: int | None) -> Identity:
    """All of the identity that is known before the model loads."""
    identity = settings | {"input": input_digest}
    if key is not None:
        # The file that stores this travels with the marked text. Testing a guess at the key against that text takes
        # microseconds; testing it here takes a salted, memory-hard hash, and yields only half of the key's bits.
        check = hashlib.scrypt(key.to_bytes(8, "big"), salt=digest(identity).encode(), n=2**14, r=8, p=1, dklen=4)
        identity["key-file"] = check.hex()
    return identity


def reads_documents(identity: Identity) -> bool:
    """Whether the job takes a folder's PDF, Word and HTML files as documents, and not as text files."""
    return identity.get("command") == "extract"


def digest_model(folder: Path) -> str:
    """Go by a model's files: a folder can be moved, or trained over, and a hub repository can change."""
    found = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        found.update(f"{path.name} {size}\n".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):  # all of it would take minutes
                file.seek(offset)
                found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()


def differences(first: Identity, second: Identity) -> str:
    """Name the options that differ, or return "". The order of a schema's keys counts, as output follows it."""
    names = [name for name in first | second if json.dumps(first.get(name)) != json.dumps(second.get(name))]
    if "command" in names:
        return "command"
    if "key-file" in first and "key-file" in second and set(names) - {"key-file", *LOADED}:
        names = [name for name in names if name != "key-file"]  # under another salt, the same key looks different
    return ", ".join(dict.fromkeys("--model" if name == "adapter" else f"--{name}" for name in names))
