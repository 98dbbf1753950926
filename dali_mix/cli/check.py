"""Say what a data set holds, and list whatever would stop a loader.

It prints the number of images, the columns or extensions chosen, whatever was left out, the classes
with their counts, and the images' sizes. It decodes every image and class mask whole, on the CPU,
with the loader's own code. Each problem is one line, and only those lines go to the standard
output. The exit status is 1 for:

- an image that cannot be loaded, or whose annotation states another size;
- a class mask that cannot be read, has another size than its image, or holds an unknown class;
- labels or annotations that cannot be read. The first fault is named, and the images are checked
  without them.

A JPEG that loads, but that libjpeg warns about, is listed without changing the status.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TextIO

import numpy as np
from tqdm import tqdm

from dali_mix.cli.data_options import DataSource, add_data_arguments, pixel_arguments, with_flags
from dali_mix.cli.summary import describe_data, describe_masks, describe_sizes
from dali_mix.core import checks
from dali_mix.data.array import ImageArray
from dali_mix.data.base import BaseDataset
from dali_mix.data.pixels import PixelOptions
from dali_mix.decode.survey import Findings, survey
from dali_mix.detection import DetectionDataset
from dali_mix.engine.skipping import complaint
from dali_mix.errors import AmbiguousSamples, BadSamples, printable
from dali_mix.order.machine import core_share
from dali_mix.segmentation.data import SegmentationDataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--threads", type=int, help="default: one for each core")


def _say(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    tqdm.write(printable(line).encode(encoding, "backslashreplace").decode(encoding), stream)


def _open(source: DataSource) -> tuple[BaseDataset, bool]:
    """The data, and whether its labels are sound. If they are not, its images alone."""
    try:
        data = source.open()
        data.check_fields(data.field_names)
        return data, True
    except ValueError as error:
        try:
            images = source.open_images()
        except (ValueError, OSError):
            raise error from None
        _say(with_flags(str(error)), sys.stdout)
        return images, False


def _findings(data: BaseDataset, threads: int, options: PixelOptions) -> Iterable[Findings]:
    if isinstance(data, ImageArray):  # which has nothing to decode
        return [Findings(np.arange(len(data)), np.tile(data.pixels.shape[1:3], (len(data), 1)))]
    return survey(data, threads, options)


def _bad_samples(data: BaseDataset, findings: Findings) -> dict[int, str]:
    """Those that cannot be decoded, lack a field, or whose annotations state another size."""
    loaded = findings.sizes.all(axis=1)
    own_fields = [name for name in data.field_names if name not in ("index", "path")]
    try:
        if own_fields and loaded.any():  # some data sets read them only with each batch
            data.fields_of(findings.indices[loaded], own_fields)
        if isinstance(data, DetectionDataset):
            data.check_sizes(findings.indices[loaded], findings.sizes[loaded])
    except BadSamples as failure:
        return findings.bad | failure.reasons
    return findings.bad


def _bad_masks(
    data: SegmentationDataset, findings: Findings, images_by_id: Counter[int]
) -> dict[int, str]:
    """Counts the ids of the sound ones in `images_by_id`."""
    reasons: dict[int, str] = {}
    for place in np.flatnonzero(findings.sizes.all(axis=1)).tolist():
        own = slice(place, place + 1)
        try:
            ((_, mask),) = data.read_samples(findings.indices[own])
            data.check_sizes(findings.indices[own], findings.sizes[own])
        except (BadSamples, AmbiguousSamples) as failure:
            reasons |= failure.reasons
        else:
            flat = mask.ravel()
            images_by_id.update(
                {int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}
            )
    return reasons


def run(arguments: argparse.Namespace) -> int:
    threads = core_share() if arguments.threads is None else arguments.threads
    checks.integer("--threads", threads, 1, 1024)
    source, options = DataSource(arguments), PixelOptions(**pixel_arguments(arguments))
    data, labels_are_sound = _open(source)
    for line in describe_data(data, source.kind):
        _say(line, sys.stderr)

    sizes, bad, doubtful = np.zeros((len(data), 2), np.int32), 0, 0
    images_by_id: Counter[int] = Counter()
    with tqdm(total=len(data), unit="image", desc="Checking") as progress:
        for findings in _findings(data, threads, options):
            reasons = _bad_samples(data, findings)
            if isinstance(data, SegmentationDataset):
                reasons = _bad_masks(data, findings, images_by_id) | reasons
            warnings = {n: f"warning: {text}" for n, text in findings.warnings.items()}
            for index, reason in sorted((warnings | reasons).items()):
                _say(complaint(data, index, with_flags(reason)), sys.stdout)
            sizes[findings.indices] = findings.sizes
            bad, doubtful = bad + len(reasons), doubtful + len(warnings.keys() - reasons.keys())
            progress.update(len(findings.indices))

    if isinstance(data, SegmentationDataset):
        for line in describe_masks(data, images_by_id):
            _say(line, sys.stderr)
    if sizes.any():
        _say(describe_sizes(sizes[sizes.all(axis=1)]), sys.stderr)
    if doubtful:
        _say(f"{doubtful} images load with a warning, perhaps with wrong pixels", sys.stderr)
    _say(f"{bad} of {len(data)} images cannot be loaded", sys.stderr)
    if bad == len(data) and arguments.data[0].lower().endswith(".json"):
        _say("If the images lie in another folder, --root names it", sys.stderr)
    if not labels_are_sound:
        _say("The labels cannot be read, so the images were checked without them", sys.stderr)
    return int(bad > 0 or not labels_are_sound)
