"""Run in one process or under torchrun: runs each pass that ranks divide, and saves its results and counts.

Under torchrun, ranks 0 and 1 share a cache, and rank 2 has its own, like another node.
"""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import fastssl
from fastssl.config.recipes import load_recipe
from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.step import TrainStep
from fastssl.inference import extractor, teacher_features
from fastssl.inference.preprocessing import EvalTransform
from fastssl.runtime import flag_poller
from fastssl.runtime.distributed import init_distributed
from fastssl.training.run_spec import build_base_spec
from fastssl_pipelines.preparation.prepare import open_dataset


@contextmanager
def count_calls(owner, name, counts, key, get_weight=lambda *_: 1):
    original = getattr(owner, name)

    def call_original(*arguments, **options):
        counts[key] += get_weight(*arguments)
        return original(*arguments, **options)

    with patch.object(owner, name, call_original):
        yield


def count_images(counts, key):
    return count_calls(EvalTransform, "__call__", counts, key, lambda _, batch, *__: len(batch.descriptors))


def create_trainer(options, distributed, recipe=None):
    config = load_recipe(recipe, **options)
    resources = Resources(open_dataset(config.dataset.data), torch.device("cpu"), distributed)
    return build_trainer(*build_base_spec(config, resources), resources)


@patch.dict(extractor.PIXELS_PER_BATCH, cpu=1)
@patch.object(extractor, "MIN_INT8_BATCH_SIZE", 16)
@patch.multiple(teacher_features, PART_IMAGE_COUNT=10, FIRST_PART_IMAGE_COUNT=16)
def collect_inference_results(options, distributed, counts):
    results, prefix = {}, f"{distributed.world_size}-"
    trainer = create_trainer(options | {"teacher": "model", "dense_weight": 1, "branches": 1}, distributed)
    with count_images(counts, "teacher"):
        trainer.cache_teacher_features()
    (teacher,) = trainer.teacher_features
    arrays = teacher.get_features("train"), teacher.get_features("test"), teacher.get_grids()
    results["teacher"] = list(map(np.array, arrays))
    with count_images(counts, "eval"):
        results["scores"] = fastssl.eval("model", "photos", all_ranks=True)
    with count_images(counts, "embed"):
        fastssl.embed("model", "photos", f"{prefix}photos.npz", all_ranks=True)
    fastssl.embed("model", "photos", f"{prefix}cached.npz", all_ranks=True)
    fastssl.embed("model", "pages", f"{prefix}pages.npz", dense=True, all_ranks=True)
    fastssl.embed("model", options["data"], f"{prefix}prepared.npz", dense=True, all_ranks=True)
    fastssl.embed("model", "pair.npz", f"{prefix}pair.npz", dense=True, all_ranks=True)
    with count_images(counts, "final"):
        fastssl.train("byol", f"{prefix}run", **options | {"max_steps": 11, "eval_every": 1, "lr": 1e-5})
    return results


def count_collectives(options, distributed, counts):
    """Count the gathers of one step, with the targets in lockstep and without."""
    for key in ("lockstep", "sequential"):
        trainer = create_trainer(options | {"backbone": "resnet18", "branches": 3}, distributed, "byol")
        trainer.objective.teachers["moving"].uses_lockstep &= key == "lockstep"
        with count_calls(torch.distributed, "all_gather_into_tensor", counts, key):
            counts[f"{key} loss"] = trainer.train_step(0, trainer.iter_batches(0, 1)).losses["loss"].item()


@patch.object(flag_poller, "POLL_SECONDS", 1000)
def stop_on_last_rank(options, distributed, counts):
    """Only the last rank receives a signal, in its ninth step."""

    def send_signal(step, step_index, batches):
        if step_index == 8 and distributed.rank == distributed.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return 1

    with (
        count_calls(TrainStep, "__call__", counts, "steps", send_signal),
        count_calls(type(distributed), "all_reduce_max", counts, "host reductions", lambda *_: counts["steps"] > 0),
    ):
        try:
            fastssl.train("byol", "stopped", **options | {"max_steps": 1000})
        except SystemExit as error:
            counts["exit code"] = error.code


if __name__ == "__main__":
    options, counts = json.loads(sys.argv[1]), Counter()
    with init_distributed(torch.device("cpu")) as distributed:
        os.environ["FASTSSL_HOME"] = str(Path(f"node{distributed.rank // 2}").resolve())
        results = collect_inference_results(options, distributed, counts)
        count_collectives(options, distributed, counts)
        stop_on_last_rank(options, distributed, counts)
        torch.save(results | {"counts": counts}, f"rank{distributed.rank}.pt")
