import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from dali_mix.data import shard_folder, shard_recycling
from dali_mix.data.parallel import Reading
from dali_mix.data.shard_folder import ShardFolder, file_name


def writing(content, calls=None):
    def write(file, reserve):
        reserve(len(content))
        file.write(content)
        if calls is not None:
            calls.append(content)

    return write


def read(folder, key, write):
    with open(folder.open(file_name(key), write), "rb") as file:
        return file.read()


def sizes(folder):
    files = (path for path in folder.path.iterdir() if not path.name.startswith(("used", "unsync")))
    return sorted(path.stat().st_size for path in files)


def test_the_least_recently_used_make_room_and_a_users_files_stay(tmp_path):
    folder, calls = ShardFolder(tmp_path, 25), []
    read(folder, "a", writing(b"a" * 10))
    (folder.path / "notes.txt").write_text("x")
    still_open = folder.open(file_name("b"), writing(b"b" * 11))
    os.utime(still_open, (1, 1))
    read(folder, "c", writing(b"c" * 12))
    assert sizes(folder) == [1, 10, 12]
    assert (read(folder, "a", writing(b"", calls)), calls) == (b"a" * 10, [])
    with open(still_open, "rb") as file:
        assert file.read() == b"b" * 11
    with pytest.raises(OSError, match="26 bytes exceed its limit of 25"):
        read(folder, "d", writing(b"d" * 26))


def test_indexes_outlast_shards_within_a_share_of_the_limit(tmp_path):
    folder = ShardFolder(tmp_path, 200)
    for key in range(3):
        assert folder.index(file_name(key), lambda key=key: b"index"[key:]) == b"index"[key:]
        os.utime(next(folder.path.glob(f"{file_name(key)}*")), (key, key))
    for key in "abc":
        read(folder, key, writing(b"x" * 90))
    assert sizes(folder) == [3, 4, 90, 90]


def test_a_download_writes_over_an_evicted_file_that_nobody_has_open(tmp_path):
    folder = ShardFolder(tmp_path, 25)
    read(folder, "a", writing(b"a" * 20))
    if not shard_recycling._is_local(tmp_path.stat().st_dev):
        pytest.skip("files are recycled only on ext4 and XFS")
    os.link(folder.path / file_name("a"), link := tmp_path / "the same inode")
    assert read(folder, "b", writing(b"b" * 15)) == b"b" * 15 == link.read_bytes()
    assert read(folder, "a", writing(b"a" * 20)) == b"a" * 20 == link.read_bytes()
    assert sizes(folder) == [20]


@pytest.mark.parametrize("limit", [15, 25])
def test_a_reboot_empties_only_a_folder_whose_files_were_not_synced(tmp_path, monkeypatch, limit):
    if not shard_recycling._is_local(tmp_path.stat().st_dev):
        pytest.skip("files are recycled only on ext4 and XFS")
    for key in "ab":
        read(ShardFolder(tmp_path, limit), key, writing(b"before" + b" " * 4))
    assert read(ShardFolder(tmp_path, limit), "b", writing(b"after")).startswith(b"before")
    monkeypatch.setattr(shard_recycling, "_own_mark", lambda: "unsynced-after-a-reboot")
    for content in (b"after", b"later"):
        found = read(ShardFolder(tmp_path, limit), "b", writing(content))
        assert found.strip() == (b"after" if limit == 15 else b"before")


def test_a_file_that_is_recycled_while_it_is_being_opened_is_not_read(tmp_path, monkeypatch):
    folder, plain_open = ShardFolder(tmp_path, 15), os.open
    read(folder, "a", writing(b"a" * 10))

    def late_open(*_):
        monkeypatch.undo()
        read(folder, "b", writing(b"b" * 10))
        return plain_open(folder.path / file_name("b"), os.O_RDONLY)

    monkeypatch.setattr(os, "open", late_open)
    assert read(folder, "a", writing(b"a" * 10)) == b"a" * 10


def test_of_all_who_ask_at_once_one_writes(tmp_path):
    calls, start = [], threading.Barrier(8)

    def ask(_):
        start.wait()
        return read(ShardFolder(tmp_path, 100), "a", writing(b"content", calls))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(8))) == {b"content"}
    assert len(calls) == 1


