"""Have transformers check each request's settings before any request runs. It would check them batch by batch."""

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from hf_ext.devices import input_device
from hf_ext.engine.model import evaluating, logits_width
from hf_ext.options.request import Request
from hf_ext.wording import about_prompt

_FIELDS = frozenset(vars(GenerationConfig()))  # the only settings in which requests can differ


def check_settings(model: PreTrainedModel, requests: list[Request]) -> None:
    """Call `model.generate` once for each distinct set of settings, with a loop that never runs the model."""
    first_with = {request.options.settings: request for request in reversed(requests)}
    device = input_device(model)

    def try_processors(
        _: object, input_ids: torch.Tensor, logits_processor: LogitsProcessorList, **__: object
    ) -> torch.Tensor:
        # Some look at their settings only when they first see scores. Guidance would run the model.
        scores = torch.zeros(len(input_ids), logits_width(model))
        for processor in logits_processor:
            if not hasattr(processor, "model"):
                processor(input_ids, scores.to(device))
        return input_ids

    for settings, request in sorted(first_with.items(), key=lambda pair: pair[1].index):
        fields = {name: value for name, value in settings.kwargs.items() if name in _FIELDS}
        ids = torch.tensor([request.prompt.ids[-1:]], device=device)
        try:
            with evaluating(model):
                model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=request.limit,
                    custom_generate=try_processors,
                    **fields,
                )
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(about_prompt(request.position, "transformers rejects its settings. ", error)) from error
