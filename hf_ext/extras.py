"""Libraries that only some users need."""

import importlib
from types import ModuleType

# As in pyproject.toml. Advice names these, because pip cannot find hf-ext itself by name.
_PACKAGES = {
    "documents": ["markitdown[docx,pdf]>=0.1.5"],
    "media": ["pillow", "soundfile", "soxr"],
    "pandas": ["pandas"],
    "parquet": ["pyarrow"],
    "peft": ["peft"],
    "serve": ["starlette>=0.46", "uvicorn>=0.34"],
    "trl": ["trl>=1.20"],
}


def install_advice(extra: str) -> str:
    """The shell command that installs this extra."""
    return "pip install " + " ".join(name if name.isalnum() else f'"{name}"' for name in _PACKAGES[extra])


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs the {extra} extra ({error}). Run: {install_advice(extra)}") from error
