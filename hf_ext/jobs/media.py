"""Find the images, sounds and videos that a row names, and refuse those that the user has not allowed."""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_ext.jobs.access import Access, MayPassLater
from hf_ext.jobs.chats import RowPrompt

_KINDS = ("image", "audio", "video")
# The types of part in transformers', OpenAI's and vLLM's chats, and the fields in which one may hold its source.
_TYPES = tuple(name for kind in _KINDS for name in (kind, f"{kind}_url", f"input_{kind}"))
_SOURCES = (*_TYPES, "url", "path", "base64", "data")
_INLINE = re.compile(r"data:.*|[A-Za-z0-9+/\s]*+={0,2}\s*", re.DOTALL)
_LONGEST_PATH = 4096


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def locate(home: Path, access: Access, source: str, field: str = "path") -> str:
    """What a model may be given for `source`: an allowed file's real path, an allowed URL, or the data itself."""
    if is_url(source):
        if not access.urls:
            raise MayPassLater(
                f"The row names a URL, {source.partition('?')[0][:200]}. To fetch it, pass --allow-urls."
            )
        return source
    # The working directory is searched in any case, because transformers would open what it found there.
    starts = (home, Path.cwd()) if len(source) < _LONGEST_PATH else ()
    paths = [os.path.join(start, os.path.expanduser(source)) for start in starts]
    found = next(filter(os.path.lexists, paths), None)
    if found is None and _INLINE.fullmatch(source) and (field != "path" or source.startswith("data:")):
        return source
    if paths and not access.allows(found or paths[0], home):
        raise MayPassLater(
            f"{source[:200]!r} lies outside the input's folder. To open it, name its folder with --allow-folder."
        )
    if found is None or not os.path.isfile(found):
        raise MayPassLater(f"There is no file {source[:200]!r}. A relative path starts at the input's folder.")
    return os.path.realpath(found)


def image_sources(cell: object, home: Path, access: Access) -> list[str]:
    """The images in a cell: a path, a URL, a file's bytes, the pair of those that `datasets` saves, or a list."""
    if isinstance(cell, list):
        return [source for item in cell for source in image_sources(item, home, access)]
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        return image_sources(cell.get("bytes") or cell.get("path"), home, access)
    if isinstance(cell, bytes):
        return [data_uri(cell)]
    if not isinstance(cell, str | None):
        raise ValueError(f"An image is given by its path, and this is a {type(cell).__name__}.")
    return [locate(home, access, cell)] if cell else []


def data_uri(image: bytes) -> str:
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"


def with_sources(prompt: Any, change: Callable[[str, str], str]) -> Any:
    """A copy of a chat or a request, with `change(source, its field's name)` in place of each source of media."""
    return _with_parts(prompt, lambda part: _changed(part, "", change))


def without_media(prompt: Any) -> Any:
    """A copy whose options can be checked without opening anything."""
    return _with_parts(prompt, lambda part: {"type": "text", "text": ""})


def _with_parts(prompt: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(prompt, dict) and isinstance(prompt.get("messages"), list):
        return prompt | {"messages": _with_parts(prompt["messages"], change)}
    if not isinstance(prompt, list):
        return prompt
    return [
        message | {"content": [change(part) if _is_media(part) else part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt
    ]


def sources_of(prompt: RowPrompt | None) -> list[str]:
    sources = []

    def note(source: str, field: str) -> str:
        sources.append(source)
        return source

    with_sources(prompt, note)
    return sources


def digest_files(prompt: RowPrompt | None) -> str | None:
    """A fingerprint of the contents of the files that a checked prompt names, if it names any."""
    digest, paths = hashlib.sha256(), list(filter(os.path.isabs, sources_of(prompt)))
    for path in filter(os.path.isfile, paths):  # base64 can begin with a slash too
        try:
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise MayPassLater(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()[:12] if paths else None


def _is_media(part: dict[str, Any]) -> bool:
    return part["type"] in _TYPES if part.get("type") else any(part.get(name) is not None for name in _TYPES)


def _changed(value: Any, field: str, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return value | {name: _changed(value[name], name, change) for name in _SOURCES if name in value}
    if isinstance(value, list):  # as a video's frames are
        return [_changed(item, field, change) for item in value]
    return change(value, field) if isinstance(value, str) else value
