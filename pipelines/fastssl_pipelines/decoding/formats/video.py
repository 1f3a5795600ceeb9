"""Decodes one frame per interval of a video, and only the other frames that those depend on.

A first pass reads the packet timestamps and selects the frames. A second pass decodes them.
"""

import io
import math
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorTrc, Interpolation, VideoReformatter

from fastssl_pipelines.decoding.conversion import check_pixel_count, compute_target_size
from fastssl_pipelines.decoding.formats.hdr import apply_tone_mapping
from fastssl_pipelines.utils.threads import get_core_count

# FFmpeg detects formats by content. Playlist formats are not listed, because they open other files and URLs.
DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,h264,hevc,m4v"
INTERLACED_FIELD_ORDERS = range(2, 6)  # of AVFieldOrder
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
CONCATENABLE_FORMATS = ("mpegts", "mpeg")  # the timestamps restart where such files were joined
DECODING_TIME_FORMATS = ("avi", "h264", "hevc")  # these store no presentation times
MAX_MISSING_SECONDS = 1  # a video that ends earlier than its header declares, by more than this, is truncated
MAX_DECODER_THREADS = 8
SCALER_FLAGS = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Frame(NamedTuple):
    seconds: float  # since the first frame
    pixels: np.ndarray  # upright uint8 RGB [H, W, 3], with square pixels
    shorter_edge: int  # before downscaling


class PacketIndex(NamedTuple):
    """Each array has one element per packet, in decoding order."""

    times: np.ndarray  # presentation times in seconds, which are negative for the packets that an edit list removes
    is_keyframe: np.ndarray


