"""Lists a tar file's members. Plain headers are read here, several times faster than by tarfile."""

import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from tarfile import BLOCKSIZE
from typing import BinaryIO

_END = bytes(BLOCKSIZE)
_ONLY_TIMES = re.compile(rb"(?:\d+ [amc]time=[-\d.]+\n)+")
"""The extended header that Python, and so WebDataset, writes before each file."""
_BLANK_CHECKSUM = 8 * ord(" ")
_READ_BYTES = 16 * BLOCKSIZE
"""Takes in all that usually lies between two images."""
_MAX_PADDING = 1 << 22


@dataclass(slots=True)
class Member:
    """Anything in an archive but a folder."""

    name: str
    offset: int
    size: int
    content: bytes | None = None
    """Of a tiny file, if it came with its header."""
    is_plain: bool = True


def list_members(file: BinaryIO) -> list[Member]:
    """Raises `TarError` unless the file is a whole, uncompressed archive."""
    with suppress(ValueError):
        return _plain_members(file.fileno())
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = list(_any_members(archive))
        # tarfile stops without a word at a cut between two members, or a damaged header.
        if os.pread(file.fileno(), BLOCKSIZE, archive.offset) != _END:
            raise tarfile.ReadError(f"it is cut or damaged at byte {archive.offset}")
        _check_ends_at(file.fileno(), archive.offset)
    return members


def _check_ends_at(descriptor: int, end: int) -> None:
    """Zeros end an archive, so whatever follows them would be lost without a word."""
    rest = os.fstat(descriptor).st_size - end
    if rest > _MAX_PADDING or os.pread(descriptor, rest, end) != bytes(rest):
        raise tarfile.ReadError(
            f"it goes on after its end at byte {end}, as do archives that are joined by cat, or "
            f"half downloaded"
        )


def _any_members(archive: tarfile.TarFile) -> Iterator[Member]:
    files: dict[str, Member] = {}
    for info in archive:
        if info.islnk() and info.linkname in files:  # how tar stores a file's second name
            files[info.name] = replace(files[info.linkname], name=info.name)
        elif info.isdir():
            continue
        else:
            is_plain = info.isfile() and not info.issparse()
            files[info.name] = Member(info.name, info.offset_data, info.size, None, is_plain)
        yield files[info.name]


def _size_in(header: bytes) -> int:
    # Adler-32's low half is one more than the bytes' sum, as long as that is small.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + _BLANK_CHECKSUM
    if len(header) < BLOCKSIZE or total != int(header[148:154], 8) or header[345]:
        raise ValueError("a damaged header, or a name with a prefix")
    if (size := int(header[124:136].rstrip(b"\0"), 8)) < 0:
        raise ValueError("a negative size")
    return size


def _plain_members(descriptor: int) -> list[Member]:
    """Raises ValueError at anything but files and folders with short names."""
    members, blocks, start, at = list[Member](), b"", 0, 0
    while True:
        if at + 3 * BLOCKSIZE > len(blocks):
            start, at = start + at, 0
            blocks = os.pread(descriptor, _READ_BYTES, start)
        if (header := blocks[at : (at := at + BLOCKSIZE)]) == _END:
            _check_ends_at(descriptor, start + at)
            return members
        size, kind = _size_in(header), header[156:157]
        if (
            kind == tarfile.XHDTYPE
            and size <= BLOCKSIZE
            and _ONLY_TIMES.fullmatch(blocks, at, at + size)
        ):
            header = blocks[at + BLOCKSIZE : (at := at + 2 * BLOCKSIZE)]
            size, kind = _size_in(header), header[156:157]
        if kind == tarfile.REGTYPE:
            name = header[:100].partition(b"\0")[0].decode(tarfile.ENCODING, "surrogateescape")
            is_at_hand = size <= BLOCKSIZE and at + size <= len(blocks)
            content = blocks[at : at + size] if is_at_hand else None
            members.append(Member(name, start + at, size, content))
        elif kind != tarfile.DIRTYPE or size:
            raise ValueError("a link, a long name or another extension")
        at += size + -size % BLOCKSIZE
