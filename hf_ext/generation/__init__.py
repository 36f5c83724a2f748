"""One call from prompts to finished or streamed completions."""

from hf_ext.generation.api import astream, generate, stream
from hf_ext.generation.completion import Completion

__all__ = ["Completion", "astream", "generate", "stream"]
