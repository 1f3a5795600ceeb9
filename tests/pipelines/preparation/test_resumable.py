"""Preparing in many segments and shards. The oracle is an uninterrupted job with one segment, which is never sorted."""

import errno
import io
import json
import os
import shutil
import sys
import tarfile
import uuid
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastssl
from fastssl import UsageError
from fastssl_pipelines.decoding.decoder_warnings import capture_warning
from fastssl_pipelines.preparation import output_directory, writer
from fastssl_pipelines.preparation.prepare import find_dataset, open_dataset
from fastssl_pipelines.preparation.spec import PrepareSpec
from fastssl_pipelines.preparation.versions import get_cache_prefix
from fastssl_pipelines.preparation.writing import job, segments, workspace
from fastssl_pipelines.sources import parallel_decode
from fastssl_pipelines.storage import shards
from fastssl_pipelines.storage.dataset import PreparedDataset, is_prepared_dataset
from fastssl_pipelines.storage.splits import Splits
from fastssl_pipelines.utils import remote
from support import small_parts
from support.helpers import make_flags, run_command
from support.images import (
    encode_image,
    encode_npy,
    encode_tar,
    encode_tiff,
    make_file_names,
    make_mask_files,
    make_noise_files,
    read_samples,
    write_files,
)

SHARD_SAMPLES = 8
SEGMENT_BYTES = 2000
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


class Interruption(BaseException):
    pass


def raise_interruption():
    raise Interruption


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_SAMPLES", SHARD_SAMPLES)


