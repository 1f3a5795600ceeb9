"""One attempt to write a dataset: the ranks that participate, and the finished files of earlier attempts.

The name of a spool file starts with one of two hashes. Segments have `decoding_id`, and stay valid when the source
changes. All other files have `job_id`, and are valid only for the same source, options and previous version.
"""

import bisect
import errno
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from fastssl_pipelines.preparation.spec import PrepareSpec
from fastssl_pipelines.preparation.writing.encoding import EncodedImage
from fastssl_pipelines.preparation.writing.segments import (
    IMAGES_SUFFIX,
    SEGMENT_VERSION,
    Segment,
    SegmentWriter,
    find_failed_keys,
    iter_index_blocks,
)
from fastssl_pipelines.preparation.writing.workspace import (
    ORDER_INFIX,
    SEGMENT_INDEX_SUFFIX,
    Workspace,
    get_committed_prefixes,
    get_key_prefixes,
    read_location,
    remove_urls,
)
from fastssl_pipelines.sources.parallel_decode import DecodeLog
from fastssl_pipelines.sources.samples import KeyFilter, SourceSample
from fastssl_pipelines.utils import remote
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.rank_pool import RankPool, get_rank_pool
from fastssl_pipelines.utils.terminal import logger


class ImageProducer(Protocol):
    """Encodes the images of a source. Other ranks receive it pickled."""

    @property
    def input_paths(self) -> Sequence[Path] | None:
        """The local paths that a rank must share with rank 0 to participate, or None if only rank 0 can."""

    def iter_images(
        self, is_required: KeyFilter, is_main_process: bool
    ) -> Iterator[tuple[SourceSample, EncodedImage | DecodeLog]]:
        """Yield the results of the samples whose key `is_required`. Those of one sample are consecutive."""


def _get_path_states(paths: Sequence[Path]) -> list[tuple[int, int] | None]:
    return [((status := path.stat()).st_size, status.st_ctime_ns) if path.exists() else None for path in paths]


def _probe_rank(workspace: Workspace, name: str, paths: Sequence[Path], _: int) -> object:
    shutil.rmtree(workspace.scratch_directory, ignore_errors=True)  # a killed rank leaves one on its node
    try:
        return read_location(workspace.get_spool_location(name)), _get_path_states(paths)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES):
            raise
        return None


def _select_ranks(workspace: Workspace, paths: Sequence[Path] | None) -> RankPool:
    """Return the ranks that see the same spool and the same `paths` as rank 0."""
    if (pool := get_rank_pool()).size == 1 or paths is None:
        return RankPool()
    with workspace.create_spool_file(name := f"probe-{uuid.uuid4().hex}") as file:
        file.write(name.encode())
    states = pool.map_items(partial(_probe_rank, workspace, name, paths), pool.ranks)
    workspace.remove_spool_files([name])
    selected = RankPool(tuple(rank for rank in pool.ranks if states[rank] == states[0]))
    reason = "" if selected == pool else ": the others do not share the source or the output with rank 0"
    logger.info(f"{selected.size} of {pool.size} ranks participate{reason}")
    return selected


def _write_segments(
    workspace: Workspace,
    producer: ImageProducer,
    name_prefix: str,
    finished_keys: np.ndarray,
    part_count: int,
    is_durable: bool,
    part: int,
) -> Segment | None:
    """Decode the samples whose key is `part` modulo `part_count`. Return their segment if it is not in the spool."""
    keys = memoryview(finished_keys)

    def is_required(key: int) -> bool:
        return key % part_count == part and (
            (index := bisect.bisect_left(keys, key)) == len(keys) or keys[index] != key
        )

    writer, last_key = SegmentWriter(workspace), None
    try:
        for sample, result in producer.iter_images(is_required, part == 0):
            if last_key not in (None, sample.key) and writer.is_full:
                writer.write_segment(name_prefix + uuid.uuid4().hex)
                writer, is_durable = SegmentWriter(workspace), True
            last_key = sample.key
            if isinstance(result, DecodeLog):
                writer.logs.setdefault(sample.key, DecodeLog()).extend(result)
            else:
                writer.add_image(sample, result)
        if not is_durable:
            return writer.write_segment("")
        if last_key is not None:
            writer.write_segment(name_prefix + uuid.uuid4().hex)
        return None
    finally:
        writer.close()


