"""Deep, signed, float and transparent pixels, against the values that were written."""

import io
import struct
import zlib
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch
from PIL import Image

import dali_mix as dm
from dali_mix.data.encoded import as_encoded
from dali_mix.data.pixels import PixelOptions
from dali_mix.decode.read import Reader
from dali_mix.errors import AmbiguousSamples, BadSamples
from tests.data.image_files import chunk, exif, picture, png_of, saved
from tests.support import small_loader, to_pixels

HEIGHT, WIDTH = 6, 10
GREY = np.linspace(0, 1, HEIGHT * WIDTH).reshape(HEIGHT, WIDTH)
COLOR = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], axis=2)


def read(image, **options):
    """The RGB pixels that the decoder is given."""
    reader = Reader(1, 1, PixelOptions(**options))
    files = reader.unpack(reader.read(np.arange(1), [as_encoded(image)]))
    pixels = np.asarray(Image.open(io.BytesIO(np.asarray(files.contents[0]))).convert("RGB"))
    assert files.sizes.tolist() == [list(pixels.shape[:2])]
    return pixels


def assert_shows(pixels, shares, tolerance=0.51):
    expected = np.broadcast_to(np.atleast_3d(shares) * 255, pixels.shape)
    np.testing.assert_allclose(pixels, expected, rtol=0, atol=tolerance)


def spread(shares, low, high, dtype):
    values = low + shares * (high - low)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def tiff(values, bits=None, content=None, white_is_zero=False, compressed=False):
    """In the byte order of `values`."""
    order, channels = ">" if values.dtype.byteorder == ">" else "<", np.atleast_3d(values).shape[2]
    content = zlib.compress(values.tobytes()) if compressed else content or values.tobytes()
    tags = {
        256: values.shape[1],
        257: values.shape[0],
        258: bits or 8 * values.itemsize,
        259: 8 if compressed else 1,
        262: 2 if channels == 3 else int(not white_is_zero),
        273: 8,
        277: channels,
        279: len(content),
        339: " uif".index(values.dtype.kind),
    }
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    header = (b"MM\0*" if order == ">" else b"II*\0") + struct.pack(order + "I", 8 + len(content))
    return header + content + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def png(values, extra=b""):
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(values).shape[2]]
    rows = [row.tobytes() for row in values.astype(">u2")]
    return png_of(WIDTH, HEIGHT, 16, color_type, rows, extra)


def netpbm(shares, maximum, plain=False):
    values = spread(shares, 0, maximum, ">u2")
    kind = (2 if plain else 5) + (shares.ndim == 3)
    body = " ".join(map(str, values.ravel())).encode() if plain else values.tobytes()
    return b"P%d %d %d %d\n" % (kind, WIDTH, HEIGHT, maximum) + body