@pytest.fixture
def use_small_segments(monkeypatch):
    return lambda size=SEGMENT_BYTES: monkeypatch.setattr(segments, "MAX_SEGMENT_BYTES", size)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the samples that are passed to the decoder."""
    names, decode = [], parallel_decode._SampleDecoder._decode_whole
    monkeypatch.setattr(
        parallel_decode._SampleDecoder,
        "_decode_whole",
        lambda self, item: names.append(item.name) or decode(self, item),
    )
    return names


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", make_noise_files(make_file_names("cat", "dog", count=20)))


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/data"


@pytest.fixture(params=["directory", "url"])
def out(request, url):
    return url if request.param == "url" else "out"


@contextmanager
def inject_interruption(file_count):
    """Raise Interruption once `file_count` files have been made durable. Yield their locations."""
    move_file, locations = workspace.Workspace.move_file, []

    def move_and_count(self, path, location):
        move_file(self, path, location)
        locations.append(str(location))
        if len(locations) == file_count:
            raise Interruption

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workspace.Workspace, "move_file", move_and_count)
        yield locations


def read_files(dataset):
    """Return the manifest without the keys of objects, and the content of each other file."""
    files = {name: dataset.files.get_path(name).read_bytes() for name in dataset.manifest.files}
    return files | dataset.manifest.model_dump(exclude={"objects"})


def get_shard_ids(dataset):
    """Return a value for each shard that changes if it is written again."""
    names = dataset.manifest.shard_checksums
    return {dataset.manifest.objects.get(name) or (dataset.directory / name).stat().st_ino for name in names}


def assert_tars_match_index(dataset):
    """Read the shards with tarfile and Pillow, as a WebDataset reader would."""
    for split in dataset.manifest.splits:
        reader, contents = dataset.open_split(split), []
        for name in (name for name in dataset.manifest.shard_checksums if name.startswith(split)):
            with tarfile.open(dataset.files.get_path(name)) as archive:
                for image, label in zip(archive.getmembers()[::2], archive.getmembers()[1::2], strict=True):
                    contents.append(
                        (
                            np.array(Image.open(io.BytesIO(archive.extractfile(image).read()))),
                            int(archive.extractfile(label).read()),
                        )
                    )
        np.testing.assert_equal(
            contents, [(reader.read_image(i), label) for i, label in enumerate(reader.records["label"])]
        )


def make_high_bit_depth_files(names, seed=0, maximum=3000):
    pixels = np.random.default_rng(seed).integers(500, maximum, (len(names), 8, 8), dtype=np.uint16)
    return {name: encode_tiff(image) for name, image in zip(names, pixels, strict=True)}


def make_varied_files():
    """Return 8-bit, 16-bit, multi-page, duplicate, corrupt and five-band images."""
    rng, files = np.random.default_rng(1), make_noise_files(make_file_names("cat", "dog", count=8))
    files |= make_high_bit_depth_files([f"cat/deep{index}.tif" for index in range(3)])
    pages = [Image.fromarray(page) for page in rng.integers(0, 256, (3, 8, 8, 3), dtype=np.uint8)]
    bands = encode_tiff(
        rng.integers(0, 999, (8, 8, 5), dtype=np.uint16), photometric="minisblack", planarconfig="contig"
    )
    return files | {
        "dog/pages.tif": encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:]),
        "dog/copy.png": files["dog/0.png"],
        "dog/corrupt.png": b"?",
        "dog/bands.tif": bands,
    }


@pytest.mark.parametrize("kind", ["varied", "archive", "array", "masks", "tiles", "merged"])
@pytest.mark.parametrize("format", ["beton", "wds"])
def test_the_result_does_not_depend_on_the_segments(kind, format, use_small_segments, tmp_path):
    names = make_file_names("images", count=20)
    files = {
        "archive": {"a.tar": encode_tar(make_varied_files())},
        "array": {"a.npy": encode_npy(np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), dtype=np.uint8))},
        "masks": make_noise_files(names) | make_mask_files([name.replace("images", "masks") for name in names]),
    }.get(kind, make_varied_files())
    source = write_files(tmp_path / "source", files)
    sources = [source / "cat", source / "dog"] if kind == "merged" else source
    options = {"format": format} | ({"tile": 8} if kind == "tiles" else {})
    expected = fastssl.prepare(sources, out="expected", **options)
    assert bool(expected.manifest.mask_classes) == (kind == "masks")
    use_small_segments()
    assert read_files(fastssl.prepare(sources, out="out", **options)) == read_files(expected)


@pytest.mark.parametrize(("format", "is_remote"), [("beton", False), ("wds", False), ("wds", True)])
def test_a_job_that_is_interrupted_after_every_file_finishes(format, is_remote, use_small_segments, decoded, url):
    source, out = write_files(Path("source"), make_varied_files()), url if is_remote else "out"
    expected = fastssl.prepare(source, out="expected", format=format)
    use_small_segments()
    finished_markers = []
    for attempt in count():
        assert not is_prepared_dataset(out) and attempt < 60
        decoded.clear()
        # A segment has two files, and a shard has three with its marker.
        with suppress(Interruption), inject_interruption(3) as locations:
            dataset = fastssl.prepare(source, out=out, format=format)
        assert not (finished_markers and decoded)
        finished_markers += [location for location in locations if "-finished-" in location]
        if is_prepared_dataset(out):
            break
    assert attempt > 4 and len(set(finished_markers)) == len(finished_markers) > 3
    assert read_files(dataset) == read_files(expected)
    assert not [*Path().glob(".*"), *Path("home").glob("data/.*")]
    assert set(remote.list_objects(url)) == (
        {"dataset.json", *dataset.manifest.objects.values()} if is_remote else set()
    )


@pytest.mark.parametrize("file_count", [4, 11, 18], ids=["decoding", "sorting", "writing"])
def test_a_source_may_change_after_an_interruption(source, out, file_count, use_small_segments, decoded):
    use_small_segments()
    with pytest.raises(Interruption), inject_interruption(file_count):
        fastssl.prepare(source, out=out, format="wds")
    write_files(source, make_noise_files(["cat/0.png", "dog/new.png"], seed=1))
    decoded.clear()
    dataset = fastssl.prepare(source, out=out, format="wds")
    assert "cat/0.png" in decoded and (len(decoded) < 41 or file_count == 18)
    assert read_files(dataset) == read_files(fastssl.prepare(source, out="expected", format="wds"))
    assert not dataset.url or set(remote.list_objects(out)) == {"dataset.json", *dataset.manifest.objects.values()}


def test_a_job_that_is_killed_after_its_commit_is_cleaned_up(source, out, use_small_segments):
    use_small_segments()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workspace, "remove_workspace", lambda _: None)
        spool = workspace.Workspace(Path(".out.fastssl-new"), fastssl.prepare(source, out=out).url)
    assert spool.list_spool()
    fastssl.prepare(source, out=out)
    assert not spool.list_spool()


def test_an_interrupted_job_in_the_cache_is_listed_and_resumed(source, use_small_segments, decoded):
    use_small_segments()
    with pytest.raises(Interruption), inject_interruption(4):
        open_dataset(str(source))
    (entry,) = fastssl.cache()
    assert "interrupted" in entry.description
    decoded.clear()
    assert len(read_samples(open_dataset(str(source)))) == 40 and len(decoded) == 40 - 2 * 11
    assert len(fastssl.cache()) == 1


def test_another_array_does_not_reuse_the_segments_of_an_interrupted_one(use_small_segments):
    first, second = np.random.default_rng(0).integers(0, 256, (2, 30, 8, 8, 3), dtype=np.uint8)
    use_small_segments()
    for data, other in ((first, second), (list(first), list(second))):
        with pytest.raises(Interruption), inject_interruption(4):
            open_dataset(data)
        samples = read_samples(open_dataset(other))
        np.testing.assert_array_equal([samples[str(index)][2] for index in range(30)], second)


@pytest.mark.parametrize(("format", "is_remote"), [("beton", False), ("wds", False), ("wds", True)])
def test_a_missing_file_of_an_interrupted_job_is_reported(source, format, is_remote, use_small_segments, url):
    out = url if is_remote else "out"
    use_small_segments()
    with pytest.raises(Interruption), inject_interruption(15 if format == "beton" else 18) as locations:
        fastssl.prepare(source, out=out, format=format)
    if is_remote:
        remote.remove_objects(location for location in locations if location.endswith("train-00000.tar"))
    else:
        Path(".out.fastssl-new/dataset", "train.beton" if format == "beton" else "train-00000.tar").unlink()
    with pytest.raises(UsageError, match=r"inconsistent.*repeat the command"):
        fastssl.prepare(source, out=out, format=format)
    actual, expected = (fastssl.prepare(source, out=location, format=format) for location in (out, "expected"))
    assert read_files(actual) == read_files(expected)


def test_files_that_were_unreadable_are_retried(source, use_small_segments, decoded):
    expected, decode_image = fastssl.prepare(source, out="expected"), parallel_decode.decode_image

    def fail_for_most_files(path, *arguments):
        if Path(path).parent.name == "dog" or Path(path).name == "0.png":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return decode_image(path, *arguments)

    use_small_segments()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match="only 19 of 40"):
        patch.setattr(parallel_decode, "decode_image", fail_for_most_files)
        fastssl.prepare(source, out="out")
    decoded.clear()
    assert read_files(fastssl.prepare(source, out="out")) == read_files(expected) and len(decoded) == 21


def test_a_segment_that_is_deleted_during_a_job_is_reported(source, use_small_segments):
    use_small_segments()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match=r"7 decoded sample.*missing"):
        write_segment = segments.SegmentWriter.write_segment

        def write_and_delete_last(writer, name):
            index_file = write_segment(writer, name).index_file
            if not writer.is_full:
                index_file.unlink()

        patch.setattr(segments.SegmentWriter, "write_segment", write_and_delete_last)
        fastssl.prepare(source, out="out")
    assert len(read_samples(fastssl.prepare(source, out="out"))) == 40


def test_the_staging_directory_of_a_running_job_is_not_modified(source):
    for destination, start_job in (
        (Path("out").resolve(), lambda: fastssl.prepare(source, out="out")),
        (get_cache_prefix(str(source)), lambda: fastssl.cache(fastssl.cache()[0].name)),
    ):
        with workspace.open_workspace(destination) as running:
            (path := running.make_scratch_path()).touch()
            with pytest.raises(UsageError, match="another `prepare` is writing"):
                start_job()
            assert path.exists()


def test_a_job_whose_shards_another_job_deleted_is_not_published(source, url, monkeypatch):
    write_manifest = writer.write_manifest

    def write_and_start_other_job(directory, manifest):
        write_manifest(directory, manifest)
        job.WriteJob(workspace.Workspace(Path("other"), url), PrepareSpec("other"))

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="was deleted"):
        patch.setattr(writer, "write_manifest", write_and_start_other_job)
        fastssl.prepare(source, out=url)
    assert not is_prepared_dataset(url) and len(read_samples(fastssl.prepare(source, out=url))) == 40


def test_a_kill_before_the_manifest_of_equal_data_is_replaced_leaves_it_valid(source, monkeypatch):
    first, replace = fastssl.prepare(source, out="out", format="wds"), Path.replace
    os.utime(source / "cat/0.png", (1, 1))

    def replace_except_manifest(path, target):
        if path.name == "dataset.json":
            raise Interruption
        return replace(path, target)

    def decode_with_warning(*arguments, decode_image=parallel_decode.decode_image):
        capture_warning("this changes the size of decoded.bin")
        return decode_image(*arguments)

    monkeypatch.setattr(parallel_decode, "decode_image", decode_with_warning)
    monkeypatch.setattr(Path, "replace", replace_except_manifest)
    with pytest.raises(Interruption):
        fastssl.prepare(source, out="out")
    assert PreparedDataset("out").version == first.version


@pytest.mark.parametrize(("format", "is_remote"), [("beton", False), ("wds", False), ("wds", True)])
def test_peak_disk_usage(format, is_remote, use_small_segments, monkeypatch, url):
    np.save("images.npy", images := np.random.default_rng(0).integers(0, 256, (128, 128, 128, 3), dtype=np.uint8))
    use_small_segments(images.nbytes // 12)
    move_file, usages = workspace.Workspace.move_file, []

    def measure_and_move(self, path, location):
        usages.append(512 * sum(file.stat().st_blocks for file in self.root.rglob("*")))
        move_file(self, path, location)

    monkeypatch.setattr(workspace.Workspace, "move_file", measure_and_move)
    fastssl.prepare("images.npy", out=url if is_remote else "out", format=format)
    assert max(usages) / images.nbytes < (0.25 if is_remote else 1.25)


def test_added_images_are_the_only_ones_decoded_and_written(source, out, decoded):
    first = fastssl.prepare(source, out=out, format="wds")
    samples, shard_ids = read_samples(first), get_shard_ids(first)
    added = make_noise_files([f"{name}/new{index}.png" for name in ("cat", "dog") for index in range(10)], seed=1)
    write_files(source, added)
    decoded.clear()
    second = fastssl.prepare(source, out=out)
    assert sorted(decoded) == sorted(added) and shard_ids < get_shard_ids(second)
    assert second.manifest.splits["test"].images == 6 and second.manifest.identity != first.manifest.identity
    actual, expected = read_samples(second), read_samples(fastssl.prepare(source, out="expected"))
    np.testing.assert_equal({name: actual[name] for name in samples}, samples)
    np.testing.assert_equal(*({name: sample[1:] for name, sample in data.items()} for data in (actual, expected)))
    assert_tars_match_index(second)
    np.testing.assert_equal(read_samples(find_dataset(first.manifest.identity, first.location)), samples)
    np.testing.assert_equal(read_samples(first), samples)


@pytest.mark.parametrize("change", ["touch", "remove", "replace", "renumber"])
def test_only_the_shards_with_a_change_are_written_again(source, out, change, decoded):
    first = fastssl.prepare(source, out=out, format="wds")
    shard_ids, name = get_shard_ids(first), first.read_names("train")[0]
    if change == "touch":
        os.utime(source / name, (1, 1))
    elif change == "remove":
        (source / name).unlink()
    else:
        write_files(source, make_noise_files([name if change == "replace" else "ant/0.png"], seed=1))
    decoded.clear()
    second = fastssl.prepare(source, out=out)
    assert len(decoded) == (change != "remove") and (second.version == first.version) == (change == "touch")
    assert len(shard_ids - get_shard_ids(second)) == {"touch": 0, "renumber": len(shard_ids)}.get(change, 1)
    assert_tars_match_index(second)
    actual, expected = read_samples(second), read_samples(fastssl.prepare(source, out="expected"))
    np.testing.assert_equal(*({name: sample[1:] for name, sample in data.items()} for data in (actual, expected)))


def test_a_new_class_is_shuffled_among_the_others(source, decoded):
    samples = read_samples(fastssl.prepare(source, out="out", format="wds"))
    write_files(source, make_noise_files(make_file_names("zebra", count=20), seed=1))
    decoded.clear()
    dataset = fastssl.prepare(source, out="out")
    labels, actual = dataset.open_split("train").records["label"], read_samples(dataset)
    assert set(labels[:18]) == set(labels[-18:]) == {0, 1, 2} and len(decoded) == 20
    np.testing.assert_equal({name: actual[name] for name in samples}, samples)


def test_images_that_get_a_label_extend_the_holdout():
    names = [f"{index}.png" for index in range(60)]
    source = write_files(Path("source"), make_noise_files(names))
    for labeled_count in (10, 60):
        rows = (f"{name},{'ab'[index % 2]}\n" for index, name in enumerate(names[:labeled_count]))
        (source / "labels.csv").write_text("name,label\n" + "".join(rows))
        dataset = fastssl.prepare(source, out="out", format="wds", labels=source / "labels.csv")
        assert dataset.manifest.splits["test"].images == labeled_count // 10


def test_an_added_duplicate_joins_the_split_of_its_original(source):
    first = fastssl.prepare(source, out="out", format="wds")
    for split in ("train", "test"):
        original = source / first.read_names(split)[0]
        shutil.copyfile(original, original.with_name(f"{split}-copy.png"))
    samples = read_samples(fastssl.prepare(source, out="out"))
    assert {Path(name).name: split for name, (split, *_) in samples.items() if "copy" in name} == {
        "train-copy.png": "train",
        "test-copy.png": "test",
    }


def test_added_images_keep_the_intensity_range_and_the_notes(decoded):
    source = write_files(Path("source"), make_varied_files())
    first = fastssl.prepare(source, out="out", format="wds")
    write_files(source, make_high_bit_depth_files(["cat/bright.tif"], seed=1, maximum=6000))
    decoded.clear()
    second = fastssl.prepare(source, out="out")
    assert sorted(decoded) == ["cat/bright.tif", "dog/bands.tif", "dog/corrupt.png"]  # skipped files are tried again
    assert second.manifest.levels == first.manifest.levels != fastssl.prepare(source).manifest.levels
    assert (
        second.manifest.skipped == first.manifest.skipped
        and second.manifest.summary[-2:] == first.manifest.summary[-2:]
    )


def test_a_corrupt_decoded_index_causes_a_full_decode(source, decoded, capsys):
    fastssl.prepare(source, out="out", format="wds")
    with Path("out/decoded.bin").open("r+b") as file:
        file.seek(100)
        file.write(b"corrupt")
    (source / "cat/0.png").unlink()
    decoded.clear()
    assert len(read_samples(fastssl.prepare(source, out="out"))) == len(decoded) == 39
    assert "decoded.bin" in capsys.readouterr().err


def test_data_without_its_decoded_index_opens_and_is_archived(source):
    samples = read_samples(first := fastssl.prepare(source, out="out", format="wds"))
    Path("out/decoded.bin").unlink()
    np.testing.assert_equal(read_samples(PreparedDataset("out")), samples)
    (source / "cat/0.png").unlink()
    assert len(read_samples(fastssl.prepare(source, out="out"))) == 39
    np.testing.assert_equal(read_samples(find_dataset(first.manifest.identity, first.location)), samples)


def test_a_kill_after_the_previous_version_is_archived_changes_nothing(source, monkeypatch):
    for out in ("out", "expected"):
        fastssl.prepare(source, out=out, format="wds")
    write_files(source, make_noise_files([f"cat/new{index}.png" for index in range(10)], seed=1))
    archive_version = output_directory._archive_version
    with monkeypatch.context() as patch, pytest.raises(Interruption):
        patch.setattr(workspace.shutil, "rmtree", lambda *_, **__: None)  # a killed process does not clean up
        patch.setattr(output_directory, "_archive_version", lambda data: archive_version(data) or raise_interruption())
        fastssl.prepare(source, out="out")
    assert not Path("out").exists()
    assert read_files(fastssl.prepare(source, out="out")) == read_files(fastssl.prepare(source, out="expected"))
    assert not Path(".out.fastssl-new").exists()


def test_the_validation_split_is_a_random_sample_after_images_are_added(source):
    fastssl.prepare(source, out="out", format="wds")
    write_files(source, make_noise_files([f"cat/new{index}.png" for index in range(40)], seed=1))
    validation_names = []
    for modification_time in (1, 2):
        os.utime(source / "cat/0.png", (modification_time,) * 2)
        dataset = fastssl.prepare(source, out="out")
        train, validation = Splits.from_dataset(dataset, 30)
        assert sorted([*train.indices, *validation.indices]) == list(range(len(train.reader)))
        validation_names.append(dataset.read_sample_names("train", validation.indices))
    assert validation_names[0] == validation_names[1] and 10 <= sum("new" in name for name in validation_names[0]) <= 20


def test_equal_data_keeps_its_shards_if_the_shard_size_differs(source, monkeypatch):
    first = fastssl.prepare(source, out="out", format="wds")
    del (fields := json.loads(Path("out/dataset.json").read_text()))["files"]["decoded.bin"]
    Path("out/dataset.json").write_text(json.dumps(fields, indent=2))
    Path("out/decoded.bin").unlink()
    monkeypatch.setattr(shards, "MAX_SHARD_SAMPLES", 4)
    os.utime(source / "cat/0.png", (1, 1))
    np.testing.assert_equal(read_samples(second := fastssl.prepare(source, out="out")), read_samples(first))
    assert second.manifest.source_fingerprint != first.manifest.source_fingerprint


def test_an_output_url_is_checked(source, url):
    with pytest.raises(UsageError, match="--format beton"):
        fastssl.prepare(source, out=url, format="beton")
    with pytest.raises(UsageError, match="inside the source"):
        fastssl.prepare(url, out=f"{url}/prepared")
    remote.write_object(f"{url}/dataset.json", b"mine")
    with pytest.raises(UsageError, match=r"contains dataset\.json.*--overwrite"):
        fastssl.prepare(source, out=url)
    with pytest.raises(UsageError, match="is an object"):
        fastssl.prepare(source, out=f"{url}/dataset.json")
    assert fastssl.prepare(source, out=url, overwrite=True).manifest.format == "wds"
    assert remote.read_object(f"{url}/dataset.json.old") == b"mine"
    remote.remove_objects([f"{url}/dataset.json.old"])
    with pytest.raises(UsageError, match=r"prepared data of .*source.*--overwrite"):
        fastssl.prepare(source / "cat", out=url)


def run_on_ranks(rank_count, *arguments):
    command = [*TORCHRUN, f"--nproc-per-node={rank_count}", small_parts.__file__, SEGMENT_BYTES, SHARD_SAMPLES]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run_command(list(map(str, [*command, *arguments])), env=environment)


@pytest.mark.slow
def test_two_ranks_resume_the_job_of_one_process_in_a_bucket(s3, use_small_segments):
    for name, data in make_varied_files().items():
        remote.write_object(f"{s3.url}/source/{name}", data)
    source, out = f"{s3.url}/source", f"{s3.url}/data"
    expected = fastssl.prepare(source, out="expected", format="wds")
    use_small_segments()
    with pytest.raises(Interruption), inject_interruption(2):
        fastssl.prepare(source, out=out)
    s3.proxy.requests.clear()
    result = run_on_ranks(2, "prepare", source, "--out", out)
    assert result.returncode == 0 and "2 of 2 ranks participate" in result.stderr, result.stderr
    reads = [path for method, path in s3.proxy.requests if method == "GET" and path.endswith(".png")]
    assert 0 < len(reads) == len(set(reads)) < 18 and result.stdout.count("Prepared") == 1
    assert read_files(PreparedDataset(out)) == read_files(expected)


@pytest.mark.slow
def test_all_ranks_prepare_the_data_of_a_run(source, tiny):
    result = run_on_ranks(2, "train", *make_flags(**tiny | {"data": source, "max_steps": 1, "out": "run"}))
    assert result.returncode == 0 and "2 of 2 ranks participate" in result.stderr, result.stderr
    assert read_files(open_dataset(str(source))) == read_files(fastssl.prepare(source, out="expected"))
