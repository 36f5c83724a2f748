"""Our own decoding loop, for transformers' `custom_generate=` hook."""

from hf_ext.decoding.loop import fast_decode
from hf_ext.decoding.plan import NotFast

__all__ = ["NotFast", "fast_decode"]
