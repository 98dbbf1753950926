"""This rank's share of the machine: its device, cores and memory."""

import math
import os
from pathlib import Path

import torch

from dali_mix.loading.ranks import find_ranks

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")


def _environment_number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdigit()), None)


def find_device(device: torch.device | str | int | None) -> torch.device:
    """The given device or, by default, this rank's GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if found.type != "cuda" or (found.index or 0) >= gpus:
        raise ValueError(
            f"expected device to be 'cpu' or one of the {gpus} CUDA devices, got {found}"
        )
    if found.index is not None:
        return found
    # Device 0 is also what a process that never chose one has.
    local_rank = _environment_number("LOCAL_RANK", "SLURM_LOCALID") or 0
    return torch.device("cuda", torch.cuda.current_device() or local_rank % gpus)


def ranks_on_machine() -> int:
    if local := _environment_number("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"):
        return local
    world_size = find_ranks().world_size
    return min(world_size, torch.cuda.device_count() or world_size)


def _cgroup_values(name: str) -> list[list[int]]:
    """The limits in a control file of this process's cgroup and of each one above it."""
    own = Path(OWN_CGROUP.read_text().rpartition(":")[2].strip().lstrip("/"))
    files = (CGROUPS / folder / name for folder in (own, *own.parents))
    fields = (file.read_text().split() for file in files if file.exists())
    return [[int(value) for value in row] for row in fields if row[0].isdigit()]


def core_share() -> int:
    """The cores that this rank may use, within a container's limit."""
    quotas = [quota / period for quota, period in _cgroup_values("cpu.max")]
    version_1 = _cgroup_values("cpu/cpu.cfs_quota_us"), _cgroup_values("cpu/cpu.cfs_period_us")
    quotas += [quota / period for (quota,), (period,) in zip(*version_1, strict=False)]
    cores = min([len(os.sched_getaffinity(0)), *map(math.ceil, quotas)])
    one_task_for_each_rank = "LOCAL_WORLD_SIZE" not in os.environ
    if one_task_for_each_rank and (own := _environment_number("SLURM_CPUS_PER_TASK")):
        return min(cores, own)
    return max(1, cores // ranks_on_machine())


def memory_share() -> int:
    """This rank's share of the host's memory in bytes, within a container's limit."""
    limits = _cgroup_values("memory.max") + _cgroup_values("memory/memory.limit_in_bytes")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for (limit,) in limits)]) // ranks_on_machine()
