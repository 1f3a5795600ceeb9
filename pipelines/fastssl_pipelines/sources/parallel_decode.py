"""Decodes samples on all cores, splits videos, multi-page files and large images, and records what is skipped."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastssl_pipelines.decoding.conversion import MAX_EDGE_LENGTH, DecodedImage, RawImage, convert_image
from fastssl_pipelines.decoding.decoder_warnings import capture_warning, redirect_warnings, set_warning_buffer
from fastssl_pipelines.decoding.images import VideoFile, decode_image, open_images
from fastssl_pipelines.decoding.tiling import WindowedImage, is_empty_tile, iter_tiles
from fastssl_pipelines.grouping.frame_filter import filter_frames
from fastssl_pipelines.sources.read_options import DEFAULT_FRAME_INTERVAL, DEFAULT_READ_OPTIONS, ReadOptions
from fastssl_pipelines.sources.samples import FILE_KEY_PREFIX, SourceSample, check_sample_text
from fastssl_pipelines.utils.errors import UsageError, format_truncated_list
from fastssl_pipelines.utils.terminal import logger, track_progress
from fastssl_pipelines.utils.threads import get_core_count, map_in_threads

MAX_LOGGED_MESSAGES = 10
CHUNK_SIZE = 8  # samples per thread-pool task
PREFETCH_PIXEL_COUNT = 2**24  # a thread-pool task decodes about this much of a video, and the consumer the rest
Part = tuple[SourceSample, RawImage | Exception]  # a page or a tile
EMPTY_TILES = "empty tiles"
BLANK_SLICES = "blank slices"
OMITTED_FRAMES = "near-duplicate or blank video frames"


def to_skip_reason(error: Exception, sample: SourceSample) -> Exception:
    """Return `error` without its traceback, or raise it if it is fatal."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, UsageError):
        raise UsageError(f"{sample.name}: {error}") from error
    return error.with_traceback(None)


def _make_frame_name(video_name: str, seconds: float) -> str:
    """The suffix is a W3C media fragment, so a browser opens the video at that frame."""
    return f"{video_name}#t={seconds:.3f}"


def iter_frame_pages(name: str, video: VideoFile, options: ReadOptions) -> Iterator[tuple[str, WindowedImage]]:
    """Yield the name and the full-resolution image of every sampled frame, including near-duplicates."""
    from fastssl_pipelines.decoding.formats.video import iter_frames  # PyAV is slow to import

    interval, warnings = options.frame_interval or DEFAULT_FRAME_INTERVAL, list[str]()
    for frame in iter_frames(video.source, interval, MAX_EDGE_LENGTH, warnings):
        yield _make_frame_name(name, frame.seconds), WindowedImage.from_raw(RawImage.from_array(frame.pixels))
    for message in warnings:
        capture_warning(message)


def _add_file_key(sample: SourceSample) -> SourceSample:
    return sample._replace(groups=(*sample.groups, FILE_KEY_PREFIX + sample.name))


def _iter_chunks(samples: Iterable[SourceSample]) -> Iterator[tuple[SourceSample, ...]]:
    for is_video, run in itertools.groupby(samples, lambda sample: isinstance(sample.payload, VideoFile)):
        yield from itertools.batched(run, 1 if is_video else CHUNK_SIZE)


