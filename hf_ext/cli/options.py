"""Options and loading that the commands share."""

import os
import sys
from typing import Annotated, Any

import transformers
import typer

from hf_ext.display import terminal_safe
from hf_ext.watermark import GumbelWatermark

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

KeyFile = Annotated[str | None, typer.Option(metavar="PATH", help="The watermark key, from `hf-ext keygen`.")]
Algorithm = Annotated[str | None, typer.Option(help="gumbel (the default) or dual_key_gumbel.")]
Alpha = Annotated[float | None, typer.Option(help="The second key's share under dual_key_gumbel (default 0.1).")]
ContextWidth = Annotated[int | None, typer.Option(help="How many tokens seed each pick (default 4).")]


def one_line(kind: str, message: object) -> str:
    return f"{kind}: {terminal_safe(' '.join(str(message).split()))}"


def load_watermark(
    key_file: str | None, algorithm: str | None, alpha: float | None, context_width: int | None
) -> GumbelWatermark | None:
    given: dict[str, Any] = {"algorithm": algorithm, "alpha": alpha, "context_width": context_width}
    given = {name: value for name, value in given.items() if value is not None}
    if key_file is None and given:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs --key-file.")
    if alpha is not None and algorithm != "dual_key_gumbel":
        raise ValueError("--alpha applies only to --algorithm dual_key_gumbel.")
    return None if key_file is None else GumbelWatermark(key_file=key_file, **given)


def _load(loader: Any, what: str, name: str, **options: Any) -> Any:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # a wrong name or a damaged file raises many types, from several libraries
        cause = str(error).strip().partition("\n")[0][:300]
        where = "folder" if os.path.isdir(name) else "name, which must be a folder or a hub repository"
        raise ValueError(f"Cannot load the {what} {name!r}. Check the {where}. ({cause})") from error


def load_tokenizer(name: str) -> Any:
    return _load(transformers.AutoTokenizer, "tokenizer", name)


def load_model(name: str, device_map: Any = "auto") -> Any:
    """Load safetensors weights through accelerate, and never run a repository's own code."""
    seq2seq = _load(transformers.AutoConfig, "model", name).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return _load(loader, "model", name, device_map=device_map, use_safetensors=True)


def load_for_generation(name: str, raw: bool, device_map: Any = "auto") -> tuple[Any, Any]:
    tokenizer = load_tokenizer(name)
    if not raw and not tokenizer.chat_template:
        raise ValueError(f"{name} has no chat template. Pass --raw to continue the prompt as text.")
    return load_model(name, device_map), tokenizer
