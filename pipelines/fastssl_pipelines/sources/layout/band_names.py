"""Parses the spectral band from a file or directory name."""

import re
from typing import NamedTuple

from fastssl_pipelines.decoding.band_stacks import COLOR_BANDS, RGB

# In order of wavelength, followed by radar polarisations and derived indices.
NAMED_BANDS = (
    *(RGB, "coastal", "blue", "green", "yellow", "red", "rededge", "nir", "nir08", "nir09", "swir", "swir1", "swir16"),
    *("swir2", "swir22", "thermal", "lwir", "tir", "vv", "vh", "hh", "hv", "ndvi", "ndre", "ndwi"),
)
VISIBLE_BANDS = frozenset({RGB, "yellow", *COLOR_BANDS})
ALIASES = {"gre": "green", "reg": "rededge", "red_edge": "rededge", "red-edge": "rededge"}  # the first two: Sequoia
AUXILIARY = "auxiliary"  # the quality, angle and preview layers of Landsat and Sentinel-2 products

_NUMBERED = r"(?P<prefix>b|band[-_]?|ch|channel[-_]?)(?P<index>\d{1,3})(?P<variant>a|_vcid_\d)?"
_AUXILIARY = r"(?:s[rt]_)?(?:cloud_)?b?qa(?:_[a-z]+)?|s[rt]_[a-z]+|[sv][az]a|scl|tci|aot|wvp"
_NAMED = "|".join(sorted([*NAMED_BANDS, *ALIASES], key=len, reverse=True))
_BAND_TOKEN = rf"(?:s[rt]_)?(?:{_NUMBERED}|(?P<named>{_NAMED}))"  # Landsat prefixes SR_ or ST_
_BAND = re.compile(
    rf"(?<![^-_. ])(?:{_BAND_TOKEN}|(?P<auxiliary>{_AUXILIARY}))(?:_(?P<metres>\d0)m)?(?![^-_. ])", re.IGNORECASE
)
_MICASENSE = re.compile(r"(IMG_\d{4})_(\d\d?)")


class Band(NamedTuple):
    sort_key: tuple[int, int]  # by wavelength or index
    name: str


class BandName(NamedTuple):
    band: Band
    remainder: str  # the name without the band
    resolution: int = 0  # in metres, if the name states it


def parse_band_name(name: str, is_tiff: bool = False) -> BandName | None:
    """Parse a directory name or a file's stem. The last band counts, so `red_barn_nir` is the band `nir`."""
    if is_tiff and (capture := _MICASENSE.fullmatch(name)):
        return BandName(Band((0, 2 * int(capture[2])), f"band{int(capture[2])}"), capture[1])
    matches = list(_BAND.finditer(name))
    if not matches:
        return None
    match = next((match for match in reversed(matches) if not match["auxiliary"]), matches[-1])
    if match["index"]:
        index, variant = int(match["index"]), (match["variant"] or "").upper()
        prefix = match["prefix"].lower().rstrip("-_")
        band_name = f"B{index:0{1 if variant else 2}}{variant}" if prefix == "b" else f"{prefix}{index}{variant}"
        band = Band((0, 2 * index + bool(variant)), band_name)
    elif match["named"]:
        band_name = ALIASES.get(match["named"].lower(), match["named"].lower())
        band = Band((1, NAMED_BANDS.index(band_name)), band_name)
    else:
        band = Band((2, 0), AUXILIARY)
    start, end = match.span()
    remainder = name[: start - 1] + name[end:] if start else name[end + 1 :]
    return BandName(band, remainder, int(match["metres"] or 0))
