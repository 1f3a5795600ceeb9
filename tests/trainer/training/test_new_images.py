"""Continuing a run with --init when images are added."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastssl
from fastssl import cli
from fastssl.commands.parser import parse_arguments
from fastssl.config.recipes import load_recipe
from fastssl.runs.arguments import TrainArguments, resolve_config
from fastssl.runs.datasets import open_config_dataset, open_evaluation_splits, open_run_splits, split_dataset
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.run_spec import create_trainer
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.sources.read_options import DEFAULT_READ_OPTIONS
from fastssl_pipelines.utils.errors import UsageError
from support.helpers import fail_at_step
from support.images import encode_npy, make_file_names, make_noise_files, write_files

OPTIONS = {"backbone": "convnet", "batch_size": 4, "hidden": 16, "max_steps": 2}


def add_images(directory, seed, count=15):
    names = [name.replace("/", f"/{seed}-") for name in make_file_names("cat", "dog", count=count)]
    write_files(Path(directory), make_noise_files(names, seed))


def save_run(path, **options):
    """Write only the spec of a run, which is all that its data depends on."""
    config = load_recipe("byol", **OPTIONS, **options)
    spec = create_trainer(config, open_config_dataset(config), torch.device("cpu")).spec
    Path(path).mkdir()
    RunDirectory(path).save_spec(spec)
    return spec


def read_file_names(dataset, splits):
    names = ((dataset.read_names(subset.split), subset.indices) for subset in splits)
    return [{"/".join(split_names[index].split("/")[-2:]) for index in indices} for split_names, indices in names]


def open_continued(**options):
    config = load_recipe(init="run", **options)
    dataset = open_config_dataset(config)
    return dataset, split_dataset(dataset, config.dataset)


@pytest.mark.parametrize("validation", [0, 5])
@pytest.mark.parametrize("layout", ["grown", "moved", "added", "other bands"])
def test_images_keep_their_split(layout, validation):
    add_images("photos", 1)
    train, held_out = read_file_names(*open_run_splits(save_run("run", data="photos", validation=validation)))
    add_images("more" if layout == "added" else "photos", 2)
    data = {"moved": "moved", "added": ["more", "photos"]}.get(layout, "photos")
    if layout == "moved":
        shutil.move("photos", "moved")
    bands = {"bands": "2"} if layout == "other bands" else {}
    new_train, new_held_out = read_file_names(*open_continued(data=data, validation=validation, **bands))
    assert train < new_train and held_out <= new_held_out and len(held_out) >= 3
    if layout == "grown" and not validation:
        assert read_file_names(*open_evaluation_splits(["run"], data, DEFAULT_READ_OPTIONS, None))[1] == new_held_out
        assert train & set(open_dataset(data).read_names("test"))  # without --init, as before


def test_a_subset_of_the_training_images_keeps_its_holdout_with_a_warning(capsys):
    add_images("photos", 1)
    for name in read_file_names(*open_run_splits(save_run("run", data="photos")))[1]:
        Path("photos", name).unlink()
    assert open_continued(data="photos")[1].can_evaluate
    assert "trained on all of these labelled images" in capsys.readouterr().err


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_a_run_of_the_cpu_recipe_continues_with_that_recipe(finished_run, device_type):
    def resolve_options(**options):
        return resolve_config(TrainArguments.parse(None, None, options), device_type).to_options()

    shutil.copytree(finished_run, "run")
    assert resolve_options(init="run")["optimiser"] == "adamw"
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"recipe": "cpu"}))
    expected = {"optimiser": "muon", "method": "simclr", "backbone": "convnet", "size": 16}
    assert expected.items() <= resolve_options(init="run").items()
    assert resolve_options(init="run", lr=1e-4)["optimiser"] == "adamw"


def test_bands_axes_tile_and_intensity_range_carry_over():
    for name, limit in {"week1": 1000, "week2": 3000}.items():
        scenes = np.random.default_rng(limit).integers(0, limit, (2, 5, 32, 32), dtype=np.uint16)
        write_files(Path(name), {f"{index}.npy": encode_npy(scene) for index, scene in enumerate(scenes)})
    spec = save_run("run", data="week1", bands="5 2", axes="CHW", tile=16)
    for options in ({"data": "week2"}, {"data": ["week1", "week2"]}, {"data": "week2", "bands": "5 2"}):
        manifest = open_continued(**options)[0].manifest
        assert (manifest.picked_bands, manifest.reading["tile"], manifest.reading["axes"]) == ((5, 2), 16, "CHW")
        assert manifest.levels == spec.intensity_range
    manifest = open_continued(data="week2", bands="1 3", tile=0)[0].manifest
    assert (manifest.picked_bands, manifest.image_count) == ((1, 3), 2) and min(manifest.levels.white) > 2900


@pytest.mark.parametrize("options", [{"method": "simclr", "domain": "microscopy", "lr": 0.1}, {"init": "base"}])
def test_the_continuation_command_keeps_the_options_of_the_run(options, finished_run):
    shutil.copytree(finished_run, "base")
    add_images("photos", 1, count=3)
    spec = save_run("run", data="photos", **options)
    shutil.copy("base/backbone.safetensors", "run")
    with pytest.raises(UsageError, match="--max-steps was 2, is 3") as error:
        fastssl.train(out="run", max_steps=3)
    flags = parse_arguments(shlex.split(str(error.value).partition("run: fastssl ")[2]))
    recipe, out, _ = map(flags.pop, ("recipe", "out", "command"))
    config = resolve_config(TrainArguments.parse(recipe, out, flags), "cpu")
    ignored = {"data", "init", "max_steps"}
    assert config.to_options(exclude=ignored) == spec.config.to_options(exclude=ignored)
    assert (config.model.init, config.schedule.max_steps, out) == ("run", 3, "run-2")


@pytest.mark.slow
def test_a_run_with_a_custom_loss_is_continued_from_python(tiny):
    class SquaredNorm(fastssl.LossTerm):
        def forward(self, outputs):
            return outputs.student["global"].projections.square().mean()

    fastssl.train(**tiny | {"method": SquaredNorm, "max_steps": 1}, out="run")
    options = tiny | {"method": SquaredNorm, "max_steps": 2}
    with pytest.raises(UsageError, match=r"fastssl.train with init='run', recipe='run/config.toml', out='run-2'$"):
        fastssl.train(**options, out="run")
    run = fastssl.train(**options | {"init": "run", "recipe": "run/config.toml", "out": "run-2"})
    assert RunDirectory(run).is_finished


@pytest.mark.slow
def test_resuming_with_new_images_prints_a_command_that_continues_the_run(capsys):
    add_images("photos", 1)
    fastssl.train("byol", "run", data="photos", **OPTIONS)
    add_images("photos", 2)
    fastssl.train(out="run", data=["photos"])
    assert "run: fastssl train --init run --recipe run/config.toml --out run-2" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"--max-steps was 2, is 3.* --init run .* --out run-2 .*--max-steps 3"):
        fastssl.train(out="run", max_steps=3)
    add_images("new photos", 3)
    with pytest.raises(UsageError, match="are not those it trained on") as error:
        fastssl.train(out="run", data=["photos", "new photos"], hidden=16)
    with fail_at_step(1):
        cli.main([*shlex.split(str(error.value).partition("run: fastssl ")[2]), "--checkpoint-every", "1"])
    expected = read_file_names(*open_run_splits(spec := RunDirectory("run-2").load_spec()))
    assert sum(map(len, expected)) == 90 and spec.backbone.name == "convnet"
    for directory in ("home", "run"):  # the run alone must suffice to prepare its data again
        shutil.rmtree(directory)
    assert RunDirectory(fastssl.train(out="run-2", data=["photos", "new photos"])).is_finished
    assert read_file_names(*open_run_splits(spec)) == expected


@pytest.mark.slow
def test_a_recipe_file_and_a_python_list_name_several_sources():
    add_images("week1", 1, count=3)
    add_images("week2", 2, count=3)
    Path("both.toml").write_text('data = ["week1", "week2"]')
    assert fastssl.preview("views.png", "both.toml").exists()
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)
    run = fastssl.train("byol", data=[Path("week1"), images, "week2"], **OPTIONS)
    assert open_run_splits(RunDirectory(run).load_spec()).dataset.manifest.image_count == 16
