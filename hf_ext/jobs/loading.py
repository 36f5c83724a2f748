"""Load a model, or a PEFT adapter and its base, by name. Only safetensors are read, and no repository's code runs."""

import contextlib
import functools
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import cached_file

from hf_ext.extras import import_extra
from hf_ext.jobs.identity import Identity, digest, digest_model, digest_weights
from hf_ext.jobs.processes import DeviceMap
from hf_ext.tokens.chats import TokenizerOrProcessor, takes_chats, tokenizer_of

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_PROVENANCE = ("base_model_name_or_path", "revision", "peft_version")  # which change no result
_ADAPTER_TEMPLATE, _GENERATION_CONFIG = "chat_template.jinja", "generation_config.json"
_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")  # PEFT's names
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
_EMBEDDINGS = tuple(
    f"{module}{wrapper}.weight" for module in ("embed_tokens", "wte", "lm_head") for wrapper in ("", ".base_layer")
)


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    return Checkpoint(name).load_tokenizer()


def load_model(name: str, device_map: DeviceMap = "auto", dtype: str = "auto", images: bool = False) -> PreTrainedModel:
    return Checkpoint(name).load_model(device_map, dtype, images)


def load_for_generation(
    name: str, raw: bool, device_map: DeviceMap = "auto", dtype: str = "auto", images: bool = False
) -> tuple[PreTrainedModel, TokenizerOrProcessor]:
    """The model, and its tokenizer or its processor."""
    checkpoint = Checkpoint(name)
    checkpoint.check_generates()
    tokenizer = checkpoint.load_processor() if images else checkpoint.load_tokenizer()
    if not (raw or images or takes_chats(tokenizer)) and checkpoint.takes_images:
        tokenizer = checkpoint.load_processor()  # which may be alone in having the template
    if not raw and not takes_chats(tokenizer_of(tokenizer)):
        raise ValueError(f"{name} has no chat template. Pass --raw to continue the prompt as text.")
    return load_model(name, device_map, dtype, images), tokenizer


