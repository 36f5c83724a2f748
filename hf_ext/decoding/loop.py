"""The decoding loop."""

from typing import Any

import numpy as np
import torch

from hf_ext.call import running
from hf_ext.decoding.batch import Batch
from hf_ext.decoding.plan import NotFast, make_plan
from hf_ext.decoding.runner import Runner


def fast_decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> torch.Tensor:
    """A faster loop for `model.generate(..., custom_generate=fast_decode)`.

    Tokens that a grammar or a budget forces share one forward pass, finished rows leave the batch, and one
    fused kernel samples. Greedy and watermarked calls give the ordinary loop's tokens, up to floating-point
    near-ties; other calls give its distribution.

    Raises:
        ValueError: with the reason, if the call needs transformers' own loop.
    """
    found = running()
    if found is None:
        raise ValueError("Do not call fast_decode yourself: use model.generate(..., custom_generate=fast_decode).")
    call = found.call
    plan = make_plan(model, call, logits_processor, stopping_criteria, generation_config)
    runner = Runner(model, input_ids, plan.max_length, model_kwargs)
    head = model.get_output_embeddings()
    width = getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    if call.pad_id is None:
        raise NotFast("it has no padding token")
    batch = Batch(plan, call, input_ids, width)

    active = list(range(len(input_ids)))
    fed = np.full(len(input_ids), call.prompt_length)
    streamed = call.prompt_length
    while True:
        going = [i for i, r in enumerate(active) if not batch.finished[r]]
        if going and len(going) < len(active):
            runner.keep(going)
        active = [active[i] for i in going]
        if call.streamer is not None and (runner.started or not active):  # the first pass may still refuse
            settled = min(batch.ends[active]) if active else batch.ends.max()
            for position in range(streamed, settled):
                call.streamer.put(
                    torch.from_numpy(np.where(position < batch.ends, batch.ids[:, position], call.pad_id))
                )
            streamed = settled
        if not active:
            break

        size = runner.chunk_size((batch.ends - fed)[active].tolist())
        chunks = [batch.ids[r, fed[r] : min(batch.ends[r], fed[r] + size)].tolist() for r in active]
        fed[active] += [len(chunk) for chunk in chunks]
        logits = runner.feed(chunks)
        if logits.shape[1] != width and plan.grammar is not None:
            raise NotFast(f"the model gives {logits.shape[1]} logits, not the {width} that it declares")
        if ready := [i for i, r in enumerate(active) if fed[r] == batch.ends[r]]:
            rows = [active[i] for i in ready]
            tokens = batch.choose(rows, logits if len(ready) == len(active) else logits[ready])
            for r, token in zip(rows, tokens, strict=True):
                batch.extend(r, token)
        del logits
        if any(clock(input_ids.new_zeros(1, 1, device="cpu"), None) for clock in plan.clocks):
            batch.finished = [True] * len(input_ids)

    if call.streamer is not None:
        call.streamer.end()
    places = np.arange(batch.ends.max())
    output = np.where(places < batch.ends[:, None], batch.ids[:, places], call.pad_id)
    return torch.from_numpy(np.ascontiguousarray(output)).to(input_ids.device)