def test_jobs_that_push_each_other_out_get_the_right_bytes_within_the_limit(tmp_path):
    def job(seed):
        folder = ShardFolder(tmp_path, 310)
        for key in np.random.default_rng(seed).integers(1, 9, 25).tolist():
            assert read(folder, key, writing(bytes([key]) * 100)) == bytes([key]) * 100
        return folder

    with ThreadPoolExecutor(4) as pool:
        assert sizes(list(pool.map(job, range(4))).pop()) == [100] * 3


KILLED = """
import os, sys, types
sys.modules["dali_mix"] = package = types.ModuleType("dali_mix")  # spares the import of torch
package.__path__ = [sys.argv[2]]
from dali_mix.data.shard_folder import ShardFolder, file_name
def write(file, reserve):
    reserve(60), file.write(b"half"), file.flush(), os.kill(os.getpid(), 9)
ShardFolder(sys.argv[1], 100).open(file_name("a"), write)
"""


@pytest.mark.parametrize("key", ["a", "b"])
def test_what_a_killed_writer_left_is_never_read_and_takes_no_room(tmp_path, key):
    package = os.path.dirname(os.path.dirname(shard_folder.__file__))
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, package])
    folder = ShardFolder(tmp_path, 100)
    assert (killed.returncode, sizes(folder)) == (-signal.SIGKILL, [60])
    assert read(folder, key, writing(b"w" * 50)) == b"w" * 50
    assert sizes(folder) == [50]


@pytest.mark.parametrize("suspended", [True, False])
def test_only_a_writer_that_runs_is_waited_for(tmp_path, monkeypatch, suspended):
    monkeypatch.setattr(shard_folder, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(shard_folder, "_SUSPENDED_SECONDS", 3600)
    folder, stop = ShardFolder(tmp_path, 100), threading.Event()

    def write(file, reserve):
        reserve(60)
        os.utime(file.fileno(), (1, 1))
        if suspended:
            assert read(folder, "a", writing(b"a" * 60)) == b"a" * 60
        else:
            while os.fstat(file.fileno()).st_mtime == 1:
                time.sleep(0.001)
            threading.Timer(0.05, stop.set).start()
            with Reading(None, stop), pytest.raises(CancelledError):
                read(folder, "a", writing(b"other"))
        file.write(b"a" * 60)

    if suspended:
        monkeypatch.setattr(shard_folder, "_heartbeat", nullcontext)
    assert read(folder, "a", write) == b"a" * 60
    assert sizes(folder) == [60]


def test_a_job_that_is_suspended_while_it_makes_room_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_folder, "_SUSPENDED_SECONDS", 0.01)
    folder = ShardFolder(tmp_path, 15)
    read(folder, "a", writing(b"a" * 10))
    with (folder.path / "used").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert read(folder, "b", writing(b"b" * 11)) == b"b" * 11
    assert sizes(folder) == [11]


@pytest.mark.parametrize("another_writer", [False, True])
def test_the_folder_may_be_deleted_during_a_download(tmp_path, another_writer):
    folder, calls = ShardFolder(tmp_path, 100), []

    def write(file, reserve):
        writing(b"whole", calls)(file, reserve)
        if len(calls) == 1:
            (partial,) = folder.path.glob("*.partial")
            shutil.rmtree(folder.path)
            if another_writer:
                folder.path.mkdir()
                partial.write_bytes(b"wh\0\0\0")

    assert read(folder, "a", write) == b"whole"


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    def write(file, reserve):
        reserve(10)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = ShardFolder(tmp_path, None)
    with pytest.raises(OSError, match=f"no room for shards in {tmp_path}.*download_folder="):
        read(folder, "a", write)
    assert sizes(folder) == []


def test_a_link_in_the_folders_place_is_refused(tmp_path):
    folder = ShardFolder(tmp_path, 10)
    folder.path.symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="a folder of your own"):
        read(folder, "a", writing(b"a"))


def test_fetching_the_same_shards_over_and_over_is_reported_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shard_folder, "_MAX_REFILLS", 3)
    folder = ShardFolder(tmp_path, 1)
    for key in "abababab":
        read(folder, key, writing(b"x"))
    assert caplog.text.count("again and again") == 1
