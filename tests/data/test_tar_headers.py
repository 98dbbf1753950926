import io
import tarfile

import numpy as np
import pytest

from dali_mix.data import tar_headers


def archive(path, rng, form, names):
    with tarfile.open(path, "w", format=form) as written:
        for name in names:
            member = tarfile.TarInfo(name)
            member.mtime = rng.choice([0, 1.5]).item() or 0
            member.type = tarfile.DIRTYPE if name == "folder" else tarfile.REGTYPE
            member.size = 0 if name == "folder" else int(rng.choice([0, 1, 511, 512, 513, 2000]))
            written.addfile(member, io.BytesIO(rng.bytes(member.size)))
    return path


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("odd", [None, "é.jpg", "x" * 100, "d" * 90 + "/" + "n" * 90])
def test_members_are_those_that_tarfile_finds(tmp_path, rng, monkeypatch, form, odd):
    names = ["folder", *(f"folder/{n}.jpg" for n in range(20)), *[odd] * bool(odd)]
    with tarfile.open(path := archive(tmp_path / "a.tar", rng, form, names)) as reference:
        expected = [(m.name, m.offset_data, m.size) for m in reference if m.isfile()]
    if not odd:
        monkeypatch.delattr(tarfile, "open")
    with path.open("rb") as file:
        members = tar_headers.list_members(file)
    assert [(m.name, m.offset, m.size) for m in members] == expected
    content = path.read_bytes()
    assert all(m.content in (None, content[m.offset : m.offset + m.size]) for m in members)


@pytest.mark.parametrize("seed", range(20))
def test_a_cut_or_a_damaged_header_is_refused(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = archive(tmp_path / "a.tar", rng, tarfile.PAX_FORMAT, list("abcd"))
    with tarfile.open(path) as reference:
        header = reference.getmembers()[rng.integers(4)].offset_data - 512
    content, place = bytearray(path.read_bytes()), header + rng.integers(148)
    content[place] ^= 1
    path.write_bytes(content if seed % 2 else content[:place])
    with path.open("rb") as file, pytest.raises(tarfile.TarError):
        tar_headers.list_members(file)


@pytest.mark.parametrize("name", ["a.jpg", "é.jpg"])
@pytest.mark.parametrize("fault", ["joined by cat", "half downloaded"])
def test_an_end_in_the_middle_is_refused(tmp_path, rng, name, fault):
    path = archive(tmp_path / "a.tar", rng, tarfile.PAX_FORMAT, [name])
    content = path.read_bytes()
    path.write_bytes(content + (content if fault == "joined by cat" else bytes(1 << 23)))
    with path.open("rb") as file, pytest.raises(tarfile.TarError, match="goes on after its end"):
        tar_headers.list_members(file)