@dataclass
class DecodeLog:
    """What there is to report about some samples. The fields survive a round trip through JSON."""

    names_by_warning: dict[str, list[str]] = field(default_factory=dict)
    multi_page_names: list[str] = field(default_factory=list)
    omitted_counts: dict[str, int] = field(default_factory=dict)  # by reason
    skipped: list[tuple[str, str]] = field(default_factory=list)  # the name and the reason

    def __bool__(self) -> bool:
        return bool(self.names_by_warning or self.multi_page_names or self.omitted_counts or self.skipped)

    def count_omitted(self, counts: Mapping[str, int]) -> None:
        self.omitted_counts = dict(Counter(self.omitted_counts) + Counter(counts))

    def extend(self, other: "DecodeLog") -> None:
        for message, names in other.names_by_warning.items():
            self.names_by_warning.setdefault(message, []).extend(names)
        self.multi_page_names += other.multi_page_names
        self.count_omitted(other.omitted_counts)
        self.skipped += other.skipped

    def report(self, image_count: int) -> list[str]:
        """Log the warnings, and return the summary lines. Raise UsageError if `image_count` is too low."""
        log_decoder_warnings(self.names_by_warning)
        if not image_count and not self.skipped:
            if count := self.omitted_counts.get(EMPTY_TILES):
                raise UsageError(f"all {count:,} tiles are empty: check the images, or remove --tile")
            if count := self.omitted_counts.get(BLANK_SLICES):
                raise UsageError(f"all {count:,} slices are blank: check the volumes")
        _report_skipped_images(self.skipped, image_count)
        notes = [f"Left out {count:,} ({reason})" for reason, count in self.omitted_counts.items()]
        if names_text := format_truncated_list(self.multi_page_names, 2):
            notes.append(f"Each page or frame of {names_text} is an image: if they are bands, pass --axes CHW")
        return notes


def _format_skip_reason(error: Exception) -> str:
    return " ".join(str(error).split())


@dataclass
class _VideoResults[Result]:
    results: Iterator[tuple[SourceSample, Result | Exception | None]]  # None stands for an empty tile
    omitted_counts: Counter[str]  # complete once `results` is exhausted


