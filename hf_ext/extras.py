"""Libraries that only some users need."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs the {extra} extra: pip install 'hf-ext[{extra}]'. ({error})") from error
