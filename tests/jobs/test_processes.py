"""Batch jobs in real processes, which talk over the loopback interface."""

import contextlib
import datetime
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from cli_support import KEY, assert_refused, command, numbered, save_model, write_rows

from hf_ext.jobs import loading
from hf_ext.jobs.worker import Worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's name for the loopback interface")

OUT = Path("out.jsonl")
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
PATIENCE = 200


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A job's arguments, and what it writes in one undisturbed process."""
    folder = tmp_path_factory.mktemp("job")
    write_rows(numbered(90), folder / "in.jsonl")
    (folder / "key").write_text(str(KEY))
    files = "--model", save_model(folder), "--input", folder / "in.jsonl", "--key-file", folder / "key"
    arguments = list(map(str, ["generate", *files, "--seed", 3, "--batch-size", 2, "--max-new-tokens", 4]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_model", lambda name, *_, load=loading.load_model: load(name, "cpu"))
        assert command(*arguments, "--output", folder / OUT).status == 0
    return [*arguments, "--output", str(OUT)], (folder / OUT).read_bytes()


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def rank_main(rank, count, port, arguments, pause, first_pause):
    os.environ.update(ENVIRONMENT, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    init, run, load = dist.init_process_group, Worker.__call__, loading.load_model

    def init_impatiently(*args, **kwargs):
        init(*args, **kwargs)
        second = datetime.timedelta(seconds=1)
        dist.distributed_c10d._set_pg_timeout(second)
        dist.distributed_c10d._get_default_timeout = lambda backend: second

    def run_slowly(self, rows):
        for result in run(self, rows):
            time.sleep(pause if Path(f"worked{rank}").exists() else first_pause * rank)
            Path(f"worked{rank}").touch()
            yield result

    def load_and_note(name, device_map, *others):
        Path(f"device{rank}").write_text(str(device_map))
        return load(name, device_map, *others)

    dist.init_process_group, Worker.__call__, loading.load_model = init_impatiently, run_slowly, load_and_note
    ran = command(*arguments)
    Path(f"err{rank}").write_text(ran.err)
    sys.exit(ran.status)


@contextlib.contextmanager
def launch(*argument_lists, pause=0, first_pause=0):
    """One process for each command line. They fork from a server, so the slow imports are paid once."""
    context, port = multiprocessing.get_context("forkserver"), free_port()
    context.set_forkserver_preload(
        ["hf_ext.jobs.generation", "hf_ext.jobs.job", "hf_ext.kernels.cpu", "transformers.models.llama.modeling_llama"]
    )
    processes = [
        context.Process(target=rank_main, args=(rank, len(argument_lists), port, arguments, pause, first_pause))
        for rank, arguments in enumerate(argument_lists)
    ]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def statuses(processes):
    for process in processes:
        process.join(PATIENCE)
    return [process.exitcode for process in processes]


def rows_written():
    return OUT.read_bytes().count(b"\n") if OUT.exists() else 0


def wait_for_rows(count, processes):
    deadline = time.monotonic() + PATIENCE
    while rows_written() < count:
        assert time.monotonic() < deadline and all(process.is_alive() for process in processes)
        time.sleep(0.01)


@pytest.mark.slow
def test_a_killed_job_resumes_with_any_number_of_processes(reference):
    arguments, whole = reference
    with launch(arguments, pause=0.1) as processes:
        wait_for_rows(4, processes)
        assert_refused(command(*arguments), "Another job is writing")
    before = rows_written()
    assert Path("device0").read_text() == "auto"

    with launch(arguments, arguments, pause=0.1) as processes:
        wait_for_rows(before + 6, processes)
        processes[1].kill()
        assert statuses(processes) == [1, -9]
    assert "error: Process 1 has stopped" in Path("err0").read_text()
    assert whole.startswith(OUT.read_bytes()) and rows_written() < 80

    with launch(arguments, arguments, arguments) as processes:
        assert statuses(processes) == [0, 0, 0]
    assert OUT.read_bytes() == whole and Path("worked2").exists()


def test_a_rank_slower_than_the_default_timeout_is_waited_for(reference):
    arguments, whole = reference
    with launch(arguments, arguments, first_pause=2.5) as processes:
        assert statuses(processes) == [0, 0]
    assert OUT.read_bytes() == whole and Path("worked1").exists()
    assert Path("device1").read_text() == "{'': device(type='cpu')}" and Path("err1").read_text() == ""


def test_a_rank_with_another_key_is_refused(reference):
    Path("other.key").write_text(str(KEY + 1))
    with launch(reference[0], [*reference[0], "--key-file", "other.key"]) as processes:
        assert statuses(processes) == [1, 1]
    assert "Process 1 has a different --key-file" in Path("err0").read_text() and not OUT.exists()
    assert "Process 0 has stopped" in Path("err1").read_text()


@pytest.mark.slow
def test_accelerate_launch_shares_the_job(reference):
    arguments, whole = reference
    Path("none.yaml").write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\n")  # not the user's own
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", "none.yaml", "--multi_gpu"]
    launcher += ["--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    ran = subprocess.run(
        [*launcher, "-m", "hf_ext", *arguments], env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert OUT.read_bytes() == whole and ran.stderr.count("is complete") == 1
