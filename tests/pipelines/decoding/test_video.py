"""Compares the decoded frames with those of a full decode, and with the ffmpeg program's."""

import io
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fastssl_pipelines.decoding.formats import video
from fastssl_pipelines.grouping.frame_filter import filter_frames
from support.videos import encode_video, make_distinct_frames, make_panning_frames

FRAMES = make_panning_frames(90)
SCALER_FLAGS = "area+accurate_rnd+full_chroma_int"


def read_frames(data, interval=1.0, max_size=256, max_serial_frames=1000):
    frames = list(video.iter_frames(data, interval, max_size, warnings := [], max_serial_frames))
    return frames, set(warnings)


def get_times(frames):
    return [round(frame.seconds, 3) for frame in frames]


def compute_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


def compute_luma_error(actual, image):
    """Versions of FFmpeg's scaler assume different chroma locations."""
    return compute_error(np.asarray(Image.fromarray(actual).convert("L")), np.asarray(image.convert("L")))


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)], check=True)


@pytest.mark.parametrize(
    "options",
    [
        {"g": 250},
        {"g": 23, "x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
        {"g": 23, "format": "mpegts"},
        {"g": 23, "codec": "libx265", "x265-params": "log-level=none:pools=none"},
        {"g": 23, "codec": "libx265", "x265-params": "log-level=none:pools=none:temporal-layers=3"},
        {"g": 23, "codec": "libvpx-vp9", "format": "webm", "cpu-used": 8},
        {"g": 23, "codec": "mpeg2video", "format": "mpegts", "bf": 2, "strict": -1},
        {"g": 23, "codec": "mpeg4", "format": "avi"},
        {"g": 23, "format": "avi"},
    ],
    ids=str,
)
def test_skipping_packets_does_not_change_the_selected_frames(options, monkeypatch):
    monkeypatch.setattr(video, "get_core_count", lambda: 3)
    data = encode_video(FRAMES, **options)
    with av.open(io.BytesIO(data)) as container:
        decoded = container.decode(video=0)
        expected = [frame.to_ndarray(format="rgb24", interpolation=video.SCALER_FLAGS) for frame in decoded]
    for interval, max_serial_frames, count in ((1, 1000, 9), (1, 0, 9), (0.3, 0, 30), (0.01, 1000, 90), (60, 1000, 1)):
        frames, warnings = read_frames(data, interval, max_serial_frames=max_serial_frames)
        assert len(frames) == count and not warnings
        for index, frame in enumerate(frames):
            assert abs(frame.seconds - index * max(interval, 0.1)) <= interval / 2 + 1e-6
            np.testing.assert_array_equal(frame.pixels, expected[round(10 * frame.seconds)])


def test_a_keyframe_near_a_multiple_of_the_interval_is_preferred_and_shortens_decoding():
    data = encode_video(FRAMES[:50], g=22, sc_threshold=0)
    assert get_times(read_frames(data)[0]) == [0, 1, 2.2, 3, 4.4]
    times = np.arange(50) / 10
    index = video.PacketIndex(times, np.arange(50) % 22 == 0)
    required_mask = video._find_required_packets(index, video.select_packets(index, 1))
    assert np.flatnonzero(required_mask).tolist() == [*range(11), *range(22, 31), 44]


def test_a_variable_frame_rate_follows_timestamps_without_repeating_frames():
    timestamps = [*range(20), 70, 80, *range(90, 96)]
    frames, warnings = read_frames(encode_video(FRAMES[:28], format="matroska", timestamps=timestamps))
    assert get_times(frames) == [0, 1, 1.9, 7, 8, 9] and not warnings
    assert compute_error(frames[3].pixels, FRAMES[20]) < 8 < compute_error(frames[3].pixels, FRAMES[24])


def test_concatenated_transport_streams_continue_their_times():
    data = b"".join(encode_video(make_panning_frames(50, seed), format="mpegts") for seed in range(2))
    assert np.allclose(get_times(read_frames(data)[0]), range(10), atol=0.5)


@pytest.mark.parametrize("format", ["matroska", "avi"])
def test_a_truncated_video_yields_its_first_frames_with_a_warning(format):
    data = encode_video(make_distinct_frames(100), format=format, codec="mpeg4", g=1)
    frames, warnings = read_frames(data[: len(data) * 2 // 3])
    complete_frames, complete_warnings = read_frames(data)
    assert 4 <= len(frames) < 10 and any("truncated" in message for message in warnings) and not complete_warnings
    np.testing.assert_array_equal(frames[3].pixels, complete_frames[3].pixels)


def test_a_playlist_with_a_video_suffix_is_not_followed():
    Path("other.mp4").write_bytes(data := encode_video(FRAMES[:5]))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    for payload in ("list.mp4", data[: len(data) // 2]):
        with pytest.raises(ValueError, match="not a readable video"):
            read_frames(payload)


def test_near_duplicates_and_blank_frames_are_removed():
    first, second = make_distinct_frames(2, size=(256, 256))
    noisy = (first + np.random.default_rng(0).normal(0, 3, first.shape)).clip(0, 255).astype(np.uint8)
    with_object = first.copy()
    with_object[100:120, 100:120] = 255 - with_object[100:120, 100:120]
    black, white = np.zeros_like(first), np.full_like(first, 255)
    frames = [black, first, noisy, second, first, white, with_object]
    assert list(filter_frames(range(7), frames.__getitem__)) == [1, 3, 6]
    assert list(filter_frames(range(3), [black, black, white].__getitem__)) == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "-vf scale=out_color_matrix=bt709 -colorspace bt709 -pix_fmt yuv420p",
        "-vf scale=out_color_matrix=bt709:out_range=pc -colorspace bt709 -color_range pc -pix_fmt yuv420p",
        "-vf scale=out_color_matrix=bt2020 -colorspace bt2020nc -pix_fmt yuv420p10le",
        "-pix_fmt yuvj420p -c:v mjpeg -q:v 1",
        "-pix_fmt yuv420p -flags +ildct+ilme",
    ],
)
def test_the_colour_matrix_and_range_are_applied(flags, needs):
    needs("ffmpeg")
    Image.fromarray(expected := make_distinct_frames(1, size=(256, 192))[0]).save("a.png")
    run_ffmpeg("-i", "a.png", *flags.split(), "-crf", 4, "a.mov")
    assert compute_error(read_frames("a.mov")[0][0].pixels, expected) < 2  # the wrong matrix gives over 4


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_and_sample_aspect_ratio_match_ffmpeg(degrees, needs):
    needs("ffmpeg")
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10)
        stream.set_display_rotation(degrees, hflip=degrees == 180)
        context = stream.codec_context
        context.width, context.height, context.sample_aspect_ratio = 64, 48, 2
        container.mux(stream.encode(av.VideoFrame.from_ndarray(FRAMES[0])) + stream.encode(None))
    run_ffmpeg("-i", "a.mp4", "-vf", f"scale='iw*max(1,sar)':'ih*max(1,1/sar)':flags={SCALER_FLAGS}", "a.png")
    expected = Image.open("a.png")
    assert sorted(expected.size) == [48, 128]
    assert compute_luma_error(read_frames("a.mp4")[0][0].pixels, expected) < 2
    small = read_frames("a.mp4", max_size=24)[0][0]
    assert small.shorter_edge == 48 and compute_error(small.pixels, np.asarray(expected.reduce(2))) < 8


@pytest.mark.slow
def test_an_edit_list_and_a_longer_audio_track_match_ffmpeg(needs):
    needs("ffmpeg")
    Path("a.mp4").write_bytes(encode_video(FRAMES, g=250))
    run_ffmpeg(
        "-ss", 2.5, "-i", "a.mp4", "-f", "lavfi", "-i", "sine=d=12", "-c:v", "copy", "-movflags", "faststart", "b.mp4"
    )
    run_ffmpeg("-i", "b.mp4", "-sws_flags", SCALER_FLAGS, "-start_number", 0, "%d.png")
    frames, warnings = read_frames("b.mp4")
    assert get_times(frames) == list(range(7)) and not warnings
    for frame in frames:
        assert compute_luma_error(frame.pixels, Image.open(f"{round(10 * frame.seconds)}.png")) < 1
    run_ffmpeg("-i", "b.mp4", "-c", "copy", "b.mkv")
    assert not read_frames("b.mkv")[1]
    data = Path("b.mp4").read_bytes()
    frames, warnings = read_frames(data[: len(data) // 3])
    assert 0 < len(frames) < 7 and any("truncated" in message for message in warnings)


@pytest.mark.slow
@pytest.mark.parametrize("transfer, channels", [("arib-std-b67", [0, 0, 0]), ("smpte2084", [0, 1, 2])])
def test_hdr_is_tone_mapped_back_to_the_image_that_ffmpeg_encoded(transfer, channels, needs):
    """zscale applies HLG's system gamma to each channel, and BT.2100 to luminance, so they agree only on grey."""
    needs("ffmpeg")
    Image.fromarray(expected := make_distinct_frames(1, size=(256, 192))[0][..., channels] // 4 * 3).save("a.png")
    conversion = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:npl=203,format=yuv444p10le"
    run_ffmpeg("-i", "a.png", "-vf", conversion, "-color_trc", transfer, "-colorspace", "bt2020nc", "-crf", 4, "a.mp4")
    assert compute_error(read_frames("a.mp4")[0][0].pixels, expected) < 5
