"""A teacher's features and grids of a prepared data set, computed in one pass and cached as arrays for each split.

A split is computed in parts, each by the process that locks it. An interrupted pass therefore resumes,
and runs that need the same features share the work. Each rank computes a range of the parts, and sends them to the
nodes that have another cache. Images that are cached for another data set are copied from there.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import compress, product
from pathlib import Path

import numpy as np
import torch
from filelock import Timeout
from torch import Tensor, nn

from fastssl.inference import feature_reuse, teacher_grids
from fastssl.inference.cache import FeatureCache, get_cache_directory
from fastssl.inference.encoders import Encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.feature_reuse import GRIDS, PROJECTION, ReusedOutputs
from fastssl.inference.teacher_modules import reload_teacher
from fastssl.runs.spec import TeacherSpec
from fastssl.runtime.cpu_scheduler import enable_cpu_time_slicing
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fastssl.runtime.hardware import has_native_bf16
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.splits import Subset, load_split
from fastssl_pipelines.utils.cache_paths import lock_directory
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger, track_progress

PART_IMAGE_COUNT = 512
FIRST_PART_IMAGE_COUNT = 128  # its feature maps are held in memory, to find their principal axes
FLOAT16_MAX = torch.finfo(torch.float16).max


def _get_teacher_key(teacher: TeacherSpec, center_crop: bool = False) -> str:
    """The name identifies the architecture, which `model_hash` omits: CLIP's QuickGELU variants share their weights."""
    return Path(teacher.name).name + teacher.model_hash + ("" if center_crop else "windows")


def _get_entry_directory(teacher: TeacherSpec, dataset: PreparedDataset, center_crop: bool = False) -> Path:
    """Reused outputs have their own entry, so they never replace those that a run computed from its data alone."""
    key = teacher.model_hash + dataset.manifest.identity + ("" if center_crop else "windows")
    reuse_key = f"reused{teacher.projection}" if teacher.reuses_features else ""
    return get_cache_directory("features", teacher.name, key + reuse_key)


def enable_feature_reuse(teacher: TeacherSpec, dataset: PreparedDataset) -> TeacherSpec:
    """Return the `teacher` of a new run, set to reuse cached outputs if other data sets share images with `dataset`.

    The run stores the result, so that it gets the same targets if the cache is deleted.
    """
    key = _get_teacher_key(teacher)
    if _get_entry_directory(teacher, dataset).exists() or not feature_reuse.list_hash_files(key):
        return teacher
    hashes = dataset.open_split("train").compute_content_hashes()
    if not teacher.grid_shape:
        return teacher.model_copy(update={"reuses_features": any(feature_reuse.iter_matches(key, hashes))})
    projection = feature_reuse.select_projection(key, hashes)
    return teacher.model_copy(update={"reuses_features": bool(projection), "projection": projection})


def create_teacher_extractor(encoder: Encoder, device: torch.device, center_crop: bool = False) -> FeatureExtractor:
    """Targets tolerate rounding errors, so the precision is the fastest that `device` has."""
    return FeatureExtractor.from_encoder(encoder, device, "bf16" if has_native_bf16(device) else "int8", center_crop)


