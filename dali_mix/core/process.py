"""dali_mix changes these things for the whole process.

- On import it sets `DALI_MALLOC_POOL_THRESHOLD=1M`, unless you have set it, so that DALI's threads
  share one pool of host buffers. DALI reads it once, so import dali_mix before you run a pipeline.
- On import it adds a fork hook. Without it, a forked child would hang as it stops its parent's
  pipelines, or inherit a held lock.
- From the first GPU pipeline on, it filters DALI's warning that a CUDA library "is no longer
  shipped". That is about cuFFT and NPP, which our graphs do not use.
- The libjpeg and libpng inside DALI print to a buffer, and Pillow's libtiff prints nothing. Their
  messages name no file and recur in each epoch. `dali-mix check` names those files.
- `PIL.Image.MAX_IMAGE_PIXELS`, which refuses real photographs, is raised while we open a file.
- The global generators of `random`, NumPy and torch are swapped while your sampler draws, so that
  its order repeats.
- As an epoch of files starts, and at most once in 32 batches, `malloc_trim(0)` returns the holes
  that decoders leave in the heaps.
"""

import ctypes
import mmap
import os
import random
import re
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from dali_mix.core.shared_lock import SharedLock

# By default DALI leaves buffers under 32 MB to malloc, where each thread's heap comes to keep the
# largest that it has seen. DALI's own pool is shared by all threads.
os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "1M")

_DECODER_LIBRARIES = ("libjpeg_turbo_ext", "libopencv_ext")
# A library's links lie in a part that is read-only once it is loaded.
_DECODER_MAPPING = re.compile(
    rf"^(?P<start>\w+)-(?P<end>\w+) r--p [^/\n]*"
    rf"(?P<path>/.*/(?:{'|'.join(_DECODER_LIBRARIES)})\.so[.\d]*)$",
    re.MULTILINE,
)
_MESSAGE_BYTES = 1 << 16

_libc = ctypes.CDLL(None)
_diverted: dict[str, ctypes.CDLL] = {}
_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
_build_lock, _pillow_lock = threading.Lock(), threading.Lock()
_generators_lock = SharedLock()


def _after_fork_in_child() -> None:
    global _build_lock, _generators_lock
    _build_lock, _generators_lock = threading.Lock(), SharedLock()
    _pillow_lock.release()
    # A child has no DALI threads, and would hang if it stopped a parent's pipeline.
    for pipeline in _pipelines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))  # a list would be freed at exit
        pipeline._pipes.discard(weakref.ref(pipeline))  # the ones that DALI stops at exit


os.register_at_fork(
    before=_pillow_lock.acquire,
    after_in_parent=_pillow_lock.release,
    after_in_child=_after_fork_in_child,
)


@contextmanager
def building(pipeline: Any) -> Iterator[None]:
    """Build a DALI pipeline in here: one at a time, and so that a forked child leaves it alone."""
    with _build_lock:
        if pipeline.device_id is not None:  # it asks for cuFFT and NPP, which we do not use
            warnings.filterwarnings("ignore", r"nvidia-dali-cuda\d+ is no longer shipped")
        _pipelines.add(pipeline)
        yield
        _divert_decoder_messages()


def _decoder_mappings() -> list[re.Match[str]]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return list(_DECODER_MAPPING.finditer(maps.read()))


@cache
def _message_stream() -> ctypes.c_void_p:
    """A C variable, never freed, with a stream in memory. Writes past its end are dropped."""
    _libc.malloc.restype = _libc.fmemopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p.from_address(_libc.malloc(ctypes.sizeof(ctypes.c_void_p)))
    stream.value = _libc.fmemopen(None, _MESSAGE_BYTES, b"w+")
    _libc.setbuf(stream, None)
    return stream


def _divert_decoder_messages() -> None:
    """Give the libjpeg and libpng inside DALI's CPU decoders a `stderr` of their own.

    They print a line without a file's name for each quirk, in every epoch, and have no switch.
    Only these two libraries' links to `stderr` are changed, so all other output stays as it is.
    """
    if len(_diverted) == len(_DECODER_LIBRARIES):
        return
    for path in {mapping["path"] for mapping in _decoder_mappings()} - _diverted.keys():
        _diverted[path] = ctypes.CDLL(path)  # or it would be unloaded with the last decoder
        stderr = ctypes.addressof(ctypes.c_void_p.in_dll(_libc, "stderr"))
        for mapping in _decoder_mappings():
            start, end = int(mapping["start"], 16), int(mapping["end"], 16)
            if mapping["path"] != path:
                continue
            words = np.ctypeslib.as_array(
                (ctypes.c_uint64 * ((end - start) // 8)).from_address(start)
            )
            links, pages = words == stderr, (ctypes.c_void_p(start), ctypes.c_size_t(end - start))
            if links.any() and _libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
                words[links] = ctypes.addressof(_message_stream())
                _libc.mprotect(*pages, mmap.PROT_READ)


def take_decoder_messages() -> list[str]:
    """The first lines that DALI's libjpeg and libpng have printed since the last call."""
    with _build_lock:
        stream, text = _message_stream(), ctypes.create_string_buffer(_MESSAGE_BYTES)
        length = min(_libc.ftell(stream), _MESSAGE_BYTES)
        _libc.rewind(stream)
        length = _libc.fread(text, 1, length, stream)
        _libc.rewind(stream)
    return text.raw[:length].decode(errors="replace").splitlines()


@cache
def silence_libtiff() -> None:
    """Pillow's libtiff prints a line without a file's name for each damaged strip or row."""
    with suppress(AttributeError):  # a Pillow without libtiff
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


@contextmanager
def pillow_pixel_limit(pixels: int) -> Iterator[int | None]:
    """Replace Pillow's limit, which refuses real photographs, for a moment. Gives the user's."""
    with _pillow_lock:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, pixels
        try:
            yield theirs
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def trim_heaps() -> None:
    """Give the system the pages of the holes in malloc's heaps. It takes a few milliseconds."""
    _libc.malloc_trim(0)


def shared_generators() -> AbstractContextManager[None]:
    """Run a user's code in here on a worker, so that it never draws from a sampler's generators."""
    return _generators_lock.shared()


class PrivateGenerators:
    """Stands in for the global generators of `random`, NumPy and torch while a sampler draws."""

    def __init__(self, key: int, torch_seeds: Mapping[torch.Generator, int]) -> None:
        """`torch_seeds` are for further generators to stand in for."""
        self._numpy: Any = np.random.RandomState(key % 2**32).get_state()
        self._python = random.Random(key).getstate()
        self._torch = {
            generator: torch.Generator(generator.device).manual_seed(seed % 2**64).get_state()
            for generator, seed in {**torch_seeds, torch.default_generator: key}.items()
        }

    def _swap(self) -> None:
        current = np.random.get_state(), random.getstate()
        np.random.set_state(self._numpy)
        random.setstate(self._python)
        self._numpy, self._python = current
        for generator, state in self._torch.items():
            self._torch[generator] = generator.get_state()
            generator.set_state(state)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with _generators_lock.exclusive():
            self._swap()
            try:
                yield
            finally:
                self._swap()
