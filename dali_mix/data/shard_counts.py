"""What must be known of shards before training starts: their counts, and their classes.

It comes from our index file beside the shards, from a file that their publisher wrote, or else from
a survey of each shard, which is kept.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec

from dali_mix.core.files import cache_folder, write_atomically
from dali_mix.data.parallel import scan
from dali_mix.data.shard_files import ShardFiles
from dali_mix.data.shard_folder import file_name
from dali_mix.data.shard_patterns import INDEX_FILE

_KIND, _VERSION = "dali_mix.index", 1
_MAX_NOTES = 10
_NUMBERED_TAR = re.compile(r"(\d+)\.tar")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class LabelSurvey(msgspec.Struct):
    """Enough of some shards' labels to tell their classes and their form."""

    sources: list[str] = []
    """The extensions or columns that hold them."""
    examples: list[Any] = []
    names: list[str] | None = None
    """The classes, where the shards name them."""
    missing: str = ""
    """The complaint about the first sample that has no label."""

    def add(self, other: "LabelSurvey", shard: str) -> None:
        if self.sources and other.sources and self.names != other.names:
            raise ValueError(f"expected the same classes in every shard, got others in {shard}")
        self.sources = sorted({*self.sources, *other.sources})
        self.names, self.missing = self.names or other.names, self.missing or other.missing
        self.examples += other.examples


def examples_of(labels: Iterable[Any]) -> list[Any]:
    """The labels that bring a new class or a new form."""
    examples, seen = [], set[Any]()
    for label in labels:
        if isinstance(label, list):
            # Weights say nothing of the classes but their number.
            members = (float if isinstance(each, float) else repr(each) for each in label)
            traits: set[Any] = {len(label), *members}
        else:
            traits = {(repr(label),)}
        if not traits <= seen:
            seen |= traits
            examples.append(label)
    return examples


class Survey(msgspec.Struct):
    """Of one shard."""

    count: Count
    labels: LabelSurvey
    notes: list[str] = []


class _IndexedSet(msgspec.Struct):
    """One run of `dali-mix index`."""

    counted_with: list[Any]
    labeled_with: list[Any] | None
    shards: dict[str, tuple[Count, int]]
    """By name, the count of samples and of bytes."""
    labels: LabelSurvey


class _Index(msgspec.Struct):
    kind: str
    version: int
    sets: msgspec.Raw = msgspec.Raw(b"[]")


class _TimmSplit(msgspec.Struct):
    filenames: list[str] = []
    shard_lengths: list[Count] = []


class _TimmInfo(msgspec.Struct):
    splits: dict[str, _TimmSplit]


class _Img2datasetStats(msgspec.Struct):
    successes: Count


def _timm_counts(content: bytes) -> dict[str, int]:
    splits = msgspec.json.decode(content, type=_TimmInfo).splits.values()
    whole = (split for split in splits if len(split.filenames) == len(split.shard_lengths))
    return {n: c for s in whole for n, c in zip(s.filenames, s.shard_lengths, strict=True)}


def _open_clip_counts(content: bytes) -> dict[str, int]:
    return msgspec.json.decode(content, type=dict[str, Count], strict=False)


_PUBLISHED = {
    "_info.json": _timm_counts,
    "info.json": _timm_counts,
    "sizes.json": _open_clip_counts,
}


def _without_mark(content: bytes) -> bytes:
    return content.removeprefix(b"\xef\xbb\xbf")


def _indexed_sets(files: ShardFiles, shard: int) -> list[_IndexedSet]:
    if (content := files.read_beside(shard, INDEX_FILE)) is None:
        return []
    where = f"{INDEX_FILE} beside {files.shown(shard)}"
    try:
        index = msgspec.json.decode(_without_mark(content), type=_Index)
        if (index.kind, index.version) == (_KIND, _VERSION):
            return msgspec.json.decode(index.sets, type=list[_IndexedSet])
    except msgspec.DecodeError as error:
        raise ValueError(
            f"expected an index in {where}, got a damaged one ({error}); delete it, and run "
            f"`dali-mix index` again"
        ) from None
    raise ValueError(
        f"expected an index of version {_VERSION} in {where}, got {index.kind!r:.40} of version "
        f"{index.version}; a newer dali_mix may have written it"
    )


