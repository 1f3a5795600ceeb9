"""An external shuffle: each file of the spool is sorted into the final order, and then all are read together.

A sorted file has its last image first. It is therefore read from its end, and truncated as the output grows.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.preparation.writing.job import WriteJob
from fastssl_pipelines.preparation.writing.segments import IMAGES_SUFFIX
from fastssl_pipelines.preparation.writing.spool import Spool
from fastssl_pipelines.preparation.writing.workspace import REQUEST_THREAD_COUNT, Location, Workspace, iter_ranges
from fastssl_pipelines.utils.threads import map_in_threads

RANGE_FIELDS = ["file", "offset", "size"]
RANGE_DTYPE = np.dtype([("file", "<u4"), ("offset", "<i8"), ("size", "<i8")])


class _SortTask(NamedTuple):
    source: Location
    segment_name: str  # empty if `source` is a shard of the previous version, which is not deleted
    sorted_name: str
    ranges: np.ndarray  # RANGE_DTYPE, in the order to write


def _group_by_file(ranges: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each file with its ascending indices in `ranges`."""
    order = ranges["file"].argsort(kind="stable")
    files, starts = np.unique(ranges["file"][order], return_index=True)
    return zip(files.tolist(), np.split(order, starts[1:]), strict=False)  # splitting no indices gives one array


def _sort_file(workspace: Workspace, task: _SortTask) -> None:
    with workspace.fetch_file(task.source) as path, workspace.create_spool_file(task.sorted_name) as file:
        file.writelines(iter_ranges(path, task.ranges["offset"], task.ranges["size"]))
    if task.segment_name:
        workspace.remove_spool_files([task.segment_name + IMAGES_SUFFIX])


def sort_images(job: WriteJob, spool: Spool, indices: np.ndarray) -> tuple[list[Location], np.ndarray]:
    """Return files that contain the images at `indices` [N], and their RANGE_DTYPE [N] in those files."""
    ranges = spool.records[RANGE_FIELDS][indices].astype(RANGE_DTYPE)
    if not job.is_durable:
        return [location for _, location in spool.files], ranges
    workspace, names = job.workspace, job.workspace.list_spool()
    sorted_names = [f"{job.job_id}-sorted-{file}" for file in range(len(spool.files))]
    tasks = []
    for file, rows in _group_by_file(ranges):
        (segment, location), rows = spool.files[file], rows[::-1]
        if sorted_names[file] not in names:
            if segment.name and segment.name + IMAGES_SUFFIX not in names:
                raise job.reset_inconsistent_job()
            tasks.append(_SortTask(location, segment.name, sorted_names[file], ranges[rows]))
        ranges["offset"][rows] = ranges["size"][rows].cumsum() - ranges["size"][rows]
    unused_names = {name for name in names if name.endswith(IMAGES_SUFFIX)}
    workspace.remove_spool_files(unused_names - {task.segment_name + IMAGES_SUFFIX for task in tasks})
    job.pool.map_items(partial(_sort_file, workspace), tasks)
    return list(map(workspace.get_spool_location, sorted_names)), ranges


def iter_images(files: list[Location], ranges: np.ndarray) -> Iterator[bytes]:
    """Yield the images at `ranges`, which are consecutive in the result of `sort_images`."""

    def read_file(group: tuple[int, np.ndarray]) -> list[tuple[int, bytes]]:
        file, rows = group
        images = iter_ranges(files[file], ranges["offset"][rows], ranges["size"][rows])
        return list(zip(rows.tolist(), images, strict=True))

    if len(files) == 1:
        return iter_ranges(files[0], ranges["offset"], ranges["size"])
    thread_count = REQUEST_THREAD_COUNT if isinstance(files[0], str) else 1
    groups = map_in_threads(read_file, _group_by_file(ranges), thread_count, thread_count)
    return (image for _, image in sorted(pair for group in groups for pair in group))


def release_images(files: list[Location], ranges: np.ndarray) -> None:
    """Free the disk space of the images at `ranges`, and of all images before them. Objects cannot be truncated."""
    for file, rows in _group_by_file(ranges):
        if isinstance(path := files[file], Path) and path.stat().st_size > (size := int(ranges["offset"][rows[-1]])):
            os.truncate(path, size)
