"""Takes each wait and each lifetime guard out of the source in turn. A run must then fail."""

import inspect
import re
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType
from typing import NamedTuple

import pytest

import dali_mix as dm
from tests.simulated_gpu import runs
from tests.simulated_gpu.device import GpuFault


class Guard(NamedTuple):
    function: str
    code: str
    run: object
    instead: str = "pass"

    @property
    def target(self):
        found = resolve_name(f"dali_mix.{self.function}")
        return inspect.unwrap(getattr(found, "__func__", found))


NOTHING = "memoryview(b'')"
"""A context manager that does nothing, and needs no import."""
WORKERS, LOADER = "engine.workers:Workers", "engine.base_loader:BaseLoader"
SOURCE, DECODING = "decode.file_source:FileSource", "decode.decoding:Decoding"
IMAGES, LABELS = "render.images:Images", "render.label_checks:LabelChecker"
BORROWING, PIPELINE = "dali.borrowing", "dali.borrowing:BorrowingPipeline"
paused = partial(runs.paused, patience=30)
older_executor, labels_too = (
    runs.iterator_on_the_older_executor,
    runs.iterator_with_labels_on_the_gpu,
)

GUARDS = [
    # A batch is whole when it is handed over, and was made beside the training stream.
    Guard("decode.source:Source.settle", "done.synchronize()", runs.array),
    Guard("engine.job:Job._render", "source.settle()", runs.array),
    Guard(f"{SOURCE}.settle", "super().settle()", runs.files, "super()"),
    Guard("engine.job:Job._render", "source.backend.side_stream()", runs.array, NOTHING),
    Guard("engine.workers:_resident", "backend.side_stream()", runs.array, NOTHING),
    # It lasts until the training stream has read it, and only so many wait for that.
    Guard(f"{WORKERS}.prepare", "self._backend.record_stream(prepared.batch)", runs.array),
    Guard("render.backends.gpu:GpuBackend.record_stream", "part.record_stream(stream)", runs.array),
    Guard("render.backends.gpu:GpuBackend.record_stream", " | Mapping)", runs.detection, ")"),
    Guard(f"{WORKERS}.prepare", "self._backend.record()", runs.back_pressure, "None"),
    Guard("engine.workers:_run", "turn.synchronize()", runs.back_pressure),
    # Pausing.
    Guard(f"{LOADER}.paused", "self._workers.drain()", paused),
    Guard(f"{WORKERS}.drain", "wait(", paused, "list("),
    Guard(f"{LOADER}._batches", "run.check_not_paused()", runs.asking_while_paused),
    Guard("engine.epoch:run_epoch", "run.check_not_paused()", runs.asking_while_paused),
    # What kernels reach by address lasts until they have run, and no longer.
    Guard(f"{DECODING}._run", "self.in_use.append(files)", runs.pieces),
    Guard(f"{DECODING}._run", "self.in_use.append(batch)", runs.files),
    Guard(f"{SOURCE}.settle", "self.decoding.in_use.clear()", runs.pieces),
    Guard("decode.file_source:_OpenedFiles.release", "self._source.settle()", runs.pieces),
    Guard("render.resampling:resample", "opened.release()", runs.pieces),
    Guard("decode.image_store:PrivateStore._allocate", "self._slabs.append(slab)", runs.gpu_cache),
    Guard("render.transfer:to_host", "backend.record().synchronize()", runs.disk_cache),
    Guard(f"{SOURCE}._as_jpegs", "self.settle()", runs.jpeg_cache),
    Guard(
        "decode.shared_store:SharedStore._page_lock",
        "self._page_locked.append(lock)",
        runs.shared_ram_cache,
    ),
    Guard(f"{IMAGES}.packed", "channels, memory)", runs.ram_cache, "channels, None)"),
    Guard(f"{IMAGES}.of", "channels, batch,", runs.array_in_ram, "channels, None,"),
    Guard(f"{IMAGES}.updated", "self.owner, others.owner", runs.detection, "None"),
    Guard(
        "render.backends.gpu:GpuBackend.launch",
        "uploaded.data_ptr()",
        runs.array,
        "uploaded.data_ptr(); del uploaded",
    ),
    # Labels on the GPU are read once they have arrived, without a wait, and none is left out.
    Guard(f"{LABELS}.check", "backend.record()", runs.augment, "Backend.record(backend)"),
    Guard(f"{LABELS}.check_arrived", "arrival.synchronize()", runs.augment),
    Guard(f"{LABELS}.check_arrived", "self._in_flight[0][0].query()", runs.augment, "True"),
    Guard("augment:Augment.set_epoch", "wait=True", runs.bad_label_on_the_gpu, ""),
    Guard("augment:Augment.state_dict", "wait=True", runs.bad_label_on_the_gpu, ""),
    # A user's pipeline.
    Guard("render.backends.base:Borrowed.__init__", "self.owner = owner", labels_too),
    Guard("dali.iterator:Iterator.__next__", "self._pipeline.hold(outputs)", runs.iterator),
    Guard(
        f"{PIPELINE}.hold", "(self._gpu or self._cpu).record()", runs.iterator, "self._cpu.record()"
    ),
    Guard(f"{BORROWING}:_release", "held[0][0].synchronize()", runs.iterator),
    Guard(f"{BORROWING}:_release", "held[0][0].query()", runs.iterator, "True"),
    Guard(f"{BORROWING}:_release", "len(held) > keep", runs.iterator, "not keep"),
    Guard(f"{BORROWING}:_drain", "_release(held, 0)", runs.iterator),
    Guard(f"{PIPELINE}.share_outputs", "tensor.clone()", older_executor, "tensor"),
    Guard(f"{PIPELINE}.share_outputs", "backend.record().synchronize()", older_executor),
    Guard(f"{PIPELINE}.share_outputs", "backend.side_stream()", older_executor, NOTHING),
    Guard(
        "dali.fn:_Step.__call__",
        "backend_for(images[0].device).external_stream(PythonFunction.current_stream().ptr)",
        runs.node,
        NOTHING,
    ),
]
WAITS = re.compile(
    r"\.(synchronize|query|record_stream|side_stream|external_stream|settle|drain|hold)\("
    r"|\.in_use\.|\.check_not_paused\("
)
NO_GUARDS = {
    "render/backends/cuda.py": "",  # the primitives, which the simulated backend replaces
    "engine/gathering.py": "with backend.side_stream():",  # it only chooses NCCL's GPU
    "engine/workers.py": "self._ahead.drain()",  # for a user's code; tests/storage holds it
    "decode/survey.py": "self._decoding.in_use.clear()",  # it decodes on the CPU
}


