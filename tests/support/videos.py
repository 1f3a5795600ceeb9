"""Encodes small videos whose frames identify themselves."""

import io

import av
import numpy as np

from support.images import make_smooth_image


def make_distinct_frames(count, seed=0, size=(64, 48)):
    return [np.asarray(make_smooth_image(1000 * seed + index, size)) for index in range(count)]


def make_panning_frames(count, seed=0, size=(64, 48)):
    """Consecutive frames overlap, so an encoder uses P-frames and B-frames."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8 + count // 4, 3), dtype=np.uint8)
    scene = av.VideoFrame.from_ndarray(coarse).reformat(size[0] + 2 * count, size[1]).to_ndarray()
    return [np.ascontiguousarray(scene[:, 2 * index : 2 * index + size[0]]) for index in range(count)]


def encode_video(frames, rate=10, format="mp4", codec="libx264", timestamps=None, **options):
    """`timestamps` are in frame periods. `options` are the encoder's."""
    with av.open(buffer := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, {name: str(value) for name, value in options.items()})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames[0].shape[:2], "yuv420p"
        for pixels, timestamp in zip(frames, timestamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def make_video(seconds=3, seed=0):
    return encode_video(make_distinct_frames(seconds, seed), rate=1, preset="ultrafast")
