"""Share a request's batches among the training processes, and agree on the outcome."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import PreTrainedModel, Trainer
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from hf_ext.engine.base import by_prompt
from hf_ext.engine.routes import Router
from hf_ext.grammar.grammar import schema_of
from hf_ext.options.request import Request
from hf_ext.results import Completion

_T = TypeVar("_T")


def is_sharded(trainer: Trainer) -> bool:
    """Whether a forward pass needs the other processes."""
    return trainer.accelerator.num_processes > 1 and (
        trainer.is_fsdp_enabled
        or is_deepspeed_zero3_enabled()
        or needs_same_input(trainer)
        or any(map(is_fsdp_managed_module, trainer.model.modules()))
    )


def needs_same_input(trainer: Trainer) -> bool:
    return trainer.get_tp_size() > 1


def run_shared(trainer: Trainer, router: Router, requests: list[Request], progress: bool | None) -> list[Completion]:
    """Return every completion, in order, on every process."""
    accelerator, batches = trainer.accelerator, router.loop.batches(requests)
    rank, size = (0, 1) if needs_same_input(trainer) else (accelerator.process_index, accelerator.num_processes)
    mine = batches[rank::size]
    in_step = accelerator.num_processes > 1 and bool(requests[0].options.settings.synced_gpus)
    # Each process holds weights that the others need, so one that runs out of work repeats a prompt.
    fillers = [by_prompt(requests)[0]] * (len(batches[::size]) - len(mine)) if in_step else []
    shown = len(mine) > 1 and not trainer.args.disable_tqdm if progress is None else progress

    def work() -> dict[int, Completion]:
        share = [request for batch in mine for request in batch]
        hidden = not (shown and accelerator.is_local_main_process)
        with root_weights(trainer.model), accelerator.autocast():
            results = (result for batch in (mine if in_step else [share]) for result in router.run(batch))
            done = dict(iter(tqdm(results, "Generating", len(share), unit="output", leave=False, disable=hidden)))
            for batch in fillers:
                list(router.run(batch))
        return done

    if size == 1:
        return [completion for _, completion in sorted(work().items())]

    def packed() -> dict[int, Completion]:
        return {index: _with_value(requests[index], completion, False) for index, completion in work().items()}

    # Processes that step together wait inside the model, where no message reaches them: let a failure end the job.
    shares = gather_object([packed()]) if in_step else on_each_process(packed)
    found = {index: completion for share in shares for index, completion in share.items()}
    return [_with_value(request, found[request.index], True) for request in requests]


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


def _with_value(request: Request, completion: Completion, present: bool) -> Completion:
    """Drop or rebuild a parsed JSON answer: a type defined inside a function cannot be pickled."""
    grammar = request.options.controls.grammar
    schema = None if grammar is None else schema_of(grammar)
    if schema is None or not completion.valid or completion.tool_calls:
        return completion
    return dataclasses.replace(completion, parsed=schema.parse(completion.content) if present else None)


@contextlib.contextmanager
def root_weights(model: PreTrainedModel) -> Iterator[None]:
    """FSDP gathers the outermost weights in the outermost `forward`, which `generate` can go around."""
    with contextlib.ExitStack() as stack:
        if hasattr(model, "summon_full_params"):  # FSDP1
            stack.enter_context(model.summon_full_params(model, recurse=False, writeback=False))
        elif hasattr(model, "unshard"):  # FSDP2, whose outermost module may be a PEFT wrapper
            model.unshard()
            stack.callback(model.reshard)
        yield
