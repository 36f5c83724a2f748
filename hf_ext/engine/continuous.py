"""Run requests on transformers' continuous batching, with our rows choosing every token.

Its manager runs the model in a thread of its own, and has no hook but a logits processor. So the processor makes the
whole pick, and returns scores that leave the manager's greedy sampler no choice.
"""

import copy
import threading
from dataclasses import dataclass

from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_ext.devices import input_device
from hf_ext.engine.base import by_prompt
from hf_ext.engine.model import base_model, logits_width
from hf_ext.engine.ours import RowEngine, Steps
from hf_ext.engine.row import Row
from hf_ext.options.request import Request
from hf_ext.sequence.transcript import Transcript

_POLL_SECONDS = 0.1
_PAGED_LAYERS = {"full_attention", "sliding_attention"}
_WAY_OUT = "Leave out continuous_batching_config=."


@dataclass
class ContinuousEngine(RowEngine):
    config: ContinuousBatchingConfig

    def steps(self, requests: list[Request], transcripts: dict[int, Transcript], in_order: bool) -> Steps:
        # Loading the manager's modules is slow, and most calls never need them.
        from hf_ext.engine.continuous_picker import ContinuousPicker, Needs

        if not requests:
            return
        model, prompts = base_model(self.model), by_prompt(requests)
        by_name = {str(request.index): request for request in requests}
        rows: dict[str, Row] = {}
        lock = threading.Lock()

        def row_of(name: str) -> Row | None:
            """Under tensor parallelism, a request can reach the manager before this process has added it."""
            if name not in rows and name in by_name:
                rows[name] = self.row(by_name[name], transcripts)
            return rows.get(name)

        capacity = sum(sorted(map(len, prompts))[-self.batch_size :])
        samplings = [found.sampling for found in self.recognised.values()]
        endings = {self.eos_masks(request) for request in requests}
        variety = any(request.variety for request in requests)
        counts = [request.options.logprobs for request in requests if request.options.logprobs is not None]
        needs = Needs(samplings, endings, variety, max(counts, default=None))
        picker = ContinuousPicker(row_of, lock, needs, capacity, logits_width(model), input_device(model))
        config = copy.deepcopy(self.config)
        config.use_async_batching = False  # it would prepare a step before the last token has reached the host
        model.destroy_cached_continuous_batching_manager()  # it would be reused with its own settings
        if (
            not model.is_backend_compatible()
            or set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PAGED_LAYERS
        ):
            raise ValueError(f"Continuous batching cannot run {model.config.model_type} models. {_WAY_OUT}")
        manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
        try:
            picker.install(manager)
            manager.warmup()
            manager.start()
            running: dict[str, tuple[int, int]] = {}  # each request's prompt
            while running or prompts:
                while prompts and len(set(running.values())) < self.batch_size:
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
                        yield [row]
                    elif not row.finished:
                        yield [row]
        finally:
            manager.stop(hard_stop=True)
            manager.destroy()