def _codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _without(guard):
    """The function's code, compiled within its module so that closures and `super()` work."""
    target = guard.target
    body, path = inspect.getsource(target), Path(inspect.getfile(target))
    assert body.count(guard.code) == 1, f"{guard.function} has changed; update its entry"
    source = path.read_text(encoding="utf-8").replace(body, body.replace(guard.code, guard.instead))
    codes = _codes(compile(source, path, "exec"))
    return next(code for code in codes if code.co_qualname == target.__code__.co_qualname)


@pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: f"{guard.function} {guard.code}")
def test_a_run_fails_without(guard, data, monkeypatch):
    monkeypatch.setattr(guard.target, "__code__", _without(guard))
    # A label that is read too soon is -1, which gives a ValueError.
    with pytest.raises((GpuFault, AssertionError, ValueError, pytest.fail.Exception)):
        guard.run(data, 0)


def source_lines():
    package = Path(dm.__file__).parent
    for path in sorted(package.rglob("*.py")):
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            yield path, str(path.relative_to(package)), number, line


def test_every_wait_in_the_source_is_listed():
    listed = set()
    for guard in GUARDS:
        lines, first = inspect.getsourcelines(guard.target)
        path = Path(inspect.getfile(guard.target))
        listed |= {(path, n) for n, line in enumerate(lines, first) if guard.code in line}
    missing = [
        f"{name}:{number}"
        for path, name, number, line in source_lines()
        if WAITS.search(line) and (path, number) not in listed
        if not line.strip().startswith(NO_GUARDS.get(name, "#"))
    ]
    assert missing == []


def test_only_the_cuda_backend_uses_streams_or_memory():
    questions = "is_available|device_count|current_device|memory_allocated|get_device_|set_device"
    calls = re.compile(
        rf"torch\.cuda\.(?!{questions})|import cupy|pin_memory(\(|=True)|from_dlpack"
    )
    files = {name for _, name, _, line in source_lines() if calls.search(line)}
    assert files == {"render/backends/cuda.py", "dali/fn.py"}
