"""`hf-ext detect`."""

import json
import re
import sys
import unicodedata
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hf_ext import display
from hf_ext.cli import options
from hf_ext.cli.samples import read_samples
from hf_ext.cli.texts import QUOTED, label_lines, shown, unquoted

if TYPE_CHECKING:
    from hf_ext.watermark import GumbelWatermark, KeyRing

_MAX_LABELS = 1_000_000

_Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE]...", help="Texts, or a job's results or table. None, or -, is standard input."),
]
_Columns = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="The column of a table to test (default: a job's answers).")
]
_KeyFiles = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="The watermark key, from `hf-ext keygen`. Repeat it to learn which key it was."),
]
_Labels = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A file with a label on each line. Tries the key that --key-file gives each."),
]
_Prompt = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The user's message that the text answers. It helps --model.")
]
_Tokenizer = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help=f"The tokenizer that wrote the text (default: --model's, else {options.DEFAULT_MODEL})."
    ),
]
_Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="A model with that tokenizer. It finds the mark in far less text.")
]


def detect(
    files: _Files = None,
    key_file: _KeyFiles = None,
    labels: _Labels = None,
    column: _Columns = None,
    tokenizer: _Tokenizer = None,
    model: _Model = None,
    prompt: _Prompt = None,
    raw: Annotated[bool, typer.Option("--raw", help="The text continues --prompt, with no chat template.")] = False,
    locate: Annotated[bool, typer.Option("--locate", help="List the marked passages of a mixed document.")] = False,
    threshold: Annotated[float, typer.Option(help="The highest p-value that counts as marked.")] = 0.01,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a file or row.")] = False,
    as_html: Annotated[bool, typer.Option("--html", help="Print a page with the text shaded by evidence.")] = False,
    encoding: options.Encoding = None,
    algorithm: options.Algorithm = None,
    alpha: options.Alpha = None,
    context_width: options.ContextWidth = None,
) -> None:
    """Test files or standard input for the watermark. The exit status is 0 whatever the verdict."""
    if not key_file:
        raise ValueError("Detection needs --key-file.")
    if labels is not None and len(key_file) > 1:
        raise ValueError("--labels needs one --key-file, which holds the master key.")
    if prompt is not None and (model is None or locate or not prompt):
        raise ValueError("--prompt needs some text and --model, and does not go with --locate.")
    if raw and prompt is None:
        raise ValueError("--raw needs --prompt.")
    if as_json and as_html:
        raise ValueError("Give only one of --json and --html.")
    if not 0 < threshold < 1:
        raise ValueError(f"--threshold must be strictly between 0 and 1, got {threshold}.")
    names = files or ["-"]
    if [*names, labels].count("-") > 1:
        raise ValueError("Standard input can be read only once. Give - once.")
    # Before the slow loading, and before any verdict is printed.
    samples = [sample for name in names for sample in read_samples(name, column or [], encoding)]
    mark = _load_keys(
        key_file, None if labels is None else _read_labels(labels, encoding), algorithm, alpha, context_width
    )

    from hf_ext.cli import verdicts  # these take seconds to import
    from hf_ext.jobs import loading
    from hf_ext.tokens.chats import takes_chats

    tokenizer_name = tokenizer or model or options.DEFAULT_MODEL
    loaded = loading.load_tokenizer(tokenizer_name)
    if prompt is not None and not raw and not takes_chats(loaded):
        raise ValueError(f"{tokenizer_name} has no chat template. Pass --raw if the text continues --prompt.")
    judge = None if model is None else loading.load_model(model)
    if judge is not None and judge.config.is_encoder_decoder:
        raise ValueError(f"--model must be a causal language model, and {model} is not. Give it as --tokenizer.")
    settings: dict[str, Any] = {"model": judge, "p_value_threshold": threshold}
    if prompt is not None:
        settings["prompt"] = prompt if raw else [{"role": "user", "content": prompt}]
    if tokenizer is None and model is None:  # the wrong tokenizer finds nothing, and nothing else would say why
        print(f"Using the tokenizer of {tokenizer_name}. Name another with --tokenizer.", file=sys.stderr)

    panels = []
    for sample in samples:
        if locate and sample.pooled:  # its offsets would be those of no cell
            continue
        text = sample.text
        found = (mark.locate if locate else mark.detect)(text, loaded, **settings)
        if as_json:
            place = {"file": sample.file} | ({} if sample.row is None else {"row": sample.row})
            print(json.dumps(place | verdicts.record(found, text)))
        elif as_html:
            panels += [f"<h2>{display.html_safe(sample.title)}</h2>", verdicts.panel(found, text)]
        else:
            report = display.terminal_safe(f"{sample.title}: {verdicts.report(found, text)}\n")
            sys.stdout.buffer.write(report.encode(sys.stdout.encoding, "backslashreplace"))
            sys.stdout.flush()
    if as_html:
        sys.stdout.buffer.write(display.page("Watermark detection", panels).encode())


def _load_keys(
    paths: list[str], labels: list[str] | None, algorithm: str | None, alpha: float | None, context_width: int | None
) -> "GumbelWatermark | KeyRing":
    """Several files make a ring whose labels are their paths."""
    marks: dict[str, Any] = {path: options.load_watermark(path, algorithm, alpha, context_width) for path in paths}
    if labels is None and len(marks) == 1:
        return marks[paths[0]]

    from hf_ext.watermark import KeyRing

    return KeyRing(marks if labels is None else {label: marks[paths[0]].derive(label) for label in labels})


def _read_labels(name: str, encoding: str | None) -> list[str]:
    """The distinct labels. A line that is misread gives a key that finds nothing, and no error."""
    lines = [unicodedata.normalize("NFC", line) for line in label_lines(name, encoding)]
    labels = list(dict.fromkeys(filter(None, map(unquoted, lines))))
    if not 0 < len(labels) <= _MAX_LABELS:
        raise ValueError(f"--labels needs 1 to {_MAX_LABELS:,} labels, one a line. {shown(name)} has {len(labels):,}.")
    if lines[0][0] in "[{" or all(re.search(r"[,;\t]", line) and not QUOTED.fullmatch(line) for line in lines):
        raise ValueError(
            f"{shown(name)} looks like a table or JSON. Write one label on each line, and nothing else. "
            "If each line is one label, put the first in double quotes."
        )
    return labels