class Checkpoint:
    """A folder or a hub repository."""

    def __init__(self, name: str) -> None:
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self._name = self._base = name
        self._base_options: dict[str, Any] = {}
        self._adapter: dict[str, Any] | None = None
        if (path := self._file(_ADAPTER_CONFIG)) is None:
            return
        self._peft = import_extra("peft", "peft", f"The adapter {name}")
        if any(Path(name).glob("model*.safetensors")):
            return  # a whole model, to which transformers itself adds the adapter
        with _loading("adapter", name):
            self._adapter = adapter = json.loads(path.read_bytes())
            self._base = adapter.get("base_model_name_or_path")
        if not self._base or not isinstance(self._base, str):
            raise ValueError(f'The adapter {name} names no base. Set "base_model_name_or_path" in its {path.name}.')
        if adapter.get("revision"):
            self._base_options["revision"] = adapter["revision"]

    def _file(self, name: str) -> Path | None:
        """A file of the folder or the repository. If that cannot be reached, loading it will say so."""
        try:
            found = cached_file(self._name, name, _raise_exceptions_for_missing_entries=False)
        except (OSError, ValueError):
            return None
        return None if found is None else Path(found)

    def _from_base(self, loader: Any, what: str, **options: Any) -> Any:
        with _loading(what, self._base, self._advice()):
            return loader.from_pretrained(self._base, trust_remote_code=False, **self._base_options, **options)

    def _advice(self) -> str:
        """For when the base does not load."""
        if self._adapter is not None:
            return f' It is "base_model_name_or_path" in {self._name}/{_ADAPTER_CONFIG}.'
        if not os.path.isdir(self._name) or Path(self._name, "config.json").exists():
            return ""
        saved = [path.parent for path in Path(self._name).glob("*/*config.json")]  # as a Trainer leaves them
        return f" Did you mean {max(saved, key=lambda path: (len(path.name), path.name))}?" if saved else ""

    def _from_either(self, loader: Any, what: str, files: list[str]) -> Any:
        """Training may have changed the template or added tokens, and then saves them with the adapter."""
        if self._adapter is not None and any(map(self._file, files)):
            with _loading(what, self._name):
                return loader.from_pretrained(self._name, trust_remote_code=False, config=self.config)
        loaded = self._from_base(loader, what)
        if self._adapter is not None and (path := self._file(_ADAPTER_TEMPLATE)) is not None:
            loaded.chat_template = tokenizer_of(loaded).chat_template = path.read_text(encoding="utf-8")
        return loaded

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        return self._from_base(transformers.AutoConfig, "model")

    @property
    def takes_images(self) -> bool:
        return type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    def check_generates(self) -> None:
        """A classifier would load without its head, and give answers that owe nothing to that head's training."""
        if self._adapter is not None:
            kind = None if (task := self._adapter.get("task_type")) in _GENERATING_TASKS else task
        else:
            kind = next((name for name in self.config.architectures or () if name.endswith(_CLASSIFIERS)), None)
        if kind is not None:
            raise ValueError(
                f"--model must write text, even to classify, and {self._name} was trained as {kind}. "
                "Run it with transformers' pipeline()."
            )

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._from_either(transformers.AutoTokenizer, "tokenizer", ["tokenizer_config.json", "tokenizer.json"])

    def load_processor(self) -> ProcessorMixin:
        import_extra("PIL", "media", f"The vision model {self._name}")
        files = ["processor_config.json", "preprocessor_config.json"]
        return self._from_either(transformers.AutoProcessor, "processor", files)

    def _loader(self, images: bool) -> Any:
        """Of some vision models, the class for text loads only the language model, which saves memory."""
        text, classes = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.config.is_encoder_decoder:
            text, classes = transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if self.takes_images and (images or type(self.config) not in classes or self._adapts_whole_model()):
            return transformers.AutoModelForImageTextToText
        return text

    def _adapts_whole_model(self) -> bool:
        if self._adapter is None:
            return False
        with _loading("adapter", self._name), safe_open(self._adapter_weights, "pt") as weights:
            return any(".language_model." in name for name in weights.keys())  # noqa: SIM118

    @functools.cached_property
    def _adapter_weights(self) -> Path:
        if (path := self._file(_ADAPTER_WEIGHTS)) is None:
            raise ValueError(f"The adapter {self._name} has no {_ADAPTER_WEIGHTS}. Only safetensors weights are read.")
        return path

    def count_parameters(self) -> int:
        with _loading("model", self._base), torch.device("meta"):
            return self._loader(images=True).from_config(self.config, trust_remote_code=False).num_parameters()

    def load_model(self, device_map: DeviceMap, dtype: str, images: bool) -> PreTrainedModel:
        adapter = None if self._adapter is None else self._adapter_weights.parent
        model = self._from_base(self._loader(images), "model", device_map=device_map, dtype=dtype, use_safetensors=True)
        if adapter is None:
            return model
        with _loading("adapter", self._name), warnings.catch_warnings():
            # PEFT only warns of weights that it cannot find or place, and the model would then answer without them.
            warnings.filterwarnings("error", "(?s).*(missing adapter keys|unexpected adapter keys.*lora_)")
            if self._file(_GENERATION_CONFIG) is not None:  # training may have changed the EOS ids
                model.generation_config = transformers.GenerationConfig.from_pretrained(self._name)
            with safe_open(self._adapter_weights, "pt") as weights:
                names = [name for name in weights.keys() if name.endswith(_EMBEDDINGS)]  # noqa: SIM118
                sizes = {weights.get_slice(name).get_shape()[0] for name in names}
            if sizes and (size := max(sizes)) != len(model.get_input_embeddings().weight):
                model.resize_token_embeddings(size, mean_resizing=False)  # training added tokens, and saved them all
            return self._peft.PeftModel.from_pretrained(model, adapter)

    def describe(self) -> Identity:
        """The files' part of a job's identity. Call it once the model has loaded."""
        base = self._base_folder()
        if self._adapter is None:
            return {"model": digest_model(base), "weights": digest_weights(base)}
        settings = {
            name: sorted(value, key=str) if name.endswith("_modules") and isinstance(value, list) else value
            for name, value in sorted(self._adapter.items())
            if name not in _ADAPTER_PROVENANCE
        }
        own, adapter = self._adapter_weights.parent, digest(settings | {"base": digest_model(base)})
        return {"model": digest_model(own), "adapter": adapter, "weights": digest_weights(own, base)}

    def _base_folder(self) -> Path:
        if os.path.isdir(self._base):
            return Path(self._base)
        return Path(cached_file(self._base, "config.json", local_files_only=True, **self._base_options)).parent


@contextlib.contextmanager
def _loading(what: str, name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a wrong name or a damaged file raises many types, from several libraries
        cause = " ".join(str(error).strip().splitlines()[:2])[:300]
        if "trust_remote_code" in str(error):
            cause = "It needs custom code from its repository, which this command never runs."
        where = "folder" if os.path.isdir(name) else "name, which must be a folder or a hub repository"
        raise ValueError(f"Cannot load the {what} {name!r}. Check the {where}.{advice} ({cause})") from error
