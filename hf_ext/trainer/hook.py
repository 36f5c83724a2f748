"""Add metrics to a trainer's evaluations before anything reads them.

`on_evaluate` comes too late: the metrics are already in the log history and with the integrations, and an
`EarlyStoppingCallback` earlier in the list has looked at them. So two methods of the one trainer are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import Trainer


def extend_evaluations(trainer: Trainer, extend: Callable[[str, dict[str, float]], None]) -> None:
    """Call `extend(prefix, metrics)` on every process, once for each `evaluate()` and never for `predict()`."""
    evaluate, loop = trainer.evaluate, trainer.evaluation_loop
    evaluating = False
    owed: str | None = None

    @functools.wraps(evaluate)
    def extended_evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal evaluating, owed
        if evaluating:  # it calls itself for each of several datasets
            return evaluate(*args, **kwargs)
        evaluating, owed = True, kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
        try:
            return evaluate(*args, **kwargs)
        finally:
            evaluating, owed = False, None

    @functools.wraps(loop)
    def extended_loop(*args: Any, **kwargs: Any) -> Any:
        nonlocal owed
        output = loop(*args, **kwargs)
        if owed is not None:
            prefix, owed = owed, None
            extend(prefix, output.metrics)
        return output

    trainer.evaluate, trainer.evaluation_loop = extended_evaluate, extended_loop
