"""Collective operations under ``torchrun``. With a single process, they have no effect."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


@contextmanager
def init_process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes that ``torchrun`` started, if it did."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    is_owner = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed()
    if is_owner:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield
        if is_owner:
            dist.barrier()  # if another rank failed to exit, torchrun would kill rank 0 while it writes the bundle
    finally:
        if is_owner:
            gc.collect()  # a group that is still referenced keeps its threads, and they abort an exiting interpreter
            dist.destroy_process_group()


def all_reduce_max(*values: float) -> list[float]:
    """Return each value's maximum over the ranks, so that all ranks take the same decision."""
    if not is_distributed():
        return list(values)
    shared = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def broadcast_object(value: T) -> T:
    """Return the value of rank 0."""
    objects = [value]
    if is_distributed():
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def broadcast_buffers(module: torch.nn.Module) -> None:
    """Give every rank the running statistics of rank 0."""
    for buffer in module.buffers() if is_distributed() else ():
        dist.broadcast(buffer, 0)