def tiff_of_12_bits(shares):
    values = spread(shares, 0, 4095, "u2")
    bits = np.unpackbits(values.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    return tiff(values, 12, np.packbits(bits).tobytes())


def opened(content):
    return Image.open(io.BytesIO(content))


def loaded(content):
    image = opened(content)
    image.load()
    return image


DECLARED = {
    "16-bit grey PNG": (GREY, lambda shares: png(spread(shares, 0, 65535, "u2"))),
    "16-bit colour PNG": (COLOR, lambda shares: png(spread(shares, 0, 65535, "u2"))),
    "16-bit grey TIFF": (GREY, lambda shares: tiff(spread(shares, 0, 65535, "<u2"))),
    "big-endian TIFF": (GREY, lambda shares: tiff(spread(shares, 0, 65535, ">u2"))),
    "16-bit colour TIFF": (COLOR, lambda shares: tiff(spread(shares, 0, 65535, "<u2"))),
    "inverted TIFF": (GREY, lambda shares: tiff(spread(shares, 65535, 0, "u2"), None, None, True)),
    "12-bit TIFF": (GREY, tiff_of_12_bits),
    "10-bit PGM": (GREY, lambda shares: netpbm(shares, 1023)),
    "12-bit PPM": (COLOR, lambda shares: netpbm(shares, 4095)),
    "12-bit PGM in text": (GREY, lambda shares: netpbm(shares, 4095, plain=True)),
    "16-bit PGM": (GREY, lambda shares: netpbm(shares, 65535)),
    "16-bit JPEG 2000": (
        GREY,
        lambda shares: saved(Image.fromarray(spread(shares, 0, 65535, "u2")), "JPEG2000"),
    ),
}


@pytest.mark.parametrize("form", [bytes, opened, loaded])
@pytest.mark.parametrize("name", DECLARED)
def test_a_declared_depth_is_honoured(name, form):
    shares, write = DECLARED[name]
    assert_shows(read(form(write(shares))), shares, tolerance=1)


UNDECLARED = {
    "f4": (-1, 1),
    ">f4": (-1, 1),
    "i1": (-100, 100),
    "i2": (-1024, 3071),
    ">i2": (-1024, 3071),
    "i4": (-5, 100_000),
    "u4": (0, 2**32 - 1),
}


@pytest.mark.parametrize(
    "form", [tiff, partial(tiff, compressed=True), lambda values: opened(tiff(values)), np.array]
)
@pytest.mark.parametrize("dtype", UNDECLARED)
def test_values_without_an_evident_range_need_value_range(dtype, form):
    low, high = UNDECLARED[dtype]
    values = spread(GREY, low, high, dtype)
    with pytest.raises(AmbiguousSamples, match=rf"from {low} to .*value_range="):
        read(form(values))
    assert_shows(read(form(values), value_range=(low, high)), (values - float(low)) / (high - low))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_float_tensors_have_their_channels_first(dtype):
    tensor = torch.tensor(COLOR, dtype=dtype).permute(2, 0, 1)
    assert_shows(read(tensor, value_range=(0, 1)), tensor.permute(1, 2, 0).double().numpy())


def test_values_past_the_range_are_clipped_and_nan_is_black():
    values = np.array([[-np.inf, -3, 0.2, 7, np.inf, np.nan]], np.float32)
    assert read(tiff(values), value_range=(0, 1))[0, :, 0].tolist() == [0, 0, 51, 255, 255, 0]


@pytest.mark.parametrize("form", [png, tiff, lambda values: opened(png(values)), np.array])
@pytest.mark.parametrize("shares", [GREY, COLOR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_data_in_the_low_bits_of_16_is_named(bits, shares, form):
    values = spread(shares, 0, 2**bits - 1, "u2")
    with pytest.raises(AmbiguousSamples, match=rf"low {bits} of its 16 bits.*value_range="):
        read(form(values))
    assert_shows(read(form(values), value_range=(0, 2**bits - 1)), values / (2**bits - 1))
    assert_shows(read(form(values), value_range=(0, 65535)), values / 65535)


@pytest.mark.parametrize("level", [0, 20])
def test_a_dark_picture_that_was_scaled_up_from_8_bits_loads(level):
    assert (read(png(np.full(GREY.shape, level * 257))) == level).all()


def test_value_range_leaves_8_bit_images_alone():
    for kind in ("PNG", "TIFF"):
        np.testing.assert_array_equal(read(saved(picture(), kind), value_range=(0, 1)), picture())


def test_a_deep_image_is_turned_upright():
    content = png(spread(COLOR, 0, 4095, "u2"), chunk(b"eXIf", exif(6)[6:]))
    assert_shows(read(content, value_range=(0, 4095)), np.rot90(COLOR, -1), tolerance=0.6)


@pytest.mark.parametrize("content", [netpbm(GREY, 1023), png(spread(COLOR, 0, 4095, "u2"))])
def test_a_cut_deep_file_is_bad_and_not_ambiguous(content):
    with pytest.raises(BadSamples, match="truncated"):
        read(content[:-60])


ALPHA = spread(GREY.T.reshape(GREY.shape), 0, 255, "u1")
RGBA = np.dstack([spread(COLOR, 0, 255, "u1"), ALPHA])
GREY_ALPHA = RGBA[..., [0, 0, 0, 3]]
KEYED = np.dstack([RGBA[..., :3], (GREY > 0) * np.uint8(255)])


def with_palette():
    image = Image.fromarray(np.arange(GREY.size, dtype=np.uint8).reshape(GREY.shape))
    image.putpalette(RGBA[..., :3].tobytes())
    return image


TRANSPARENT = {
    "PNG": (RGBA, lambda: saved(Image.fromarray(RGBA), "PNG")),
    "WebP": (RGBA, lambda: saved(Image.fromarray(RGBA), "WEBP", lossless=True, exact=True)),
    "TIFF": (RGBA, lambda: saved(Image.fromarray(RGBA), "TIFF")),
    "grey PNG": (GREY_ALPHA, lambda: saved(Image.fromarray(RGBA[..., [0, 3]]), "PNG")),
    "16-bit PNG": (RGBA, lambda: png(RGBA.astype("u2") * 257)),
    "16-bit grey PNG": (GREY_ALPHA, lambda: png(RGBA[..., [0, 3]].astype("u2") * 257)),
    "palette PNG": (RGBA, lambda: saved(with_palette(), "PNG", transparency=ALPHA.tobytes())),
    "GIF": (KEYED, lambda: saved(with_palette(), "GIF", transparency=0)),
    "colour key": (
        KEYED,
        lambda: saved(Image.fromarray(RGBA[..., :3]), "PNG", transparency=(0, 216, 39)),
    ),
    "16-bit colour key": (
        KEYED,
        lambda: png(
            RGBA[..., :3].astype("u2") * 257,
            chunk(b"tRNS", (RGBA[0, 0, :3].astype("u2") * 257).astype(">u2").tobytes()),
        ),
    ),
    "PIL image": (RGBA, lambda: Image.fromarray(RGBA)),
    "array": (RGBA, lambda: RGBA),
    "16-bit array": (RGBA, lambda: RGBA.astype("u2") * 257),
    "tensor": (RGBA, lambda: torch.tensor(RGBA).permute(2, 0, 1)),
}


@pytest.mark.parametrize("name", TRANSPARENT)
def test_transparent_pixels_show_the_background(name):
    rgba, make = TRANSPARENT[name]
    color, alpha = rgba[..., :3] / 255, rgba[..., 3:] / 255
    assert_shows(read(make()), color * alpha + (1 - alpha))
    for background in (0, (200, 10, 90)):
        expected = color * alpha + np.divide(background, 255) * (1 - alpha)
        assert_shows(read(make(), background=background), expected)
    assert_shows(read(make(), background=None), color)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_data_set_may_use_its_array_again(dtype):
    values = np.full((HEIGHT, WIDTH), np.iinfo(dtype).max, dtype)
    image = as_encoded(values)
    values[:] = 0
    assert (read(image) == 255).all()


@pytest.mark.parametrize(
    "options",
    [
        {"value_range": (1, 1)},
        {"value_range": (1, 0)},
        {"value_range": (0, np.inf)},
        {"value_range": (0, np.nan)},
        {"value_range": 4095},
        {"background": 256},
        {"background": 0.5},
        {"background": (1, 2)},
        {"background": "white"},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        PixelOptions(**options)


def loader_of(images, **options):
    crop = dm.CenterCrop((HEIGHT, WIDTH), crop_pct=None)
    return small_loader([(image, 0) for image in images], 8, train=False, crop=crop, **options)


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("cache", [None, "ram"])
def test_a_loader_applies_its_options_to_files_and_images_in_memory(
    tmp_path, device, cache, channels
):
    deep, clear, background = spread(COLOR, 0, 4095, "u2"), Image.fromarray(RGBA), (200, 10, 90)
    (tmp_path / "deep.png").write_bytes(png(deep))
    clear.save(tmp_path / "clear.png")
    images = [tmp_path / "deep.png", deep, deep.astype(np.float32), tmp_path / "clear.png", clear]
    alpha = RGBA[..., 3:] / 255
    blended = RGBA[..., :3] / 255 * alpha + np.divide(background, 255) * (1 - alpha)
    options = {"value_range": (0, 4095), "background": background, "channels": channels}
    loader = loader_of(images, cache=cache, device=device, **options)
    for each in (loader, loader, loader.for_eval(loader.dataset, crop=loader.crop)):
        ((batch, _),) = each
        for pixels, shares in zip(to_pixels(batch), [COLOR] * 3 + [blended] * 2, strict=True):
            grey = shares @ [0.299, 0.587, 0.114]
            assert_shows(pixels, grey if channels == 1 else shares, tolerance=1.5)


def test_a_loader_shows_white_or_drops_alpha(device):
    files = [saved(Image.fromarray(RGBA), kind) for kind in ("PNG", "TIFF")]
    color, alpha = RGBA[..., :3] / 255, RGBA[..., 3:] / 255
    for options, shares in ({}, color * alpha + 1 - alpha), ({"background": None}, color):
        ((batch, _),) = loader_of(files, device=device, **options)
        for pixels in to_pixels(batch):
            assert_shows(pixels, shares)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("side", [8, 300])
def test_an_image_that_needs_value_range_is_named_and_never_skipped(tmp_path, on_error, side):
    Image.new("F", (side, side), 0.5).save(tmp_path / "scan.tif")
    picture().save(tmp_path / "a.png")
    data = dm.ImageList(["a.png"] * 7 + ["scan.tif"], root=tmp_path)
    with pytest.raises(dm.BadImageError, match=r"scan\.tif: its float32 values.*value_range="):
        list(small_loader(data, train=False, on_error=on_error))


@pytest.mark.parametrize("form", [bytes, lambda content: Image.open(io.BytesIO(content))])
def test_deep_colour_jpeg_2000_is_refused_since_pillow_turns_its_white_black(form):
    image = Image.fromarray(spread(COLOR, 0, 255, "u1"))
    content = bytearray(saved(image, "JPEG2000", no_jp2=True))
    assert_shows(read(form(content)), COLOR)
    content[42:51:3] = [15] * 3  # each channel's depth, less one
    with pytest.raises(BadSamples, match="16 bits to 8"):
        read(form(content))


def test_deep_avif_refuses_a_value_range_that_would_be_ignored():
    content = bytearray(saved(picture(), "AVIF"))
    np.testing.assert_array_equal(read(content, value_range=(0, 500)), read(content))
    content[content.index(b"av1C") + 6] |= 0x40  # the codec's flag for 10 bits
    depths = content.index(b"pixi") + 9
    content[depths : depths + 3] = [10] * 3
    with pytest.raises(AmbiguousSamples, match="10 bits itself, so value_range cannot"):
        read(content, value_range=(0, 500))


def planar_tiff(values, compressed):
    """Little-endian, with one strip for each plane."""
    planes = [plane.astype("<u2").tobytes() for plane in values.transpose(2, 0, 1)]
    planes = [zlib.compress(plane) if compressed else plane for plane in planes]
    lengths = list(map(len, planes))
    tables = struct.pack("<6H", *accumulate(lengths[:2], initial=20), *lengths)
    tags = {256: WIDTH, 257: HEIGHT, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8}
    tags |= {277: 3, 279: 14, 284: 2}
    entries = [struct.pack("<HHII", t, 3, 3 if t in (273, 279) else 1, n) for t, n in tags.items()]
    header = b"II*\0" + struct.pack("<I", 20 + sum(lengths))
    return b"".join([header, tables, *planes, struct.pack("<H", len(tags)), *entries, bytes(4)])


@pytest.mark.parametrize("compressed", [False, True])
def test_separate_16_bit_planes_are_read_rightly_or_refused(compressed):
    assert_shows(read(planar_tiff(spread(COLOR, 0, 65535, "u2"), compressed)), COLOR, tolerance=1)
    dark = planar_tiff(spread(COLOR, 0, 4095, "u2"), compressed)
    with pytest.raises(AmbiguousSamples, match="value_range"):
        read(dark)
    if compressed:
        with pytest.raises(AmbiguousSamples, match="interleaved"):
            read(dark, value_range=(0, 4095))
    else:
        assert_shows(read(dark, value_range=(0, 4095)), COLOR, tolerance=0.6)