@dataclass
class _SampleDecoder[Result]:
    max_size: int
    min_decode_size: int
    convert: Callable[[DecodedImage], Result | Exception]
    options: ReadOptions
    log: DecodeLog = field(default_factory=DecodeLog)  # of the current sample
    parent_ids: Iterator[int] = field(default_factory=itertools.count)

    def _start_video(self, sample: SourceSample, video: VideoFile, warnings: list[str]) -> _VideoResults[Result]:
        """Decode the first frames in this thread, so that short videos decode in parallel, and return all results."""
        from fastssl_pipelines.decoding.formats.video import Frame, iter_frames  # PyAV is slow to import

        options, omitted_counts = self.options, Counter[str]()
        max_size = MAX_EDGE_LENGTH if options.tile else min(self.max_size, self.min_decode_size or self.max_size)
        prefetch_count = PREFETCH_PIXEL_COUNT // (2 * max_size**2)
        part = _add_file_key(sample)._replace(payload=b"")

        def iter_counted_frames() -> Iterator[Frame]:
            interval = options.frame_interval or DEFAULT_FRAME_INTERVAL
            for frame in iter_frames(video.source, interval, max_size, warnings, prefetch_count):
                omitted_counts[OMITTED_FRAMES] += 1
                yield frame

        def iter_results() -> Iterator[tuple[SourceSample, Result | Exception | None]]:
            frames = filter_frames(iter_counted_frames(), lambda frame: frame.pixels)
            while True:
                try:
                    frame = next(frames, None)
                except Exception as error:
                    yield sample, to_skip_reason(error, sample)
                    return
                if frame is None:
                    return
                omitted_counts[OMITTED_FRAMES] -= 1
                frame_part = part._replace(name=_make_frame_name(sample.name, frame.seconds))
                raw_image = RawImage.from_array(frame.pixels)
                if options.tile:
                    yield from map(self._convert_part, self._iter_tiles(frame_part, WindowedImage.from_raw(raw_image)))
                else:
                    yield self._convert_part((frame_part, raw_image), frame.shorter_edge)

        results = iter_results()
        return _VideoResults(itertools.chain(list(itertools.islice(results, prefetch_count)), results), omitted_counts)

    def _decode_whole(
        self, sample: SourceSample
    ) -> tuple[SourceSample, Result | Exception | _VideoResults[Result] | None, list[str]]:
        """Return the sample, its result and the decoder's warnings. The result is None if the sample has parts."""
        options = self.options
        if isinstance(sample.payload, Exception):
            return sample, sample.payload, []
        warnings: list[str] = []
        if isinstance(sample.payload, VideoFile):
            return sample, self._start_video(sample, sample.payload, warnings), warnings
        if options.tile:
            return sample, None, []
        set_warning_buffer(warnings)
        try:
            image = decode_image(sample.payload, self.max_size, options.bands, options.axes, self.min_decode_size)
        except Exception as error:  # each decoder has its own error types
            return sample, to_skip_reason(error, sample), []
        finally:
            set_warning_buffer(None)
        return sample, image and self.convert(image), warnings if image else []

    def _iter_tiles(self, part: SourceSample, page: WindowedImage) -> Iterator[Part]:
        for left, top, tile in iter_tiles(page, self.options.tile or 0):
            yield part._replace(name=f"{part.name}#x{left},y{top}"), tile

    def _iter_parts(self, sample: SourceSample) -> Iterator[Part]:
        """Yield the sample's pages or tiles, up to the first corrupt one."""
        assert not isinstance(sample.payload, Exception)
        part = sample._replace(payload=b"", parent_id=next(self.parent_ids))
        try:
            with open_images(sample.payload, self.options.axes) as (pages, is_multi_page):
                for index, page in enumerate(pages):
                    is_slice = page.affine is not None
                    if not index and is_slice:
                        part = _add_file_key(part)
                    elif not index and is_multi_page:
                        self.log.multi_page_names.append(sample.name)
                    page_part = part._replace(name=f"{sample.name}#{index}") if is_multi_page else part
                    if self.options.tile:
                        yield from self._iter_tiles(page_part, page)
                        continue
                    raw_image = page.read_all()
                    # Blank slices recur in unrelated volumes, which would become one group.
                    if is_slice and not (raw_image.pixels > np.fmin.reduce(raw_image.pixels, None)).any():
                        self.log.count_omitted({BLANK_SLICES: 1})
                    else:
                        yield page_part, raw_image
        except Exception as error:
            yield sample, to_skip_reason(error, sample)

    def _read_next_part(self, parts: Iterator[Part], warnings: list[str]) -> Part | None:
        set_warning_buffer(warnings)
        try:
            return next(parts, None)
        finally:
            set_warning_buffer(None)

    def _convert_part(self, part: Part, shorter_edge: int = 0) -> tuple[SourceSample, Result | Exception | None]:
        """The result is None for an empty tile. `shorter_edge` is the original one of a part that is downscaled."""
        sample, raw_image = part
        if isinstance(raw_image, Exception):
            return sample, raw_image
        try:
            if self.options.tile and is_empty_tile(raw_image):
                return sample, None
            image = convert_image(raw_image, self.max_size, self.options.bands)
        except ValueError as error:
            return sample, error
        return sample, self.convert(image._replace(shorter_edge=shorter_edge or image.shorter_edge))

    def _filter_results(
        self, results: Iterable[tuple[SourceSample, Result | Exception | None]]
    ) -> Iterator[tuple[SourceSample, Result]]:
        for part, result in results:
            if result is None:
                self.log.count_omitted({EMPTY_TILES: 1})
            elif isinstance(result, Exception):
                self.log.skipped.append((part.name, _format_skip_reason(result)))
            else:
                yield part, result

    def iter_results(self, samples: Iterable[SourceSample]) -> Iterator[tuple[SourceSample, Result | DecodeLog]]:
        workers = get_core_count()
        chunks = _iter_chunks(samples)
        for chunk in map_in_threads(lambda chunk: list(map(self._decode_whole, chunk)), chunks, workers, 2 * workers):
            for sample, result, warnings in chunk:
                if isinstance(result, _VideoResults):
                    yield from self._filter_results(result.results)
                    self.log.count_omitted(result.omitted_counts)
                elif isinstance(result, Exception):
                    self.log.skipped.append((sample.name, _format_skip_reason(result)))
                elif result is not None:
                    yield sample, result
                else:
                    parts = iter(partial(self._read_next_part, self._iter_parts(sample), warnings), None)
                    yield from self._filter_results(map_in_threads(self._convert_part, parts, workers, workers))
                if warnings or self.log:
                    self.log.names_by_warning = {message: [sample.name] for message in warnings}
                    yield sample, self.log
                    self.log = DecodeLog()


