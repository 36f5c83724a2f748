"""Fetch the media that rows name by URL. transformers would wait for ever, and take an error page for the file."""

import dataclasses
import functools
import http.client
import string
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path, PurePosixPath
from typing import IO

from hf_ext.jobs.access import MayPassLater
from hf_ext.jobs.media import is_url, with_sources
from hf_ext.jobs.rows import InputRow

SILENT_SECONDS, TOTAL_SECONDS, MAX_BYTES = 30, 600, 2**30
_BUSY = (408, 425, 429)  # the statuses below 500 that ask to come back later
_BLOCK_BYTES = 2**20


def downloaded(row: InputRow, folder: Path) -> InputRow:
    """The row with a file in `folder` in place of each URL. Raises `ValueError` if one cannot be had."""
    return dataclasses.replace(row, prompt=with_sources(row.prompt, functools.partial(_saved, folder)))


def _saved(folder: Path, source: str, field: str) -> str:
    if not is_url(source):
        return source
    suffix = PurePosixPath(urllib.parse.urlsplit(source).path).suffix  # which tells some decoders the format
    is_plain = suffix[1:].isalnum() and len(suffix) < 8
    with tempfile.NamedTemporaryFile(dir=folder, suffix=suffix if is_plain else "", delete=False) as file:
        download(source, file)
    return file.name


def download(url: str, file: IO[bytes]) -> None:
    problem = f"Cannot fetch {url.partition('?')[0][:200]}"  # a query may hold a signature
    request = urllib.request.Request(urllib.parse.quote(url, string.punctuation), headers={"User-Agent": "hf-ext"})
    deadline = time.monotonic() + TOTAL_SECONDS
    try:
        with urllib.request.urlopen(request, timeout=SILENT_SECONDS) as response:
            announced, size = int(response.headers.get("Content-Length", 0)), 0
            while max(announced, size) <= MAX_BYTES and (block := response.read1(_BLOCK_BYTES)):
                size += file.write(block)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"timed out after {TOTAL_SECONDS} seconds")
    except urllib.error.HTTPError as error:
        kind = MayPassLater if error.code >= 500 or error.code in _BUSY else ValueError
        raise kind(f"{problem}: the server answered {error.code}.") from None
    except http.client.InvalidURL:
        raise ValueError(f"{problem}: it is not a valid URL.") from None
    except (OSError, http.client.HTTPException) as error:
        raise MayPassLater(f"{problem}: {getattr(error, 'reason', error)}.") from None
    if max(announced, size) > MAX_BYTES:
        raise ValueError(f"{problem}: it is past the limit of {MAX_BYTES:,} bytes.")
    if size < announced:
        raise MayPassLater(f"{problem}: the connection ended early.")
