"""What a real launch does short of running: Triton binds the launchers' own arguments and compiles for a GPU.

The tensors are on the meta device, where any attempt to read a value raises.
"""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

if sys.platform != "linux":
    pytest.skip("Triton has wheels for Linux only", allow_module_level=True)

import triton
from triton.backends.compiler import GPUTarget

from hf_ext.kernels import NoiseRule, Truncation, cuda

KERNELS = {"choose_streams", "mask_scores", "rescue", "weigh", "race", "declare"}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture
def gpu(monkeypatch, cache):
    """Stands in for the driver, and records each launch in place of making it."""
    gpu = SimpleNamespace(capability=80, launches=[])
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{gpu.capability}",  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        gpu.launches.append(SimpleNamespace(kernel=kernel, compiled=compiled, grid=grid, arguments=arguments))

    monkeypatch.setattr(sys.modules["triton.runtime.jit"], "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setenv("CC", "no-such-compiler")
    return gpu


def empty(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_everything(scores, ids, rule, truncation):
    rows, size = scores.shape
    streams = cuda.noise_streams(ids, ids.new_empty(rows), ids.new_empty(rows), rule)
    mask = ids.new_empty((rows, -(-size // 32)), dtype=torch.int32)
    cuda.sample(scores, None, Truncation(), streams)
    cuda.apply_mask(scores, mask)
    for options in (truncation, Truncation(temperature=2)):
        cuda.sample(scores, mask, options, streams)
        cuda.sample(scores, None, options, streams)


def call_usual(dtype=torch.float32, rows=2):
    rule = NoiseRule(5, 7, (2**40 + 3, 9), 0.1, 4, 8192, 7)
    call_everything(empty(rows, 128_256, dtype=dtype), empty(rows, 50), rule, Truncation(0.7, 50, 0.9, 0.01))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_launch_compiles(gpu, capability):
    gpu.capability = capability
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        call_usual(dtype)
    assert {launch.compiled.name for launch in gpu.launches} == KERNELS
    for compiled in {launch.compiled for launch in gpu.launches}:
        assert compiled.asm["cubin"].startswith(b"\x7fELF") and f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 48 * 1024
        # The interpreter's logarithm and division are exact whatever a GPU would do.
        assert not re.search(r"lg2\.approx|div\.(full|approx)|rcp\.approx", compiled.asm["ptx"])


def test_no_value_causes_another_compilation(gpu):
    call_usual()
    compiled = {launch.compiled for launch in gpu.launches}
    for n, key in [(1, 0), (1, 1), (16, 16), (17, 2**31), (32, 2**32 + 1), (4099, 2**63), (64, 2**64 - 1)]:
        rule = NoiseRule(key, n, (key, key), n % 2, n, 2**31 - 1 if n % 2 else n, n)
        # Real memory, for addresses of either alignment.
        scores, ids = torch.empty(n * n + 1)[n % 2 :][: n * n].view(n, n)[:17], torch.empty(17, n + 1).long()[:n, 1:]
        call_everything(scores, ids, rule, Truncation(n, n, 1 / (n + 1), 0))
    call_everything(empty(3, 2**31, 5, dtype=torch.float32)[:, 0], empty(3, 9), NoiseRule(1, 0), Truncation(top_p=0))
    assert {launch.compiled for launch in gpu.launches} == compiled


def test_arguments_fit_their_declared_types(gpu):
    """The real launcher converts by declared type. The interpreter goes by value."""
    rule = NoiseRule(2**64 - 1, 3, (2**63, 2**31), 1, 2**40, 2**40)
    call_everything(empty(1, 9, dtype=torch.float32), empty(1, 9), rule, Truncation(1, 1, 0, 0))
    for launch in gpu.launches:
        for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=True):
            declared = launch.compiled.src.signature.get(name)
            if torch.is_tensor(value):
                assert declared.startswith("*")
            elif type(value) is int:
                assert declared in ("i32", "i64") and -(2**31) <= value < 2**31
            elif value is not None:
                assert declared == "fp32" and type(value) is float


def test_one_row_spreads_over_many_programs(gpu):
    call_usual(rows=1)
    for launch in gpu.launches:
        assert launch.compiled.name in ("choose_streams", "declare") or launch.grid[1] > 60


def test_launches_are_on_the_tensors_device(gpu, monkeypatch):
    class Guard:
        def __init__(self, tensor):
            self.tensor = tensor

        def __enter__(self):
            self.count = len(gpu.launches)

        def __exit__(self, *error):
            guarded.extend(launch for launch in gpu.launches[self.count :] if launch.arguments[0] is self.tensor)

    guarded = []
    monkeypatch.setattr(torch.cuda, "device_of", Guard)
    call_usual()
    assert len(guarded) == len(gpu.launches) > 0


def test_sample_neither_sorts_nor_copies_from_the_host_and_needs_little_memory(gpu):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            names.append(str(operation))
            tensors.extend(filter(torch.is_tensor, tree_leaves(result)))
            return result

    names, tensors = [], []
    scores, mask, streams = empty(8, 128_256, dtype=torch.float32), empty(8, 4008, dtype=torch.int32), empty(8, 5)
    for top_k in (0, 50):
        tensors.clear()
        with Spy():
            cuda.sample(scores, mask, Truncation(0.7, top_k, 0.9), streams)
        assert all(tensor.is_meta for tensor in tensors)
        assert scores.nbytes < sum(tensor.nbytes for tensor in tensors) < 1.2 * scores.nbytes
    assert not re.search("sort|copy|lift", " ".join(names))


def test_misshapen_input_reaches_no_kernel(gpu):
    scores = empty(2, 33, dtype=torch.float32)
    for function, *arguments in [
        (cuda.apply_mask, scores, empty(2, 1, dtype=torch.int32)),
        (cuda.apply_mask, scores, torch.zeros(2, 2, dtype=torch.int32)),
        (cuda.sample, scores, None, Truncation(), empty(1, 5)),
        (cuda.sample, scores[:, :0], None, Truncation(), empty(2, 5)),
        (cuda.noise_streams, empty(2, 9), empty(1), empty(2), NoiseRule(1, 0)),
    ]:
        with pytest.raises(ValueError, match="got"):
            function(*arguments)
    assert not gpu.launches