class WriteJob:
    """Runs on rank 0. `previous_version` identifies the dataset whose shards may be kept, if any."""

    def __init__(self, workspace: Workspace, spec: PrepareSpec, previous_version: str = "") -> None:
        self.workspace, self.pool = workspace, RankPool()
        self.is_durable = True  # False for a local dataset of one segment, which is cheaper to repeat than to sync
        self.decoding_id = compute_short_hash(ascii((SEGMENT_VERSION, spec.name, spec.decoding_options)))
        self.job_id = compute_short_hash(ascii((self.decoding_id, spec, previous_version)))
        self.finished_names = workspace.list_spool()  # as of the start of this attempt
        if not spec.fingerprint:  # samples in memory may have changed, and their keys would not show it
            self._remove_files(self.finished_names)
        has_dataset_files = bool(workspace.url) or workspace.dataset_directory.exists()
        self._has_progress = has_dataset_files and any(name.startswith(self.job_id) for name in self.finished_names)
        if self._has_progress:
            self._remove_files({n for n in self.finished_names if not n.startswith((self.decoding_id, self.job_id))})
        else:
            self._discard_progress()
        for directory in (workspace.dataset_directory, workspace.scratch_directory, workspace.root / "spool"):
            directory.mkdir(parents=True, exist_ok=True)

    def _remove_files(self, names: set[str]) -> None:
        if url := self.workspace.url:
            for prefix in get_key_prefixes(names) - get_committed_prefixes(url):
                remove_urls(remote.join_url(url, prefix, key) for key in remote.list_objects(f"{url}/{prefix}"))
        self.workspace.remove_spool_files(names)
        self.finished_names = self.finished_names - names

    def _discard_progress(self) -> None:
        """Keep only the segments that have not been consumed."""
        names, suffixes = self.finished_names, (SEGMENT_INDEX_SUFFIX, IMAGES_SUFFIX)
        segment_files = ({segment + suffix for suffix in suffixes} for segment in self._list_segment_names(names))
        self._remove_files(names.difference(*(files for files in segment_files if files <= names)))
        shutil.rmtree(self.workspace.dataset_directory, ignore_errors=True)

    def _list_segment_names(self, names: set[str]) -> list[str]:
        indexes = (name for name in names if name.startswith(self.decoding_id) and name.endswith(SEGMENT_INDEX_SUFFIX))
        return sorted(name.removesuffix(SEGMENT_INDEX_SUFFIX) for name in indexes)

    def _list_segments(self, names: set[str]) -> list[Segment]:
        return [Segment.from_name(self.workspace, name) for name in self._list_segment_names(names)]

    def decode_images(self, producer: ImageProducer, previous_segments: Sequence[Segment] = ()) -> list[Segment]:
        """Return segments that cover all samples, oldest first. Only those that no existing segment has are decoded.

        Until the job has files that depend on its segments, skipped samples are retried: the error may be transient.
        """
        workspace, key_arrays = self.workspace, [np.empty(0, np.uint64)]
        self.pool = pool = _select_ranks(workspace, producer.input_paths)
        for segment in (existing := [*previous_segments, *self._list_segments(self.finished_names)]):
            for block in iter_index_blocks(segment.index_file):
                keys = np.concatenate([block.records["key"], np.fromiter(block.logs, np.uint64)])
                key_arrays.append(keys if self._has_progress else keys[~np.isin(keys, find_failed_keys(block.logs))])
        if len(existing) > len(previous_segments):
            logger.info(f"Resuming from {len(existing) - len(previous_segments):,} decoded segment(s)")
        is_durable = bool(existing or workspace.url or pool.size > 1)
        name_prefix = f"{self.decoding_id}-{time.time_ns()}-"
        arguments = workspace, producer, name_prefix, np.sort(np.concatenate(key_arrays)), pool.size, is_durable
        only_segment, *_ = pool.map_items(partial(_write_segments, *arguments), range(pool.size))
        self.is_durable = not only_segment
        return [only_segment] if only_segment else [*previous_segments, *self._list_segments(workspace.list_spool())]

    def reset_inconsistent_job(self) -> UsageError:
        """Discard the progress of earlier attempts, and return the error to raise."""
        self.finished_names = self.workspace.list_spool()
        self._discard_progress()
        return UsageError(
            "the files of an interrupted `prepare` were inconsistent, and are removed: repeat the command"
        )

    def record_order(self, order_hash: str) -> str:
        """Check that earlier attempts had the same image order. Return the key prefix of the job's uploads."""
        stem = f"{self.job_id}{ORDER_INFIX}"
        if name := next((name for name in self.finished_names if name.startswith(stem)), None):
            if not name.startswith(stem + order_hash):  # another CPU may round differently in the near-duplicate search
                raise self.reset_inconsistent_job()
            return name.rpartition("-")[2]
        key_prefix = uuid.uuid4().hex[:12]
        if self.is_durable:
            with self.workspace.create_spool_file(f"{stem}{order_hash}-{key_prefix}") as file:
                file.write(key_prefix.encode())
        return key_prefix
