"""Options and loading that the commands share."""

import codecs
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hf_ext.display import terminal_safe

if TYPE_CHECKING:
    from hf_ext.watermark import GumbelWatermark

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _known_encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise typer.BadParameter(f"{name!r} is no known encoding. Try cp1252, shift_jis or utf-16-le.") from None
    return name and codecs.lookup(name).name


Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_known_encoding,
        help="Of CSV and text files that have no byte-order mark, such as cp1252 (default: UTF-8).",
    ),
]
KeyFile = Annotated[str | None, typer.Option(metavar="PATH", help="The watermark key, from `hf-ext keygen`.")]
Algorithm = Annotated[str | None, typer.Option(help="gumbel (the default) or dual_key_gumbel.")]
Alpha = Annotated[float | None, typer.Option(help="The second key's share under dual_key_gumbel (default 0.1).")]
ContextWidth = Annotated[int | None, typer.Option(help="How many tokens seed each pick (default 4).")]


def one_line(kind: str, message: object) -> str:
    return f"{kind}: {terminal_safe(' '.join(str(message).split()))}"


def read_schema(path: Path) -> dict[str, Any] | bool:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read --schema {path}: {error.strerror}. Give a file with a JSON schema.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}.") from None
    if not isinstance(value, dict | bool):
        raise ValueError(f'{path} must hold a JSON schema, which is an object like {{"type": "object"}}.')
    return value


def load_watermark(
    key_file: str | None,
    algorithm: str | None,
    alpha: float | None,
    context_width: int | None,
    variety: bool | None = None,
) -> "GumbelWatermark | None":
    from hf_ext.watermark import GumbelWatermark

    given: dict[str, Any] = {"algorithm": algorithm, "alpha": alpha, "context_width": context_width}
    given = {name: value for name, value in given.items() if value is not None}
    if key_file is None and given:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs --key-file.")
    if key_file is None and variety is not None:
        raise ValueError(f"--{'' if variety else 'no-'}variety needs --key-file. Without a watermark, samples vary.")
    if alpha is not None and algorithm != "dual_key_gumbel":
        raise ValueError("--alpha applies only to --algorithm dual_key_gumbel.")
    return None if key_file is None else GumbelWatermark(key_file=key_file, variety=variety is not False, **given)
