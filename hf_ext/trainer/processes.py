"""Share a request's batches among the training processes, and agree on the outcome."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from hf_ext.generation import Completion
from hf_ext.generation.request import Request

_T = TypeVar("_T")


def is_sharded(trainer: Any) -> bool:
    """Whether a forward pass needs the other processes."""
    return trainer.accelerator.num_processes > 1 and (
        trainer.is_fsdp_enabled
        or is_deepspeed_zero3_enabled()
        or _needs_same_input(trainer)
        or any(map(is_fsdp_managed_module, trainer.model.modules()))
    )


def _needs_same_input(trainer: Any) -> bool:
    return trainer.get_tp_size() > 1


def run_shared(trainer: Any, request: Request, progress: bool | None) -> list[Completion]:
    """Return every completion, in order, on every process."""
    accelerator, batches = trainer.accelerator, request.batches
    rank, size = (0, 1) if _needs_same_input(trainer) else (accelerator.process_index, accelerator.num_processes)
    mine = batches[rank::size]
    in_step = accelerator.num_processes > 1 and bool(request.settings["synced_gpus"])
    # Each process holds weights that the others need, so one that runs out of work repeats a prompt.
    fillers = [range(1)] * (len(batches[::size]) - len(mine)) if in_step else []
    shown = len(mine) > 1 and not trainer.args.disable_tqdm if progress is None else progress

    def work() -> dict[int, list[Completion]]:
        done = []
        hidden = not (shown and accelerator.is_local_main_process)
        with _root_weights(trainer.model), accelerator.autocast():
            for batch in tqdm(mine + fillers, desc="Generating", unit="batch", leave=False, disable=hidden):
                # The same noise at each evaluation, on whichever process, so that a change comes from the model.
                torch.manual_seed(trainer.args.seed + batch.start)
                done.append([reader.completion() for reader in request.run(batch)])
        return {batch.start: completions for batch, completions in zip(mine, done, strict=False)}

    if size == 1:
        return [completion for completions in work().values() for completion in completions]

    def packed() -> dict[int, list[Completion]]:
        return {start: _with_values(request, start, completions, False) for start, completions in work().items()}

    # Processes that step together wait inside the model, where no message reaches them: let a failure end the job.
    shares = gather_object([packed()]) if in_step else on_each_process(packed)
    found = {start: completions for share in shares for start, completions in share.items()}
    return [completion for start in sorted(found) for completion in _with_values(request, start, found[start], True)]


def on_each_process(work: Callable[[], _T]) -> list[_T]:
    """Return each process's result. If one raises, all do, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        gather_object([(None, f"{type(error).__name__}: {error}")])
        raise
    outcomes = gather_object([(result, "")])
    for rank, (_, problem) in enumerate(outcomes):
        if problem:
            raise RuntimeError(f"GenerationEvalCallback failed on process {rank}: {problem}")
    return [result for result, _ in outcomes]


def _with_values(request: Request, start: int, completions: list[Completion], present: bool) -> list[Completion]:
    """Drop or rebuild the parsed JSON answers: a type defined inside a function cannot be pickled."""
    changed = []
    for row, completion in enumerate(completions):
        grammar = request._reading(start + row // request.settings.copies).grammar
        if grammar is not None and grammar._schema is not None and completion.valid and not completion.tool_calls:
            value = grammar._schema.parse(completion.content) if present else None
            completion = dataclasses.replace(completion, parsed=value)
        changed.append(completion)
    return changed


@contextlib.contextmanager
def _root_weights(model: Any) -> Iterator[None]:
    """FSDP gathers the outermost weights in the outermost `forward`, which `generate` can go around."""
    with contextlib.ExitStack() as stack:
        if hasattr(model, "summon_full_params"):  # FSDP1
            stack.enter_context(model.summon_full_params(model, recurse=False, writeback=False))
        elif hasattr(model, "unshard"):  # FSDP2, whose outermost module may be a PEFT wrapper
            model.unshard()
            stack.callback(model.reshard)
        yield
