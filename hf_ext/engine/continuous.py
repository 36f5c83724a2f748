"""Run requests on transformers' continuous batching, with our rows choosing every token.

Its manager runs the model in a thread of its own, and has no hook but a logits processor. So the processor makes the
whole pick, and returns scores that leave the manager's greedy sampler no choice.
"""

import copy
import threading
from collections.abc import Generator
from contextlib import closing

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from hf_ext.devices import DeviceMode, input_device
from hf_ext.engine.base import Completions, Listener, by_prompt, report
from hf_ext.engine.model import base_model, evaluating, logits_width
from hf_ext.engine.processors import recognise_settings
from hf_ext.engine.request_rows import begin_row, eos_masks_of
from hf_ext.engine.row import Row
from hf_ext.options.request import Request
from hf_ext.sequence.transcript import Transcript

_POLL_SECONDS = 0.1
_PAGED_LAYERS = {"full_attention", "sliding_attention"}
_WAY_OUT = "Leave out continuous_batching_config=."


def run_continuously(
    model: PreTrainedModel,
    requests: list[Request],
    config: ContinuousBatchingConfig,
    batch_size: int,
    listen: Listener | None,
) -> Completions:
    transcripts: dict[int, Transcript] = {}
    with evaluating(model), closing(_rows(base_model(model), requests, config, batch_size, transcripts)) as rows:
        for row in rows:
            report([transcripts[row.index]], listen)
            if row.finished:
                yield row.index, transcripts.pop(row.index).completion()


def _rows(
    model: PreTrainedModel,
    requests: list[Request],
    config: ContinuousBatchingConfig,
    batch_size: int,
    transcripts: dict[int, Transcript],
) -> Generator[Row, None, None]:
    """Yield a row whenever it has gained tokens, and once when it has finished. Add each transcript as it starts."""
    # Loading the manager's modules is slow, and most calls never need them.
    from hf_ext.engine.continuous_picker import ContinuousPicker, Needs

    if not requests:
        return
    prompts = by_prompt(requests)
    by_name = {str(request.index): request for request in requests}
    rows: dict[str, Row] = {}
    lock = threading.Lock()

    def row_of(name: str) -> Row | None:
        """Under tensor parallelism, a request can reach the manager before this process has added it."""
        if name not in rows and name in by_name:
            request = by_name[name]
            rows[name], transcripts[request.index] = begin_row(model, request)
        return rows.get(name)

    capacity = sum(sorted(map(len, prompts))[-batch_size:])
    samplings = [recognise_settings(settings).sampling for settings in {r.options.settings for r in requests}]
    endings = {eos_masks_of(model, request) for request in requests}
    variety = any(request.variety for request in requests)
    counts = [request.options.logprobs for request in requests if request.options.logprobs is not None]
    longest = max(len(request.prompt.ids) + request.limit for request in requests)
    needs = Needs(samplings, endings, variety, max(counts, default=None), longest)
    picker = ContinuousPicker(row_of, lock, needs, capacity, logits_width(model), input_device(model))
    config = copy.deepcopy(config)
    config.use_async_batching = False  # it would prepare a step before the last token has reached the host
    model.destroy_cached_continuous_batching_manager()  # it would be reused with its own settings
    if (
        not model.is_backend_compatible()
        or set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PAGED_LAYERS
    ):
        raise ValueError(f"Continuous batching cannot run {model.config.model_type} models. {_WAY_OUT}")
    attention, mode = model.config._attn_implementation, DeviceMode.current(input_device(model))
    manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
    try:
        picker.install(manager)
        manager._run_generation_loop = mode.entered()(manager._run_generation_loop)  # in its own thread
        manager.warmup()
        manager.start()
        running: dict[str, tuple[int, int]] = {}  # each request's prompt
        while running or prompts:
            while prompts and len(set(running.values())) < batch_size:
                for request in prompts.pop(0):
                    running[str(request.index)] = request.prompt_key
                    eos_ids = list(request.options.settings.eos_ids) or -1
                    manager.add_request(
                        request.prompt.ids, str(request.index), request.limit, True, eos_token_id=eos_ids
                    )
            result = manager.get_result(timeout=_POLL_SECONDS)
            picker.raise_error()
            if (result is None and not manager.is_running()) or (result is not None and result.error):
                cause = result.error if result else "its thread ended"
                raise RuntimeError(f"Continuous batching failed ({cause}). It does not run every model. {_WAY_OUT}")
            if result is None or result.request_id not in running:
                continue
            with lock:  # which keeps the manager's thread from writing to a transcript that is being read
                row = picker.catch_up(result.request_id, result.generated_tokens)
                if result.is_finished():
                    picker.check_last_step()
                    del running[result.request_id], by_name[result.request_id], rows[result.request_id]
                    yield row
                elif not row.finished:
                    yield row
    finally:
        manager.stop(hard_stop=True)
        manager.destroy()
        if model.config._attn_implementation != attention:  # a manager that never started does not switch it back
            model.set_attn_implementation(attention)
