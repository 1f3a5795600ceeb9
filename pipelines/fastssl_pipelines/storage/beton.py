"""Reader and writer for version 2 of FFCV's .beton format, without a dependency on FFCV.

A file contains a header, a descriptor for each field, a metadata row for each sample, the images in pages (no image
crosses a page boundary) and an allocation table. FFCV's image field is RGB only, so images with any other channel
count are stored in a bytes field, with their shape in integer fields.
"""

from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fastssl_pipelines.storage.split_reader import RECORD_DTYPE, SplitReader, make_corruption_error
from fastssl_pipelines.utils.errors import UsageError

VERSION = 2
DEFAULT_PAGE_SIZE = 1 << 23  # as in FFCV
HEADER = np.dtype([("version", "<u2"), ("fields", "<u2"), ("page", "<u4"), ("samples", "<u8"), ("allocations", "<u8")])
DESCRIPTOR = np.dtype([("type", "u1"), ("name", "S16"), ("arguments", "V1024")])
ALLOCATION = np.dtype([("sample", "<u8"), ("offset", "<u8"), ("size", "<u8")])
INTEGER, IMAGE, BYTES = 1, 2, 3
JPEG_MODE, RAW_MODE = 0, 1
_BLOB = [("offset", "<u8"), ("size", "<u8")]
METADATA = {
    0: "<f8",
    INTEGER: "<i8",
    IMAGE: [("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("offset", "<u8")],
    BYTES: _BLOB,
    4: "<u8",  # NumPy array
    5: _BLOB,  # JSON
    6: "<u8",  # torch tensor
}
RGB_FIELDS = {b"image": IMAGE, b"label": INTEGER}
MULTICHANNEL_FIELDS = {b"image": BYTES, b"label": INTEGER, b"height": INTEGER, b"width": INTEGER, b"bands": INTEGER}


def _make_row_dtype(types: list[int]) -> np.dtype:
    # FFCV aligns the fields in a row but packs the inside of each.
    return np.dtype([(f"f{i}", np.dtype(METADATA[type_id])) for i, type_id in enumerate(types)], align=True)  # type: ignore[call-overload]


def write_beton_index(path: Path, records: np.ndarray, channel_count: int = 3) -> np.ndarray:
    """Write all but the images, which `records` [N] describes, and return their offsets. Existing images are kept."""
    sample_count = len(records)
    page_size = max(DEFAULT_PAGE_SIZE, 1 << int(records["size"].max() - 1).bit_length())
    fields = RGB_FIELDS if channel_count == 3 else MULTICHANNEL_FIELDS
    descriptors = np.zeros(len(fields), DESCRIPTOR)
    descriptors["name"] = list(fields)
    descriptors["type"] = list(fields.values())
    rows = np.zeros(sample_count, _make_row_dtype(list(fields.values())))
    allocations = np.zeros(sample_count, ALLOCATION)
    position = -(-(HEADER.itemsize + descriptors.nbytes + rows.nbytes) // page_size) * page_size
    offsets = array("q")
    for size in records["size"].tolist():
        if size > page_size - position % page_size:
            position += -position % page_size
        offsets.append(position)
        position += size
    allocations["sample"], allocations["offset"], allocations["size"] = (
        np.arange(sample_count),
        offsets,
        records["size"],
    )
    path.touch()
    with path.open("r+b") as file:
        table_offset = file.seek(position + -position % page_size)
        file.write(allocations.data)
        rows["f0"]["offset"] = allocations["offset"]
        rows["f1"] = records["label"]
        if channel_count == 3:
            rows["f0"]["mode"] = np.where(records["jpeg"], JPEG_MODE, RAW_MODE)
            rows["f0"]["height"], rows["f0"]["width"] = records["height"], records["width"]
        else:
            rows["f0"]["size"] = records["size"]
            rows["f2"], rows["f3"], rows["f4"] = records["height"], records["width"], channel_count
        file.seek(0)
        file.write(
            np.array((VERSION, len(fields), page_size, sample_count, table_offset), HEADER).tobytes()
            + descriptors.tobytes()
        )
        file.write(rows.view(np.uint8).data)
    return np.asarray(offsets)


def write_beton_images(path: Path, offsets: np.ndarray, images: Iterable[bytes]) -> None:
    """Write encoded `images` at some of the `offsets` that `write_beton_index` returned."""
    with path.open("r+b", buffering=1 << 20) as file:
        position = 0
        for offset, data in zip(offsets.tolist(), images, strict=True):
            if offset != position:
                file.seek(offset)
            position = offset + file.write(data)


def read_beton(path: Path) -> SplitReader:
    """Open the first image field. Labels come from the integer field `label`, or else from the only integer field."""
    file_size = path.stat().st_size

    def read_section(dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        if count < 1 or offset + count * dtype.itemsize > file_size:
            raise make_corruption_error(path, "it is truncated")
        return np.fromfile(path, dtype, count, offset=offset)

    version, field_count, _, count, table_offset = read_section(HEADER, 0, 1)[0].item()
    if version != VERSION:
        raise UsageError(f"{path} has .beton version {version}, expected {VERSION}: write it again with FFCV 1.0")
    descriptors = read_section(DESCRIPTOR, HEADER.itemsize, field_count)
    types = descriptors["type"].tolist()
    is_multichannel = list(zip(descriptors["name"], types, strict=True)) == list(MULTICHANNEL_FIELDS.items())
    if not is_multichannel and (IMAGE not in types or not set(types) <= set(METADATA)):
        raise UsageError(f"{path} has unsupported fields: write it again with an RGBImageField and no custom fields")
    rows = read_section(_make_row_dtype(types), HEADER.itemsize + descriptors.nbytes, count)
    images = rows["f0" if is_multichannel else f"f{types.index(IMAGE)}"]
    allocations = read_section(ALLOCATION, table_offset, (file_size - table_offset) // ALLOCATION.itemsize)
    order = allocations["offset"].argsort()
    allocation_indices = order.take(np.searchsorted(allocations["offset"], images["offset"], sorter=order), mode="clip")
    if (allocations["offset"][allocation_indices] != images["offset"]).any():
        raise make_corruption_error(path, "it is truncated")

    records = np.zeros(count, RECORD_DTYPE)
    records["offset"] = images["offset"]
    records["size"] = allocations["size"][allocation_indices]
    if is_multichannel:
        records["height"], records["width"] = rows["f2"], rows["f3"]
    else:
        records["jpeg"] = images["mode"] == JPEG_MODE
        records["height"], records["width"] = images["height"], images["width"]
    integer_fields = [i for i, type_id in enumerate(types) if type_id == INTEGER]
    label_fields = [i for i in integer_fields if descriptors["name"][i] == b"label"] or integer_fields
    records["label"] = rows[f"f{label_fields[0]}"] if len(label_fields) == 1 else -1
    return SplitReader([path], records, int(rows["f4"][0]) if is_multichannel else 3)
