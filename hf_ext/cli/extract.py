"""`hf-ext extract`."""

import dataclasses
import functools
from pathlib import Path
from typing import Annotated

import typer

from hf_ext.cli import batch, options
from hf_ext.display import terminal_safe
from hf_ext.jobs.access import Access

_DOUBTFUL, _MAX_ERROR = 0.8, 0.05


def extract(
    schema: Annotated[Path, typer.Option(help="A file with the record's JSON schema. Describe each field in it.")],
    text: Annotated[str | None, typer.Argument(help="One document.")] = None,
    source: Annotated[
        str | None,
        typer.Option("--input", metavar="PATH", help="A table, or a folder of text, PDF, Word and HTML files."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--output", metavar="PATH", help="A .xlsx, .csv or .tsv table, or JSON Lines. Run again to resume."
        ),
    ] = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The column of documents (default: text).")] = None,
    allow_folder: batch.AllowFolders = None,
    encoding: options.Encoding = None,
    instructions: Annotated[str | None, typer.Option(metavar="TEXT", help="Added to the prompt.")] = None,
    examples: Annotated[
        str | None, typer.Option(metavar="PATH", help="A table of a few texts with their answers.")
    ] = None,
    answers: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A table of checked answers for some documents, to score against."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(help="With --answers, the share of unchecked values that may be wrong (default 0.05)."),
    ] = None,
    separator: Annotated[str | None, typer.Option(metavar="SIGN", help="Between the cells of a CSV: , ; or |.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a table that has been edited.")] = False,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most windows at a time.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The limit on what is written for a window.")
    ] = None,
    model: batch.Model = options.DEFAULT_MODEL,
    dtype: batch.Dtype = None,
) -> None:
    """Read a record from one document, or from each of a table or a folder.

    The table has the fields first, and then a column "check" that names the doubtful ones. With --answers, it also
    prints precision and recall, and finds the confidence above which values need no check. The exit status is 3 if a
    document fails.
    """
    for_tables = {"--column": column, "--answers": answers, "--separator": separator, "--overwrite": overwrite or None}
    batch.check_mode(
        text, None, source, target, for_tables | {"--allow-folder": allow_folder or None, "--batch-size": batch_size}
    )
    if max_error is not None and (answers is None or not 0 < max_error < 1):
        raise ValueError("--max-error needs --answers, and is a share between 0 and 1, such as 0.05.")
    schema_value = options.read_schema(schema)

    from hf_ext.extraction.fields import Division
    from hf_ext.grammar.schema import compile_schema
    from hf_ext.grammar.wrappers import unwrap_schema
    from hf_ext.jobs import labelled
    from hf_ext.jobs.document_rows import AS_THEY_ARE, DocumentRows
    from hf_ext.jobs.export import check_size, check_target, joined_rows
    from hf_ext.jobs.export.review import SUFFIXES, ReviewTable
    from hf_ext.jobs.tables import open_table

    access = Access(tuple(allow_folder or ()))
    open_input = functools.partial(open_table, as_documents=True, encoding=encoding, access=access)
    division, review = Division(compile_schema(unwrap_schema(schema_value))), None
    shown = [] if examples is None else labelled.read_labelled(examples, "--examples", division, column, encoding)
    if source is None or target is None:
        pairs, known = labelled.example_pairs(shown, division, None), {}
    else:
        if Path(target).suffix.lower() in SUFFIXES:
            check_target(target, separator, True, [name for name in (source, examples, answers) if name])
            review = ReviewTable(target, overwrite)
        elif separator or overwrite or Path(target).suffix.lower() in (".parquet", ".xls", ".ods"):
            raise ValueError("For a table, --output must end in .xlsx, .csv or .tsv.")
        with open_input(source) as table:
            check_size(target, table)
            matcher = labelled.Matcher(DocumentRows(table, column=column))
            pairs = labelled.example_pairs(shown, division, matcher)
            checked = (
                [] if answers is None else labelled.read_labelled(answers, "--answers", division, column, encoding)
            )
            known = labelled.answers_by_row(checked, pairs, matcher)

    from hf_ext.cli.answer import load_for_one, print_record
    from hf_ext.extraction.function import extract as extract_documents
    from hf_ext.jobs.extraction import Extracting, record_of
    from hf_ext.jobs.job import Job, run_job

    arguments = {
        "schema": schema_value,
        "instructions": instructions,
        "examples": pairs,
        "max_new_tokens": max_new_tokens,
    }
    settings = {"command": "extract", "column": column, "encoding": encoding} | {
        name.replace("_", "-"): v for name, v in arguments.items()
    }
    method = functools.partial(Extracting, batch_size=batch_size, **arguments)
    job = Job(
        model,
        dtype,
        dataclasses.replace(AS_THEY_ARE, access=access),
        method,
        batch.given(settings),
        rows=functools.partial(DocumentRows, column=column),
    )
    if source is None or target is None:
        [found] = extract_documents(*load_for_one(job, text or "", []), **arguments)  # type: ignore[arg-type]
        print_record(record_of(found))
        if not found.valid:
            batch.fail(found.error)
        return
    results = target if review is None else review.results
    if (summary := run_job(job, source, results, batch_size)) is None:
        return
    with open_input(source) as table:
        threshold = None
        if known:
            records = (record for _, record in joined_rows(table, results))
            report = labelled.score(records, known, division, max_error or _MAX_ERROR)
            threshold = report.threshold
            typer.echo(terminal_safe(str(report)))
        if review is not None:
            doubtful = review.write(table, division.columns(), _DOUBTFUL if threshold is None else threshold, separator)
            typer.echo(_doubts(doubtful, table.count * len(division.columns()), threshold), err=True)
    batch.report(target, summary)


def _doubts(doubtful: int, total: int, threshold: float | None) -> str:
    counted = f'The column "check" names {doubtful} of {total} values, whose confidence is below'
    if threshold is not None:
        return f"{counted} {threshold:.4g}."
    return f"{counted} {_DOUBTFUL}. The others can be wrong too: --answers measures how often."
