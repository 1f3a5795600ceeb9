"""Fits one intensity range to the high-bit-depth images of a spool, and rewrites their segments with 8 bits."""

import io
import json
from functools import partial
from itertools import batched

import numpy as np

from fastssl_pipelines.decoding.intensity import IntensityRange, IntensityScaler, PixelReservoir
from fastssl_pipelines.grouping.signatures import SIGNATURE_SIZE, compute_signature
from fastssl_pipelines.preparation.writing.encoding import (
    MOMENT_BYTES,
    EncodedImage,
    ImageMetadata,
    decode_unscaled_image,
    encode_image,
    iter_arrays,
)
from fastssl_pipelines.preparation.writing.job import WriteJob
from fastssl_pipelines.preparation.writing.segments import IMAGES_SUFFIX, Segment, SegmentWriter, iter_index_blocks
from fastssl_pipelines.preparation.writing.spool import Spool
from fastssl_pipelines.preparation.writing.workspace import (
    REQUEST_THREAD_COUNT,
    SEGMENT_INDEX_SUFFIX,
    Workspace,
    iter_ranges,
    read_location,
)
from fastssl_pipelines.storage.dataset import Encoding
from fastssl_pipelines.utils.threads import get_core_count, map_in_threads

SCALING_CHUNK_BYTES = 2**22  # of high-bit-depth images, per thread


def estimate_intensity_range(job: WriteJob, spool: Spool, is_color: bool) -> IntensityRange:
    """The result is saved in the spool, since scaling deletes the pixel samples."""
    if (name := f"{job.job_id}-range") in job.finished_names:
        bounds = json.loads(read_location(job.workspace.get_spool_location(name)))
        return IntensityRange(*(tuple(bound) if isinstance(bound, list) else bound for bound in bounds))

    def read_sample(index: int) -> bytes:
        record = spool.records[index : index + 1]
        (data,) = iter_ranges(spool.files[record["file"][0]][1], record["offset"], record["sample_size"])
        return data

    reservoir, indices = PixelReservoir(), np.flatnonzero(spool.records["sample_size"]).tolist()
    thread_count = REQUEST_THREAD_COUNT
    samples = map_in_threads(read_sample, indices, thread_count, thread_count) if job.workspace.url else None
    for data in samples or map(read_sample, indices):
        reservoir.add_sample(next(iter_arrays(data)))
    intensity_range = IntensityRange.from_sample(reservoir.get_sample(), is_color)
    if job.is_durable:
        with job.workspace.create_spool_file(name) as file:
            file.write(json.dumps(intensity_range).encode())
    return intensity_range


def _scale_image(image: EncodedImage, intensity_range: IntensityRange, encoding: Encoding) -> EncodedImage:
    decoded = decode_unscaled_image(image.data, image.metadata.shorter_edge, image.metadata.color)
    scaler = IntensityScaler(intensity_range)
    scaled = decoded._replace(pixels=scaler(decoded), opacity=None, sample=None, selected_bands=image.selected_bands)
    encoded = encode_image(scaled, encoding, with_signature=False)
    return encoded._replace(
        metadata=encoded.metadata._replace(high_bit_depth=True, scaled_individually=bool(scaler.fallback_count)),
        signature=compute_signature(scaled.pixels).tobytes() if image.signature else b"",
    )


def _scale_segment(
    workspace: Workspace,
    intensity_range: IntensityRange,
    encoding: Encoding,
    channel_count: int,
    task: tuple[Segment, str],
) -> Segment:
    """Write the task's segment under its new name, and delete the unscaled images."""
    segment, scaled_name = task
    (block,) = iter_index_blocks(segment.index_file, with_signatures=True)
    records, names, moments = block.records, io.BytesIO(block.names), io.BytesIO(block.moments)
    signatures = io.BytesIO(block.signatures)

    def make_image(fields: tuple, data: bytes) -> EncodedImage:
        metadata = ImageMetadata(*fields)
        bands, moment_size = block.selected_bands[metadata.channels], MOMENT_BYTES * metadata.channels
        return EncodedImage(data, metadata, moments.read(moment_size), bands, signatures.read(SIGNATURE_SIZE))

    def scale_images(images: tuple[EncodedImage, ...]) -> list[EncodedImage]:
        return [
            _scale_image(image, intensity_range, encoding)
            if image.metadata.sample_size and image.metadata.channels == channel_count
            else image
            for image in images
        ]

    writer, worker_count = SegmentWriter(workspace), get_core_count()
    writer.logs = block.logs
    try:
        with workspace.fetch_file(segment.files[0]) as path:
            payloads = iter_ranges(path, records["offset"], records["size"])
            images = map(make_image, records[list(ImageMetadata._fields)].tolist(), payloads)
            chunks = batched(images, max(1, SCALING_CHUNK_BYTES // int(records["size"].max())))
            results = (
                image for chunk in map_in_threads(scale_images, chunks, worker_count, worker_count) for image in chunk
            )
            for record, image in zip(records, results, strict=True):
                name = names.read(record["name_size"])
                writer.add_record(record.item()[:4], name, record["base_name_checksum"], image)
        scaled = writer.write_segment(scaled_name)
    finally:
        writer.close()
    if segment.name:
        workspace.remove_spool_files([segment.name + IMAGES_SUFFIX])
    return scaled


def scale_images(job: WriteJob, spool: Spool, intensity_range: IntensityRange, encoding: Encoding) -> Spool:
    """Return a spool of the same samples, in which the images of `spool`, which have one channel count, are scaled."""
    records, workspace = spool.records, job.workspace
    unscaled = [spool.files[file][0] for file in np.unique(records["file"][records["sample_size"] > 0])]
    names = {segment: segment.name and f"{job.job_id}-scaled-{segment.name}" for segment in unscaled}
    tasks = [task for task in names.items() if task[1] + SEGMENT_INDEX_SUFFIX not in job.finished_names]
    scale = partial(_scale_segment, workspace, intensity_range, encoding, int(records["channels"][0]))
    scaled = {segment: Segment.from_name(workspace, name) for segment, name in names.items()}
    scaled.update(zip((segment for segment, _ in tasks), job.pool.map_items(scale, tasks), strict=True))
    return Spool([scaled.get(segment, segment) for segment in spool.segments], spool.sample_keys)
