"""Every part of dm.nn under autocast, torch.compile and DDP."""

import pytest
import torch
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel

import dali_mix as dm
from tests.nn.models import Step, batch, gradients

each_step = pytest.mark.parametrize("name", Step.NAMES)


def train(step, seed, device="cpu", dtype=None):
    step.zero_grad()
    images, labels = batch(seed=seed, device=device)
    torch.manual_seed(seed)
    with torch.autocast(images.device.type, dtype, enabled=dtype is not None):
        loss = step(images, labels)
    loss.backward()
    return loss.detach(), gradients(step)


@each_step
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_close_to_float32(device, name, dtype):
    expected = train(Step(name).to(device), 1, device)
    actual = train(Step(name).to(device), 1, device, dtype)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.05)


@each_step
def test_compiles_to_one_graph_that_equals_eager(name):
    torch.compiler.reset()
    eager, compiled = Step(name), torch.compile(Step(name), backend="aot_eager", fullgraph=True)
    for seed in range(6):
        for step in (eager, compiled):
            dm.nn.set_epoch(step, seed / 3)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            torch.testing.assert_close(train(compiled, seed), train(eager, seed))
    torch.testing.assert_close(*(list(s.state_dict().values()) for s in (compiled, eager)))


@pytest.mark.gpu
@each_step
def test_never_waits_for_the_gpu(name):
    step, (images, labels) = Step(name).cuda(), batch(device="cuda")
    step(images, labels).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(images, labels)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def one_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    cases = [(name, DistributedDataParallel(Step(name))) for name in Step.NAMES]
    cases.append(("MixMatch", Step("MixMatch", wrap=DistributedDataParallel)))
    for name, parallel in cases:
        alone = [Step(name), Step(name)]
        for seed in (0, 2, 4):
            shares = [train(step, seed + number)[1] for number, step in enumerate(alone)]
            torch.testing.assert_close(train(parallel, seed + rank)[1], sum(shares) / 2)
    distributed.destroy_process_group()


def test_ddp_averages_the_ranks_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)  # raises a rank's failure
