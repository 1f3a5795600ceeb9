"""Generated images, encoded files and source directories for tests."""

import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from fastssl_pipelines.preparation.prepare import prepare
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.source import Source


def make_smooth_image(seed=0, size=(48, 32)):
    """Return an asymmetric image that is smooth enough for JPEG compression to change it little."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.BICUBIC)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def make_image_files(*directories, count=5):
    names = [f"{directory}/{index}.png".lstrip("/") for directory in directories for index in range(count)]
    return {name: encode_image(make_smooth_image(seed, (12, 10))) for seed, name in enumerate(names)}


def read_samples(dataset):
    """Map each image's name to its (split, class name, pixels)."""
    samples = {}
    for split in dataset.manifest.splits:
        reader = dataset.open_split(split)
        for index, (name, label) in enumerate(zip(dataset.read_names(split), reader.records["label"], strict=True)):
            samples[name] = split, dataset.manifest.classes[label] if label >= 0 else None, reader.read_image(index)
    return samples


def make_mixed_files():
    """Return 12 valid images in various formats and modes, then 2 corrupt images, then files to ignore."""
    exif, ramp = Image.Exif(), np.linspace(0, 4095, 40 * 30).astype(np.uint16).reshape(30, 40)
    exif[0x0112] = 6
    return {
        "2021/Été à Nîmes.JPG": encode_image(make_smooth_image(0, (700, 400)), "JPEG"),
        "2021/trip/turned.jpeg": encode_image(make_smooth_image(1, (300, 200)), "JPEG", exif=exif),
        "2021/trip/really a png.jpg": encode_image(make_smooth_image(2)),
        "2022/a/b/cmyk.jpg": encode_image(make_smooth_image(3, (200, 200)).convert("CMYK"), "JPEG"),
        "2022/a/grey.jpg": encode_image(make_smooth_image(4, (200, 150)).convert("L"), "JPEG"),
        "deep.tif": encode_image(Image.fromarray(ramp), "TIFF"),
        "alpha.png": encode_image(make_smooth_image(5).convert("RGBA")),
        "palette.GIF": encode_image(make_smooth_image(6).quantize(), "GIF"),
        "a.webp": encode_image(make_smooth_image(7), "WEBP"),
        "panorama.bmp": encode_image(make_smooth_image(8, (2000, 20)), "BMP"),
        "dot.png": encode_image(make_smooth_image(9, (1, 1))),
        "no extension": encode_image(make_smooth_image(10), "JPEG"),
        "cut short.jpg": encode_image(make_smooth_image(11, (300, 300)), "JPEG")[:2000],
        "empty.png": b"",
        **dict.fromkeys(["notes.txt", "Thumbs.db", ".DS_Store", "movie.mp4"], b"not a picture"),
        **dict.fromkeys(["__MACOSX/x.png", "._alpha.png", ".thumbnails/x.png"], encode_image(make_smooth_image())),
    }


def make_noise_files(names, seed=0):
    """Return a distinct image for each name. None resembles a segmentation mask."""
    pixels = np.random.default_rng(seed).integers(0, 256, (len(names), 8, 8, 3), dtype=np.uint8)
    return {name: encode_image(Image.fromarray(image), "BMP") for name, image in zip(names, pixels, strict=True)}


def make_mask_files(names, format="PNG"):
    rows = np.arange(16)[:, None].repeat(16, 1)
    return {
        name: encode_image(Image.fromarray(255 * (rows > index % 15).astype(np.uint8)), format)
        for index, name in enumerate(names)
    }


def make_file_names(*directories, count=3):
    return [f"{directory}/{index}.png".lstrip("/") for directory in directories for index in range(count)]


def encode_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def encode_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def read_layout(path, **options):
    """Map each image's name to its (split, class name), before any holdout is selected."""
    samples = Source(Path(path), read_options=ReadOptions(**options)).iter_dataset_samples()
    return {sample.name: (sample.split or "train", sample.label and sample.label.name) for sample in samples}


def encode_tiff(pixels, **options):
    tifffile.imwrite(buffer := io.BytesIO(), pixels, **options)
    return buffer.getvalue()


def encode_npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def prepare_files(files, **options):
    """Write `files` to a new directory, and prepare it."""
    return prepare(write_files(Path(tempfile.mkdtemp(dir=".")), files), **options)


def read_stored_pixels(dataset):
    return {name: pixels for name, (*_, pixels) in read_samples(dataset).items()}


def scale_intensities(values, dataset):
    """Scale high-bit-depth `values` by the documented formula."""
    black, white = map(np.array, dataset.manifest.levels)
    return 255 * ((np.atleast_3d(values) - black) / (white - black)).clip(0, 1)
