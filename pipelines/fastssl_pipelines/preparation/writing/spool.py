"""The images of several segments, indexed in source order, whichever rank or attempt decoded them."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastssl_pipelines.grouping.signatures import SIGNATURE_SIZE
from fastssl_pipelines.preparation.writing.segments import (
    SEGMENT_RECORD,
    Segment,
    SelectedBands,
    find_failed_keys,
    iter_index_blocks,
)
from fastssl_pipelines.sources.parallel_decode import DecodeLog
from fastssl_pipelines.utils.errors import UsageError

NAME_CHUNK_SIZE = 2**14


def _find_rows(records: np.ndarray, sample_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `records` that belong to `sample_keys`, in that order, and the index of each row's sample."""
    order = np.lexsort((records["part"], records["key"]))
    keys, parts = records["key"][order], records["part"][order]
    is_last = np.ones(len(order), bool)  # for a sample that was decoded twice, the later rows apply
    is_last[:-1] = (keys[1:] != keys[:-1]) | (parts[1:] != parts[:-1])
    order, keys = order[is_last], keys[is_last]
    starts = keys.searchsorted(sample_keys)
    counts = keys.searchsorted(sample_keys, "right") - starts
    sample_indices = np.arange(len(sample_keys)).repeat(counts)
    return order[(starts - counts.cumsum() + counts)[sample_indices] + np.arange(len(sample_indices))], sample_indices


def _compute_offsets(sizes: np.ndarray) -> np.ndarray:
    return sizes.cumsum(dtype=np.int64) - sizes


class Spool:
    """Indexes the images of the samples `sample_keys` [S]. The pixels stay in the segments.

    Attributes:
        records: SEGMENT_RECORD [N], in which `file` indexes `files`.
        sample_indices: The index [N] in `sample_keys` of each image's sample.
        files: The segment and the location of each file of images.
        filtered_keys: The sample key of each image that `filter_images` removed.
        logs: What the decoder reported, by sample key, in source order.
    """

    def __init__(self, segments: Sequence[Segment], sample_keys: np.ndarray) -> None:
        self.segments, self.sample_keys = segments, sample_keys
        self.files = [(segment, location) for segment in segments for location in segment.files]
        self.selected_bands: SelectedBands = {}
        self._names, self._moments = bytearray(), bytearray()
        buffer, logs, first_file = bytearray(), dict[int, DecodeLog](), 0
        failed_keys = np.empty(0, np.uint64)
        for segment in segments:
            for block in iter_index_blocks(segment.index_file):
                records = block.records.copy()
                records["file"] += first_file
                buffer += records.tobytes()
                self._names += block.names
                self._moments += block.moments
                self.selected_bands |= block.selected_bands
                for retried_key in failed_keys[np.isin(failed_keys, records["key"])].tolist():
                    logs.pop(retried_key, None)
                logs |= block.logs
                failed_keys = np.union1d(failed_keys, find_failed_keys(block.logs))
            first_file += len(segment.files)
        records = np.frombuffer(buffer, SEGMENT_RECORD)
        self._rows, self.sample_indices = _find_rows(records, sample_keys)
        self._name_offsets = _compute_offsets(records["name_size"])
        self._moment_offsets = 2 * _compute_offsets(records["channels"])
        self.records, self.filtered_keys = records[self._rows], np.empty(0, np.uint64)
        has_log = np.isin(sample_keys, np.fromiter(logs, np.uint64))
        self.logs = {key: logs[key] for key in sample_keys[has_log].tolist()}
        has_image = np.bincount(self.sample_indices, minlength=len(sample_keys)) > 0
        if missing_count := np.count_nonzero(~has_image & ~has_log):
            raise UsageError(
                f"{missing_count:,} decoded sample(s) are missing from the spool, which another process may have "
                "modified: repeat the command"
            )

    def filter_images(self, keep_mask: np.ndarray) -> None:
        self.filtered_keys = self.records["key"][~keep_mask]
        self.records, self._rows = self.records[keep_mask], self._rows[keep_mask]
        self.sample_indices = self.sample_indices[keep_mask]

    def get_moments(self, indices: np.ndarray) -> np.ndarray:
        """Return float64 [N, 2, C]. All images must have C channels."""
        channel_count = int(self.records["channels"][0])
        windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(self._moments), 2 * channel_count)
        return windows[self._moment_offsets[self._rows[indices]]].reshape(-1, 2, channel_count)

    def iter_json_names(self, indices: np.ndarray) -> Iterator[bytearray]:
        for start in range(0, len(indices), NAME_CHUNK_SIZE):
            chunk = indices[start : start + NAME_CHUNK_SIZE]
            offsets, sizes = self._name_offsets[self._rows[chunk]].tolist(), self.records["name_size"][chunk].tolist()
            yield from (self._names[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True))

    def get_names(self, indices: np.ndarray) -> list[str]:
        return list(map(json.loads, self.iter_json_names(indices)))

    def load_signatures(self, directory: Path) -> np.ndarray:
        """Return uint8 [N, SIGNATURE_SIZE], memory-mapped from an unnamed file in `directory`."""
        with tempfile.TemporaryFile(dir=directory) as file:
            signatures = np.asarray(np.memmap(file, np.uint8, "w+", shape=(len(self.records), SIGNATURE_SIZE)))
        order, start = self._rows.argsort(kind="stable"), 0
        rows = self._rows[order]
        for block in (block for segment in self.segments for block in iter_index_blocks(segment.index_file, True)):
            selected = slice(*rows.searchsorted([start, start + len(block.records)]))
            values = np.frombuffer(block.signatures, np.uint8).reshape(-1, SIGNATURE_SIZE)
            signatures[order[selected]] = values[rows[selected] - start]
            start += len(block.records)
        return signatures
