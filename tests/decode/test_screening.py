"""A damaged JPEG is bad just where Pillow refuses it, and the decoders print nothing."""

import numpy as np
import pytest
from PIL import Image

import dali_mix as dm
from dali_mix.decode import read, screening
from dali_mix.decode.read import Reader
from dali_mix.decode.screening import Screening
from dali_mix.decode.survey import survey
from dali_mix.decode.trial import regions_work
from dali_mix.errors import BadSamples
from tests.data.image_files import exif, good_files, picture, saved, upright
from tests.support import small_loader

IMAGE = picture(0, 120, 136)
JPEGS = {
    "baseline": saved(IMAGE, quality=90),
    "progressive": saved(IMAGE, progressive=True),
    "restarts": saved(IMAGE, restart_marker_rows=1),
}
PLAIN = JPEGS["baseline"]


def overwritten(content, at, junk):
    return content[:at] + junk + content[at + len(junk) :]


def pillow_refuses(content):
    try:
        upright(content)
    except OSError:
        return True
    return False


def as_data(files):
    return dm.MapDataset([(content, number) for number, content in enumerate(files)])


@pytest.mark.parametrize("kind", JPEGS)
def test_a_marker_in_a_scan_is_bad_under_any_crop_if_pillow_gives_up(rng, device, capfd, kind):
    if device.type == "cuda" and not regions_work(device):
        pytest.skip("this GPU fails to decode regions")
    content = JPEGS[kind]
    places = rng.integers(content.index(b"\xff\xda") + 20, len(content) - 4, 86).tolist()
    codes = [1, 0x47, *range(0xBF, 0xE3), 0xEE, 0xFE, 0xFF, 0xFE, 0xD9] * 2
    files = [
        overwritten(content, at, bytes([0xFF, c])) for at, c in zip(places, codes, strict=True)
    ]
    expected = {number for number, file in enumerate(files) if pillow_refuses(file)}
    assert 20 < len(expected) < len(files) - 3

    data, crop = as_data(files + [content] * len(files)), dm.RandomResizedCrop(8, (0.02, 0.05))
    options = {"train": False, "on_error": "skip", "decoder": dm.Decoder(regions=True)}
    loader = small_loader(data, 32, crop=crop, device=device, **options)
    for _ in range(2):
        loaded = {label for _, labels in loader for label in labels.tolist()}
        assert set(range(len(data))) - loaded == expected
    assert {index for found in survey(data, 2) for index in found.bad} == expected
    assert [line for line in capfd.readouterr().err.splitlines() if "sample" not in line] == []


@pytest.mark.parametrize("chunk", [512, 1024, 1 << 21])
def test_the_search_finds_what_a_loop_finds(rng, monkeypatch, chunk):
    monkeypatch.setattr(screening, "_CHUNK", chunk)
    for _ in range(30):
        data = rng.choice(np.array([0, 0xFF, 0xD3, 0xD9, 7], np.uint8), 5000)
        starts, ends = np.sort(rng.choice(5001, (2 * rng.integers(1, 6)), False)).reshape(-1, 2).T
        spans = [
            at for start, end in zip(starts, ends, strict=True) for at in range(start, end - 1)
        ]
        expected = [at for at in spans if data[at] == 0xFF and data[at + 1] in (0xD9, 7)]
        found = screening._markers(data, starts, ends)
        assert found[np.isin(found, spans)].tolist() == expected


def test_what_is_remembered_is_what_was_measured():
    files = list(good_files().values())
    indices, reader = np.arange(len(files)), Reader(len(files), 1, screening=Screening(len(files)))
    expected = Reader(len(files), 1).read(indices, files)
    reader.read(indices[::2], files[::2])
    for _ in range(2):
        again = reader.read(indices, files)
        np.testing.assert_array_equal(again.sizes, expected.sizes)
        np.testing.assert_array_equal(again.compact, expected.compact)
        assert [bytes(np.asarray(each)) for each in again.contents] == [
            bytes(np.asarray(each)) for each in expected.contents
        ]


def test_a_file_is_examined_once(monkeypatch):
    files = [*JPEGS.values(), saved(IMAGE, "PNG"), saved(IMAGE.convert("CMYK"))]
    indices, reader = np.arange(5), Reader(5, 1, screening=Screening(5))
    reader.read(indices, files)
    monkeypatch.setattr(read, "jpeg_headers", lambda _: pytest.fail("it was parsed again"))
    assert reader.read(indices[::-1], files[::-1]).sizes.tolist() == [[120, 136]] * 5


def test_a_file_that_was_replaced_is_examined_again():
    reader, first = Reader(1, 1, screening=Screening(1)), np.arange(1)
    for orientation, size in (1, [120, 136]), (6, [136, 120]), (3, [120, 136]):
        assert reader.read(first, [saved(IMAGE, exif=exif(orientation))]).sizes.tolist() == [size]
    with pytest.raises(BadSamples, match="truncated"):
        reader.read(first, [saved(IMAGE, exif=exif(3))[:-50] + bytes(50)])


QUIRKS = {
    "Invalid SOS parameters": overwritten(PLAIN, PLAIN.index(b"\xff\xda") + 12, b"\0"),
    "premature end": PLAIN[:-900] + b"\xff\xd9",
    "extraneous bytes before marker": PLAIN[:-2] + b"\1" * 40 + b"\xff\xd9",
    "extraneous bytes in its header": PLAIN[:20] + bytes(3) + PLAIN[20:],
}


@pytest.mark.parametrize("threads", [1, 2])
def test_survey_names_the_files_that_libjpeg_warns_about(capfd, threads):
    files = [file for quirk in QUIRKS.values() for file in (PLAIN, quirk)]
    (found,) = survey(as_data(files), threads)
    assert (found.bad, list(found.warnings)) == ({}, [1, 3, 5, 7])
    for words, warning in zip(QUIRKS, found.warnings.values(), strict=True):
        assert words in warning
    assert found.sizes.tolist() == [[120, 136]] * 8
    assert capfd.readouterr().err == ""


def test_files_that_load_print_nothing(device, capfd):
    fax = saved(IMAGE.convert("1"), "TIFF", compression="group4")
    png = saved(IMAGE, "PNG")
    files = [
        *QUIRKS.values(),
        *good_files().values(),
        overwritten(fax, 1000, b"\x02\x01" * 4),
        png[:33] + b"\0\0\0\1gAMAx\0\0\0\0" + png[33:],
    ]
    options = {"crop": dm.Resize(8), "train": False, "device": device}
    assert sum(len(labels) for _, labels in small_loader(as_data(files), **options)) == len(files)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF"])
@pytest.mark.parametrize("size", [(2**20 + 8, 1), (1, 2**20 + 8)], ids=["wide", "tall"])
def test_an_image_with_a_very_long_side_loads(kind, size):
    content = saved(Image.new("RGB", size, (9, 99, 199)), kind)
    crop = dm.CenterCrop(1, crop_pct=None)
    ((images, _),) = small_loader([(content, 0)], train=False, crop=crop)
    assert images.flatten().round().tolist() == [9, 99, 199]
