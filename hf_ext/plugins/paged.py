"""Refuse our plug-ins where transformers' continuous batching would drop them.

`generate_batch()`, and so `cache_implementation="paged"`, never look at `logits_processor=`. No plug-in is called that
could object, and the text comes out unmarked and unconstrained. So building the first plug-in puts a check before
`generate_batch`. Importing changes nothing, and a call without our plug-ins goes through as it is.
"""

import functools
from typing import Any

from transformers import GenerationMixin

from hf_ext.frame import processors_left_behind


class RefusesPaging:
    """A plug-in that needs each row's tokens, which continuous batching does not show."""

    def __init__(self) -> None:
        _check_generate_batch()


@functools.cache
def _check_generate_batch() -> None:
    owner = next(base for base in GenerationMixin.__mro__ if "generate_batch" in vars(base))
    generate_batch = owner.generate_batch

    @functools.wraps(generate_batch)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = [*processors_left_behind(), *(kwargs.get("logits_processor") or ())]
        for plug_in in [*given, *(kwargs.get("stopping_criteria") or ())]:
            if isinstance(plug_in, RefusesPaging):
                raise ValueError(
                    f"Continuous batching would drop the {type(plug_in).__name__}. Leave out "
                    'cache_implementation="paged", or use hf_ext.generate(..., continuous_batching_config=...).'
                )
        return generate_batch(*args, **kwargs)

    owner.generate_batch = checked
