import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl_pipelines.preparation.prepare import has_source_changed, open_dataset
from fastssl_pipelines.sources import parallel_decode, payloads
from fastssl_pipelines.utils.errors import UsageError
from support.helpers import read_csv_rows
from support.images import encode_tar, encode_zip, make_image_files, prepare_files, read_samples, write_files
from support.task_runs import make_task_run
from support.videos import encode_video, make_distinct_frames, make_video

SOURCE = Path("source")
CLASS_VIDEOS = {
    f"{name}/{index}.mp4": make_video(3, 10 * seed + index)
    for seed, name in enumerate(("cat", "dog"))
    for index in range(6)
}


def read_groups(dataset):
    """Return the groups of each split, as sets of file names."""
    groups = {}
    for split in dataset.manifest.splits:
        for name, keys in zip(dataset.read_names(split), dataset.read_group_keys(split), strict=True):
            groups.setdefault((split, keys), set()).add(name.partition("#")[0])
    return groups


@pytest.mark.parametrize("encode_archive", [None, encode_zip, encode_tar])
def test_videos_have_their_directory_as_label_and_are_one_group_each(encode_archive, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_BUFFERED_VIDEO_BYTES", 0 if encode_archive is encode_tar else 2**20)
    archive_name = "videos.zip" if encode_archive is encode_zip else "videos.tar"
    dataset = prepare_files({archive_name: encode_archive(CLASS_VIDEOS)} if encode_archive else CLASS_VIDEOS)
    samples = read_samples(dataset)
    assert samples.keys() == {f"{name}#t={second}.000" for name in CLASS_VIDEOS for second in range(3)}
    assert all(label == name[:3] for name, (_, label, _) in samples.items())
    assert np.abs(samples["dog/2.mp4#t=1.000"][2].astype(int) - make_distinct_frames(3, 12)[1]).mean() < 8
    assert sorted(map(sorted, read_groups(dataset).values())) == [[name] for name in CLASS_VIDEOS]
    assert dataset.manifest.splits["test"].images == 6


def test_a_video_that_is_its_whole_class_is_not_split():
    dataset = prepare_files({"cat/a.mp4": make_video(12, 0), "dog/a.mp4": make_video(12, 1)})
    assert dataset.manifest.classes == ["cat", "dog"] and list(dataset.manifest.splits) == ["train"]


def test_blank_frames_do_not_join_videos_and_are_counted():
    black = np.zeros((48, 64, 3), np.uint8)
    frames = ([black, *make_distinct_frames(2, seed) * 2] for seed in range(3))
    dataset = prepare_files({f"{index}.mp4": encode_video(clip, rate=1, crf=5) for index, clip in enumerate(frames)})
    assert len(read_groups(dataset)) == 3 and len(read_samples(dataset)) == 6
    assert "Left out 9 (near-duplicate or blank video frames)" in dataset.manifest.summary


def test_a_table_labels_videos_by_their_stem():
    files = {f"clips/v{index}.mov": make_video(2, index) for index in range(4)}
    table = "id,label\n" + "".join(f"v{index},{'ab'[index % 2]}\n" for index in range(4))
    samples = read_samples(prepare_files(files | {"labels.csv": table.encode()}))
    assert [samples[f"clips/v{index}.mov#t=1.000"][1] for index in range(4)] == list("abab")


def test_the_interval_the_size_and_tiles_apply_to_a_single_file(monkeypatch):
    Path("a.MKV").write_bytes(encode_video(make_distinct_frames(8), rate=2, format="matroska"))
    dataset = fastssl.prepare("a.MKV", frame_interval=0.5, size=24)
    assert len(samples := read_samples(dataset)) == 8 and samples["a.MKV#t=3.500"][2].shape == (24, 32, 3)
    assert dataset.manifest.shrunk and dataset.manifest.median_short_side == 48
    assert open_dataset("a.MKV").version == dataset.version
    monkeypatch.setattr(parallel_decode, "PREFETCH_PIXEL_COUNT", 3 * 2 * 24**2)
    assert fastssl.prepare("a.MKV", frame_interval=0.5, size=24, out="copy").version == dataset.version
    assert "a.MKV#t=0.000#x32,y16" in read_samples(fastssl.prepare("a.MKV", tile=32))


@pytest.mark.parametrize("value", [-1, 1e-5, float("nan"), float("inf"), "fast"])
def test_an_invalid_interval_is_rejected(value):
    with pytest.raises(UsageError, match="--frame-interval cannot be"):
        prepare_files({"a.mp4": make_video()}, frame_interval=value)


@pytest.mark.parametrize("photo_count, video_count", [(3, 1), (17, 18)])
def test_videos_beside_photos_are_read_only_on_request(photo_count, video_count):
    dataset = fastssl.prepare(write_files(SOURCE, make_image_files("", count=photo_count)))
    write_files(
        SOURCE, {f"{index}.mov": make_video(1, index + 1) for index in range(video_count)} | {"model.h5": bytes(10**6)}
    )
    assert not has_source_changed(dataset) and open_dataset(SOURCE).version == dataset.version
    prepared_again = fastssl.prepare(SOURCE, out="again")
    assert prepared_again.version == dataset.version
    assert any("--frame-interval reads them" in line for line in prepared_again.manifest.summary)
    assert len(read_samples(fastssl.prepare(SOURCE, frame_interval=1))) == photo_count + video_count
    assert len(read_samples(fastssl.prepare(SOURCE, include="*.mov"))) == video_count


def test_an_archive_of_videos_beside_one_of_photos_is_not_read():
    files = {"a.zip": encode_zip(make_image_files("", count=20)), "b.zip": encode_zip(CLASS_VIDEOS)}
    assert len(read_samples(prepare_files(files))) == 20


def test_an_unreadable_video_is_skipped_and_a_cover_image_is_left_out():
    files = {"a.mp4": make_video(), "b.mp4": b"not a video", "c.mp4": b"", "code.ts": b"let a = 1"}
    dataset = prepare_files(files | make_image_files("", count=1))
    assert len(read_samples(dataset)) == 3 and dataset.manifest.skipped.keys() == {"b.mp4", "c.mp4"}


def test_commands_read_videos(tiny, finished_run):
    write_files(SOURCE, CLASS_VIDEOS)
    embeddings = np.load(fastssl.embed(finished_run, SOURCE, "a.npz", frame_interval=0.5))
    assert len(embeddings["names"]) == 36 and len(set(embeddings["groups"])) == 12
    Path("new.mp4").write_bytes(make_video(4, 99))
    fastssl.predict(finished_run, "new.mp4", labelled=SOURCE, out="predictions.csv")
    assert [row["name"] for row in read_csv_rows("predictions.csv")] == [f"new.mp4#t={t}.000" for t in range(4)]

    fastssl.select(finished_run, SOURCE, count=4, labels="none", out="selected.csv")
    header, *rows = Path("selected.csv").read_text().splitlines()
    rows = [row.replace(",,", f",{'ab'[index % 2]},", 1) for index, row in enumerate(rows)]
    Path("selected.csv").write_text("\n".join([header, *rows]))
    fastssl.predict(finished_run, "new.mp4", labelled="selected.csv", out="from_selection.csv")
    assert {row["label"] for row in read_csv_rows("from_selection.csv")} <= {"a", "b"}

    fastssl.predict(make_task_run(finished_run, "segmentation"), "new.mp4", out="output")
    assert sorted(path.name for path in Path("output/masks").glob("*.png")) == [f"new#t={t}.000.png" for t in range(4)]


@pytest.mark.slow
def test_a_run_prepares_its_videos_again_with_its_interval(tiny_without_rotation, tmp_path):
    write_files(
        SOURCE,
        {
            f"{name}/{index}.mp4": encode_video(make_distinct_frames(4, 10 * seed + index), rate=2)
            for seed, name in enumerate("ab")
            for index in range(4)
        },
    )
    run = fastssl.train(
        **tiny_without_rotation | {"data": SOURCE, "max_steps": 2, "size": 16}, frame_interval=0.5, out="run"
    )
    shutil.rmtree(tmp_path / "home")
    assert "knn" in fastssl.eval(run)
    (manifest_path,) = (tmp_path / "home" / "data").glob("*/dataset.json")
    assert sum(split["images"] for split in json.loads(manifest_path.read_text())["splits"].values()) == 32
