"""Training on data that does not fit."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.storage import dataset as storage
from fastssl_pipelines.storage import splits
from fastssl_pipelines.storage.dataset import PreparedDataset
from fastssl_pipelines.storage.sharded_reader import StoredSplit
from support.helpers import assert_same_weights, fail_at_step, make_flags, read_metrics
from support.sharded_data import prepare_shards


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return prepare_shards(tmp_path_factory.mktemp("shards")).directory


@pytest.fixture
def lazy_index(monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOADED_IMAGE_COUNT", 100)
    monkeypatch.setattr(splits, "SAMPLE_IMAGE_COUNT", 30)


def list_epoch(trainer):
    return np.concatenate([batch.indices for batch in trainer.iter_batches(0, trainer.schedule.steps_per_epoch)])


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_data_that_fits_is_fully_shuffled(make_trainer, directory, prefix):
    trainer = make_trainer(data=f"{prefix}{directory}", seed=5)
    assert "shard_order" not in trainer.spec.model_dump()
    np.testing.assert_array_equal(list_epoch(trainer), np.random.default_rng([5, 0]).permutation(400))


@pytest.mark.parametrize("options", [{}, {"validation": 50}, {"classes": ["0", "2"]}])
def test_a_windowed_epoch_covers_the_training_images(make_trainer, directory, lazy_index, options):
    trainer = make_trainer(data=str(directory), **options)
    expected, epoch = trainer.splits.train.expand_sample().indices, list_epoch(trainer)
    assert trainer.spec.shard_order.window_size == 2 and len(expected) > 260
    assert len(set(epoch)) == len(expected) // 8 * 8 and set(epoch) <= set(expected)


@pytest.mark.slow
def test_a_run_with_a_lazy_index_never_loads_it(tiny, directory, lazy_index, monkeypatch):
    monkeypatch.delattr(StoredSplit, "read_table")
    monkeypatch.delattr(PreparedDataset, "_read_names_file")
    options = tiny | {"data": f"file://{directory}", "recipe": "byol"}
    run = RunDirectory(fastssl.train(**options, out="run"))
    assert run.scores_path.exists() and run.report_path.exists()
    fastssl.preview("views.png", data=str(directory))


@pytest.mark.slow
def test_finetune_trains_on_all_labels_of_a_lazy_index(directory, lazy_index, finished_run):
    run = RunDirectory(fastssl.finetune(finished_run, data=directory, epochs=1, batch_size=40, out="run"))
    assert run.load_spec().shard_order and run.load_spec().step_count >= 8


@pytest.mark.slow
def test_the_order_is_stored_so_a_larger_cache_changes_nothing(tiny, directory, monkeypatch):
    options = tiny | {"data": f"file://{directory}", "recipe": "byol", "checkpoint_every": 4}
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", "300kB")
    reference = fastssl.train(**options, out="reference")
    assert json.loads((reference / "run.json").read_text())["shard_order"]["window_size"] == 2
    with fail_at_step(6):
        fastssl.train(**options, out="run")
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", "1GB")
    assert_same_weights(fastssl.train(out="run"), reference)


def test_a_run_does_not_resume_on_other_shards(tiny, tmp_path, lazy_index):
    options = tiny | {"data": str(prepare_shards(tmp_path).directory), "recipe": "byol"}
    with fail_at_step(1):
        fastssl.train(**options, out="run")
    (tmp_path / "prepared").rename("deleted")
    prepare_shards(tmp_path, shard_size=20)
    with pytest.raises(fastssl.UsageError, match="not divided into the shards"):
        fastssl.train(out="run")


@pytest.mark.slow
def test_two_ranks_that_share_a_small_cache_match_one_process(tiny, directory, monkeypatch):
    monkeypatch.setenv("FASTSSL_SHARD_CACHE_SIZE", "300kB")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = tiny | {"data": f"file://{directory}", "recipe": "byol", "optimiser": "sgd", "lr": 1e-4, "log_every": 1}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "fastssl", "train", *make_flags(**options, out="ranks")]
    subprocess.run(command, check=True, timeout=600)
    runs = Path("ranks"), fastssl.train(**options, out="reference")
    actual, expected = ([row["loss"] for row in read_metrics(run)] for run in runs)
    assert RunDirectory("ranks").load_spec().shard_order and actual == pytest.approx(expected, rel=1e-3)
