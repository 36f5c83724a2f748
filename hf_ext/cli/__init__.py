"""The `hf-ext` command."""

import sys
import warnings
from typing import Any

import typer

from hf_ext.cli.detect import detect
from hf_ext.cli.generate import generate
from hf_ext.cli.keygen import keygen
from hf_ext.display import terminal_safe

# Pretty exceptions print local variables, and one of them may be a key.
app = typer.Typer(
    help="Generate constrained, watermarked text with a Hugging Face model, and detect the watermark.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (keygen, generate, detect):
    app.command()(command)


def _one_line(kind: str, message: object) -> str:
    return f"{kind}: {terminal_safe(' '.join(str(message).split()))}\n"


def _format_warning(message: Any, *_: Any, **__: Any) -> str:
    return _one_line("warning", message)


def main() -> None:
    """Run the command. A user's mistake gets one line and a non-zero exit."""
    warnings.formatwarning = _format_warning
    try:
        sys.exit(app(prog_name="hf-ext", standalone_mode=len(sys.argv) == 1))
    except typer.TyperException as error:
        sys.stderr.write(_one_line("error", f"{error.format_message()} See --help."))
        sys.exit(2)
    except (ValueError, TypeError, OSError) as error:
        sys.stderr.write(_one_line("error", error))
        sys.exit(1)
