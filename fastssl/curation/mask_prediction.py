"""Predicts the mask of each image of a source at its original size: as a whole, or by overlapping windows."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from fastssl.curation.mask_directory import MaskDirectory
from fastssl.inference.image_source import MAX_DECODED_SIZE, ImageSource
from fastssl.inference.predictors.predictor import Predictor
from fastssl.inference.predictors.sliding_windows import iter_blended_strips
from fastssl_pipelines.decoding.conversion import MAX_EDGE_LENGTH, convert_image
from fastssl_pipelines.decoding.decoder_warnings import redirect_warnings, set_warning_buffer
from fastssl_pipelines.decoding.images import VideoFile, open_images
from fastssl_pipelines.decoding.intensity import IntensityScaler
from fastssl_pipelines.decoding.tiling import WindowedImage, cache_row_ranges
from fastssl_pipelines.sources.parallel_decode import (
    iter_frame_pages,
    log_decoder_warnings,
    skip_unreadable_images,
    to_skip_reason,
)
from fastssl_pipelines.sources.samples import SourceSample
from fastssl_pipelines.utils.terminal import track_progress

MAX_PREVIEW_SIZE = 4096  # the longer edge of a scene's overlay


class Segmentation(NamedTuple):
    mask: np.ndarray  # [H, W], of `MaskDirectory.values`
    preview: np.ndarray  # uint8 [h, w, C]
    preview_classes: np.ndarray  # [h, w]
    pixel_counts: np.ndarray  # [K]


class UnreadableImageError(Exception):
    """A decoder's error, which skips the image. An error of the model or of the disk stops the command instead."""


def _compute_resized_argmax(probabilities: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize [K, h, w] one class at a time, so that memory does not grow with K."""
    maxima, classes = np.zeros((height, width), np.float32), np.zeros((height, width), np.uint8)
    for index, plane in enumerate(probabilities):
        resized = cv2.resize(plane, (width, height))
        classes[resized > maxima] = index
        np.maximum(maxima, resized, out=maxima)
    return classes


class _Segmenter:
    def __init__(self, predictor: Predictor, image_source: ImageSource, directory: MaskDirectory) -> None:
        self.predictor, self.image_source, self.directory = predictor, image_source, directory
        self.options = image_source.read_options
        self.scaler = IntensityScaler(image_source.input_spec.intensity_range)
        self.class_count = len(predictor.task.class_names)

    def _read_pixels(self, page: WindowedImage, max_size: int, *window: slice) -> np.ndarray:
        try:
            raw = page.read_window(*window) if window else page.read_all()
            pixels = self.image_source.convert_image(convert_image(raw, max_size, self.options.bands), self.scaler)
        except MemoryError:
            raise
        except Exception as error:  # each decoder has its own error types
            raise UnreadableImageError(error) from error
        if isinstance(pixels, Exception):
            raise UnreadableImageError(pixels)
        return pixels

    def _segment_whole(self, page: WindowedImage) -> Segmentation:
        pixels = self._read_pixels(page, MAX_DECODED_SIZE)
        probabilities = next(self.predictor.iter_outputs([pixels])).probabilities
        classes = _compute_resized_argmax(probabilities, page.height, page.width)
        preview_classes = cv2.resize(classes, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        pixel_counts = np.bincount(classes.ravel(), minlength=self.class_count)
        return Segmentation(self.directory.values[classes], pixels, preview_classes, pixel_counts)

    def _segment_scene(self, page: WindowedImage, tile_size: int) -> Segmentation:
        page, shape = cache_row_ranges(page), (page.height, page.width)
        step = math.ceil(max(shape) / MAX_PREVIEW_SIZE)  # the preview has every pixel at a multiple of `step`
        preview_shape = [math.ceil(length / step) for length in shape]
        preview = np.zeros((*preview_shape, len(self.predictor.metadata.mean[:3])), np.uint8)
        preview_classes, pixel_counts = np.zeros(preview_shape, np.uint8), np.zeros(self.class_count, np.int64)
        with tempfile.TemporaryFile() as file:  # the mapping outlives the file

            def read_window(rows: slice, columns: slice) -> np.ndarray:
                pixels = self._read_pixels(page, MAX_EDGE_LENGTH, rows, columns)
                target = tuple(slice(-(-span.start // step), -(-span.stop // step)) for span in (rows, columns))
                preview[target] = pixels[-rows.start % step :: step, -columns.start % step :: step, :3]
                return pixels

            for rows, probabilities in iter_blended_strips(self.predictor, read_window, shape, tile_size):
                classes = probabilities.argmax(0)
                file.write(self.directory.values[classes].tobytes())
                preview_rows = slice(-(-rows.start // step), -(-rows.stop // step))
                preview_classes[preview_rows] = classes[-rows.start % step :: step, ::step]
                pixel_counts += np.bincount(classes.ravel(), minlength=self.class_count)
            file.flush()
            mask = np.memmap(file, self.directory.values.dtype, "r", shape=shape)
        return Segmentation(mask, preview, preview_classes, pixel_counts)

    def _iter_pages(self, sample: SourceSample) -> Iterator[tuple[SourceSample, WindowedImage | Exception]]:
        if isinstance(sample.payload, Exception):
            yield sample, sample.payload
            return
        try:
            if isinstance(sample.payload, VideoFile):
                for name, page in iter_frame_pages(sample.name, sample.payload, self.options):
                    yield sample._replace(name=name), page
                return
            with open_images(sample.payload, self.options.axes) as (pages, is_multi_page):
                for index, page in enumerate(pages):
                    yield sample._replace(name=f"{sample.name}#{index}") if is_multi_page else sample, page
        except Exception as error:
            yield sample, to_skip_reason(error, sample)

    def _segment_page(self, page: WindowedImage) -> Segmentation | Exception:
        try:
            return self._segment_scene(page, self.options.tile) if self.options.tile else self._segment_whole(page)
        except UnreadableImageError as error:
            return error.with_traceback(None)

    def iter_results(self) -> Iterator[tuple[SourceSample, Segmentation | Exception]]:
        samples, image_count = self.image_source.list_samples(None)
        names_by_warning = defaultdict(list)
        for sample in track_progress(samples, "Segmenting", image_count):
            set_warning_buffer(warnings := list[str]())
            try:
                with redirect_warnings():
                    for part, page in self._iter_pages(sample):
                        yield part, page if isinstance(page, Exception) else self._segment_page(page)
            finally:
                set_warning_buffer(None)
            for message in dict.fromkeys(warnings):
                names_by_warning[message].append(sample.name)
        log_decoder_warnings(names_by_warning)


def write_masks(predictor: Predictor, image_source: ImageSource, directory: MaskDirectory) -> tuple[int, np.ndarray]:
    """Return the number of images, and the number of pixels of each class."""
    segmenter = _Segmenter(predictor, image_source, directory)
    image_count, pixel_counts = 0, np.zeros(segmenter.class_count, np.int64)
    for sample, result in skip_unreadable_images(segmenter.iter_results(), image_source.skipped):
        directory.write_image(sample.name, result.mask, result.preview, result.preview_classes)
        image_count += 1
        pixel_counts += result.pixel_counts
    image_source.log_notes(segmenter.scaler)
    return image_count, pixel_counts
