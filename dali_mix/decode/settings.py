"""How decoding is set up. Defaults follow from the hardware, never from timing it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch

from dali_mix.core import checks
from dali_mix.decode.trial import usable_features

# By compute capability: A100 and A30, then H100, H200 and GH200, then B200 and B300.
_JPEG_ENGINES = {(8, 0): 5, (9, 0): 7, (10, 0): 7, (10, 3): 7}
_ENGINES_PER_THREAD = 0.4  # what one CPU thread that feeds the CUDA decoder is taken to be worth
_DALI_HARDWARE_SHARE = 0.65
_MAX_GPU_THREADS = 16  # DALI gives each 16 MiB of GPU memory and 16 MiB of pinned memory


def jpeg_engines(device: torch.device) -> int:
    """The GPU's hardware JPEG engines, or 0 where it has none that we know of."""
    return _JPEG_ENGINES.get(torch.cuda.get_device_capability(device), 0)


@dataclass(frozen=True)
class Decoder:
    """Tuning for `Loader(decoder=...)`.

    Defaults follow from the GPU's model and the thread count, never from timing, so a seed gives
    the same pixels again on the same hardware and settings. The order, the random draws and the
    targets are the same everywhere. The GPU's defaults are reasoned, not measured; the benchmark's
    `sweep` suite finds the best values for a machine.

    **The decoder's trial.** A GPU's decoder can crash or give wrong pixels silently, above all on
    regions of images with an EXIF orientation. So the first loader on a machine decodes 27
    generated files in a subprocess, which takes some seconds, and compares them with Pillow's
    pixels. If regions, DALI's resize or the JPEG engines fail, the defaults avoid them with a
    warning, and a setting that asks for them raises `RuntimeError`. If whole images fail, the
    loader raises it.

    One rank runs the trial and the others wait. The result holds for that GPU model, driver,
    libraries and channel count. It is kept in `$DALI_MIX_CACHE/decoder-*.json` or, if that is
    read-only, in `dali_mix-<uid>` among the temporary files; `dali-mix doctor` renews it. A trial
    that times out, is killed, finds the GPU full or in exclusive mode, or meets an error that does
    not recur is repeated in the next run. Until then the loader avoids what is untried, and tries
    what it must use in its own process. In exclusive mode, run `dali-mix doctor` before training.

    **Memory.** Host memory stays flat over epochs. GPU memory is bounded in the same way, but has
    not been measured. Besides its cache, a loader holds:

    | what | how much |
    |---|---|
    | finished batches | `prefetch`, and up to three that are in use on a GPU or free on the CPU |
    | encoded files | one batch for each pipeline |
    | decoded pixels | one piece of a batch for each pipeline |
    | nvJPEG's buffers | 16 MiB on the GPU and 16 MiB pinned for each thread and each pipeline |

    By DALI's default paddings, nvJPEG's buffers thus start at 288 MiB of each kind at most, or 96
    MiB with `threads=4`; they grow to fit the largest JPEG. A piece is 256 MiB on a GPU, and on the
    CPU 24 MiB, or 8 MiB for each of the pipeline's threads. Large images stretch it to 32 images on
    a GPU, and two for each of several CPU threads. What Pillow decodes is part of its piece, unless
    it has at most 65,536 pixels. DALI keeps its peak memory until the process ends. Running out
    raises `torch.OutOfMemoryError` on a GPU and `MemoryError` on the CPU, and is never a bad file.

    Args:
        pipelines: DALI pipelines in flight, which share the threads. By default 2, and on the CPU
            up to 4 from 12 threads on.
        prefetch: batches prepared ahead of the training loop. By default `pipelines + 1`.
        hardware_share: the share of each batch for the GPU's JPEG engines; CUDA decodes the rest.
            By default `engines / (engines + 0.4 * threads)`, with 5 engines on an A100 and 7 on
            Hopper and Blackwell data-centre GPUs. nvImageCodec rounds the count up to a multiple
            of the engines' cores. The engines take up to as many of a shorter batch or a piece.
        regions: decode only the part of each image that the crop needs. It is on, except for
            evaluation on a GPU.
        resize: with DALI's operator ("dali", the default on a GPU) or with the gather kernel
            ("kernel"). Padding, repeats, views and the cache always use the kernel.
        smooth_chroma: upsample chroma on the GPU as Pillow does. It is on for evaluation.
        preallocate: the (height, width) for which the hardware decoder takes memory at once.
        threads: how many threads decode, over all pipelines. By default the loader's
            `num_threads`, but at most 16 on a GPU. Reading and Pillow always have them all.
    """

    pipelines: int | None = None
    prefetch: int | None = None
    hardware_share: float | None = None
    regions: bool | None = None
    resize: Literal["dali", "kernel"] | None = None
    smooth_chroma: bool | None = None
    preallocate: tuple[int, int] = (0, 0)
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in ("pipelines", "prefetch"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1, 64)
        if self.threads is not None:
            checks.integer("threads", self.threads, 1)
        if self.hardware_share is not None:
            checks.probability("hardware_share", self.hardware_share)
        checks.one_of("resize", self.resize, ("dali", "kernel", None))
        checks.integer_pair("preallocate", self.preallocate, 0)

    def resolved(
        self, device: torch.device, threads: int, train: bool, channels: int | None = 3
    ) -> Self:
        """With every setting filled in. `channels` is None for a loader that decodes nothing."""
        gpu = device.type == "cuda"
        threads = self.threads or (min(threads, _MAX_GPU_THREADS) if gpu else threads)
        engines = jpeg_engines(device) if gpu else 0
        share = round(engines / (engines + _ENGINES_PER_THREAD * threads), 2)
        # While one pipeline waits for its slowest image or for the GPU, the other has work.
        pipelines = self.pipelines or (2 if gpu else min(threads, max(2, threads // 4), 4))
        smooth = not train if self.smooth_chroma is None else self.smooth_chroma
        usable = self._usable_features(device, channels, smooth) if gpu and channels else ()
        defaults = {
            "pipelines": pipelines,
            "prefetch": pipelines + 1,
            "hardware_share": (share or _DALI_HARDWARE_SHARE) if "engines" in usable else 0.0,
            "regions": not gpu or "regions" in usable,
            "resize": "dali" if "resize" in usable else "kernel",
            "smooth_chroma": smooth,
            "threads": threads,
        }
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)  # type: ignore[arg-type]

    def _usable_features(self, device: torch.device, channels: int, smooth: bool) -> frozenset[str]:
        """Of those that are asked for, which must pass the GPU's trial, or left open."""
        settings = {"engines": self.hardware_share, "resize": self.resize, "regions": self.regions}
        if smooth and self.regions is None:  # nvJPEG does not smooth the chroma of a region
            del settings["regions"]
        asked = tuple(name for name, value in settings.items() if value and value != "kernel")
        left_open = tuple(name for name, value in settings.items() if value is None)
        return usable_features(device, channels, asked, left_open)

    def pipeline_threads(self) -> int:
        """The threads of each decoding pipeline, for resolved settings. Reading may have more."""
        assert self.threads
        assert self.pipelines
        return -(-self.threads // self.pipelines)

    def operator_options(self, gpu: bool) -> dict[str, Any]:
        """The arguments of DALI's decoder, for resolved settings."""
        if not gpu:
            return {"device": "cpu"}
        return {
            "device": "mixed",
            "hw_decoder_load": self.hardware_share,
            "jpeg_fancy_upsampling": self.smooth_chroma,
            "preallocate_height_hint": self.preallocate[0],
            "preallocate_width_hint": self.preallocate[1],
            "affine": False,  # or every pipeline of every rank would take the same cores
        }