class ShardCounts:
    """Finds each shard's count and, if `labeled_with` is given, a survey of all their labels."""

    def __init__(
        self, files: ShardFiles, counted_with: list[Any], labeled_with: list[Any] | None
    ) -> None:
        """The two lists hold the arguments that counts and labels depend on."""
        self._files, self._counted_with, self._labeled_with = files, counted_with, labeled_with
        self.counts: dict[int, int] = {}
        self.sizes: dict[int, int] = {}
        """The bytes that our index states."""
        self.origins: dict[int, str] = {}
        """The file that states a shard's count."""
        self.labels, self.notes = LabelSurvey(), dict[str, None]()
        self._folders: dict[str, list[int]] = defaultdict(list)
        for shard in range(len(files)):
            self._folders[files.folder_of(shard)].append(shard)

    def read_indexes(self, needs_labels: bool) -> None:
        folders = list(self._folders.values())
        firsts = [shards[0] for shards in folders]
        found = scan(partial(_indexed_sets, self._files), firsts, "Reading indexes", remote=True)
        for shards, sets in zip(folders, found, strict=True):
            by_name = {self._files.name(shard): shard for shard in shards}
            for each in sets:
                has_labels = each.labeled_with == self._labeled_with
                names = by_name.keys() & each.shards.keys()
                if not names or each.counted_with != self._counted_with:
                    continue
                if has_labels:
                    self.labels.add(each.labels, self._files.shown(shards[0]))
                for name in names if has_labels or not needs_labels else ():
                    shard = by_name[name]
                    self.counts[shard], self.sizes[shard] = each.shards[name]
                    self.origins[shard] = INDEX_FILE
        self.labels.examples = examples_of(self.labels.examples)

    def read_published(self) -> None:
        folders = [s for s in self._folders.values() if not self.counts.keys() >= set(s)]
        places = [(shards, name) for shards in folders for name in _PUBLISHED]
        beside = self._files.read_beside
        found = scan(lambda at: beside(at[0][0], at[1]), places, "Reading counts", remote=True)
        for (shards, origin), content in zip(places, found, strict=True):
            with suppress(msgspec.DecodeError):  # another file of this common name
                counts = _PUBLISHED[origin](_without_mark(content or b""))
                for shard in shards:
                    if shard not in self.counts and (name := self._files.name(shard)) in counts:
                        self.counts[shard], self.origins[shard] = counts[name], origin
        self._read_img2dataset_stats()

    def _read_img2dataset_stats(self) -> None:
        """It writes a file beside each shard, so the first tells whether to ask for the others."""
        files = self._files
        left = (shard for shard in range(len(files)) if shard not in self.counts)
        names = {
            shard: f"{number[1]}_stats.json"
            for shard in left
            if (number := _NUMBERED_TAR.fullmatch(files.name(shard)))
        }

        def count(shard: int) -> int | None:
            with suppress(msgspec.DecodeError):
                content = _without_mark(files.read_beside(shard, names[shard]) or b"")
                return msgspec.json.decode(content, type=_Img2datasetStats).successes
            return None

        if names and count(next(iter(names))) is not None:
            counts = scan(count, names, "Reading counts", len(names))
            for shard, found in zip(names, counts, strict=True):
                if found is not None:
                    self.counts[shard], self.origins[shard] = found, names[shard]

    def survey_the_rest(self, survey: Callable[[int], Survey], limit: int | None = None) -> None:
        shards = [shard for shard in range(len(self._files)) if shard not in self.counts][:limit]
        kept = partial(self._kept, survey=survey)
        surveys = scan(kept, shards, "Counting", len(shards), remote=True)
        pruned = 0
        for shard, found in zip(shards, surveys, strict=True):
            self.counts[shard] = found.count
            self.labels.add(found.labels, self._files.shown(shard))
            if len(self.notes) < _MAX_NOTES:
                self.notes |= dict.fromkeys(found.notes)
            if len(self.labels.examples) > 2 * pruned or shard == shards[-1]:
                self.labels.examples = examples_of(self.labels.examples)
                pruned = len(self.labels.examples)

    def _kept(self, shard: int, survey: Callable[[int], Survey]) -> Survey:
        if not self._files.has_version(shard):
            return survey(shard)
        name = file_name(_VERSION, self._files.key(shard), self._counted_with, self._labeled_with)
        stored = cache_folder() / "surveys" / f"{name}.json"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(stored.read_bytes(), type=Survey)
        found = survey(shard)
        with suppress(OSError, UnicodeError):  # without a cache, the next run surveys again
            stored.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(stored, msgspec.json.encode(found))
        return found

    def index_files(self) -> Iterator[tuple[int, bytes]]:
        """For each folder, one of its shards, and an index that keeps what it said of others."""
        for shards in self._folders.values():
            files = self._files
            listed = {files.name(s): (self.counts[s], files.size(s)) for s in shards}
            sets = _indexed_sets(files, shards[0])
            for each in sets:
                same = (each.counted_with, each.labeled_with) == (
                    self._counted_with,
                    self._labeled_with,
                )
                for name in listed.keys() & each.shards.keys():
                    if same or each.shards[name][1] != listed[name][1]:
                        del each.shards[name]
            sets.append(_IndexedSet(self._counted_with, self._labeled_with, listed, self.labels))
            kept = msgspec.to_builtins([each for each in sets if each.shards])
            yield shards[0], json.dumps({"kind": _KIND, "version": _VERSION, "sets": kept}).encode()
