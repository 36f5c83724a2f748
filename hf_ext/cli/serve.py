"""`hf-ext serve`."""

import contextlib
import os
from typing import Annotated, Any

import typer

from hf_ext.cli import batch, options
from hf_ext.extras import import_extra

_KEY_VARIABLE = "HF_EXT_API_KEY"  # and no flag, since other users can see a process's arguments


def serve(
    model: batch.Model = options.DEFAULT_MODEL,
    dtype: batch.Dtype = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Requests that run at once (default 16 on a CPU, else 32).")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="A length limit that no request can pass.")] = None,
    thinking_budget: Annotated[int | None, typer.Option(min=0, help="The most reasoning tokens.")] = None,
    tool_format: Annotated[str, typer.Option(help="auto, or a preset such as hermes.")] = "auto",
    key_file: options.KeyFile = None,
    algorithm: options.Algorithm = None,
    alpha: options.Alpha = None,
    context_width: options.ContextWidth = None,
) -> None:
    """Serve a model to OpenAI's clients, until Ctrl-C.

    Clients must send the API key in the environment variable HF_EXT_API_KEY. Without it, a random one is printed.
    """
    import_extra("uvicorn", "serve", "hf-ext serve")
    mark = options.load_watermark(key_file, algorithm, alpha, context_width)

    from hf_ext.jobs.loading import Checkpoint, load_for_generation
    from hf_ext.jobs.precision import default_dtype
    from hf_ext.jobs.processes import Processes
    from hf_ext.server.function import serve as serve_model

    checkpoint, key = Checkpoint(model), os.environ.get(_KEY_VARIABLE) or None
    chosen = dtype or default_dtype(checkpoint, Processes().on_cpu)
    loaded = load_for_generation(model, True, "auto", chosen, checkpoint.takes_images)
    given: dict[str, Any] = {"batch_size": batch_size, "max_new_tokens": max_new_tokens, "watermark": mark}
    given |= {"thinking_budget": thinking_budget, "tool_format": tool_format}
    with (
        serve_model(*loaded, host=host, port=port, api_key=key, **given) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"OPENAI_BASE_URL={server.url}", flush=True)
        if key is None:
            print(f"OPENAI_API_KEY={server.api_key}", flush=True)
        server.wait()
