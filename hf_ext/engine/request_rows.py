"""From a request to the row that runs it."""

from transformers import PreTrainedModel

from hf_ext.engine.model import logits_width
from hf_ext.engine.processors import recognise_settings
from hf_ext.engine.row import Row, Rules
from hf_ext.grammar.state import EosMasks, eos_masks_for
from hf_ext.options.request import Request
from hf_ext.sequence.sequence import begin
from hf_ext.sequence.transcript import Transcript


def eos_masks_of(model: PreTrainedModel, request: Request) -> EosMasks:
    settings, vocabulary = request.options.settings, request.options.controls.vocabulary
    return eos_masks_for(vocabulary, logits_width(model), settings.eos_ids, settings.known_eos_ids)


def begin_row(model: PreTrainedModel, request: Request) -> tuple[Row, Transcript]:
    settings, ids = request.options.settings, request.prompt.ids
    found = recognise_settings(settings)
    sequence, transcript = begin(request)
    plugins = [
        driver.begin(request.position, ids, settings.eos_ids, request.limit, request.minimum)
        for driver in found.drivers
    ]
    rules = Rules(
        sampling=found.sampling,
        noise=request.noise_rule(len(ids)),
        label=request.seed.label,
        eos_ids={*settings.eos_ids, *found.eos_ids},
        ends=eos_masks_of(model, request),
        limit=request.limit if found.max_length is None else min(request.limit, found.max_length - len(ids)),
        max_time=settings.max_time,
        deadline=found.deadline,
        variety=request.variety,
        logprobs=request.options.logprobs,
    )
    return Row(request.index, ids, [sequence, *plugins], rules), transcript
