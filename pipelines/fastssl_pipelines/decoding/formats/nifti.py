"""Reads a NIfTI volume as 2-D slices, in the radiological orientation that DICOM images have."""

import gzip
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from fastssl_pipelines.decoding.axes import MAX_TYPICAL_CHANNELS
from fastssl_pipelines.decoding.conversion import RawImage
from fastssl_pipelines.decoding.tiling import MAX_FULL_READ_BYTES, WindowedImage
from fastssl_pipelines.utils.errors import UsageError

GZIP_SIGNATURE = b"\x1f\x8b\x08"
# A header starts with its own size, in either byte order.
NIFTI1_SIGNATURES, NIFTI2_SIGNATURES = ((size.to_bytes(4, "little"), size.to_bytes(4, "big")) for size in (348, 540))
SIGNATURES = (GZIP_SIGNATURE, *NIFTI1_SIGNATURES, *NIFTI2_SIGNATURES)
AXIAL_AXIS = 2
MIN_THICKNESS_RATIO = 1.5  # an axis whose spacing exceeds both others by this factor is the slice axis
MAX_SQUARE_ERROR = 0.05  # pixels whose edges differ by a larger fraction are resampled


def _load_volume(file: IO[bytes]) -> Any:
    is_compressed = file.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_compressed else file
    if (signature := stream.read(4)) not in SIGNATURES:
        raise ValueError("it has no NIfTI header")
    if not find_spec("nibabel"):
        raise UsageError("NIfTI files need the `nifti` extra: run `pip install nibabel`")
    import nibabel

    stream.seek(0)
    image_class = nibabel.Nifti1Image if signature in NIFTI1_SIGNATURES else nibabel.Nifti2Image
    return image_class.from_file_map(image_class.make_file_map({"image": stream}), mmap=False)


def _has_orientation(volume: Any) -> bool:
    """Code that saves a plain array passes no affine, or the identity."""
    has_code = volume.header["sform_code"] or volume.header["qform_code"]
    return bool(has_code) and not np.array_equal(volume.affine, np.eye(4))


def _select_slice_axis(shape: np.ndarray, spacings: np.ndarray) -> int:
    """Return the RAS axis along which thick slices or a single slice were acquired, and otherwise the axial one."""
    _, second, thickest = np.argsort(spacings)
    if shape.min() == 1:
        return int(shape.argmin())
    return int(thickest) if spacings[thickest] >= MIN_THICKNESS_RATIO * spacings[second] else AXIAL_AXIS


def _compute_resampling_indices(shape: np.ndarray, spacings: np.ndarray) -> list[np.ndarray]:
    """Return the nearest source row and column of each square pixel. This also suits masks."""
    scales = spacings / spacings.min()
    lengths = np.where(scales > 1 + MAX_SQUARE_ERROR, np.round(shape * scales), shape).astype(int)
    return [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(shape, lengths, strict=True)]


def iter_images(file: IO[bytes], axes: str | None, default_affine: np.ndarray | None = None) -> Iterator[WindowedImage]:
    """Yield the slices of each time point, towards the patient's right, front or top.

    Args:
        axes: If set, a fourth axis holds channels if this has a C, and time points otherwise.
        default_affine: Applies if the file has no orientation. For a mask, it is the affine of its image.
    """
    volume = _load_volume(file)
    from nibabel.orientations import apply_orientation, io_orientation

    affine = volume.affine if default_affine is None or _has_orientation(volume) else default_affine
    spatial_shape, extra_length = (*volume.shape, 1, 1)[:3], int(np.prod(volume.shape[3:]))
    has_channels = "C" in axes if axes else extra_length <= MAX_TYPICAL_CHANNELS
    time_count, channel_count = (1, extra_length) if has_channels else (extra_length, 1)
    bytes_per_pixel = channel_count * volume.get_data_dtype().itemsize
    if not 0 < np.prod(spatial_shape, dtype=float) * bytes_per_pixel <= MAX_FULL_READ_BYTES:
        raise ValueError(f"its shape is {list(volume.shape)}, expected a non-empty volume of at most 2 GiB")
    voxels = volume.dataobj.reshape((*spatial_shape, extra_length))
    orientation = io_orientation(affine)
    if np.isnan(orientation).any():
        raise ValueError("its affine is singular, so its orientation is unknown")
    voxel_axes = np.argsort(orientation[:, 0])
    shape, spacings = np.take(spatial_shape, voxel_axes), np.linalg.norm(affine[:3, :3], axis=0)[voxel_axes]
    slice_axis = _select_slice_axis(shape, spacings)
    plane_axes = [axis for axis in (2, 1, 0) if axis != slice_axis]  # rows, then columns
    row_indices, column_indices = _compute_resampling_indices(shape[plane_axes], spacings[plane_axes])
    is_color = volume.get_data_dtype().names is not None
    loaded: dict[int, np.ndarray] = {}

    def load_slices(time: int) -> np.ndarray:
        """Return [N, H, W, C], with scl_slope and scl_inter applied. The last result is cached."""
        if time not in loaded:
            values = voxels[..., time * channel_count : (time + 1) * channel_count]
            values = structured_to_unstructured(values[..., 0])[..., :3] if is_color else values
            loaded.clear()
            loaded[time] = apply_orientation(values, orientation).transpose(slice_axis, *plane_axes, 3)[:, ::-1, ::-1]
        return loaded[time]

    def read_window(time: int, index: int, rows: slice, columns: slice) -> RawImage:
        pixels = load_slices(time)[index].take(row_indices[rows], 0).take(column_indices[columns], 1)
        return RawImage(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), is_color)

    for time, index in np.ndindex(time_count, shape[slice_axis]):
        read_slice = partial(read_window, time, index)
        yield WindowedImage(len(row_indices), len(column_indices), bytes_per_pixel, read_slice, affine=affine)