def iter_decoded_images[Result](
    samples: Iterable[SourceSample],
    max_size: int,
    convert: Callable[[DecodedImage], Result | Exception],
    read_options: ReadOptions,
    min_decode_size: int = 0,
) -> Iterator[tuple[SourceSample, Result | DecodeLog]]:
    """As `decode_samples`, but a sample's images are followed by its log, if there is anything to report."""
    decoder = _SampleDecoder(max_size, min_decode_size, convert, read_options)
    with redirect_warnings():
        yield from decoder.iter_results(samples)


def log_decoder_warnings(names_by_warning: dict[str, list[str]]) -> None:
    for message, names in itertools.islice(names_by_warning.items(), MAX_LOGGED_MESSAGES):
        logger.warning(f"Warning for {format_truncated_list(names)}: {message}")
    if len(names_by_warning) > MAX_LOGGED_MESSAGES:
        logger.warning(f"There were {len(names_by_warning) - MAX_LOGGED_MESSAGES:,} more warnings")


def _report_skipped_images(skipped: list[tuple[str, str]], image_count: int) -> None:
    for name, reason in skipped[:MAX_LOGGED_MESSAGES]:
        logger.warning(f"Skipped {name}: {reason}")
    if not (count := image_count + len(skipped)):
        raise UsageError("found no images: expected image files, an archive, or parquet, NumPy or .beton files")
    if len(skipped) > image_count:
        name, reason = skipped[0]
        problem = f"only {image_count} of {count} images could be read, so fix, convert or remove the rest"
        raise UsageError(f"{problem}; {name} was skipped since {reason}")
    if skipped:
        logger.warning(f"Skipped {len(skipped)} of {count} images")


def skip_unreadable_images[Result](
    results: Iterable[tuple[SourceSample, Result | Exception]], skipped: dict[str, str]
) -> Iterator[tuple[SourceSample, Result]]:
    """Record each exception in `skipped`, and yield the other `results`. Raises UsageError if they are a minority."""
    failures, image_count = [], 0
    for sample, result in results:
        if isinstance(result, Exception):
            failures.append((sample.name, _format_skip_reason(result)))
        else:
            image_count += 1
            yield sample, result
    skipped.update(failures)
    _report_skipped_images(failures, image_count)


def decode_samples[Result](
    samples: Iterable[SourceSample],
    total: int | None,
    max_size: int,
    convert: Callable[[DecodedImage], Result | Exception],
    skipped: dict[str, str],
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    on_note: Callable[[str], None] = logger.info,
    min_decode_size: int = 0,
) -> Iterator[tuple[SourceSample, Result]]:
    """Yield each readable image, page, frame or tile in order, with the result of `convert`.

    Args:
        total: The number of samples, for the progress bar.
        max_size, min_decode_size: As for `decode_image`.
        convert: Runs in a worker thread. It may return an exception, to skip the image.
        skipped: Receives the reason for each skipped image, by name.
        on_note: Called with each summary line, after the last sample.
    """
    log, image_count, samples = DecodeLog(), 0, map(check_sample_text, samples)
    results = iter_decoded_images(samples, max_size, convert, read_options, min_decode_size)
    for sample, result in track_progress(results, "Reading", None if read_options.tile else total):
        if isinstance(result, DecodeLog):
            log.extend(result)
            skipped.update(result.skipped)
        else:
            image_count += 1
            yield sample, result
    for note in log.report(image_count):
        on_note(note)
