"""Times `fastssl prepare` on videos, against ffmpeg to JPEG files followed by `fastssl prepare`.

Every implementation samples one frame per interval, at a shorter edge of 256 px. ffmpeg runs one process per core,
skips audio, and selects frames before it scales them. Runs are interleaved, and their median is reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np

from fastssl_pipelines.sources.file_types import VIDEO_SUFFIXES, get_suffix
from fastssl_pipelines.utils.threads import get_core_count

SCALE_FILTER = "scale='if(gt(iw,ih),-1,min(iw,256))':'if(gt(iw,ih),min(ih,256),-1)':flags=area"


def measure_video(path: Path) -> tuple[float, float]:
    """Return the duration, and the largest distance between keyframes, in seconds."""
    with av.open(path) as container:
        packets = [packet for packet in container.demux(video=0) if packet.pts is not None]
        times = np.array([float(packet.time_base) * (packet.pts or 0) for packet in packets])
    keyframe_times = times[[packet.is_keyframe for packet in packets]]
    return np.ptp(times), np.diff(keyframe_times, append=times.max()).max()


def read_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def run_prepare(source: Path, work_directory: Path, *flags: str) -> int:
    """Return the number of stored images."""
    output_directory = work_directory / "prepared"
    command = [sys.executable, "-m", "fastssl", "prepare", str(source), "--labels", "none", *flags]
    environment = os.environ | {"FASTSSL_HOME": str(work_directory / "home")}
    subprocess.run([*command, "--out", output_directory], env=environment, check=True, capture_output=True)
    splits = json.loads((output_directory / "dataset.json").read_text())["splits"]
    return sum(split["images"] for split in splits.values())


def run_ffmpeg_and_prepare(skip_modes: dict[Path, str], interval: float, work_directory: Path) -> int:
    """`skip_modes` has the value of ffmpeg's -skip_frame for each video."""
    (frame_directory := work_directory / "frames").mkdir()

    def extract_frames(index: int, path: Path) -> None:
        decoding = ["-threads", str(max(1, get_core_count() // len(skip_modes))), "-skip_frame", skip_modes[path]]
        encoding = [
            "-an",
            "-filter_threads",
            "1",
            "-vf",
            f"fps=1/{interval},{SCALE_FILTER}",
            "-threads",
            "1",
            "-q:v",
            "2",
        ]
        output = frame_directory / f"video{index}_frame_%06d.jpg"
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *decoding, "-i", path, *encoding, output], check=True)

    paths = sorted(skip_modes, key=lambda path: -path.stat().st_size)
    with ThreadPoolExecutor(get_core_count()) as pool:
        list(pool.map(extract_frames, range(len(paths)), paths))
    return run_prepare(frame_directory, work_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="A directory of videos.")
    parser.add_argument("--frame-interval", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="Time only the baselines whose names contain one of these words.")
    options = parser.parse_args()
    interval = options.frame_interval
    paths = sorted(path for path in options.source.rglob("*") if get_suffix(path.name) in VIDEO_SUFFIXES)
    durations, keyframe_gaps = np.transpose([measure_video(path) for path in paths])
    frame_count = int(np.ceil(durations / interval).sum())

    # With keyframes further apart than the interval, `nokey` would repeat frames.
    best_modes = np.where(keyframe_gaps <= 1.01 * interval, "nokey", "noref").tolist()
    baselines = {
        "ffmpeg, all frames": dict.fromkeys(paths, "default"),
        "ffmpeg, reference frames": dict.fromkeys(paths, "noref"),
        "ffmpeg, keyframes where they suffice": dict(zip(paths, best_modes, strict=True)),
    }
    implementations: dict[str, Callable[[Path], int]] = {
        "fastssl": lambda directory: run_prepare(options.source, directory, "--frame-interval", str(interval))
    }
    for name, skip_modes in baselines.items():
        if not options.only or any(word in name for word in options.only):
            implementations[name] = partial(run_ffmpeg_and_prepare, skip_modes, interval)

    seconds: dict[str, list[float]] = {name: [] for name in implementations}
    cpu_seconds = dict.fromkeys(implementations, 0.0)
    stored_counts = {}
    for _ in range(options.rounds):
        for name, run_implementation in implementations.items():
            with tempfile.TemporaryDirectory() as directory:
                start_time, start_cpu_seconds = time.perf_counter(), read_child_cpu_seconds()
                stored_counts[name] = run_implementation(Path(directory))
                seconds[name].append(time.perf_counter() - start_time)
                cpu_seconds[name] += (read_child_cpu_seconds() - start_cpu_seconds) / options.rounds
    print(f"{len(paths)} videos, {durations.sum():,.0f} s, {frame_count:,} sampled frames, {get_core_count()} core(s)")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(
            f"{name:<38}{median:7.2f} s ({min(times):.2f} to {max(times):.2f}) {frame_count / median:7.1f} frames/s "
            f"{median / statistics.median(seconds['fastssl']):5.2f}x the time, {cpu_seconds[name]:6.2f} CPU s, "
            f"{stored_counts[name]:,} stored"
        )


if __name__ == "__main__":
    main()
