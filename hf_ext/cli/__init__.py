"""The `hf-ext` command. Its modules import torch only inside the commands that run a model, so --help is quick."""

import functools
import re
import sys
import warnings
from collections import Counter

import typer

from hf_ext.cli.check import check
from hf_ext.cli.classify import classify
from hf_ext.cli.detect import detect
from hf_ext.cli.export import export
from hf_ext.cli.extract import extract
from hf_ext.cli.generate import generate
from hf_ext.cli.keygen import keygen
from hf_ext.cli.options import one_line
from hf_ext.cli.serve import serve
from hf_ext.wording import for_command

_REPEATS = 5

# Pretty exceptions print local variables, and one of them may be a key.
app = typer.Typer(
    help="Run a Hugging Face model over your tables, with grammars and a watermark, and detect the watermark.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (extract, generate, classify, export, keygen, detect, serve, check):
    app.command()(command)


def _format_warning(shown: Counter[str], message: str | Warning, *_: object, **__: object) -> str:
    """Rows raise one warning with different numbers in it, and thousands of those would bury all else."""
    kind = re.sub(r"\d+", "", str(message))
    shown[kind] += 1
    if shown[kind] > _REPEATS:
        return ""
    last = " More like this are not shown." if shown[kind] == _REPEATS else ""
    return one_line("warning", for_command(message) + last) + "\n"


def _fail(message: str | Exception, status: int) -> None:
    print(one_line("error", for_command(message)), file=sys.stderr)
    sys.exit(status)


def main() -> None:
    """Run the command. A user's mistake gets one line and a non-zero exit."""
    warnings.formatwarning = functools.partial(_format_warning, Counter())
    try:
        sys.exit(app(prog_name="hf-ext", standalone_mode=len(sys.argv) == 1))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See --help.", 2)
    except (ValueError, TypeError, OSError, ImportError) as error:
        _fail(error, 1)
    except Exception as error:
        from hf_ext.devices import out_of_memory

        if not out_of_memory(error):
            raise
        _fail("Out of memory. Free the device, or use a shorter prompt, a smaller --dtype or a smaller --model.", 1)
