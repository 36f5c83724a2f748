"""`hf-ext classify`."""

import csv
import dataclasses
import functools
import os
from typing import Annotated

import typer

from hf_ext.cli import batch, options
from hf_ext.cli.texts import label_lines, unquoted
from hf_ext.jobs.access import Access
from hf_ext.jobs.results import begun_job


def classify(
    prompt: Annotated[str | None, typer.Argument(help="What to ask the model.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="A label. Repeat it for each.")] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="PATH", help="A text file with a label on each line, or a list like a,b.")
    ] = None,
    source: batch.Source = None,
    target: batch.Target = None,
    template: batch.TemplateText = None,
    image_column: batch.ImageColumns = None,
    image: batch.Images = None,
    allow_folder: batch.AllowFolders = None,
    allow_urls: batch.AllowUrls = False,
    encoding: options.Encoding = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most rows in one pass (default 32).")] = None,
    model: batch.Model = options.DEFAULT_MODEL,
    dtype: batch.Dtype = None,
    system: batch.System = None,
    raw: batch.Raw = False,
) -> None:
    """Find the likeliest label, and each label's probability, for one prompt or each row of a table.

    The model sees the labels only if the prompt lists them. With --input and --output it is a batch job, as for
    generate. The exit status is 3 if a row fails.
    """
    for_tables: dict[str, object] = {
        "--template": template,
        "--image-column": image_column or None,
        "--batch-size": batch_size,
    }
    for_tables |= {"--allow-folder": allow_folder or None, "--allow-urls": allow_urls or None}
    batch.check_mode(prompt, image, source, target, for_tables)
    prompting, settings = batch.read_prompting(
        system, raw, template, image_column, Access(tuple(allow_folder or ()), allow_urls)
    )
    if bool(label) == (labels is not None):
        raise ValueError("Give either --label, once for each label, or --labels with a file of them.")
    texts = (
        list(label or ())
        if labels is None
        else _read_labels(labels, encoding, begun_job(target).get("label") if target else None)
    )
    if len(texts) < 2:
        raise ValueError(
            f"{texts[0][:80]!r} is the only label, so it would always win. Repeat --label for each label, "
            "or write one on each line of --labels."
        )

    from hf_ext.api.classify import classify as classify_prompts
    from hf_ext.cli.answer import load_for_one, print_record
    from hf_ext.jobs.classification import Labelling
    from hf_ext.jobs.job import Job, run_job
    from hf_ext.prompts.labels import read_labels

    read_labels(texts)  # which refuses empty and repeated ones, before the model loads
    settings = {"command": "classify", "label": texts} | batch.given(settings | {"encoding": encoding})
    job = Job(model, dtype, prompting, functools.partial(Labelling, labels=texts), settings)
    if prompt is not None:
        [found] = classify_prompts(*load_for_one(job, prompt, image or []), texts)
        print_record(dataclasses.asdict(found))
    else:
        assert source is not None and target is not None
        batch.report(target, run_job(job, source, target, batch_size))


def _read_labels(given: str, encoding: str | None, stored: list[str] | None) -> list[str]:
    """`stored` has the labels of the job that resumes. Earlier releases kept a line's quotation marks."""
    try:
        lines = [given] if "," in given and not os.path.exists(given) else label_lines(given, encoding)
    except OSError as error:
        raise ValueError(f"Cannot read --labels {given}: {error.strerror}. Give a file, or repeat --label.") from None
    if not lines:
        raise ValueError(f"{given} has no labels. Write one on each line.")
    if len(lines) == 1:  # one label would be no choice, so this is a list
        return [cell.strip() for cell in next(csv.reader([" ".join(lines[0].splitlines())], skipinitialspace=True))]
    return lines if lines == stored else list(map(unquoted, lines))
