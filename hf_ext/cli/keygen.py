"""`hf-ext keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from hf_ext.watermark.keys import create_key_file, labelled_key, read_key_file


def keygen(
    path: Annotated[Path, typer.Argument(help="The file to create.")],
    key_file: Annotated[str | None, typer.Option(metavar="PATH", help="A master key, to derive the key from.")] = None,
    label: Annotated[str | None, typer.Option(help="Whose key to derive from the master key.")] = None,
) -> None:
    """Create a secret watermark key that only you can read: a random one, or one derived from a master key."""
    if (key_file is None) != (label is None):
        raise ValueError("To derive a key, give both --key-file and --label. For a random key, give neither.")
    if label == "":
        raise ValueError("--label must not be empty.")
    if label is not None and label != label.strip():  # as when a script reads a file with CRLF line ends
        raise ValueError("--label has a space or a line end around it, so `detect --labels` could not find its key.")
    key = None if key_file is None or label is None else labelled_key(read_key_file(key_file), label)
    try:
        create_key_file(path, key)
    except FileExistsError:
        raise ValueError(f"{path} exists, and a key is never overwritten. Use it, or choose another path.") from None
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. No key was made.") from None
    if key is None:
        typer.echo(f"Wrote a new key to {path}. Keep it secret, and keep it: detection needs it.", err=True)
    else:
        typer.echo(f"Wrote the key of {label!r} to {path}. Keep it secret.", err=True)
