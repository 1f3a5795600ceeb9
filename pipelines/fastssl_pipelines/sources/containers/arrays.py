"""Reads images, labels and splits from NumPy's .npy and .npz files, and from HDF5 files."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from fastssl_pipelines.decoding.axes import (
    MAX_COLOR_CHANNELS,
    MAX_STACK_FILES,
    MAX_TYPICAL_CHANNELS,
    infer_axes,
    resolve_axes,
    to_nhwc,
)
from fastssl_pipelines.decoding.bands import MAX_BANDS
from fastssl_pipelines.sources import name_parsing
from fastssl_pipelines.sources.archives import check_expansion
from fastssl_pipelines.sources.containers.hdf5 import Hdf5Dataset, list_datasets
from fastssl_pipelines.sources.files import FileEntry
from fastssl_pipelines.sources.name_parsing import GENERIC_WORDS, MASK_WORDS, is_unlabeled, parse_split, split_words
from fastssl_pipelines.sources.samples import FILE_KEY_PREFIX, ContainerSamples, SourceSample, make_label
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list, get_first_line

LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
SPLIT_NAMES = {"split", "splits"}
BAND_WORDS = {"band", "bands", "channel", "channels", "wavelength", "wavelengths", "mean", "std"}
IMAGE_WORDS = GENERIC_WORDS | {"arr", "x"}
PIXEL_WORDS = {"image", "images", "img", "imgs", "raw", "rgb"}  # preferred among the datasets of an HDF5 file
HEADER_SAMPLE_COUNT = 32
ARRAY_FILE_SUFFIX = re.compile(r"\.(np[yz]|he?5|hdf5?)$")
MIN_IMAGE_SIZE = 8  # a narrower matrix is treated as tabular data


class _NamedArray(NamedTuple):
    entry: FileEntry
    key: str | None  # the name inside a .npz or HDF5 file
    values: Any  # an array or an `Hdf5Dataset`
    is_only_dataset: bool = False  # of its HDF5 file, whose name then describes it too

    @property
    def name(self) -> str:
        return f"{self.entry.name}:{self.key}" if self.key else self.entry.name

    @property
    def is_positional(self) -> bool:
        return str(self.key).startswith("arr_")  # NumPy's default for an unnamed array

    @property
    def is_named_by_file(self) -> bool:
        return not self.key or self.is_positional or self.is_only_dataset

    @property
    def parent(self) -> tuple[str, str]:
        """The file, and the HDF5 group in it."""
        return self.entry.name, (self.key or "").rpartition("/")[0]

    @property
    def is_whole_split(self) -> bool:
        return _is_split_file_name(self.entry.name if self.is_named_by_file else str(self.key))

    @property
    def is_encoded(self) -> bool:
        return isinstance(self.values, Hdf5Dataset) and self.values.is_encoded

    @property
    def words(self) -> set[str]:
        file_words = split_words(self.entry.name.rpartition("/")[2]) if self.is_named_by_file else []
        return {*file_words, *split_words(self.key if self.key and not self.is_positional else "")}

    @property
    def split(self) -> str | None:
        """The last split in the name. Unlabelled images form their own split, since no label array applies to them."""
        parts = [*self.entry.name.split("/"), self.key or ""]
        named = ("unlabelled" if is_unlabeled(part) else parse_split(part) for part in reversed(parts))
        return next(filter(None, named), "train")

    @property
    def scope(self) -> str:
        """Arrays are associated if they share a .npz file, or else a directory."""
        return self.entry.name.rpartition("/")[0] if self.is_named_by_file else self.entry.name


def _read_shape(entry: FileEntry) -> tuple[int, ...]:
    with entry.open() as file, suppress(ValueError, EOFError):  # a corrupt file is reported when it is read
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        return read_header(file)[0]
    return ()


def _is_matrix_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and min(shape) >= MIN_IMAGE_SIZE


def _is_split_file_name(name: str) -> bool:
    """Whether `name` denotes a whole split, as `x_train.npy` does and `train_17.npy` does not."""
    stem = ARRAY_FILE_SUFFIX.sub("", name.rpartition("/")[2])
    return name_parsing.is_plain_split(stem) and not stem[-1].isdecimal()


def is_one_image_per_file(
    files: Sequence[int], get_entry: Callable[[int], FileEntry], axes: str | None, expects_bands: bool
) -> bool:
    """Infer from a sample of their headers whether the .npy `files` contain one image each, as opposed to stacks."""
    indices = np.unique(np.linspace(0, len(files) - 1, HEADER_SAMPLE_COUNT).astype(int))
    entries = [get_entry(files[index]) for index in indices]
    shapes = [_read_shape(entry) if entry.size else () for entry in entries]
    if len(files) > 1:  # a batch of one is an image
        shapes = [shape[1:] if len(shape) == 4 and shape[0] == 1 else shape for shape in shapes]
    if any(len(shape) == 4 for shape in shapes) or (axes and "N" in axes):
        return False
    images = [shape for shape in shapes if len(shape) == 3 or _is_matrix_image(shape)]
    if not images or axes:
        return bool(images)
    label_counts = {shape[0] for shape in shapes if shape and shape not in images}
    if any(shape[0] in label_counts for shape in images) or all(_is_split_file_name(entry.name) for entry in entries):
        return False
    shapes_3d = [shape for shape in images if len(shape) == 3]
    file_count = max(len(files) * len(shapes_3d) // len(shapes), 1 + expects_bands)
    inferred_axes = {shape: infer_axes(shape, file_count) for shape in shapes_3d}
    if "NHW" in inferred_axes.values() or (file_count == 1 and None in inferred_axes.values()):
        return False
    # Stacks vary in length, whereas images have one channel count, apart from a mix of greyscale and RGB.
    channel_counts = {shape[0] for shape in shapes_3d if inferred_axes[shape] == "CHW"}
    return len(channel_counts) <= 1 or channel_counts == {1, 3}


def _load_arrays(entries: list[FileEntry]) -> Iterator[_NamedArray]:
    for entry in entries:
        is_on_disk = isinstance(entry.location, str)
        loaded = np.load(entry.location if is_on_disk else entry.open(), mmap_mode="r" if is_on_disk else None)  # type: ignore[arg-type]
        if isinstance(loaded, np.ndarray):
            yield _NamedArray(entry, None, loaded)
            continue
        with loaded:
            check_expansion(entry.name, entry.size, sum(info.file_size for info in loaded.zip.infolist()))
            yield from (_NamedArray(entry, key, loaded[key]) for key in loaded)


def _can_be_labels(array: _NamedArray, counts: set[int]) -> bool:
    """Whether `array` has one integer per image. Training labels must repeat, which excludes row indices."""
    values = array.values
    if values.dtype.kind not in "uifb" or values.size not in counts or values.shape[:1] != (values.size,):
        return False
    is_integral = values.dtype.kind != "f" or bool((values == values.round()).all())
    return is_integral and (array.split != "train" or 2 * len(np.unique(values)) <= values.size)


def _find_positional_labels(arrays: list[_NamedArray], stacks: list[_NamedArray], strict: bool) -> list[_NamedArray]:
    """Return the label arrays of files written by `np.savez(file, images, labels)`."""
    lengths = defaultdict(list)
    for array in stacks:
        lengths[array.entry.name].append(len(array.values))
    labels = [array for array in arrays if array.is_positional and _can_be_labels(array, {*lengths[array.entry.name]})]
    ambiguous_file = next((array.entry.name for array in labels if len(lengths[array.entry.name]) > 1), None)
    if ambiguous_file and strict:
        raise UsageError(
            f"{ambiguous_file} contains several unnamed image arrays, so their splits are unknown: "
            "save them as x_train, y_train, x_test and y_test, or pass --labels none to train on all"
        )
    return [] if ambiguous_file else labels


def _find_column(images: _NamedArray, count: int, arrays: list[_NamedArray], field: str, notes: list[str]) -> list[Any]:
    """Return the values of the one array that has a `field` for each of `count` images, or [] if there is none."""
    candidates = [array for array in arrays if array.split == images.split]
    matches = [array for array in candidates if array.entry is images.entry]
    matches = [array for array in matches if array.parent == images.parent] or matches
    # A positional label array applies only to the images of its own file.
    candidates = [array for array in candidates if array.words & (LABEL_WORDS | SPLIT_NAMES)]
    matches = matches or [array for array in candidates if array.scope == images.scope]
    if not matches and images.is_named_by_file:
        matches = [array for array in candidates if array.is_named_by_file]
    if not matches:
        return []
    # An array of another length, such as `label_names`, is not per-image data.
    matches = [array for array in matches if array.values.shape[:1] == (count,)] or matches
    values = np.asarray(matches[0].values)
    one_hot = values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "uifb"
    if one_hot and ((values == 1).sum(1) == 1).all() and ((values != 0).sum(1) == 1).all():
        values = values.argmax(1)
    if len(matches) == 1 and values.ndim == 2 and len(values) == count < values.size:
        notes.append(f"{matches[0].name} is not used for {field}s, since it has several values for each image")
        return []
    if len(matches) > 1 or values.size != count:
        raise UsageError(
            f"{images.name} needs one array with a {field} for each of its {count} images, but found "
            f"{', '.join(sorted(array.name for array in matches))}: fix the arrays, or pass --labels none"
        )
    return (values.astype(str) if values.dtype.kind == "S" else values).ravel().tolist()


def _find_matrix_images(arrays: list[_NamedArray]) -> list[_NamedArray]:
    """Return the 2-D greyscale images. A matrix that has a label for each row contains flattened images instead."""
    lengths = {len(array.values) for array in arrays if array.values.ndim == 1}
    return [
        array
        for array in arrays
        if _is_matrix_image(array.values.shape) and len(array.values) not in lengths
        if array.key and IMAGE_WORDS.issuperset(split_words(array.key.rpartition("/")[2]))
    ]


def _infer_array_axes(arrays: list[_NamedArray], label_counts: set[int]) -> list[str | None]:
    """A 3-D array is a stack if it has labels, is named after a split, or has the image size of another stack."""
    length_counts = Counter(len(array.values) for array in arrays)
    inferred = []
    for array in arrays:
        shape = array.values.shape
        is_stack = len(shape) == 3 and shape[2] > MAX_COLOR_CHANNELS
        is_stack = is_stack and (array.is_whole_split or shape[0] in label_counts)
        axes = "N" if array.is_encoded else "NHW" if is_stack else infer_axes(shape, length_counts[shape[0]])
        inferred.append((shape[1:], axes))
    stack_sizes = {size for size, axes in inferred if axes == "NHW"}
    return ["NHW" if size in stack_sizes else axes for size, axes in inferred]


def _correct_volume_axes(array: _NamedArray, axes: str | None, mask_shapes: set[tuple[Any, ...]]) -> str | None:
    """Correct the inferred `axes` of an HDF5 dataset, where a 3-D array is more often a volume than an image."""
    shape = array.values.shape
    if len(shape) != 3:
        return axes
    if (array.parent, shape) in mask_shapes and min(shape) > MAX_COLOR_CHANNELS:  # a mask has no channels
        return "HWN" if shape[0] == shape[1] != shape[2] else "NHW"
    return None if axes == "HWC" and shape[2] > MAX_TYPICAL_CHANNELS else axes


def _select_image_arrays(arrays: list[_NamedArray]) -> list[_NamedArray]:
    numeric = [array for array in arrays if array.values.dtype.kind in "uifb"]
    stacks = [array for array in arrays if array.is_encoded]
    stacks = stacks or [array for array in numeric if array.values.ndim in (3, 4)] or _find_matrix_images(numeric)
    stacks = [array for array in stacks if array.words.isdisjoint(LABEL_WORDS | MASK_WORDS)] or stacks
    datasets = (array for array in stacks if isinstance(array.values, Hdf5Dataset))
    parents = {array.parent for array in datasets if array.words & PIXEL_WORDS}
    return [array for array in stacks if array.words & PIXEL_WORDS or array.parent not in parents]


def _iter_images(values: np.ndarray | Hdf5Dataset, axes: str) -> Iterator[np.ndarray | bytes | Exception]:
    return values.iter_images(axes) if isinstance(values, Hdf5Dataset) else iter(to_nhwc(values, axes))


def _read_samples(
    arrays: list[_NamedArray], notes: list[str], strict: bool, uses_labels: bool, user_axes: str | None, scope: str = ""
) -> ContainerSamples:
    """`scope` distinguishes the group keys of equally named files in different archives."""
    stacks = _select_image_arrays(arrays)
    label_arrays = [array for array in arrays if uses_labels and array.values.ndim < 3 and array.words & LABEL_WORDS]
    if uses_labels and not label_arrays:
        label_arrays = _find_positional_labels(arrays, stacks, strict)
    split_arrays = [array for array in arrays if array.words and array.words <= SPLIT_NAMES]
    used = {array.name for array in stacks + label_arrays + split_arrays}
    if unused := [array.name for array in arrays if array.name not in used]:
        hint = ". To use one as labels, name it `labels`" if uses_labels and not label_arrays else ""
        notes.append(f"Left out {len(unused):,} array(s) of masks or other values, such as {unused[0]}{hint}")
    columns = [array for array in arrays if array.values.ndim == 1 and array.words.isdisjoint(BAND_WORDS)]
    label_counts = {len(array.values) for array in columns + label_arrays if array.values.ndim}
    file_labels = {array.parent: make_label(array.values.item()) for array in label_arrays if array.values.size == 1}
    mask_shapes = {(array.parent, array.values.shape) for array in arrays if array.words & MASK_WORDS}
    stack_parents, blank_count = {array.parent for array in stacks if isinstance(array.values, Hdf5Dataset)}, 0

    def find_column(images: _NamedArray, count: int, candidates: list[_NamedArray], field: str) -> list[Any]:
        """An array in an HDF5 group that has images describes only those."""
        candidates = [
            array for array in candidates if array.parent == images.parent or array.parent not in stack_parents
        ]
        return _find_column(images, count, candidates, field, notes)

    for array, inferred_axes in zip(stacks, _infer_array_axes(stacks, label_counts), strict=True):
        entry, key_split, file_label = array.entry, parse_split(array.key or ""), file_labels.get(array.parent)
        if is_hdf5 := isinstance(array.values, Hdf5Dataset):
            inferred_axes = _correct_volume_axes(array, inferred_axes, mask_shapes)
        try:
            axes = resolve_axes(array.values.shape, user_axes, inferred_axes)
        except UsageError as error:
            raise UsageError(f"{array.name}: {error}") from None
        images = _iter_images(array.values, axes)
        if "N" not in axes:
            yield from ((entry, SourceSample(array.name, image, file_label, key_split)) for image in images)
            continue
        image_count, file_label = array.values.shape[axes.index("N")], file_label if is_hdf5 else None
        if axes == "NHW" and not user_axes and image_count <= MAX_BANDS and image_count not in label_counts:
            notes.append("3-D arrays are read as stacks of greyscale images: if each is one image, pass --axes CHW")
        labels, splits = [], []
        with nullcontext() if strict else suppress(UsageError):
            labels = [] if file_label else find_column(array, image_count, label_arrays, "label")
            cells = find_column(array, image_count, split_arrays, "split")
            splits = [name_parsing.parse_split_cell(str(cell), "split", entry.name) for cell in cells]
        # A few stacks of colour images are more likely the classes or shards of a dataset than recordings.
        is_volume = is_hdf5 and not (labels or splits or array.is_encoded or array.is_whole_split)
        is_volume = is_volume and len(stacks) > (MAX_STACK_FILES if "C" in axes else 1)
        groups = (f"{FILE_KEY_PREFIX}{scope}:{array.name}",) * is_volume
        for index, (image, label, split) in enumerate(zip_longest(images, labels, splits)):
            if is_volume and isinstance(image, np.ndarray) and image.min() == image.max():
                blank_count += 1
                continue
            label = file_label or make_label(label)
            yield entry, SourceSample(f"{array.name}#{index}", image, label, split or key_split, groups=groups)
    if blank_count:
        notes.append(f"Left out {blank_count:,} (blank slices)")


def read_array_samples(
    entries: list[FileEntry], notes: list[str], strict: bool, uses_labels: bool, user_axes: str | None
) -> ContainerSamples:
    """Yield the images of each array, which is one image or a stack. Unless `strict`, invalid labels are ignored."""
    yield from _read_samples(list(_load_arrays(entries)), notes, strict, uses_labels, user_axes)


def read_hdf5_samples(
    entries: list[FileEntry], notes: list[str], strict: bool, uses_labels: bool, user_axes: str | None, scope: str
) -> ContainerSamples:
    """As `read_array_samples`. Each of several stacks without per-image labels is a volume, and so one group."""
    arrays = []
    for entry in entries:
        try:
            datasets = list_datasets(entry)
        except (OSError, RuntimeError) as error:
            yield entry, SourceSample(entry.name, ValueError(f"it is not readable as HDF5: {get_first_line(error)}"))
            continue
        arrays += [_NamedArray(entry, key, values, len(datasets) == 1) for key, values in datasets.items()]
    if arrays and not _select_image_arrays(arrays):
        shapes = format_truncated_list([f"{array.name} {list(array.values.shape)}" for array in arrays])
        raise UsageError(f"found no images among {shapes}: expected real numbers with 3 or 4 axes, or a matrix `image`")
    yield from _read_samples(arrays, notes, strict, uses_labels, user_axes, scope)
