"""Measures how the time and memory of layout inference grow with the file count. Linux only."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fastssl_pipelines.sources.source import Source

CLASS_COUNT = 100


def read_memory_mib(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def measure_listing(directory: Path) -> str:
    before = read_memory_mib("VmRSS")
    start_time = time.process_time()
    source = Source(directory)
    listing_end = time.process_time()
    labeled_count = sum(label is not None for label in source.layout.labels)
    return (
        f"list {listing_end - start_time:5.1f} s, infer {time.process_time() - listing_end:5.1f} s, "
        f"peak {read_memory_mib('VmHWM') - before:4.0f} MiB more, {labeled_count:,} labelled"
    )


def write_source(directory: Path, count: int, use_csv: bool) -> None:
    """The files are empty, since nothing here decodes them."""
    rows = ["file_name,label"]
    for index in range(count):
        label = f"class-{index % CLASS_COUNT}"
        split = "test" if index >= 0.9 * count else "train"
        name = f"{split}/{f'part-{index % CLASS_COUNT}' if use_csv else label}/photo-{index}.jpg"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
        rows.append(f"{name},{label}")
    if use_csv:
        (directory / "metadata.csv").write_text("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--table", action="store_true", help="Take labels from a CSV file, not directories.")
    parser.add_argument("--folder", type=Path, help="Measure this source instead of generating one.")
    options = parser.parse_args()
    if options.folder:
        print(measure_listing(options.folder))
        return
    for count in options.counts:
        with tempfile.TemporaryDirectory() as temp_directory:
            write_source(Path(temp_directory), count, options.table)
            print(f"{count:9,} files: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--folder", temp_directory], check=True)  # a separate peak


if __name__ == "__main__":
    main()
