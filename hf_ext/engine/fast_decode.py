"""Our engine as a loop for transformers' `custom_generate=` hook."""

from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from hf_ext.engine.architectures import can_pack, model_obstacle
from hf_ext.engine.choice import declined, mode_obstacle
from hf_ext.engine.model import CACHE_NAMES, logits_width
from hf_ext.engine.ours import show_columns
from hf_ext.engine.packed import PackedRunner
from hf_ext.engine.padded import PaddedRunner
from hf_ext.engine.processors import Recognised, recognise
from hf_ext.engine.row import Row, Rules
from hf_ext.engine.scheduler import ModelRunner, Scheduler
from hf_ext.frame import Call, running
from hf_ext.kernels import NoiseRule
from hf_ext.watermark.picker import draw_seed

_INPUTS = ("attention_mask", "position_ids", *CACHE_NAMES, "use_cache", "logits_to_keep")


def fast_decode(
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> torch.Tensor:
    """A faster loop for `model.generate(..., custom_generate=fast_decode)`.

    Tokens that a grammar or a budget forces share one forward pass with drafts, finished rows leave the batch, and one
    fused kernel samples. Greedy and watermarked calls give the ordinary loop's tokens, up to floating-point
    near-ties; other calls give its distribution.

    Raises:
        ValueError: with the reason, if the call needs transformers' own loop.

    Example:
        >>> from hf_ext import fast_decode
        >>> inputs = tokenizer("Is the sea salty?", return_tensors="pt")
        >>> output = model.generate(**inputs, max_new_tokens=5, custom_generate=fast_decode)
        >>> output.equal(model.generate(**inputs, max_new_tokens=5))
        True
    """
    if (current := running()) is None:
        raise ValueError("Do not call fast_decode yourself: use model.generate(..., custom_generate=fast_decode).")
    call, width = current.call, logits_width(model)
    found = recognise(logits_processor, stopping_criteria, bool(generation_config.do_sample), width, call.eos_ids)
    # A multimodal model that is given only text passes on an empty set of encoder outputs.
    given = (
        name
        for name, value in model_kwargs.items()
        if value is not None and not (isinstance(value, dict) and not value)
    )
    extra = sorted(set(given) - set(_INPUTS))
    obstacle = (
        mode_obstacle(lambda name: getattr(generation_config, name, None), call.assisted, call.user_cache)
        or found.obstacle
        or found.start_obstacle({call.prompt_length})
        or model_obstacle(model, call.synced_gpus, generation_config.max_length)
        or (extra and f"it passes {', '.join(extra)} to the model")
    )
    if obstacle or not found.eos_ids or call.pad_id is None:
        raise declined(obstacle or "it has no EOS token to pad finished rows with")

    rows = _rows(call, found, input_ids.tolist(), width)
    runner = _runner(model, rows, input_ids, model_kwargs.get("attention_mask"), model_kwargs.get("position_ids"))
    steps = Scheduler(runner, len(rows), input_ids.device).steps(iter([rows]))
    for _ in steps if call.streamer is None else show_columns(call.streamer, steps, rows, call.pad_id):
        pass
    output = np.full((len(rows), max(row.length for row in rows)), call.pad_id)
    for line, row in zip(output, rows, strict=True):
        line[: row.length] = row.tokens
    return torch.from_numpy(output).to(input_ids.device)


def _runner(
    model: PreTrainedModel,
    rows: list[Row],
    ids: torch.Tensor,
    mask: torch.Tensor | None,
    positions: torch.Tensor | None,
) -> ModelRunner:
    """Pack the rows if their only padding is on the left, and their positions are the usual ones."""
    real = torch.ones_like(ids) if mask is None else mask.long()
    positions = None if positions is None else positions.expand(*positions.shape[:-2], len(rows), -1)
    if positions is not None and can_pack(model):
        usual = (real == real.cummax(1).values) & ((positions == real.cumsum(1) - 1) | (real == 0))
        if usual.all() and real[:, -1].all():
            for row, padding in zip(rows, (1 - real).sum(1).tolist(), strict=True):
                row.fed = row.padding = padding
            return PackedRunner(model)
    return PaddedRunner(model, rows, ids, mask, positions)


def _rows(call: Call, found: Recognised, prompts: list[list[int]], width: int) -> list[Row]:
    assert call.max_length is not None
    copies, limit = call.copies(len(prompts)), (found.max_length or call.max_length) - call.prompt_length
    for driver in found.drivers:
        driver.check(len(prompts) // copies)
    markings = [picker.marking(call) for picker in found.pickers]
    if markings:
        noise = markings[0].noise
    else:
        noise = NoiseRule(0 if found.sampling.cut_offs is None else draw_seed(), call.prompt_length)
    ends = found.drivers[0].eos_masks(call, width) if found.drivers else None
    minimum, rows = call.min_length - call.prompt_length, []
    for r, ids in enumerate(prompts):
        sequences = [driver.begin(r // copies, ids, call.eos_ids, limit, minimum) for driver in found.drivers]
        variety = any(marking.varied for marking in markings)
        rules = Rules(found.sampling, noise, r, found.eos_ids, ends, limit, deadline=found.deadline, variety=variety)
        rows.append(Row(r, r // copies, ids, sequences, rules))
    return rows
