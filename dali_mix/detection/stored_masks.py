"""A data set's instance masks, each kept in the compact form that it came in."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dali_mix.core.masks import MAX_MASK_PIXELS, RunLengths
from dali_mix.core.ragged import offsets_of
from dali_mix.detection import rle
from dali_mix.detection.polygons import MAX_COORDINATE, MAX_CROSSINGS, STEPS, Polygons, in_steps

_CHUNK = 1 << 18


@dataclass(frozen=True)
class StoredMasks:
    parts: Sequence[Polygons | RunLengths]
    places: np.ndarray
    """Each mask's place among those of the parts, laid end to end."""

    def __getitem__(self, which: np.ndarray) -> Self:
        """Shares the parts, so that a split copies no polygon."""
        return type(self)(self.parts, self.places[which])

    @classmethod
    def join(cls, stores: Sequence["StoredMasks"]) -> Self:
        firsts = np.cumsum([0, *(sum(map(len, store.parts)) for store in stores)])
        places = [store.places + first for store, first in zip(stores, firsts, strict=False)]
        return cls([part for store in stores for part in store.parts], np.concatenate(places))

    def run_lengths(self, sizes: np.ndarray) -> RunLengths:
        """`sizes` has the (height, width) of each mask's image."""
        found, order = [], [np.zeros(0, np.int64)]
        for part, own, places in self._by_part():
            masks = part.filled(places, sizes[own]) if isinstance(part, Polygons) else part[places]
            if len(own) == len(self.places):
                return masks
            found.append(masks)
            order.append(own)
        return RunLengths.join(found)[np.concatenate(order).argsort()]

    def _by_part(self) -> Iterator[tuple[Polygons | RunLengths, np.ndarray, np.ndarray]]:
        """Each part in use, which masks it has, and their places in it."""
        places = self.places
        for part in self.parts:
            if len(own := np.flatnonzero((places >= 0) & (places < len(part)))):
                yield part, own, places[own]
            places = places - len(part)

    def check(self, sizes: np.ndarray, describe: Callable[[int], str]) -> None:
        """Refuses masks that do not fit their images, whose `sizes` are 0 where unknown."""
        for part, own, places in self._by_part():
            if isinstance(part, Polygons):
                if (missing := np.diff(part.offsets)[places] == 0).any():
                    where = describe(int(own[missing.argmax()]))
                    raise ValueError(f"expected a mask for each box, got none in {where}")
                if (place := part.first_too_complex(places, sizes[own, 1])) is not None:
                    raise ValueError(
                        f"expected a mask whose edges span at most {MAX_CROSSINGS:,} columns of "
                        f"pixels in all, got more in {describe(int(own[place]))}"
                    )
                continue
            found, wanted = part.sizes[places], sizes[own]
            if (wrong := ((found != wanted) & (wanted > 0)).any(axis=1)).any():
                first = wrong.argmax()
                raise ValueError(
                    f"expected a mask of its image's height and width, {wanted[first].tolist()}, "
                    f"got {found[first].tolist()} in {describe(int(own[first]))}"
                )


class MaskBuilder:
    """Takes masks one by one. Its errors do not say which: the caller adds that."""

    def __init__(self) -> None:
        self._pending: list[float] = []
        self._vertices, self._ring_lengths, self._ring_counts = array("i"), array("q"), array("q")
        self._encoded: list[RunLengths] = []
        self._is_encoded = bytearray()
        self._first_invalid: int | None = None

    def add_rings(self, rings: Sequence[Sequence[float]]) -> None:
        """Each ring is x1, y1, x2, y2 and so on."""
        count = 0
        for ring in rings:
            if len(ring) % 2:
                raise ValueError(f"expected a polygon of x, y pairs, got {len(ring)} numbers")
            if ring:
                self._pending += ring
                self._ring_lengths.append(len(ring) // 2)
                count += 1
        self._ring_counts.append(count)
        self._is_encoded.append(False)
        if len(self._pending) > _CHUNK:
            self._pack()

    def add_counts(self, counts: Any, size: Sequence[int]) -> None:
        """COCO's run lengths, compressed or not."""
        lengths = rle.decompress(counts) if isinstance(counts, str | bytes) else np.array(counts)
        if len(size) != 2 or min(size) < 1 or size[0] * size[1] > MAX_MASK_PIXELS:
            raise ValueError(f"expected a mask's size to be a height and a width, got {size}")
        area = size[0] * size[1]
        valid = lengths.ndim == 1 and lengths.dtype.kind in "iu" and len(lengths)
        if not (valid and lengths.min() >= 0 and lengths.max() <= area == lengths.sum()):
            raise ValueError(
                f"expected run lengths that add up to the mask's {size[0]}×{size[1]} pixels, "
                f"got {counts!r:.60}"
            )
        ends = lengths.cumsum().astype(np.int32)
        self.add_encoded(RunLengths(ends, np.array([0, len(ends)]), np.array([size], np.int64)))

    def add_encoded(self, masks: RunLengths) -> None:
        self._encoded.append(masks)
        self._is_encoded += b"\1" * len(masks)

    def _pack(self) -> None:
        numbers, self._pending = np.array(self._pending, np.float64), []
        if not (valid := np.abs(numbers) <= MAX_COORDINATE).all():
            if self._first_invalid is None:
                self._first_invalid = (len(self._vertices) + int(valid.argmin())) // 2
            numbers[~valid] = 0
        self._vertices.frombytes(in_steps(numbers).tobytes())

    def build(self, describe: Callable[[int], str]) -> StoredMasks:
        self._pack()
        polygons = Polygons(
            np.frombuffer(self._vertices, np.int32).reshape(-1, 2),
            offsets_of(np.array(self._ring_lengths)),
            offsets_of(np.array(self._ring_counts)),
        )
        order = np.frombuffer(self._is_encoded, bool).argsort(kind="stable")
        if self._first_invalid is not None:
            starts = polygons.ring_offsets[polygons.offsets]
            first = int(order[starts.searchsorted(self._first_invalid, "right") - 1])
            raise ValueError(
                f"expected a polygon's coordinates to be finite and within ±{MAX_COORDINATE:,} "
                f"pixels, got others in {describe(first)}"
            )
        if len(polygons.vertices) and 0 < polygons.vertices.max() <= STEPS:
            raise ValueError(
                f"expected polygons in pixels, but all look normalized to the range 0 to 1, "
                f"such as {describe(int(order[np.diff(polygons.offsets).argmax()]))}"
            )
        return StoredMasks([polygons, RunLengths.join(self._encoded)], order.argsort())
