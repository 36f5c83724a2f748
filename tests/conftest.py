import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import SMOL2, SMOL3, load_tokenizer, tiny_model
from transformers import AutoModelForCausalLM

# Tiny models gain nothing from threads, and parallel workers would fight over the cores.
torch.set_num_threads(1)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _settle():
    """Spare the collector the millions of objects that imports have made. Each `Trainer` run collects them all."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer(SMOL2)


@pytest.fixture(scope="session")
def smol3_tokenizer():
    return load_tokenizer(SMOL3)


@pytest.fixture(scope="session")
def model(tokenizer):
    """A random two-layer Llama over SmolLM2's vocabulary."""
    return tiny_model(tokenizer)


@pytest.fixture(scope="session")
def real_model():
    return AutoModelForCausalLM.from_pretrained(SMOL2, dtype=torch.float32)


@pytest.fixture(scope="session")
def smol3_model(smol3_tokenizer):
    """A random two-layer model over SmolLM3's vocabulary."""
    return tiny_model(smol3_tokenizer)
