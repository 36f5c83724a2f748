"""`grpo_rollout`."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from accelerate.utils import gather_object
from tqdm.auto import tqdm

from hf_ext.api.arguments import Arguments
from hf_ext.engine.routes import Router
from hf_ext.extras import import_extra
from hf_ext.options.request import Request, Seed
from hf_ext.options.stops import read_stops
from hf_ext.plugins.driver import Plugin
from hf_ext.results import Completion, forced_tokens
from hf_ext.trainer.processes import is_sharded, needs_same_input, root_weights
from hf_ext.watermark.picker import draw_seed

if TYPE_CHECKING:
    from trl import GRPOTrainer

# Options that must agree with the trainer, and the field of GRPOConfig that sets each.
_TRAINERS_OWN = {"num_return_sequences": "num_generations", "seed": "seed", "generation_config": "generation_kwargs"}


def grpo_rollout(**options: Any) -> Callable[[list[Any], "GRPOTrainer"], dict[str, Any]]:
    """Make a `rollout_func` for TRL's `GRPOTrainer`, which samples with our controls and on our engine.

    It uses the trainer's sampling settings, and computes a prompt once for its group. Tokens that a grammar or a
    budget forced are kept out of the loss. Reward functions get the `Completion`s as `hf_ext_completions`.
    GRPO is from Shao et al., "DeepSeekMath" (2024).

    Args:
        **options: `generate()`'s, such as `grammar`, `thinking_budget`, `stop` and `watermark`. The temperature, the
            seed and the size of a group come only from the `GRPOConfig`.

    Example:
        >>> from datasets import Dataset
        >>> from trl import GRPOConfig, GRPOTrainer
        >>> from hf_ext import grpo_rollout
        >>> def says_yes(hf_ext_completions, **_):
        ...     return [float(completion.parsed is True) for completion in hf_ext_completions]
        >>> trainer = GRPOTrainer(
        ...     "HuggingFaceTB/SmolLM2-135M-Instruct",
        ...     says_yes,
        ...     GRPOConfig("run", bf16=False),
        ...     train_dataset=Dataset.from_dict({"prompt": ["Is the sea salty?"]}),
        ...     rollout_func=grpo_rollout(grammar=bool),
        ... )
    """
    trl_models = import_extra("trl.models", "trl", "grpo_rollout")
    _check_options(options)
    progress = options.pop("progress", False)

    def rollout(prompts: list[Any], trainer: "GRPOTrainer") -> dict[str, Any]:
        _check_trainer(trainer)
        unwrapping = trl_models.unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
            gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
        )
        with unwrapping as model, root_weights(trainer.model), trainer.accelerator.autocast():
            # TRL repeats each prompt for its group, and a group may be split between processes.
            samples = math.gcd(*(len(list(copies)) for _, copies in itertools.groupby(prompts)))
            settings = _with_defaults(trainer, {"batch_size": len(prompts) // samples} | options)
            arguments = Arguments(model, trainer.processing_class, num_return_sequences=samples, **settings)
            requests = _as_rollouts(trainer, arguments.requests(prompts[::samples]), samples)
            completions = _run(trainer, arguments.router(requests), requests, progress)
        return _result(trainer, requests, completions)

    return rollout


def _check_options(options: Mapping[str, Any]) -> None:
    for name, field in _TRAINERS_OWN.items():
        if name in options:
            raise ValueError(f"grpo_rollout takes {name} from the trainer. Set GRPOConfig({field}=...) instead.")
    stops = options.get("stop") or options.get("stop_strings")
    if isinstance(options.get("grammar"), list | tuple) or (stops and read_stops(stops)[1]):
        raise TypeError("The trainer picks the prompts, so give one grammar and one list of stop strings for all.")


def _check_trainer(trainer: "GRPOTrainer") -> None:
    if trainer.use_vllm or trainer.use_transformers_continuous_batching:
        name = "use_vllm" if trainer.use_vllm else "use_transformers_continuous_batching"
        raise ValueError(f"grpo_rollout generates by itself. Leave {name} out of the GRPOConfig.")
    if needs_same_input(trainer):
        raise ValueError("grpo_rollout samples apart on each process, which tensor parallelism forbids. Use FSDP.")
    if len(trainer.environment_factories or ()) > 1:
        raise ValueError("TRL does not tell a rollout_func each prompt's environment. Pass one environment_factory.")
    if trainer.tools:
        warnings.warn(
            "The trainer has tools, so TRL keeps forced tokens in the loss, and generates the turns after a tool's "
            "result itself, without the options of grpo_rollout.",
            stacklevel=2,
        )


def _with_defaults(trainer: "GRPOTrainer", options: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's options over the trainer's."""
    config = trainer.generation_config
    defaults = {"generation_config": config, "use_cache": config.use_cache is not False, "tools": trainer.tools or None}
    if is_sharded(trainer):
        defaults["synced_gpus"] = True
    template = {"chat_template": trainer.chat_template} if trainer.chat_template else {}
    template |= {**trainer.chat_template_kwargs, **(options.get("chat_template_kwargs") or {})}
    return {**defaults, **options, "chat_template_kwargs": template}


