"""The processes of a launch. Each talks to the main one alone, so none waits in a collective for the slowest."""

import contextlib
import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import get_int_from_env, parse_flag_from_env

DeviceMap = str | dict[str, torch.device]  # as `from_pretrained` takes it

# One batch or one download may take hours. A process that dies closes its connection, which is seen at once.
_PATIENCE = datetime.timedelta(days=30)
_CPU = torch.device("cpu")


def launched_count() -> int:
    return get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"], 1)


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    device_map: DeviceMap = "auto"
    group: dist.ProcessGroup | None = None

    def send(self, rank: int, message: object) -> None:
        with _reaching(rank):
            dist.send_object_list([message], rank, group=self.group, device=_CPU)

    def receive(self, rank: int) -> Any:
        box = [None]
        with _reaching(rank):
            dist.recv_object_list(box, rank, group=self.group, device=_CPU)
        return box[0]

    def ask(self, rank: int, items: list[Any]) -> Iterator[Any]:
        """Send a list, and yield the answer to each item as it comes."""
        self.send(rank, items)
        for _ in items:
            yield self.receive(rank)

    @property
    def on_cpu(self) -> bool:
        return self.device_map == {"": _CPU} or not torch.accelerator.is_available()

    @property
    def on_this_machine(self) -> int:
        return get_int_from_env(["LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"], self.count)


@contextlib.contextmanager
def _reaching(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"Process {rank} has stopped. Fix what it reported, and run again to resume.") from error


@contextlib.contextmanager
def join_processes() -> Iterator[Processes]:
    count = launched_count()
    if count == 1:
        yield Processes()
        return
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    state = PartialState(cpu=cpu)
    if state.num_processes != count or not dist.is_initialized():
        raise ValueError(f"This is one of {count} processes that cannot be joined. Start them with accelerate launch.")
    # Rows and records are text, so they travel between CPUs whatever the devices are.
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Processes(state.process_index, count, {"": _CPU if cpu else state.device}, group)
    finally:
        state.destroy_process_group()
