"""Which rank this process is, in its job and on its machine."""

import math
import os
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from dali_mix.core import checks


class Ranks(NamedTuple):
    rank: int
    world_size: int


class _Launcher(NamedTuple):
    """The names of the variables that a launcher sets."""

    rank: str
    world_size: str
    local_rank: str
    local_size: str
    """A count or, in Slurm, a list of the machine's tasks."""


_SLURM = _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_GTIDS")
# Innermost first: torchrun may run under mpirun, and either in a Slurm task.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),  # torchrun and Lightning
    *(
        _Launcher(
            *(f"{mpi}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        )
        for mpi in ("OMPI", "MV2")  # Open MPI and MVAPICH
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    _SLURM,
)


def environment_number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _group_exists() -> bool:
    return dist.is_available() and dist.is_initialized()


def given_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError(
            f"expected both rank and world_size or neither, got {rank} and {world_size}"
        )
    world_size = checks.integer("world_size", world_size, 1)
    return Ranks(checks.integer("rank", rank, 0, world_size - 1), world_size)


def find_ranks() -> Ranks:
    """From the default process group or, before that exists, from torchrun's variables."""
    if _group_exists():
        return Ranks(dist.get_rank(), dist.get_world_size())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Ranks(0, 1)


def has_process_group(ranks: Ranks) -> bool:
    """Whether `ranks` are those of a process group, whose store they then share."""
    return ranks.world_size > 1 and _group_exists() and ranks == find_ranks()


def group_device() -> torch.device | None:
    """The `device_id` that `init_process_group` was given."""
    return cast(Any, dist.group.WORLD).bound_device_id if _group_exists() else None


def _own_launchers() -> list[_Launcher]:
    """Without those that numbered an ancestor, as `sbatch` does a script that spawns its ranks."""
    ranks = find_ranks()
    return [
        launcher
        for launcher in _LAUNCHERS
        if ranks.world_size == 1
        or (
            environment_number(launcher.rank) in (None, ranks.rank)
            and environment_number(launcher.world_size) in (None, ranks.world_size)
        )
    ]


def local_rank() -> int | None:
    """This rank's number on its machine, if its launcher tells."""
    numbers = (environment_number(launcher.local_rank) for launcher in _own_launchers())
    return next((number for number in numbers if number is not None), None)


def local_world_size() -> int | None:
    """How many ranks this machine has, if their launcher tells."""
    for launcher in _own_launchers():
        if launcher is not _SLURM and (size := environment_number(launcher.local_size)):
            return size
    if not has_slurm_task_per_rank():
        return None
    # A batch script has a list of the machine's tasks too, which holds itself alone.
    if "SLURM_STEP_NUM_TASKS" in os.environ and (tasks := os.environ.get(_SLURM.local_size)):
        return len(tasks.split(","))
    machines = environment_number("SLURM_NNODES")
    return math.ceil(find_ranks().world_size / machines) if machines else None


def has_slurm_task_per_rank() -> bool:
    return environment_number(_SLURM.world_size) == find_ranks().world_size
