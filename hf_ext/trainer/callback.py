"""`GenerationEvalCallback`."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from hf_ext.api.arguments import Arguments
from hf_ext.engine.routes import Router
from hf_ext.options.request import Request
from hf_ext.results import Completion
from hf_ext.tokens.chats import TokenizerOrProcessor, is_processor
from hf_ext.trainer import metrics, samples
from hf_ext.trainer.examples import read_examples
from hf_ext.trainer.hook import extend_evaluations
from hf_ext.trainer.isolation import isolated
from hf_ext.trainer.processes import is_sharded, on_each_process, run_shared
from hf_ext.trainer.rehearsal import rehearse

_FOLDER = "_generations"  # the underscore keeps the evaluation data out of `trainer.push_to_hub()`


class GenerationEvalCallback(TrainerCallback):
    """Generates at each of a `Trainer`'s evaluations, and adds the results to that evaluation's metrics.

    It reports `eval_truncated_rate` and, where they apply, `eval_valid_rate`, `eval_reasoning_tokens` and
    `eval_watermark_rate`. The completions are saved in `_generations/` under the trainer's `output_dir`.
    Training is not affected. Build it on every process, and pass it to `trainer.add_callback`.

    Args:
        trainer: The trainer that it will be added to.
        prompts: As for `generate()`, or dataset rows with `"prompt"` (and `"completion"`) or `"messages"`.
            A chat's closing assistant message is its answer, which the model is not shown.
        references: One value for each prompt; by default, the prompts' own answers. Label ids are decoded.
        compute_metrics: Called as `compute_metrics(completions, references)` on the main process, with one
            reference for each completion, or with `None`. It returns a dict of numbers.
        name: Tells several of these callbacks apart: `name="json"` reports `eval_json_valid_rate`.
        tokenizer: By default, the trainer's `processing_class`.
        **options: Any of `generate()`'s.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> from hf_ext import GenerationEvalCallback
        >>> data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
        >>> trainer = Trainer(model, TrainingArguments("run"), eval_dataset=data, processing_class=tokenizer)
        >>> trainer.add_callback(GenerationEvalCallback(trainer, ["Is the sea salty?"], grammar=bool))
        >>> metrics = trainer.evaluate()
        >>> metrics["eval_valid_rate"]
        1.0
    """

    def __init__(
        self,
        trainer: Trainer,
        prompts: Any,
        references: Any = None,
        compute_metrics: Callable[[list[Completion], Any], Mapping[str, Any]] | None = None,
        *,
        name: str = "",
        tokenizer: TokenizerOrProcessor | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(trainer, "evaluation_loop"):
            raise TypeError(
                f"Expected a Trainer, got {type(trainer).__name__}. Build the trainer first, and then call "
                "trainer.add_callback(GenerationEvalCallback(trainer, prompts))."
            )
        _check_name(trainer, name)
        _check_metric_function(compute_metrics)
        self._trainer, self._name, self._compute_metrics = trainer, name, compute_metrics
        source = trainer.processing_class if tokenizer is None else tokenizer
        self._tokenizer = _find_tokenizer(source)
        self._processing_class = source if is_processor(source) else self._tokenizer
        self._prompts, self._asked, self._references = read_examples(prompts, references, self._tokenizer)
        samples.as_data([self._prompts, self._references])  # what cannot be saved should fail now
        self._progress = options.pop("progress", None)
        self._options = options
        model = self._model()
        with isolated(model, self._tokenizer, trainer.args):
            router, requests = self._requests(model, streamer=None)
            rehearse(router, requests)
        self._check_best_metric(requests)
        extend_evaluations(trainer, self._extend)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """Called by the trainer."""
        if state is not self._trainer.state:
            raise ValueError("This GenerationEvalCallback was built for another trainer. Build one for this trainer.")

    on_evaluate = on_train_begin

    def _model(self) -> PreTrainedModel:
        """Looked up at each use, since `model_init` and FSDP replace it."""
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        if not hasattr(model, "generate"):
            raise TypeError(f"The trainer's {type(model).__name__} cannot generate. Train a language model.")
        return model

    def _requests(self, model: PreTrainedModel, **overrides: Any) -> tuple[Router, list[Request]]:
        options = self._options | overrides
        if getattr(options.get("generation_config"), "use_cache", None) is None:
            options.setdefault("use_cache", True)  # models are often loaded for training with it off
        if is_sharded(self._trainer) and not options.setdefault("synced_gpus", True):
            raise ValueError("The weights are sharded, so synced_gpus=False would hang. Leave it out.")
        arguments = Arguments(model, self._processing_class, **options)
        requests = arguments.requests(self._asked)
        return arguments.router(requests), requests

    def _label(self, prefix: str) -> str:
        return f"{prefix}_{self._name}" if self._name else prefix

    def _check_best_metric(self, requests: list[Request]) -> None:
        args = self._trainer.args
        chosen = f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"
        ours = chosen.removeprefix(f"{self._label('eval')}_")
        has_own_metrics = self._compute_metrics is not None or self._trainer.compute_metrics is not None
        if ours in metrics.NEEDS and ours not in metrics.counted_rows(requests) and not has_own_metrics:
            raise ValueError(f"metric_for_best_model is {chosen}, which needs {metrics.NEEDS[ours]}.")
        if ours == "truncated_rate":
            args.greater_is_better = False  # transformers assumes True of every metric but a loss

    def _extend(self, prefix: str, found: dict[str, float]) -> None:
        trainer = self._trainer
        if self not in trainer.callback_handler.callbacks:
            return
        model, label = self._model(), self._label(prefix)
        with isolated(model, self._tokenizer, trainer.args):
            torch.manual_seed(trainer.args.seed)  # the same noise at each evaluation and on every process
            router, requests = self._requests(model)
            completions = run_shared(trainer, router, requests, self._progress)
            # One process decides, or a metric with any chance in it could stop some early and not others.
            main = trainer.accelerator.is_main_process
            reported = on_each_process(lambda: self._report(label, requests, completions) if main else [])[0]
        for name, value in reported:
            key = f"{label}_{name.removeprefix(f'{label}_')}"
            if key in found:
                raise ValueError(f"The evaluation already has a metric {key}. Rename yours, or pass another name=.")
            found[key] = value

    def _report(self, label: str, requests: list[Request], completions: list[Completion]) -> list[tuple[str, float]]:
        step, marks = self._trainer.state.global_step, [request.options.settings.watermark for request in requests]
        detections = [m and m.detect(c.token_ids, self._tokenizer) for m, c in zip(marks, completions, strict=True)]
        references = self._references and [self._references[request.position] for request in requests]
        first = {request.position: request.index for request in reversed(requests)}
        records = (
            samples.record(
                step,
                request.position,
                request.index - first[request.position],
                self._prompts[request.position],
                references[request.index] if references else None,
                completions[request.index],
                detections[request.index],
            )
            for request in requests
        )
        # Saved first, to show what a failing metric was given. A prefix such as "val/main" is no file name.
        stem = re.sub(r"[^\w-]", "_", f"{label}-step-{step}")
        samples.save(Path(self._trainer.args.output_dir) / _FOLDER, stem, records)
        reported = list(metrics.built_in(requests, completions, detections).items())
        if self._compute_metrics is not None:
            reported += metrics.read_metrics(self._compute_metrics(completions, references)).items()
        return reported


def _check_name(trainer: Trainer, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]*", name):
        raise ValueError(f'name must be made of letters, digits, "_" and "-", got {name!r}.')
    for other in trainer.callback_handler.callbacks:
        if isinstance(other, GenerationEvalCallback) and other._name == name:
            raise ValueError(
                "The trainer already has a GenerationEvalCallback that reports under this name. Pass another name=, "
                "or first call trainer.remove_callback(GenerationEvalCallback)."
            )


def _check_metric_function(function: Callable[..., object] | None) -> None:
    try:
        if function is not None:
            inspect.signature(function).bind("completions", "references")
    except TypeError:
        raise TypeError("compute_metrics must be a function of two arguments: (completions, references).") from None


def _find_tokenizer(source: object) -> PreTrainedTokenizerBase:
    tokenizer = source if isinstance(source, PreTrainedTokenizerBase) else getattr(source, "tokenizer", None)
    if tokenizer is None:
        raise ValueError("There is no tokenizer. Pass tokenizer=, or give the trainer one as processing_class=.")
    return tokenizer
