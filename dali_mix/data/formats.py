"""Which files count as images."""

from functools import cache

from PIL import Image

from dali_mix.data.urls import is_url, split_query

USUAL_EXTENSIONS = (".jpg", ".JPEG", ".png")
# Video, scientific containers that Pillow only names, and PostScript, which is a program.
_NOT_STILL_IMAGES = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "MPEG", "WMF"}
_NEED_A_PLUGIN = {".heic", ".heif", ".jxl"}  # listed, so that they fail aloud without one


def still_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_STILL_IMAGES]


@cache
def _extensions(registered: int) -> frozenset[str]:
    """Made anew once a plugin has been `registered`."""
    formats = {*still_formats(), "MPO"}
    known = {suffix for suffix, name in Image.registered_extensions().items() if name in formats}
    return frozenset(known | _NEED_A_PLUGIN)


def has_image_extension(name: str) -> bool:
    if name.endswith(USUAL_EXTENSIONS):  # spares most listings the import of every plugin
        return True
    if "?" in name and is_url(name):
        name = split_query(name)[0]
    Image.init()
    return name[name.rfind(".") :].lower() in _extensions(len(Image.EXTENSION))
