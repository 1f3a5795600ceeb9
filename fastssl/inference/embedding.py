"""`fastssl embed`, and the `Embedder` that also gives `select`, `predict` and `similar` their embeddings."""

import math
import shutil
import tempfile
import weakref
import zipfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastssl.config.model_names import format_model_name, resolve_model_name
from fastssl.config.schema import Device, InferencePrecision
from fastssl.inference import embedding_set
from fastssl.inference.cache import (
    FORMAT_VERSION,
    PART_IMAGE_COUNT,
    Allocator,
    EmbeddingCache,
    get_cache_directory,
    hash_pixels,
)
from fastssl.inference.embedding_set import Embeddings
from fastssl.inference.encoders import Model, load_single_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.feature_map_writer import DenseExtractor, FeatureMapWriter, create_feature_map_file
from fastssl.inference.image_source import ImageSource
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from fastssl_pipelines.grouping.signatures import compute_signature
from fastssl_pipelines.sources.parallel_decode import DecodeLog
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from fastssl_pipelines.sources.samples import Label, SourceSample, find_unlabeled_marker
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.outputs import check_replaceable, make_provenance_tag, validate_output_path
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

# A large JPEG is decoded at a reduced scale, which leaves at least this multiple of the size that it is resized to.
DRAFT_OVERSAMPLING = 1.4
MIN_DRAFT_SIZE = 256
WRITE_CHUNK_BYTES = 1 << 24

SourceIndex = tuple[list[str], list[str], list[str], list[int | None], list[Sequence[str]]]  # `Embeddings[:5]`


class ImageRow(NamedTuple):
    name: str
    label: Label | None
    image_hash: str
    file_id: int | None
    groups: Sequence[str]


def _build_index(rows: list[ImageRow]) -> SourceIndex:
    names, labels, hashes, file_ids, groups = map(list, zip(*rows, strict=True)) if rows else [[]] * 5
    unlabeled = (None, find_unlabeled_marker(labels))
    return names, ["" if label in unlabeled else label.name for label in labels], hashes, file_ids, groups


