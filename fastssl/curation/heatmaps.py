"""The heat maps of `fastssl anomalies`: each image, overlaid with the distances of its patches."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import has_tag, make_provenance_tag

TAG = make_provenance_tag("anomalies")
# As multiples of the threshold. The overlay fades in up to 1, where it is yellow, and then turns red.
TRANSPARENT_DISTANCE = 0.7
SATURATED_DISTANCE = 1.5
MAX_OPACITY = 0.55
MAX_NAME_BYTES = 230  # leaves room for the suffix and the prefix of a temporary file, within 255


def render_heatmap(pixels: np.ndarray, relative_distances: np.ndarray) -> Image.Image:
    """Overlay uint8 `pixels` [H, W, C] with a grid of distances that are divided by the threshold."""
    image = Image.fromarray(pixels.take(get_display_channels(pixels.shape[2]), 2))
    distances = np.asarray(Image.fromarray(relative_distances).resize(image.size, Image.Resampling.BILINEAR))
    colors = colormaps["autumn_r"]((distances - 1) / (SATURATED_DISTANCE - 1), bytes=True)
    colors[..., 3] = np.interp(distances, (TRANSPARENT_DISTANCE, 1), (0, 255 * MAX_OPACITY))
    return Image.alpha_composite(image.convert("RGBA"), Image.fromarray(colors)).convert("RGB")


def _sanitize_component(name: str) -> str:
    """Replace a path component that would leave the directory, or that is not a valid file name, with its hash."""
    is_valid = name not in ("", ".", "..") and name.isprintable() and len(os.fsencode(name)) <= MAX_NAME_BYTES
    return name if is_valid else compute_short_hash(ascii(name))


class HeatmapWriter:
    """Writes DIRECTORY/NAME.png for each image. The directory is validated on construction."""

    def __init__(self, directory: str | Path, overwrite: bool, *sources: Any) -> None:
        self.directory = directory = Path(directory).expanduser()
        for path in filter(Path.is_file, (directory, *directory.parents)):
            raise UsageError(f"--heatmaps is {directory}, expected a directory, but {path} is a file")
        for source in (Path(source).expanduser() for source in sources if isinstance(source, str | Path)):
            if source.is_dir() and directory.resolve().is_relative_to(source.resolve()):
                raise UsageError(f"--heatmaps {directory} would be read as images of {source}: choose one outside it")
        for path in () if overwrite else directory.rglob("*.png"):
            if path.is_file() and not has_tag(path, TAG):
                raise UsageError(
                    f"{path} exists, and this command did not write it: choose another --heatmaps, or pass --overwrite"
                )

    def write(self, name: str, pixels: np.ndarray, relative_distances: np.ndarray) -> None:
        metadata = PngInfo()
        metadata.add_text("Comment", TAG)
        relative_path = "/".join(map(_sanitize_component, name.split("/")))
        with atomic_write(self.directory / f"{relative_path}.png") as temporary_path:
            render_heatmap(pixels, relative_distances).save(temporary_path, pnginfo=metadata, compress_level=1)
