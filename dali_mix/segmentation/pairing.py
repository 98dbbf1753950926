"""Which mask belongs to which image."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dali_mix.core.files import read_lines
from dali_mix.data.folder import find_images
from dali_mix.data.formats import has_image_extension
from dali_mix.data.paths import FilePath


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _by_name(folder: str, suffix: str, other: str) -> dict[str, list[str]]:
    """The files that end in `suffix`, but for those in the `other` folder, which may lie inside."""
    inner = os.path.join(os.path.relpath(os.path.realpath(other), os.path.realpath(folder)), "")
    files = defaultdict(list)
    for file in find_images(folder):
        stem = file.rpartition(".")[0]
        if stem.endswith(suffix) and not file.startswith(inner):
            files[_key(stem.removesuffix(suffix))].append(file)
    if not files:
        ending = f" whose names end in {suffix!r}" if suffix else ""
        raise ValueError(f"expected image files{ending}, got none in {folder}")
    return dict(files)


def _listed(
    split: FilePath | Iterable[str], images: Mapping[str, object], suffix: str
) -> list[str]:
    source = "split"
    if isinstance(split, str | os.PathLike):
        source = os.fspath(split)
        split = read_lines(source)
    names = []
    for number, line in enumerate(split, 1):
        name = _key(str(line).strip().replace("\\", "/").removeprefix("./"))
        if name not in images and has_image_extension(name):
            name = name.rpartition(".")[0]
        name = name if name in images else name.removesuffix(suffix)
        if name and name not in images:
            raise ValueError(
                f"expected each line of {source} to name an image, such as "
                f"{next(iter(images))!r}, got {line!r:.200} on line {number}"
            )
        names += [name] if name else []
    if not names:
        raise ValueError(f"expected the names of images, got none in {source}")
    return names


def pair_files(
    image_folder: str,
    mask_folder: str,
    suffixes: Sequence[str],
    split: FilePath | Iterable[str] | None,
) -> tuple[list[str], list[str], list[str]]:
    """The images' relative paths, their masks', and notes on the files that are left out."""
    if isinstance(suffixes, str) or [type(suffix) for suffix in suffixes] != [str, str]:
        raise ValueError(f'expected suffixes such as ("", "_mask"), got {suffixes!r}')
    images = _by_name(image_folder, suffixes[0], mask_folder)
    masks = _by_name(mask_folder, suffixes[1], image_folder)
    if os.path.samefile(image_folder, mask_folder):
        if suffixes[0] == suffixes[1]:
            raise ValueError(
                f'expected suffixes such as ("", "_mask") to tell images from masks, since both '
                f"lie in {image_folder}"
            )
        loose, strict = (images, masks) if len(suffixes[0]) < len(suffixes[1]) else (masks, images)
        taken = {file for files in strict.values() for file in files}
        for name in [name for name, files in loose.items() if taken.issuperset(files)]:
            del loose[name]

    names = list(images) if split is None else _listed(split, images, suffixes[0])
    if missing := [name for name in names if name not in masks]:
        raise ValueError(
            f"expected a mask for each image, got none for {len(missing):,} of {len(names):,}, "
            f"such as {os.path.join(image_folder, images[missing[0]][0])}; it would be "
            f"{os.path.join(mask_folder, missing[0] + suffixes[1])}.png. suffixes= pairs other "
            f"names, and split= lists the images to use"
        )
    if not names:
        raise ValueError(f"expected images, got only masks in {image_folder}")
    notes = []
    for kind, files, folder in ("image", images, image_folder), ("mask", masks, mask_folder):
        if twins := [files[name] for name in names if len(files[name]) > 1]:
            raise ValueError(f"expected one {kind} of each name in {folder}, got {twins[0]}")
        if unused := sorted(files.keys() - set(names)):
            reason = "have no image" if split is None else "are not in the split"
            notes.append(f"{len(unused):,} {kind}s {reason}, such as {files[unused[0]][0]}")
    return [images[name][0] for name in names], [masks[name][0] for name in names], notes
