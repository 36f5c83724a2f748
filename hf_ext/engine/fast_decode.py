"""Our engine as a loop for transformers' `custom_generate=` hook."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from hf_ext.engine.decoding import Decoding, StarvedPicks
from hf_ext.engine.model import CACHE_NAMES, evaluating, logits_width
from hf_ext.engine.obstacles import RESCALES, declined, fixed_positions, mode_obstacle, model_obstacle, warn_of_loop
from hf_ext.engine.passes.hooks import HookChangesValues
from hf_ext.engine.passes.trial import trial_of
from hf_ext.engine.processors import Recognised, recognise
from hf_ext.engine.row import Row, Rules
from hf_ext.engine.session import Session
from hf_ext.engine.work import Work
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
    near-ties; other calls give its distribution. A model that cannot be packed runs in that loop, with a warning.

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
        or model_obstacle(model, call.synced_gpus)
        or (generation_config.max_length > fixed_positions(model) and RESCALES)
        or (extra and f"it passes {', '.join(extra)} to the model")
    )
    if obstacle or not found.eos_ids or call.pad_id is None:
        raise declined(obstacle or "it has no EOS token to pad finished rows with")

    paddings = _paddings(input_ids, model_kwargs.get("attention_mask"), model_kwargs.get("position_ids"))
    with evaluating(model):
        while paddings is not None and (trial := trial_of(model)).obstacle is None:
            rows, shown = _rows(call, found, input_ids.tolist(), width), 0
            try:
                with closing(_settled_lengths(Session(model, trial), rows, paddings)) as lengths:
                    for length in lengths:
                        if call.streamer is not None:  # which expects one token of each row at a time
                            for column in _columns(rows, call.prompt_length + shown, length, call.pad_id).T:
                                call.streamer.put(column)
                            shown = length - call.prompt_length
            except HookChangesValues:  # so the model has to be tried again, with that hook
                if shown:
                    raise
                continue
            if call.streamer is not None:
                call.streamer.end()
            return _columns(rows, 0, max(row.length for row in rows), call.pad_id).to(input_ids.device)
    warn_of_loop("its mask or positions are not the usual ones" if paddings is None else str(trial.obstacle))
    loop_inputs = logits_processor, stopping_criteria, generation_config
    return model._sample(input_ids, *loop_inputs, streamer=call.streamer, **model_kwargs)


def _paddings(ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None) -> list[int] | None:
    """Each row's, if the only padding is on the left, and the positions are the usual ones."""
    real = torch.ones_like(ids) if mask is None else mask.long()
    counted = real.cumsum(1) - 1
    usual = (real == real.cummax(1).values) & (((counted if positions is None else positions) == counted) | (real == 0))
    return (1 - real).sum(1).tolist() if usual.all() and real[:, -1].all() else None


def _settled_lengths(session: Session, rows: list[Row], paddings: list[int]) -> Generator[int, None, None]:
    """Run the rows. After each step, yield the length up to which none of them will change."""
    drafter, starved_picks = session.new_drafter(), StarvedPicks()
    tasks = [Decoding(row, 0, drafter, starved_picks, padding=n) for row, n in zip(rows, paddings, strict=True)]

    def observe(_: object) -> list[int]:
        return [min((row.length for row in rows if not row.finished), default=max(row.length for row in rows))]

    return session.engine.run(Work(session.context, 1, [lambda: tasks], observe))


def _columns(rows: list[Row], start: int, stop: int, pad_id: int) -> torch.Tensor:
    output = np.full((len(rows), stop - start), pad_id)
    for line, row in zip(output, rows, strict=True):
        own = row.tokens[start:stop]
        line[: len(own)] = own
    return torch.from_numpy(output)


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
        rows.append(Row(r, ids, sequences, rules))
    return rows
