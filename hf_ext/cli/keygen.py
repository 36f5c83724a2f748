"""`hf-ext keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from hf_ext.watermark.keys import create_key_file


def keygen(path: Annotated[Path, typer.Argument(help="The file to create.")]) -> None:
    """Create a secret watermark key that only you can read."""
    try:
        create_key_file(path)
    except FileExistsError:
        raise ValueError(f"{path} exists, and a key is never overwritten. Use it, or choose another path.") from None
    typer.echo(f"Wrote a new key to {path}. Keep it secret, and keep it: detection needs it.", err=True)
