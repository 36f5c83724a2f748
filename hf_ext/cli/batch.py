"""The options, checks and last words of the commands that run a model on one prompt or on a table."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from hf_ext.cli.options import one_line
from hf_ext.display import terminal_safe
from hf_ext.jobs.access import Access
from hf_ext.jobs.identity import Identity
from hf_ext.jobs.rows import Prompting
from hf_ext.jobs.template import Template

if TYPE_CHECKING:
    from hf_ext.jobs.job import Summary

_INVALID_OUTPUT = 3

Source = Annotated[
    str | None,
    typer.Option(
        "--input", metavar="PATH", help="A CSV, TSV, .xlsx, Parquet, JSON or JSON Lines file, or a folder of texts."
    ),
]
Target = Annotated[
    str | None,
    typer.Option("--output", metavar="PATH", help="The results of --input, as JSON Lines. Run again to resume."),
]
TemplateText = Annotated[
    str | None, typer.Option(metavar="TEXT", help='Builds the message from a row\'s columns, like "Sort: {text}".')
]
ImageColumns = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A column of image paths for a vision model (default: image), or none."),
]
Images = Annotated[list[str] | None, typer.Option(metavar="PATH", help="An image that goes with one prompt.")]
AllowFolders = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH", exists=True, file_okay=False, help="A folder besides its own that --input may name or link to."
    ),
]
AllowUrls = Annotated[bool, typer.Option("--allow-urls", help="Fetch the URLs of media that --input names.")]
Model = Annotated[str, typer.Option(metavar="NAME", help="A hub name or a folder, of a model or a PEFT adapter.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"] | None,
    typer.Option(help="auto is the model's own. That is the default, except where a CPU is faster in float32."),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the prompt as text, without the chat template.")]


def check_mode(
    prompt: str | None,
    images: list[str] | None,
    source: str | None,
    target: str | None,
    for_tables: Mapping[str, object],
) -> None:
    """`for_tables` has the values of the other flags that need --input."""
    if (prompt is None) == (source is None):
        raise ValueError("Give either a prompt or --input.")
    if source is not None and target is None:
        raise ValueError("--input needs --output.")
    if source is not None and images:
        raise ValueError("--image goes with one prompt. For --input, use --image-column.")
    if prompt is not None and (target is not None or any(value is not None for value in for_tables.values())):
        raise ValueError(f"{', '.join(for_tables)} and --output need --input. To save one answer, redirect it with >.")


def read_prompting(
    system: str | None,
    raw: bool,
    template: str | None,
    image_columns: list[str] | None,
    access: Access,
    key_column: str | None = None,
    quote_column: str | None = None,
) -> tuple[Prompting, Identity]:
    """How rows become prompts, and that as a job's settings."""
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off.")
    columns = None if not image_columns else () if image_columns == ["none"] else tuple(image_columns)
    if raw and columns:
        raise ValueError("--image-column needs the chat template, which --raw turns off.")
    prompting = Prompting(
        system, raw, None if template is None else Template(template), columns, key_column, quote_column, access
    )
    settings = {"system": system, "raw": raw, "template": template, "image-column": image_columns or None}
    return prompting, settings | {"key-column": key_column, "quote-column": quote_column}


def given(settings: dict[str, Any]) -> Identity:
    """Without the flags that were left out, so that a new flag leaves older jobs' identity as it was."""
    return {name: value for name, value in settings.items() if value is not None and value is not False}


def report(target: str, summary: "Summary | None") -> None:
    if summary is None:
        return
    tally, speed = summary.tally, ""
    if summary.new_rows:
        count, unit = (summary.new_tokens, "tokens") if summary.new_tokens else (summary.new_rows, "rows")
        rate = count / max(summary.seconds, 1e-3)
        shown = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        speed = f" This run: {summary.new_rows} row(s), at {shown} {unit} a second."
    counts = f"Rows: {tally.rows}. Valid: {tally.valid}. Cut off: {tally.cut_off}. Failed: {tally.failed}."
    typer.echo(terminal_safe(f"{target} is complete. {counts}{speed}"), err=True)
    if tally.cut_off:
        advice = "--max-new-tokens raises it, for a new job."
        typer.echo(f"warning: {tally.cut_off} of {tally.rows} rows reached the length limit. {advice}", err=True)
    if tally.overruled:
        advice = 'is not what the model wanted to write. Their "overruled" says which.'
        typer.echo(f"warning: In {tally.overruled} of {tally.rows} rows, a value {advice}", err=True)
    if tally.unmarked:
        advice = 'too short or too constrained for the watermark to be found. Their "watermarked" is false.'
        typer.echo(f"warning: {tally.unmarked} of {tally.rows} rows are {advice}", err=True)
    if tally.partly_read:
        advice = 'Their "unread_pages" says which. Run OCR on them, or check their values.'
        typer.echo(f"warning: {tally.partly_read} of the PDFs have scanned pages with no text. {advice}", err=True)
    if tally.to_retry:
        advice = "Run the command again to retry them."
        typer.echo(f"warning: {tally.to_retry} of the failed rows may pass next time. {advice}", err=True)
    if tally.failed:
        fail(f"{tally.failed} of {tally.rows} rows failed. The first is {tally.first_failure}")


def fail(message: str) -> NoReturn:
    typer.echo(one_line("error", message), err=True)
    raise typer.Exit(_INVALID_OUTPUT)
