"""The directory of predicted masks and overlays. Users correct masks, so a file is replaced only if it is unchanged."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastssl.config.task_spec import TaskSpec
from fastssl.reports.dense_plots import MASK_PALETTE
from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.sources.files import is_hidden
from fastssl_pipelines.sources.segmentation.annotation_files import BACKGROUND, format_class_names
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import MASK_INDEX_FILE, is_mask_directory
from fastssl_pipelines.utils.terminal import logger

CLASS_FILE = "masks/classes.txt"
LEGEND_FILE = "legend.png"
LEGEND_ROW_HEIGHT = 24
OVERLAY_QUALITY = 90
MAX_COMPONENT_BYTES = 200  # file systems allow 255, and suffixes are added
# The suffix of a file name, which may be followed by a page (`#2`), a time (`#t=1.000`) or an archive (`@shard.tar`).
FILE_SUFFIX = re.compile(r"\.(?!\d+\b)[A-Za-z0-9]{1,5}(?=$|#\d|#x\d|#t=|@)")
# In a path component: characters that some file system rejects, and a leading dot, as in `..` and hidden files.
UNSAFE_TEXT = re.compile(r'[\\:*?"<>|\0-\x1f]|^\.')


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sanitize_component(component: str) -> str:
    text = UNSAFE_TEXT.sub("_", component).encode(errors="backslashreplace")
    return text[:MAX_COMPONENT_BYTES].decode(errors="ignore")


class MaskDirectory:
    """Writes masks/NAME.png and overlays/NAME.jpg for each image. It is validated on construction.

    MASK_INDEX_FILE has a line for each written file, with its hash and its image's name. It also keeps the directory
    out of every source that contains it.
    """

    def __init__(self, out: str | Path, task: TaskSpec, overwrite: bool) -> None:
        self.path = path = Path(out).expanduser()
        self.overwrite = overwrite
        if path.is_file() or path.suffix in (".csv", ".png"):
            raise UsageError(f"--out cannot be {path}: a segmenter writes a directory of masks")
        if path.exists() and not is_mask_directory(path) and not all(is_hidden(file.name) for file in path.iterdir()):
            raise UsageError(f"{path} has files that `predict` did not write: pass a new or empty directory as --out")
        self.class_names = task.class_names
        indices = np.arange(len(task.class_names))
        values = np.array(task.mask_values or indices)
        self.colors = (values if values.ndim == 2 else np.rint(255 * MASK_PALETTE[indices])).astype(np.uint8)
        # Class indices and colours are stored as palette images, and grey levels as they are.
        self.has_palette = values.ndim == 2 or np.array_equal(values, indices)
        self.values = indices if self.has_palette else values
        self.values = self.values.astype(np.uint8 if self.values.max() <= 255 else np.uint16)
        self._class_text = format_class_names(zip(self.values, self.colors, task.class_names, strict=True)).encode(
            errors="backslashreplace"
        )
        self._stems: set[str] = set()
        self._hashes = self._read_hashes()
        for name in {name for name, _ in self._hashes}:
            self._check_replaceable(name)
        if not overwrite and (path / CLASS_FILE).exists() and (path / CLASS_FILE).read_bytes() != self._class_text:
            raise UsageError(f"{path} has masks of other classes: choose another --out, or pass --overwrite")

    def _read_hashes(self) -> set[tuple[str, str]]:
        hashes = set()
        for line in (self.path / MASK_INDEX_FILE).read_bytes().splitlines() if is_mask_directory(self.path) else ():
            with suppress(ValueError, KeyError, TypeError):  # an interrupted write leaves a partial line
                record = json.loads(line)
                hashes.add((record["file"], record["sha256"]))
        return hashes

    def _check_replaceable(self, name: str) -> None:
        path = self.path / name
        if not self.overwrite and path.exists() and (name, _hash_file(path)) not in self._hashes:
            reason = "has been edited, or `predict` did not write it"
            raise UsageError(f"{path} {reason}: choose another --out, or pass --overwrite to replace it")

    def _write_file(self, name: str, write: Callable[[Path], object], image_name: str | None = None) -> None:
        with atomic_write(self.path / name) as temporary_path:
            with (self.path / MASK_INDEX_FILE).open("a") as index:
                write(temporary_path)
                print(json.dumps({"image": image_name, "file": name, "sha256": _hash_file(temporary_path)}), file=index)
            self._check_replaceable(name)

    def _draw_legend(self) -> Image.Image:
        font, size = ImageFont.load_default(LEGEND_ROW_HEIGHT - 8), LEGEND_ROW_HEIGHT
        names = [" ".join(name.split()) for name in self.class_names]
        legend = Image.new("RGB", (2 * size + round(max(map(font.getlength, names))), size * len(names)), "white")
        draw = ImageDraw.Draw(legend)
        for index, (name, color) in enumerate(zip(names, self.colors.tolist(), strict=True)):
            draw.rectangle((0, index * size, size, (index + 1) * size), tuple(color))
            draw.text((size + 8, index * size + 2), name, "black", font)
        return legend

    def _reserve_stem(self, image_name: str) -> str:
        """Return a relative path without a suffix. It is unique even on a case-insensitive file system."""
        *parents, file_name = [part for part in image_name.split("/") if part not in ("", ".")] or ["image"]
        # A directory must not have the name of an output file.
        directory = "".join(
            re.sub(r"(?i)\.(?=(png|jpg|txt)$)", "_", _sanitize_component(part)) + "/" for part in parents
        )
        stem, full_name = (
            directory + _sanitize_component(name) for name in (FILE_SUFFIX.sub("", file_name, 1) or "image", file_name)
        )
        candidates = itertools.chain([stem, full_name], (f"{full_name}-{index}" for index in itertools.count(2)))
        keys = ((candidate, unicodedata.normalize("NFC", candidate).casefold()) for candidate in candidates)
        unique_stem, key = next(item for item in keys if item[1] not in self._stems)
        self._stems.add(key)
        if unique_stem != stem:
            logger.warning(f"The mask of {image_name} is {unique_stem}.png, since another image's is {stem}.png")
        return unique_stem

    def write_image(self, image_name: str, mask: np.ndarray, preview: np.ndarray, preview_classes: np.ndarray) -> None:
        """Write `mask` [H, W] of `values`, and tint the uint8 `preview` [h, w, C] by `preview_classes` [h, w]."""
        if not self._stems:
            self._write_file(CLASS_FILE, lambda path: path.write_bytes(self._class_text))
            self._write_file(LEGEND_FILE, self._draw_legend().save)
        stem = self._reserve_stem(image_name)
        mask_image = Image.fromarray(mask)  # it shares the memory of `mask`, which may be a mapped file
        if self.has_palette:
            mask_image = Image.frombuffer("P", mask_image.size, mask, "raw", "P", 0, 1)
            mask_image.putpalette(self.colors.tobytes())
        self._write_file(f"masks/{stem}.png", mask_image.save, image_name)
        rgb = preview.take(get_display_channels(preview.shape[2]), 2)
        is_tinted = np.array([name.casefold() != BACKGROUND for name in self.class_names])[preview_classes, None]
        overlay = Image.fromarray(np.where(is_tinted, rgb // 2 + self.colors[preview_classes] // 2, rgb))
        self._write_file(f"overlays/{stem}.jpg", partial(overlay.save, quality=OVERLAY_QUALITY), image_name)
