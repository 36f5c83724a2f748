"""`hf-ext export`."""

from typing import Annotated

import typer

from hf_ext.display import terminal_safe
from hf_ext.jobs.export import export_table


def export(
    results: Annotated[str, typer.Argument(metavar="RESULTS", help="The --output of a job.")],
    source: Annotated[str, typer.Option("--input", metavar="PATH", help="The --input of that job.")],
    target: Annotated[str, typer.Option("--output", metavar="PATH", help="The table: .csv, .tsv, .xlsx or .parquet.")],
    separator: Annotated[
        str | None, typer.Option(metavar="SIGN", help="Between the cells of a CSV: , ; or | (default: the input's).")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --output if it exists.")] = False,
) -> None:
    """Join a job's results to its input's columns, as CSV, a workbook or Parquet.

    Each parsed field gets a column. In CSV, text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    count = export_table(results, source, target, separator, overwrite)
    typer.echo(terminal_safe(f"Wrote {target}. Rows: {count}."), err=True)
