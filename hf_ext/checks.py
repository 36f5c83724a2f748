"""Checks of arguments that several layers share."""

from hf_ext.wording import Term, Wording


def check_count(name: str | Term, value: object, least: int = 0) -> None:
    """Refuse anything but an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(Wording(name, f" must be an integer, got {type(value).__name__}."))
    if value < least:
        raise ValueError(Wording(name, f" must be at least {least}, got {value}."))


def check_per_prompt(name: str, given: int, prompts: int) -> None:
    """Refuse a per-prompt list whose length is not the batch's."""
    if given != prompts:
        raise ValueError(
            f"Got {given} {name} for {prompts} prompt(s). Pass one for each prompt of the call, "
            "or a single one for all."
        )
