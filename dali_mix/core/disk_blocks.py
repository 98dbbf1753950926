"""Takes and frees a file's blocks on the disk, where its file system can."""

import ctypes

_ALLOCATE, _PUNCH_HOLE = 0, 3  # the latter is FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_libc = ctypes.CDLL(None)


def _fallocate(descriptor: int, mode: int, offset: int, length: int) -> bool:
    """`os.posix_fallocate` has no modes, and emulates it slowly if it fails."""
    return not _libc.fallocate(descriptor, mode, ctypes.c_long(offset), ctypes.c_long(length))


def allocate(descriptor: int, offset: int, length: int) -> None:
    """Before a large write, which would otherwise reserve each block by itself.

    It also keeps ext4 from writing the file out at once when it replaces another.
    """
    _fallocate(descriptor, _ALLOCATE, offset, length)


def punch_hole(descriptor: int, offset: int, length: int) -> bool:
    """Whether it worked."""
    return _fallocate(descriptor, _PUNCH_HOLE, offset, length)