def _as_rollouts(trainer: "GRPOTrainer", requests: list[Request], samples: int) -> list[Request]:
    """Give each request noise of its own, even where processes were seeded alike, and its watermark variety."""
    for options in {request.options for request in requests}:
        settings = options.settings
        if not settings.do_sample or settings.beams > 1 or settings.samples != samples:
            raise ValueError("GRPO needs one sample for each rollout. Leave out do_sample=False, num_beams and n.")
        if settings.temperature != trainer.temperature:
            raise ValueError(
                f"Rollouts would be sampled at temperature {settings.temperature}, and their loss computed at "
                f"{trainer.temperature}. Set it only as GRPOConfig(temperature=...)."
            )
        if options.watermark is not None and not options.watermark.varies:
            raise ValueError("With variety=False a group's rollouts are all alike, and teach nothing. Leave it out.")
        if any(isinstance(processor, Plugin) for processor in settings.processors):
            raise ValueError("A plug-in's forced tokens would stay in the loss. Pass grammar= or thinking_budget=.")
        if settings.assisted or settings.has_own_loop:
            raise ValueError("grpo_rollout drafts by itself. Leave out assistants, prompt lookup and custom_generate.")
    seed, accelerator = draw_seed(), trainer.accelerator
    return [
        replace(
            request,
            seed=Seed(seed, request.index * accelerator.num_processes + accelerator.process_index),
            variety=request.options.watermark is not None,
            notes_forced=True,
        )
        for request in requests
    ]


def _run(trainer: "GRPOTrainer", router: Router, requests: list[Request], progress: bool | None) -> list[Completion]:
    batches = [requests]
    if is_sharded(trainer):
        # Each process holds weights that the others need, so one with fewer batches repeats its last.
        batches = router.loop.batches(requests)
        batches += batches[-1:] * (max(gather_object([len(batches)])) - len(batches))
    results = (result for batch in batches for result in router.run(batch))
    shown = progress and trainer.accelerator.is_local_main_process
    done = dict(iter(tqdm(results, "Generating", sum(map(len, batches)), False, unit="output", disable=not shown)))
    return [done[request.index] for request in requests]


def _result(trainer: "GRPOTrainer", requests: list[Request], completions: list[Completion]) -> dict[str, Any]:
    """What TRL expects. Without log-probabilities it computes its own, as it does after `model.generate`."""
    rows = [list(completion.token_ids) for completion in completions]
    masks = [[int(not forced) for forced in forced_tokens(completion)] for completion in completions]
    for request, completion, ids, mask in zip(requests, completions, rows, masks, strict=True):
        # TRL takes whatever does not end in EOS for truncated, even after a stop string.
        has_room = len(request.prompt.ids) + len(ids) < request.options.settings.context
        if completion.finish_reason != "length" and ids[-1] not in trainer.eos_token_ids and has_room:
            ids.append(trainer.eos_token_ids[0])
            mask.append(0)
        elif completion.finish_reason == "length" and len(ids) > 1 and ids[-1] in trainer.eos_token_ids:
            del ids[-1], mask[-1]  # `close_at_limit` has steered it to this EOS, and so it was clipped
    if not any(map(any, masks)):
        warnings.warn(
            "Every token of these rollouts was forced, so they teach nothing. Loosen the grammar, or raise "
            "max_completion_length.",
            stacklevel=2,
        )
    return {
        "prompt_ids": [list(request.prompt.ids) for request in requests],
        "completion_ids": rows,
        "logprobs": None,
        "env_mask": masks,
        "hf_ext_completions": completions,
    }
