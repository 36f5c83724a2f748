"""Find bad options without running the model, whose weights may not be in place before training starts."""

import contextlib

from hf_ext.devices import input_device
from hf_ext.engine.routes import Router
from hf_ext.options.request import Request


class _ReachedModel(Exception):
    pass


def rehearse(router: Router, requests: list[Request]) -> None:
    """Take each batch up to its first forward pass. By then transformers has checked its own options too."""
    model = router.model
    if input_device(model).type == "meta":  # generate() reads its inputs' values, and there they have none
        return
    if hasattr(model, "unshard") and "generate" in vars(model):  # FSDP2's hooks on it do not survive an exception
        return

    def halt(*_: object) -> None:
        raise _ReachedModel

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(halt, prepend=True))
        for batch in router.loop.batches(requests):
            with contextlib.suppress(_ReachedModel):
                list(router.loop.run(batch))
