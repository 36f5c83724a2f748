"""What makes two runs the same job: their settings, input, model and key."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hf_ext.watermark.keys import Key, key_check

Identity = dict[str, Any]  # JSON values, under the names of the options that gave them

# Known only once the model has loaded. "adapter" covers what "model" does not: its settings, and its base's files.
# Both sample those files. "weights" covers every byte of them, and jobs of earlier releases lack it.
LOADED = ("model", "adapter", "weights", "dtype")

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


def describe(settings: Identity, input_digest: str, key: Key | None) -> Identity:
    """All of the identity that is known before the model loads."""
    identity = settings | {"input": input_digest}
    if key is not None:
        identity["key-file"] = key_check(key, salt=digest(identity))
    return identity


def reads_documents(identity: Identity) -> bool:
    """Whether the job takes a folder's PDF, Word and HTML files as documents, and not as text files."""
    return identity.get("command") == "extract"


def digest_model(folder: Path) -> str:
    """Go by a model's files: a folder can be moved, or trained over, and a hub repository can change."""
    found = hashlib.sha256()
    for path in _model_files(folder):
        size = path.stat().st_size
        found.update(f"{path.name} {size}\n".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()


def digest_weights(*folders: Path) -> str:
    """Samples would miss a small change, such as to one token's embedding."""
    with ThreadPoolExecutor() as pool:  # one shard to a thread
        digests = pool.map(_digest_file, [path for folder in folders for path in _model_files(folder)])
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _model_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern))


def _digest_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def differences(first: Identity, second: Identity) -> str:
    """Name the options that differ, or return "". The order of a schema's keys counts, as output follows it."""
    names = [name for name in first | second if json.dumps(first.get(name)) != json.dumps(second.get(name))]
    if "command" in names:
        return "command"
    if "key-file" in first and "key-file" in second and set(names) - {"key-file", *LOADED}:
        names = [name for name in names if name != "key-file"]  # under another salt, the same key looks different
    return ", ".join(dict.fromkeys("--model" if name in ("adapter", "weights") else f"--{name}" for name in names))
