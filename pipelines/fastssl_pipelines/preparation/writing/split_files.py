"""Writes the images and the index files of each split, in parts: a shard, or a range of a .beton file."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from itertools import batched, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.preparation.split_assignment import SplitAssignment
from fastssl_pipelines.preparation.writing import shuffle
from fastssl_pipelines.preparation.writing.increments import KeptShards, PreviousVersion
from fastssl_pipelines.preparation.writing.job import WriteJob
from fastssl_pipelines.preparation.writing.spool import Spool
from fastssl_pipelines.preparation.writing.workspace import (
    Location,
    Workspace,
    is_existing_file,
    iter_ranges,
    read_location,
)
from fastssl_pipelines.storage import beton, shards
from fastssl_pipelines.storage.dataset import SplitInfo, StorageFormat, get_group_file_name
from fastssl_pipelines.storage.shard_index import compute_file_checksum, describe_shards, get_shard_name
from fastssl_pipelines.storage.split_reader import GROUP_ID_DTYPE, RECORD_DTYPE, compute_index_checksum
from fastssl_pipelines.utils.atomic import sync_to_disk
from fastssl_pipelines.utils.rank_pool import RankPool
from fastssl_pipelines.utils.remote import join_url
from fastssl_pipelines.utils.terminal import track_progress

RELEASE_COUNT = 32  # the spool is truncated this many times, so the peak disk usage is about 1 + 1 / 32 of the output


class StoredSplits(NamedTuple):
    infos: dict[str, SplitInfo]
    identity: str
    tables: list[np.ndarray]  # RECORD_DTYPE, for each split
    key_prefix: str  # of new objects
    objects: dict[str, tuple[str, int]]  # the key and the size of each file that is in object storage already


class _Part(NamedTuple):
    split: str
    number: int  # of the shard
    start: int  # the position of its first image in the split
    records: np.ndarray  # a view of the split's table
    ranges: np.ndarray  # of its images in the sorted files


class _WrittenPart(NamedTuple):
    offsets: np.ndarray
    checksum: int = 0
    shard_size: int = 0
    dali_index_size: int = 0

    def to_bytes(self) -> bytes:
        return np.concatenate([self[1:], self.offsets]).astype("<i8").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "_WrittenPart":
        values = np.frombuffer(data, "<i8")
        return cls(values[3:], *values[:3].tolist())


def _get_shard_file_names(shard_name: str) -> tuple[str, str]:
    return shard_name, shard_name.removesuffix(".tar") + ".idx"


class _PartWriter(NamedTuple):
    """Other ranks receive it pickled."""

    workspace: Workspace
    format: StorageFormat
    channel_count: int
    files: list[Location]
    key_prefix: str
    job_id: str  # empty if the job is not durable

    def get_marker_name(self, part: _Part) -> str:
        """Return the spool file whose existence shows that `part` is finished."""
        return f"{self.job_id}-finished-{part.split}-{part.number}"

    def get_location(self, name: str) -> Location:
        url = self.workspace.url
        return join_url(url, self.key_prefix, name) if url else self.workspace.dataset_directory / name

    def get_part_location(self, part: _Part) -> Location:
        is_beton = self.format == "beton"
        return self.get_location(f"{part.split}.beton" if is_beton else get_shard_name(part.split, part.number))

    def _write_shard(self, part: _Part, images: Iterator[bytes]) -> _WrittenPart:
        paths = self.workspace.make_scratch_path(), self.workspace.make_scratch_path()
        offsets = shards.write_shard(*paths, part.start, part.records, images, self.channel_count)
        with paths[0].open("rb") as file:
            written = _WrittenPart(offsets, compute_file_checksum(file), *(path.stat().st_size for path in paths))
        for path, name in zip(paths, _get_shard_file_names(get_shard_name(part.split, part.number)), strict=True):
            self.workspace.move_file(path, self.get_location(name))
        return written

    def write_part(self, part: _Part) -> _WrittenPart:
        images = shuffle.iter_images(self.files, part.ranges)
        if self.format == "wds":
            written = self._write_shard(part, images)
        else:
            written, path = _WrittenPart(part.records["offset"]), Path(self.get_part_location(part))
            beton.write_beton_images(path, written.offsets, images)
            if self.job_id:
                sync_to_disk(path)
        if self.job_id:
            with self.workspace.create_spool_file(self.get_marker_name(part)) as file:
                file.write(written.to_bytes())
        return written


def _read_finished_parts(job: WriteJob, writer: _PartWriter, parts: list[_Part]) -> dict[str, _WrittenPart]:
    """Return the results of earlier attempts by marker name. Call this before a missing .beton file is recreated."""
    results = {}
    for part in parts:
        if (name := writer.get_marker_name(part)) in job.finished_names:
            results[name] = _WrittenPart.from_bytes(read_location(job.workspace.get_spool_location(name)))
            if not is_existing_file(writer.get_part_location(part)):
                raise job.reset_inconsistent_job()
    return results


def _write_parts(
    job: WriteJob, writer: _PartWriter, parts: list[_Part], finished_parts: dict[str, _WrittenPart]
) -> list[_WrittenPart]:
    pool = job.pool if writer.format == "wds" else RankPool()  # network file systems lose concurrent writes to a page
    results = dict(finished_parts)
    rounds = list(batched(parts, pool.size * max(1, len(parts) // (RELEASE_COUNT * pool.size))))
    for round_parts in track_progress(rounds, "Writing", len(rounds)):
        pending = [part for part in round_parts if writer.get_marker_name(part) not in results]
        results.update(
            zip(map(writer.get_marker_name, pending), pool.map_items(writer.write_part, pending), strict=True)
        )
        if job.is_durable:
            shuffle.release_images(writer.files, np.concatenate([part.ranges for part in round_parts]))
    return [results[writer.get_marker_name(part)] for part in parts]


def _make_table(spool: Spool, indices: np.ndarray, labels: np.ndarray, kept: KeptShards) -> np.ndarray:
    table = np.zeros(len(indices), RECORD_DTYPE)
    for column in ("size", "height", "width", "jpeg"):
        table[column] = spool.records[column][indices]
    table["label"] = labels[indices]
    table[: len(kept.records)] = kept.records
    return table


def _link_file(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(source, target)


def _reuse_shards(
    workspace: Workspace, previous: PreviousVersion, kept_shards: dict[str, KeptShards]
) -> dict[str, tuple[str, int]]:
    """Link the kept shards into a local dataset under their new numbers, or return their `StoredSplits.objects`."""
    manifest, objects = previous.manifest, {}
    for split, kept in kept_shards.items():
        for index, previous_shard in enumerate(kept.names):
            for old, new in zip(
                *map(_get_shard_file_names, (previous_shard, get_shard_name(split, index))), strict=True
            ):
                if workspace.url:
                    objects[new] = manifest.objects.get(old, old), manifest.files[old]
                else:
                    _link_file(previous.dataset.files.get_path(old), workspace.dataset_directory / new)
    return objects


def _write_names(path: Path, names: Iterator[bytearray]) -> None:
    with path.open("wb") as file:
        file.writelines((b"," if position else b"[") + name for position, name in enumerate(names))
        file.write(b"]")


def _is_unchanged(previous: PreviousVersion, kept: dict[str, KeptShards], groups: dict[str, np.ndarray | None]) -> bool:
    """Given that no image was added, whether none was removed, and all have the same group."""
    return all(
        split in kept
        and len(kept[split].records) == info.images
        and np.array_equal(previous.dataset.open_split(split).fields.get("group"), groups[split])  # type: ignore[arg-type]
        for split, info in previous.manifest.splits.items()
    )


def _write_new_images(
    job: WriteJob,
    format: StorageFormat,
    spool: Spool,
    splits: dict[str, np.ndarray],
    tables: dict[str, np.ndarray],
    kept: dict[str, KeptShards],
) -> tuple[_PartWriter, list[tuple[_Part, _WrittenPart]]]:
    """Write the images that follow the `kept` ones, and fill in their files and offsets in `tables`."""
    workspace, channel_count = job.workspace, int(spool.records["channels"][0])
    bounds = {}  # of the new parts in each table
    for split, table in tables.items():
        start = len(kept[split].records)
        bounds[split] = (start + shards.find_shard_bounds(table["size"][start:])).tolist()
    new_indices = np.concatenate([indices[bounds[split][0] :] for split, indices in splits.items()])
    order = hashlib.sha256(ascii((bounds, [segment.name for segment in spool.segments])).encode())
    for array in (new_indices, *tables.values()):
        order.update(array.tobytes())
    key_prefix = job.record_order(order.hexdigest()[:16])
    files, ranges = shuffle.sort_images(job, spool, new_indices)
    writer = _PartWriter(workspace, format, channel_count, files, key_prefix, job.job_id * job.is_durable)
    parts = []
    for split, table in tables.items():
        for index, (start, stop) in enumerate(pairwise(bounds[split]), len(kept[split].names)):
            table["file"][start:stop] = index if format == "wds" else 0
            parts.append(_Part(split, index, start, table[start:stop], ranges[: stop - start]))
            ranges = ranges[stop - start :]
    finished_parts = _read_finished_parts(job, writer, parts)
    if format == "beton":
        for split, table in tables.items():
            path = workspace.dataset_directory / f"{split}.beton"
            table["offset"] = beton.write_beton_index(path, table, channel_count)
    results = list(zip(parts, _write_parts(job, writer, parts, finished_parts), strict=True))
    for part, written in results:
        part.records["offset"] = written.offsets
    return writer, results


def _list_new_objects(key_prefix: str, results: list[tuple[_Part, _WrittenPart]]) -> dict[str, tuple[str, int]]:
    return {
        name: (f"{key_prefix}/{name}", size)
        for part, written in results
        for name, size in zip(_get_shard_file_names(get_shard_name(part.split, part.number)), written[2:], strict=True)
    }


def _write_table(
    directory: Path, format: StorageFormat, split: str, table: np.ndarray, checksums: list[int]
) -> SplitInfo:
    """A .beton file contains its own table. `checksums` are those of the shards."""
    shard_index = None
    if format == "wds":
        np.save(directory / f"{split}.table.npy", table)
        shard_index = describe_shards(directory, split, table, checksums)
    return SplitInfo(images=len(table), index_checksum=compute_index_checksum(table), shard_index=shard_index)


def write_splits(
    job: WriteJob,
    format: StorageFormat,
    spool: Spool,
    assignment: SplitAssignment,
    previous: PreviousVersion | None = None,
    kept_shards: dict[str, KeptShards] | None = None,
) -> StoredSplits:
    """Each split of `assignment` must start with the images of its `kept_shards`, which are in `previous`."""
    workspace, splits, kept_shards = job.workspace, assignment.splits, kept_shards or {}
    kept = {split: kept_shards.get(split, KeptShards([], np.empty(0, RECORD_DTYPE))) for split in splits}
    tables = {split: _make_table(spool, splits[split], assignment.labels, kept[split]) for split in splits}
    hashed_tables = {split: table.tobytes() for split, table in tables.items()}  # without the new images' locations
    writer, results = _write_new_images(job, format, spool, splits, tables, kept)
    objects = _reuse_shards(workspace, previous, kept_shards) if previous else {}
    objects |= _list_new_objects(writer.key_prefix, results) if workspace.url else {}

    digest = hashlib.sha256(previous.manifest.identity.encode() if previous and kept_shards else b"")
    previous_checksums, directory = previous.manifest.shard_checksums if previous else {}, workspace.dataset_directory
    infos, groups = {}, dict[str, np.ndarray | None].fromkeys(splits)
    for split, table in tables.items():
        digest.update("".join(kept[split].names).encode() + hashed_tables.pop(split))
        checksums = [previous_checksums[name] for name in kept[split].names]
        for part, written in (pair for pair in results if pair[0].split == split):
            checksums.append(written.checksum)
            # The hash of the images cannot be divided among ranks, so rank 0 reads the new ones back.
            for data in iter_ranges(writer.get_part_location(part), written.offsets, part.records["size"]):
                digest.update(data)
        _write_names(directory / f"{split}.names.json", spool.iter_json_names(splits[split]))
        if assignment.group_ids is not None:
            groups[split] = group_ids = assignment.group_ids[splits[split]].astype(GROUP_ID_DTYPE)
            group_ids.tofile(directory / get_group_file_name(split))
            digest.update(group_ids.data)  # they determine the --validation split
        infos[split] = _write_table(directory, format, split, table, checksums)
    is_unchanged = previous and not results and _is_unchanged(previous, kept_shards, groups)
    identity = previous.manifest.identity if previous and is_unchanged else digest.hexdigest()
    return StoredSplits(infos, identity, list(tables.values()), writer.key_prefix, objects)
