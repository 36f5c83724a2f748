"""`hf-ext check`."""

from typing import Annotated

import typer

from hf_ext.cli import batch


def check(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check this model, and print its route and its speed.")
    ] = None,
    dtype: batch.Dtype = None,
) -> None:
    """Check the kernels and the engine on this machine's devices, and print a report for a bug report.

    Without --model it uses tiny random models, and needs no network. The exit status is 1 if a check fails.
    """
    if dtype is not None and model is None:
        raise ValueError("--dtype needs --model. The tiny models are checked in float32 and in bfloat16.")

    import transformers

    from hf_ext.jobs.loading import Checkpoint, load_for_generation
    from hf_ext.jobs.precision import default_dtype
    from hf_ext.jobs.processes import Processes
    from hf_ext.selfcheck.report import check_machine, check_model, describe_machine

    transformers.logging.set_verbosity_error()
    for line in describe_machine():
        print(line.text, flush=True)
    if model is None:
        lines = check_machine()
    else:
        chosen = dtype or default_dtype(Checkpoint(model), Processes().on_cpu)
        lines = check_model(*load_for_generation(model, True, "auto", chosen))
    failures = 0
    for line in lines:
        print(line.text, flush=True)
        failures += line.has_failed
    print(f"{failures} of the checks failed." if failures else "No check failed.")
    raise typer.Exit(1 if failures else 0)
