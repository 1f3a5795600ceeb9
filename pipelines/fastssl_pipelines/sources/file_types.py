"""Classifies files by kind, and selects the kind that is the data."""

import re
from collections import Counter
from collections.abc import Iterable

from fastssl_pipelines.decoding.decoder_warnings import suppress_warnings
from fastssl_pipelines.decoding.images import is_image_file
from fastssl_pipelines.sources.containers import native, parquet
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.name_parsing import SPLIT_WORDS, has_split_word, is_archive, make_word_set
from fastssl_pipelines.utils.errors import format_truncated_list

IMAGES = "images"
ARCHIVES = "archives"
TABLES = "tables"
ARRAYS = "arrays"
VIDEOS = "videos"
VOLUMES = "NIfTI volumes"
HDF5 = "HDF5 files"
# These often lie among photos, as clips or model weights. Each maps to the option that reads it there.
SECONDARY_KINDS = {VIDEOS: "--frame-interval", VOLUMES: "--include", HDF5: "--include"}
VIDEO_SUFFIXES = make_word_set("mp4 m4v mov avi mkv webm mpg mpeg wmv flv mts m2ts ts 3gp ogv")
VOLUME_SUFFIXES = (".nii", ".nii.gz")
CLASS_FILES = "class files"  # WebDataset stores each label in a .cls file beside its image
KIND_BY_SUFFIX: dict[str, str | None] = {
    **dict.fromkeys(make_word_set("jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm avif jp2 heic heif"), IMAGES),
    **dict.fromkeys(("csv", "tsv", "jsonl", "ndjson"), TABLES),
    **dict.fromkeys(("npy", "npz"), ARRAYS),
    **dict.fromkeys(VIDEO_SUFFIXES, VIDEOS),
    **dict.fromkeys(("h5", "hdf5", "hdf", "he5"), HDF5),
    **{"parquet": "parquet", "beton": "beton", "cls": CLASS_FILES},
    # Camera raw files, and GDAL's overviews and masks, have TIFF headers but must not be decoded as images.
    **dict.fromkeys(make_word_set("txt json xml md html cr2 nef arw dng pef srw 3fr erf iiq nrw sr2 ovr msk")),
}
UNSUPPORTED_FORMATS = {
    "LMDB": "mdb lmdb",
    "TFRecord": "tfrecord tfrecords tfrec",
    "MXNet RecordIO": "rec",
    "Arrow": "arrow feather",
    "MATLAB": "mat",
    "NetCDF": "nc nc4",
    "NRRD": "nrrd",
    "MetaImage": "mha mhd",
    "FITS": "fits fit",
    "OpenEXR": "exr",
    "JPEG XL": "jxl",
    "proprietary microscopy": "czi nd2 lif mrxs",
    "camera raw": "cr2 cr3 nef arw dng raf orf rw2 pef srw 3fr erf iiq nrw sr2",
    "PDF": "pdf",
    "RAR": "rar",
    "7-Zip": "7z",
}
FORMAT_BY_SUFFIX = {suffix: name for name, suffixes in UNSUPPORTED_FORMATS.items() for suffix in suffixes.split()}
_SPLIT_NAMES = "|".join(SPLIT_WORDS)
TEXT_TABLE_PATTERN = re.compile(rf"(labels|({_SPLIT_NAMES})[-_]?(images|files|list|set|labels|annotations)?)\.txt")
IMAGE_INDEX_FILE = "images.txt"  # assigns the image ids that the tables beside it use
DICOM_INDEX_FILE = "dicomdir"
MAX_ILLUSTRATION_COUNT = 16  # up to this many images beside other data are treated as documentation


def get_suffix(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def is_volume_name(name: str) -> bool:
    return name.lower().endswith(VOLUME_SUFFIXES)


def _is_transport_stream(entry: FileEntry) -> bool:
    """An MPEG transport stream has a sync byte every 188 bytes. TypeScript has the same suffix."""
    with entry.open() as file:
        return file.read(3 * 188)[::188] == b"GGG"


def _is_text_table(name: str) -> bool:
    return name.lower() == IMAGE_INDEX_FILE or bool(TEXT_TABLE_PATTERN.fullmatch(name.lower())) or has_split_word(name)


def detect_file_kind(entry: FileEntry, dataset_name: str | None) -> str | None:
    """Return one of the kinds above, a known dataset's name for its official files, or None if unsupported."""
    name = entry.name.lower()
    suffix = get_suffix(name)
    is_text_table = suffix == "txt" and _is_text_table(entry.name.rpartition("/")[2])
    if is_text_table or (suffix == "parquet" and not parquet.contains_images(entry)):
        return TABLES
    if is_volume_name(name):
        return VOLUMES
    if suffix == "ts" and not (entry.size and _is_transport_stream(entry)):
        return None
    if suffix in KIND_BY_SUFFIX:
        return KIND_BY_SUFFIX[suffix]
    if is_archive(name):
        return ARCHIVES
    if entry.size and not name.endswith(DICOM_INDEX_FILE):
        with entry.open() as file, suppress_warnings():
            if is_image_file(file):
                return IMAGES
    # Only one dataset's files are recognised, since torchvision stores all its datasets under one root.
    kind = dataset_name or "cifar10"
    return kind if kind in native.FILE_PATTERNS and native.FILE_PATTERNS[kind].search(name) else None


def select_data_kind(counts: Counter[str], sizes: Counter[str], dataset_name: str | None) -> str:
    """Select one kind from the file counts and total sizes, since a directory often contains its own archive too."""
    if dataset_name and counts[dataset_name]:
        return dataset_name
    if counts[IMAGES] > MAX_ILLUSTRATION_COUNT or not sizes:
        return IMAGES
    return max(sizes, key=lambda kind: sizes[kind] // (2 if kind == ARCHIVES else 1))


def select_secondary_kind(counts: Counter[str], sizes: Counter[str]) -> str | None:
    """Return the largest of SECONDARY_KINDS, if the files of all other kinds are few, fewer and smaller."""
    kind = max(SECONDARY_KINDS, key=lambda kind: (sizes[kind], counts[kind]))
    other_count, other_size = (
        sum(values[key] for key in values.keys() - SECONDARY_KINDS) for values in (counts, sizes)
    )
    is_data = other_count <= MAX_ILLUSTRATION_COUNT and other_count < counts[kind] and other_size <= sizes[kind]
    return kind if is_data else None


def _describe_file_type(file_name: str) -> str:
    """Return the suffix, with the format's name if it is known: `.fits.gz (FITS)`, or `.txt`."""
    uncompressed_name = file_name.removesuffix(".gz")
    suffix = get_suffix(uncompressed_name).partition("-")[0]  # shards end in .tfrecord-00000-of-00008
    if format_name := FORMAT_BY_SUFFIX.get(suffix):
        return f".{suffix}{file_name[len(uncompressed_name) :]} ({format_name})"
    suffix = get_suffix(file_name)
    return f".{suffix}" if suffix else "without a suffix"


def summarize_file_types(file_names: Iterable[str]) -> str:
    """Count the files of each type. Named formats come first, so that truncating the list never hides one."""
    counts = Counter(map(_describe_file_type, file_names))
    file_types = sorted(counts, key=lambda file_type: (not file_type.endswith(")"), -counts[file_type]))
    return format_truncated_list([f"{counts[file_type]:,} {file_type}" for file_type in file_types], 6)