def _allocate_on_disk(directory: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    byte_count = math.prod(shape) * dtype.itemsize
    with tempfile.TemporaryFile(dir=directory) as file:  # the mapping outlives the file
        # On a full disk these writes raise OSError, whereas a sparse file's mapping would raise SIGBUS.
        for offset in range(0, byte_count, WRITE_CHUNK_BYTES):
            file.write(bytes(min(WRITE_CHUNK_BYTES, byte_count - offset)))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


class Embedder:
    """Embeds sources with one model, which runs only on the images that are not cached."""

    def __init__(
        self,
        model: Model,
        module: nn.Module | str | None,
        size: int | None,
        device: Device,
        precision: InferencePrecision,
    ) -> None:
        self.model = model
        self.device = hardware.resolve_device(device)
        self.precision = precision
        hardware.configure_device(self.device)
        self.encoder = load_single_encoder(model, module, size)
        self.model_hash = self.encoder.compute_hash()
        self._feature_dim: int | None = None
        self._center_crop: bool | None = None  # None until an embeddings file or the first images decide it

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor.from_encoder(self.encoder, self.device, self.precision, bool(self._center_crop))

    @cached_property
    def cache(self) -> EmbeddingCache:
        """The first use fixes the preprocessing, which is part of the cache key."""
        self._center_crop = bool(self._center_crop)
        if self.encoder.spec.is_custom_module:  # its code can change while its weights do not
            directory = tempfile.mkdtemp()
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
            return EmbeddingCache(Path(directory))
        libraries = "fastssl-trainer", "transformers" if self.encoder.spec.is_transformers_model else "timm"
        packages = (package for name in libraries for package in metadata.distributions(name=name))
        versions = sorted({package.version for package in packages})
        dtype = hardware.resolve_inference_dtype(self.precision, self.device)
        network = self.encoder.backbone, self.encoder.spec  # a module's repr omits its pooling and attention heads
        key = repr((FORMAT_VERSION, self.model_hash, network, dtype, self._center_crop, versions))
        return EmbeddingCache(get_cache_directory("embeddings", resolve_model_name(format_model_name(self.model)), key))

    def match_preprocessing(self, *sources: Any) -> None:
        """Adopt the preprocessing of any embeddings files among `sources`. Call this before embedding images."""
        for source in filter(embedding_set.is_embedding_file, sources):
            center_crop = embedding_set.uses_center_crop(source)
            if center_crop is None or center_crop == self._center_crop:
                continue
            if self._center_crop is not None:
                raise UsageError(
                    f"{source} and the other inputs mix embeddings of center crops and of whole images: "
                    "write the file of center crops again with `fastssl embed`"
                )
            self._center_crop = center_crop
            if center_crop:
                logger.warning(f"{source} is of center crops, so all inputs are cropped: `embed` again to avoid this")

    def _create_dense_extractor(self, map_writer: FeatureMapWriter, image_source: ImageSource) -> DenseExtractor:
        extractor = DenseExtractor.from_encoder(self.encoder, self.device, self.precision, bool(self._center_crop))
        extractor.write_maps = partial(map_writer.write_maps, expected_count=image_source.list_samples(None)[1])
        return extractor

    def _fill_cache(
        self,
        image_source: ImageSource,
        images: Iterable[tuple[SourceSample, np.ndarray]],
        map_writer: FeatureMapWriter | None,
        world_size: int = 1,
    ) -> list[ImageRow]:
        """Embed the `images` of `image_source` that are not cached. With a `map_writer`, every image is embedded."""
        extractor = self._create_dense_extractor(map_writer, image_source) if map_writer else self._extractor
        rows: list[ImageRow] = []
        pending = deque[tuple[np.ndarray, str] | None]()  # None for an image that is already cached

        def iter_required_images() -> Iterator[np.ndarray]:
            for sample, pixels in images:
                image_hash = hash_pixels(pixels)
                rows.append(ImageRow(sample.name, sample.label, image_hash, sample.parent_id, sample.groups))
                if image_hash not in self.cache.known_hashes:
                    self.cache.known_hashes.add(image_hash)
                    pending.append((compute_signature(pixels), image_hash))
                    yield pixels
                elif map_writer:
                    pending.append(None)
                    yield pixels

        try:
            with enable_cpu_time_slicing(self.device, world_size):
                for features in extractor.extract_images(iter_required_images()):
                    if not np.isfinite(vectors := features.cpu().numpy()).all():
                        model_name = format_model_name(self.model)
                        raise UsageError(f"{model_name} returns values that are not finite: pass --precision fp32")
                    entries = {row: entry for row in range(len(vectors)) if (entry := pending.popleft())}
                    if entries:
                        self.cache.add_batch(vectors[list(entries)], *zip(*entries.values(), strict=True))
        finally:
            self.cache.flush()
        return rows

    def _iter_cached_chunks(self, hashes: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray, list[str]]]:
        """Yield arguments for `add_batch`. If the cache is corrupt there are none, and rank 0 embeds the images."""
        arrays = self.cache.gather(hashes, partial(_allocate_on_disk, self.cache.output_directory)) if hashes else None
        for start in range(0, len(hashes), PART_IMAGE_COUNT) if arrays else ():
            rows = slice(start, start + PART_IMAGE_COUNT)
            yield np.array(arrays[0][rows]), np.array(arrays[1][rows]), hashes[rows]  # type: ignore[index]

    def _fill_cache_on_all_ranks(
        self, image_source: ImageSource, map_writer: FeatureMapWriter | None, distributed: DistributedContext
    ) -> list[ImageRow]:
        """Embed a range of the images on each rank. Rank 0 receives all rows, and all embeddings and feature maps."""
        log, rows = DecodeLog(), list[ImageRow]()
        images = image_source.decode_share(distributed, log)
        distributed.run_on_all_ranks(
            lambda: rows.extend(self._fill_cache(image_source, images, map_writer, distributed.world_size))
        )
        for other_rows, other_log in distributed.send_to_main_process([(rows, log)]):
            offset = 1 + max((row.file_id or 0 for row in rows), default=0)
            rows += [row if row.file_id is None else row._replace(file_id=offset + row.file_id) for row in other_rows]
            log.extend(other_log)
        image_source.skipped.update(log.skipped)
        for note in distributed.run_on_main_process(partial(log.report, len(rows))):
            logger.info(note)

        def find_missing_hashes() -> set[str]:
            self.cache.refresh_hashes()  # ranks that share the cache have added to it
            return {row.image_hash for row in rows} - self.cache.known_hashes

        hashes = sorted(distributed.run_on_main_process(find_missing_hashes) & {row.image_hash for row in rows})
        for vectors, signatures, chunk_hashes in distributed.send_to_main_process(self._iter_cached_chunks(hashes)):
            self.cache.add_batch(vectors, list(signatures), chunk_hashes)
        self.cache.flush()
        if map_writer:
            for maps in distributed.send_to_main_process(map_writer.iter_maps()):
                map_writer.write_maps(maps, None)
        return rows

    def _open_source(self, source: Any, read_options: ReadOptions) -> ImageSource:
        size, resizing = self.encoder.preprocessing.size, self.encoder.preprocessing.resizing
        draft_size = max(MIN_DRAFT_SIZE, round(DRAFT_OVERSAMPLING * (size / resizing.crop_pct if resizing else size)))
        return ImageSource(self.model, source, read_options, draft_size)

    def embed_share(self, source: Any, read_options: ReadOptions, dense: bool, distributed: DistributedContext) -> None:
        """The other ranks call this while rank 0 calls `embed_images`."""
        image_source = self._open_source(source, read_options)
        if not distributed.run_on_main_process(bool):  # whether rank 0 has cached everything
            self.cache.output_directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.cache.output_directory) as file:
                map_writer = FeatureMapWriter(file, self.cache.output_directory) if dense else None
                self._fill_cache_on_all_ranks(image_source, map_writer, distributed)

    def embed_images(
        self,
        source: Any,
        read_options: ReadOptions,
        selected_names: Collection[str] | None = None,
        allocate: Allocator = np.empty,
        map_writer: FeatureMapWriter | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> Embeddings:
        """Embed the images of `source`, or only `selected_names`, into arrays that `allocate` creates.

        `map_writer` receives the feature map of each image, in the same order. The other ranks of `distributed` must
        call `embed_share`.
        """
        image_source = self._open_source(source, read_options)
        source_key = repr((image_source.name, read_options))
        state_key = image_source.state_key if selected_names is None else ""
        index: SourceIndex | None = (
            self.cache.load_index(source_key, state_key) if state_key and not map_writer else None
        )
        is_cached = distributed.run_on_main_process(
            lambda: bool(index and self.cache.known_hashes.issuperset(index[2]))
        )
        if index and is_cached and (arrays := self.cache.gather(index[2], allocate)):
            logger.info(f"Reusing the embeddings of {len(index[0]):,} images")
            return Embeddings(*index, *arrays, image_source)
        for is_retry in (False, True):  # the first pass may skip images whose cached part turns out to be corrupt
            with self.cache.roll_back_if_disk_full():
                if distributed.world_size > 1 and not (is_cached or is_retry):
                    rows = self._fill_cache_on_all_ranks(image_source, map_writer, distributed)
                else:
                    images = image_source.decode_images(selected_names)
                    rows = self._fill_cache(image_source, images, None if is_retry else map_writer)
                new_index = _build_index(rows)
                if state_key and not image_source.skipped:  # a skipped file must be retried and reported next time
                    self.cache.save_index(source_key, state_key, new_index)
            index = index if index and is_retry and map_writer else new_index  # the maps are those of the first pass
            if arrays := self.cache.gather(index[2], allocate):
                return Embeddings(*index, *arrays, image_source)
        raise UsageError(f"{self.cache.output_directory} was removed while this command used it: run the command again")

    def load_or_embed(
        self, source: Any, read_options: ReadOptions, selected_names: Collection[str] | None = None
    ) -> Embeddings:
        """Like `embed_images`, but `source` may also be an embeddings file."""
        self.match_preprocessing(source)
        if not embedding_set.is_embedding_file(source):
            embeddings = self.embed_images(source, read_options, selected_names)
        elif read_options != DEFAULT_READ_OPTIONS:
            raise UsageError(f"{read_options} cannot apply to the embeddings file {source}: pass the images instead")
        else:
            embeddings = embedding_set.read_embeddings(Path(source).expanduser(), self.model_hash)
        feature_dim = embeddings.vectors.shape[1]
        if self._feature_dim not in (None, feature_dim):
            raise UsageError(f"the embeddings have {self._feature_dim} and {feature_dim} dimensions: use one model")
        self._feature_dim = feature_dim
        return embeddings


@accept_urls()
def embed(
    run: Model,
    source: Any,
    out: str | Path,
    device: Device = "auto",
    precision: InferencePrecision = "int8",
    overwrite: bool = False,
    size: int | None = None,
    backbone: nn.Module | str | None = None,
    dense: bool = False,
    all_ranks: bool = False,
    **read_options: Any,
) -> Path:
    """Write the embedding of every image to a .npz file, in bounded memory, and return its path.

    The file holds `embeddings` [N, D] and `names` [N], `labels` [N] if there are any, and `groups` [N] if some
    images are related.

    Args:
        run: A run directory, the name of a pretrained model, or a module that returns pooled features.
        source: Images in any form that `prepare` accepts, or prepared data.
        out: The output path, which must end in .npz.
        device: "auto", "cpu" or "cuda".
        precision: The precision of the forward pass. The embeddings are always float32.
        overwrite: Whether to replace a file that this command did not write.
        size: The input size of a pretrained model or a module, in pixels.
        backbone: The custom module that a run trained, or a checkpoint file's module or architecture name.
        dense: Whether to add float16 `feature_maps` [N, H, W, D]. Each covers its whole image, whatever its shape.
        all_ranks: Whether every rank of a torchrun job makes this call. They divide the images, and rank 0 writes.
        **read_options: `labels`, `include`, `exclude`, `bands`, `axes`, `tile`, `groups` and `frame_interval`, as for
            `prepare`.
    """
    with init_distributed(hardware.resolve_device(device), all_ranks) as distributed:

        def validate_output() -> Path:
            path = validate_output_path(out, ".npz")
            check_replaceable(path, make_provenance_tag("embed"), overwrite, *[source] * isinstance(source, str | Path))
            return path

        path = distributed.run_on_main_process(validate_output)
        options = ReadOptions.from_arguments(**read_options)
        embedder = Embedder(run, backbone, size, device, precision)
        if not distributed.is_main_process:
            embedder.embed_share(source, options, dense, distributed)
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        allocate = partial(_allocate_on_disk, path.parent)
        with embedder.cache.roll_back_if_disk_full(path.parent), atomic_write(path) as temporary_path:
            with create_feature_map_file(temporary_path) if dense else nullcontext() as map_writer:
                embeddings = embedder.embed_images(source, options, None, allocate, map_writer, distributed)
            with zipfile.ZipFile(temporary_path, "a" if dense else "w") as archive:
                embedding_set.write_embeddings(archive, embeddings, embedder.model_hash)
    return path