@contextmanager
def _open_stream(payload: str | bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its largest video stream that is not cover art."""
    file = io.BytesIO(payload) if isinstance(payload, bytes) else payload
    try:
        container = av.open(file, "r", container_options={"format_whitelist": DEMUXERS})
    except av.FFmpegError as error:
        raise ValueError(f"it is not a readable video, or its index is missing ({error.strerror})") from None
    with container:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not (streams := [stream for stream in streams if stream.codec_context]):
            raise ValueError("it has no video stream in a supported codec")
        stream = max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)
        check_pixel_count(stream.codec_context.width, stream.codec_context.height)
        yield container, stream


def _iter_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the packets up to the end of the file, or up to a container error, which `_read_index` reports."""
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except av.error.InvalidDataError:
        return


def _get_declared_seconds(container: InputContainer, stream: av.VideoStream) -> float:
    """Return the duration in the file's header, or 0 if it may be that of another stream."""
    if container.format.name == "avi":  # its `duration` is scaled to the actual file size
        return stream.frames * float(stream.time_base)
    if stream.duration:
        return stream.duration * float(stream.time_base)
    if tag := stream.metadata.get("DURATION"):  # Matroska's HH:MM:SS.fraction
        return sum(float(value) * 60**power for power, value in enumerate(reversed(tag.split(":"))))
    return (container.duration or 0) / av.time_base * (len(container.streams) == 1)


def _read_index(container: InputContainer, stream: av.VideoStream, warnings: list[str]) -> PacketIndex:
    time_base, period = float(stream.time_base), 1 / float(stream.guessed_rate or 25)
    times, is_keyframe, is_hidden = array("d"), array("b"), array("b")
    end_time, offset, previous_dts = 0.0, 0.0, -math.inf
    can_restart = container.format.name in CONCATENABLE_FORMATS
    for packet in _iter_packets(container, stream):
        timestamp = packet.dts if packet.pts is None else packet.pts
        if can_restart and packet.dts is not None and timestamp is not None:
            offset = end_time - timestamp * time_base if packet.dts < previous_dts else offset
            previous_dts = packet.dts
        times.append(end_time if timestamp is None else timestamp * time_base + offset)
        end_time = max(end_time, times[-1] + (packet.duration * time_base if packet.duration else period))
        is_keyframe.append(packet.is_keyframe)
        is_hidden.append(packet.is_discard)
    if all(is_hidden):
        raise ValueError("it has no frames")
    if end_time < _get_declared_seconds(container, stream) - MAX_MISSING_SECONDS:
        warnings.append("the video is truncated, so only the frames before the end of the file are read")
    seconds, hidden_mask = np.asarray(times), np.asarray(is_hidden, bool)
    return PacketIndex(np.where(hidden_mask, -1, seconds - seconds[~hidden_mask].min()), np.asarray(is_keyframe, bool))


def select_packets(index: PacketIndex, interval: float) -> np.ndarray:
    """Return, in presentation order, the packet nearest to each multiple of `interval`, within half an interval.

    A keyframe takes precedence, because it decodes without any other frame.
    """
    times = index.times
    multiples = np.floor(times / interval + 0.5)
    order = np.lexsort((abs(times - multiples * interval).round(6), ~index.is_keyframe, multiples))
    last_time = times.max() + np.median(abs(np.diff(np.sort(times), prepend=0))) / 2
    order = order[((times >= 0) & (multiples * interval <= last_time))[order]]
    return order[np.unique(multiples[order], return_index=True)[1]]


def _find_required_packets(index: PacketIndex, selected: np.ndarray) -> np.ndarray:
    """Return a mask of the packets from each of `selected` back to the last keyframe that is not presented after it."""
    starts = np.union1d(0, np.flatnonzero(index.is_keyframe))
    positions = np.searchsorted(starts, selected, "right") - 1
    positions -= (index.times[selected] < index.times[starts[positions]]) & (positions > 0)  # an open GOP
    length = len(index.times) + 1
    changes = np.bincount(starts[positions], minlength=length) - np.bincount(selected + 1, minlength=length)
    return changes.cumsum()[:-1] > 0


def _can_skip_non_reference(context: av.VideoCodecContext) -> bool:
    """In HEVC with several temporal layers, a higher layer may refer to a frame that is marked as non-reference."""
    if context.name == "hevc":
        record = context.extradata or b""  # an HEVCDecoderConfigurationRecord has numTemporalLayers in byte 21
        return len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1
    return context.name in ("h264", "mpeg2video")


def _decode_required_packets(
    container: InputContainer, stream: av.VideoStream, index: PacketIndex, selected: np.ndarray, warnings: list[str]
) -> Iterator[av.VideoFrame]:
    """Yield the `selected` frames among others. The `pts` of each is replaced by its position in `index`."""
    context = stream.codec_context
    is_selected = np.isin(np.arange(len(index.times)), selected)
    # Each field of an interlaced frame may be a separate packet.
    is_interlaced = context.field_order in INTERLACED_FIELD_ORDERS
    # Without presentation times, only the decoder's output order locates the frames of a stream that has B-frames.
    has_decoding_times = container.format.name in DECODING_TIME_FORMATS and bool((np.diff(index.times) >= 0).all())
    uses_output_order = has_decoding_times and context.has_b_frames and not is_interlaced
    output_positions = iter(range(len(index.times)))
    decodes_all = is_interlaced or uses_output_order
    is_required = _find_required_packets(index, selected) | decodes_all
    can_skip = _can_skip_non_reference(context) and not decodes_all

    def decode_packet(packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            frames = context.decode(packet)
        except MemoryError:
            raise
        except av.FFmpegError:
            frames = None
        if frames is None or any(frame.is_corrupt for frame in frames):
            warnings.append("the video has corrupt frames")
        if uses_output_order:
            for frame in frames or ():
                frame.pts = next(output_positions, None)
        return [frame for frame in frames or () if not frame.is_corrupt]

    is_run_end = is_required & ~np.append(is_required[1:], False)
    for position, packet in zip(range(len(is_required)), _iter_packets(container, stream), strict=False):
        if not is_required[position]:
            continue
        if can_skip:
            context.skip_frame = "DEFAULT" if is_selected[position] else "NONREF"
        packet.pts = position
        yield from decode_packet(packet)
        if is_run_end[position]:  # as for a seek
            yield from decode_packet(None)
            context.flush_buffers()


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Apply the rotation, to the nearest multiple of 90 degrees, and any flip."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(x_to_y) > abs(x_to_x):
        pixels, x_to_x, y_to_y = pixels.swapaxes(0, 1), y_to_x, x_to_y
    return pixels[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1]


def _convert_frame(
    frame: av.VideoFrame, reformatter: VideoReformatter, aspect_ratio: float, max_size: int
) -> tuple[np.ndarray, int]:
    """Return the fields `pixels` and `shorter_edge` of a `Frame`. The scaler reads the colour matrix and range."""
    display_size = max(1, round(frame.width * aspect_ratio)), frame.height
    width, height = compute_target_size(*display_size, max_size)
    is_hdr = frame.color_trc in HDR_TRANSFERS
    pixel_format = "rgb48le" if is_hdr else "rgb24"
    pixels = reformatter.reformat(
        frame, width, height, pixel_format, interpolation=SCALER_FLAGS, threads=1
    ).to_ndarray()
    if is_hdr:
        pixels = apply_tone_mapping(pixels, is_hlg=frame.color_trc == ColorTrc.ARIB_STD_B67)
    return np.ascontiguousarray(_apply_display_matrix(pixels, frame)), min(display_size)


def iter_frames(
    payload: str | bytes, interval: float, max_size: int, warnings: list[str], max_serial_frames: int = 0
) -> Iterator[Frame]:
    """Yield one frame for each `interval` seconds that have any, with a shorter edge of at most `max_size`.

    Args:
        payload: The path or the content of a video file.
        warnings: Receives a message if the file is truncated or has corrupt frames.
        max_serial_frames: If more frames than this are selected, the decoder uses several threads.
    """
    with _open_stream(payload) as (container, stream):
        index = _read_index(container, stream, warnings)
    selected = select_packets(index, interval)
    target_times, next_target = index.times[selected], 0
    with _open_stream(payload) as (container, stream):
        context = stream.codec_context
        context.thread_type = "AUTO"
        context.thread_count = min(get_core_count(), MAX_DECODER_THREADS) if len(selected) > max_serial_frames else 1
        reformatter, aspect_ratio = VideoReformatter(), float(stream.sample_aspect_ratio or 1)
        for frame in _decode_required_packets(container, stream, index, selected, warnings):
            seconds = -1 if frame.pts is None else index.times[frame.pts].item()
            # If a selected packet yields no frame, the next decoded frame replaces it.
            if (target_count := int(np.searchsorted(target_times, seconds, "right"))) > next_target:
                next_target = target_count
                yield Frame(seconds, *_convert_frame(frame, reformatter, aspect_ratio, max_size))
    if not next_target:
        raise ValueError("none of its frames can be decoded")