class TeacherFeatures:
    """Maps a `Subset` to the teacher's features [N, D]. The teacher or its `module` is needed only on a cache miss."""

    def __init__(
        self,
        teacher: TeacherSpec,
        dataset: PreparedDataset,
        device: torch.device,
        center_crop: bool = False,
        module: nn.Module | None = None,
    ) -> None:
        self.teacher = teacher
        self.feature_dim, self.grid_shape = teacher.feature_dim, teacher.grid_shape
        self.dataset = dataset
        self.directory = _get_entry_directory(teacher, dataset, center_crop)
        self._teacher_key = _get_teacher_key(teacher, center_crop)
        self._get_hashes = cache(lambda split: dataset.open_split(split).compute_content_hashes())
        self._arrays: dict[str, np.ndarray] = {}

        @cache
        def get_extractor() -> FeatureExtractor:
            encoder = reload_teacher(teacher, module, dataset.manifest)
            if encoder.compute_hash() != teacher.model_hash:
                raise UsageError(f"the teacher {teacher.name} has changed since this run began: restore its weights")
            return create_teacher_extractor(encoder, device, center_crop)

        self._get_extractor = get_extractor

    def _iter_dense_batches(self, images: Subset) -> Iterator[tuple[Tensor, Tensor]]:
        for features, feature_maps in self._get_extractor().iter_dense_batches(images):
            yield features, teacher_grids.resize_to_grids(feature_maps, self.grid_shape)

    def _extract_with_grids(self, feature_cache: FeatureCache, images: Subset) -> tuple[Tensor, np.ndarray]:
        """Return the features and the compressed grids of one part. The first part defines the projection."""
        batches: Iterable[tuple[Tensor, Tensor]] = self._iter_dense_batches(images)
        if self.teacher.projection:
            projection = feature_reuse.decode_projection(self.teacher.projection, self.grid_shape[2])
        elif (cached_projection := feature_cache.load(PROJECTION)) is not None:
            projection = cached_projection
        else:
            first_part = load_split(self.dataset, "train", None).select_first(FIRST_PART_IMAGE_COUNT)
            first_batches = list(self._iter_dense_batches(first_part))
            projection = teacher_grids.fit_projection(
                torch.cat([grids for _, grids in first_batches]), self.grid_shape[2]
            )
            feature_cache.save(PROJECTION, projection)
            batches = first_batches if images.indices[0] == 0 else batches
        outputs = [(features, teacher_grids.compress_grids(grids, projection)) for features, grids in batches]
        return torch.cat([features for features, _ in outputs]), np.concatenate([grids for _, grids in outputs])

    def _extract_part(self, feature_cache: FeatureCache, images: Subset, has_grids: bool) -> dict[str, np.ndarray]:
        arrays = {}
        with enable_cpu_time_slicing(self._get_extractor().device):
            if has_grids:
                features, arrays[GRIDS] = self._extract_with_grids(feature_cache, images)
            else:
                features = self._get_extractor()(images)
        return arrays | {images.split: features.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().cpu().numpy()}

    def _assemble_part(
        self, feature_cache: FeatureCache, images: Subset, reused: ReusedOutputs, has_grids: bool
    ) -> dict[str, np.ndarray]:
        """Like `_extract_part`, but run the teacher only on the images that `reused` lacks."""
        arrays: dict[str, np.ndarray] = {images.split: np.empty((len(images.indices), self.feature_dim), np.float16)}
        if has_grids:
            arrays[GRIDS] = np.empty((len(images.indices), *self.grid_shape), np.int8)
        reused.copy_rows(images.indices, list(arrays.values()))
        if (is_new := ~reused.is_cached[images.indices]).any():
            for name, array in self._extract_part(feature_cache, images.select_by_mask(is_new), has_grids).items():
                arrays[name][is_new] = array
        return arrays

    def _find_reused_outputs(self, feature_cache: FeatureCache, split: str, has_grids: bool) -> ReusedOutputs | None:
        if not self.teacher.reuses_features:
            return None
        projection = self.teacher.projection if has_grids else ""
        reused = ReusedOutputs(self._teacher_key, self._get_hashes(split), projection)
        if projection:  # later runs look it up in this entry
            with lock_directory(feature_cache.get_output_path(PROJECTION)):
                feature_cache.save(PROJECTION, feature_reuse.decode_projection(projection, self.grid_shape[2]))
        return reused

    def _share_projection(self, feature_cache: FeatureCache, distributed: DistributedContext) -> bool:
        """Copy rank 0's projection to the caches that have none. Return whether all of them now have that one."""
        if self.teacher.projection:
            return True

        def read_projection() -> np.ndarray | None:
            return None if (projection := feature_cache.load(PROJECTION)) is None else np.array(projection)

        if (main_projection := distributed.run_on_main_process(read_projection)) is None:
            return False
        with lock_directory(feature_cache.get_output_path(PROJECTION)):
            if (projection := read_projection()) is None:
                feature_cache.save(PROJECTION, projection := main_projection)
        return not distributed.all_reduce_max(not np.array_equal(projection, main_projection))[0]

    def _compute_entries(
        self, feature_cache: FeatureCache, images: Subset, names: list[str], distributed: DistributedContext
    ) -> None:
        """Write the entries `names`, each of which is the split's features or `GRIDS`."""
        image_count = len(images.indices)
        reused = self._find_reused_outputs(feature_cache, images.split, GRIDS in names)
        reused_count = np.count_nonzero(reused.is_cached) if reused else 0
        logger.info(
            f"Running {self.teacher.name} at {self.teacher.size} px on {image_count - reused_count:,} {images.split} "
            "images" + (f", and reusing its cached features of {reused_count:,}" if reused_count else "")
        )
        paths = {name: feature_cache.get_output_path(name) for name in names}
        starts = [0, *range(FIRST_PART_IMAGE_COUNT, image_count, PART_IMAGE_COUNT)]
        parts = dict(zip(starts, np.split(images.indices, starts[1:]), strict=True))

        def is_cached(name: str, start: int) -> bool:
            if paths[name].exists():
                return True
            part = feature_cache.load(f"{name}/{start}")
            return part is not None and len(part) == len(parts[start])

        def compute_part(start: int, blocking: bool) -> None:
            with lock_directory(feature_cache.get_output_path(f"{images.split}/{start}"), blocking=blocking):
                if missing_names := [name for name in names if not is_cached(name, start)]:
                    part = images._replace(indices=parts[start])
                    if reused:
                        arrays = self._assemble_part(feature_cache, part, reused, GRIDS in names)
                    else:
                        arrays = self._extract_part(feature_cache, part, GRIDS in missing_names)
                    for name in missing_names:
                        feature_cache.save(f"{name}/{start}", arrays[name])

        def compute_partition() -> None:
            partition = [starts[index] for index in distributed.get_partition(len(starts))]
            for start in track_progress(partition, "Teacher", len(partition)):
                compute_part(start, blocking=True)

        def read_part(name: str, start: int) -> np.ndarray:
            with lock_directory(paths[name]):  # another run may be merging the parts
                if paths[name].exists():
                    return np.array(np.load(paths[name], mmap_mode="r")[start : start + len(parts[start])])
                return np.load(feature_cache.get_output_path(f"{name}/{start}"))

        def exchange_parts() -> None:
            """Broadcast each part that some cache lacks from the rank that computed it."""
            missing = {key for key in product(names, starts) if not is_cached(*key)}
            missing_anywhere = set().union(*distributed.run_on_all_ranks(lambda: missing))
            for rank in range(distributed.world_size):
                for name, index in product(names, distributed.get_partition(len(starts), rank)):
                    if (key := (name, starts[index])) not in missing_anywhere:
                        continue
                    array = distributed.run_on_rank(rank, partial(read_part, *key))
                    with lock_directory(feature_cache.get_output_path(f"{images.split}/{starts[index]}")):
                        if key in missing and not is_cached(*key):
                            feature_cache.save(f"{name}/{starts[index]}", array)

        for name, path in paths.items():
            with lock_directory(path):
                if feature_cache.load(name) is None:  # from here on, a file at `path` is valid
                    path.unlink(missing_ok=True)
        if distributed.world_size > 1:
            if GRIDS in names:  # the first part defines the projection
                distributed.run_on_main_process(partial(compute_part, 0, blocking=True))
            if GRIDS not in names or self._share_projection(feature_cache, distributed):
                distributed.run_on_all_ranks(compute_partition)
                exchange_parts()
        for start in track_progress(starts, "Teacher", len(starts)):
            with suppress(Timeout):
                compute_part(start, blocking=start == 0 and GRIDS in names)  # the others need its projection
        for start in starts:  # a process that held a lock may have died
            compute_part(start, blocking=True)
        for name, path in paths.items():
            with lock_directory(path):
                if not path.exists():
                    feature_cache.merge_parts(name, [f"{name}/{start}" for start in starts], image_count)
                    shutil.rmtree(path.with_suffix(""))
            self._arrays[name] = np.load(path, mmap_mode="r")
        self._get_extractor.cache_clear()  # frees the teacher's memory

    def _save_hashes(self, feature_cache: FeatureCache, split: str) -> None:
        """Let other data sets reuse the entry. No run depends on this, so a full or read-only disk is no error."""
        name = feature_reuse.get_hashes_name(self._teacher_key, split)
        with suppress(OSError), lock_directory(feature_cache.get_output_path(name)):
            if feature_cache.output_directory == self.directory and feature_cache.load(name) is None:
                feature_cache.save(name, self._get_hashes(split))

    def load_split(self, split: str, distributed: DistributedContext = SINGLE_PROCESS) -> None:
        """Compute what is not cached. All ranks of `distributed` must call this."""
        names = [split, GRIDS] if split == "train" and self.grid_shape else [split]
        if distributed.world_size == 1 and all(name in self._arrays for name in names):
            return
        feature_cache = FeatureCache(self.directory)
        for name in names:
            if name not in self._arrays and (array := feature_cache.load(name)) is not None:
                self._arrays[name] = array
        is_missing = distributed.all_reduce_max(*(name not in self._arrays for name in names))
        if missing_names := list(compress(names, is_missing)):
            with feature_cache.roll_back_if_disk_full():
                self._compute_entries(feature_cache, load_split(self.dataset, split, None), missing_names, distributed)
        self._save_hashes(feature_cache, split)

    def get_features(self, split: str) -> np.ndarray:
        """Return the memory-mapped float16 features [N, D] of all images of `split`."""
        self.load_split(split)
        return self._arrays[split]

    def get_grids(self) -> np.ndarray:
        """Return the memory-mapped int8 grids [N, H, W, C] of all training images."""
        self.load_split("train")
        return self._arrays[GRIDS]

    def __call__(self, subset: Subset) -> torch.Tensor:
        return torch.from_numpy(self.get_features(subset.split)[subset.indices]).float()
