"""`finetune` on tiny images. scikit-learn scores the predictions of the loaded model as the oracle."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, f1_score, jaccard_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import fastssl
from fastssl import UsageError
from fastssl.cli import main
from fastssl.config.recipes import load_recipe
from fastssl.config.task_spec import TaskSpec
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.engine.schedule import Schedule
from fastssl.engine.step import TrainStep
from fastssl.engine.step_inputs import StepInputs
from fastssl.evaluation import task_protocol
from fastssl.inference.task_model import load_task_model
from fastssl.models.convnets import build_convnet
from fastssl.models.dense_features import add_stage_pooling
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.task_heads import build_task_head
from fastssl.models.weights import load_weights
from fastssl.objectives.distillation import FrozenTeacher
from fastssl.objectives.objective import Objective
from fastssl.runs.checkpoints import load_checkpoint
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.task_data import TaskSplits, list_epoch_indices, make_task_spec
from fastssl.training.finetuning import default_teacher, selection, smoothing
from fastssl.training.run_spec import create_trainer
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage.splits import Splits
from fastssl_pipelines.utils.list_cells import decode_label_sets, encode_label_sets
from support.helpers import fail_at_step, make_flags, read_csv_rows, read_metrics, run_command, run_steps
from support.transformers_models import save_model

SIZE = 24
COLORS = ((0, 0, 0), (0, 0, 255), (255, 0, 0))  # of the masks
NAMES = ("blue", "red")
OPTIONS = {"device": "cpu", "precision": "fp32", "batch_size": 8, "max_steps": 6}
TRAIN_COUNT, TEST_COUNT, FEW_LABEL_COUNT = 60, 12, 6


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Noisy images with a blue square, a red square, both or neither, and their masks and label tables."""
    root, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    rows = ["file,label,tags,few"]
    for index in range(TRAIN_COUNT + TEST_COUNT):
        split, mask = "train" if index < TRAIN_COUNT else "test", np.zeros((SIZE, SIZE, 3), np.uint8)
        present = [bit for bit in range(2) if index >> bit & 1]
        for bit in present:
            top, left = rng.integers(0, 14), 12 * bit + rng.integers(0, 3)
            mask[top : top + 10, left : left + 9] = COLORS[1 + bit]
        image = mask // 3 + rng.integers(0, 170, mask.shape, np.uint8)
        for kind, pixels in {"images": image, "masks": mask}.items():
            (root / "data" / split / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / "data" / split / kind / f"{index}.png")
        few = "" if FEW_LABEL_COUNT <= index < TRAIN_COUNT else index % 2
        rows.append(f"{split}/images/{index}.png,{index % 4},{'|'.join(NAMES[bit] for bit in present) or '[]'},{few}")
    (root / "table.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def datasets(source):
    columns = {"classification": "label", "multi_label": "multi=tags", "few": "few", "segmentation": "label"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(source / "home"))
        return {
            name: fastssl.prepare(
                source / "data",
                out=source / name,
                labels=f"{source / 'table.csv'}:{column}",
                masks="*/masks/*" if name == "segmentation" else "none",
                exclude=None if name == "segmentation" else ["masks"],
            ).directory
            for name, column in columns.items()
        }


@pytest.fixture
def finetune(datasets, local_models):
    def run(name, **options):
        return fastssl.finetune(local_models["test_resnet"], datasets[name], **OPTIONS | options)

    return run


def read_test_files(source, kind):
    paths = (source / "data/test" / kind / f"{index}.png" for index in range(TRAIN_COUNT, TRAIN_COUNT + TEST_COUNT))
    return np.stack([np.array(Image.open(path)) for path in paths])


def score_with_sklearn(run, source):
    task, encoder, network = load_task_model(run)
    images = (read_test_files(source, "images") / 255 - encoder.preprocessing.mean) / encoder.preprocessing.std
    with torch.no_grad():
        logits = network(torch.tensor(images, dtype=torch.float32).movedim(3, 1)).numpy()
    indices = np.arange(TRAIN_COUNT, TRAIN_COUNT + TEST_COUNT)
    if task.kind == "classification":
        return accuracy_score((indices % 4).astype(str), np.array(task.class_names)[logits.argmax(1)])
    if task.kind == "multi_label":
        assert task.class_names == NAMES
        return f1_score(np.stack([indices & 1, indices >> 1 & 1], 1), logits > 0, average="macro")
    assert task.mask_values == COLORS
    predicted = np.array(task.mask_values)[logits.argmax(1)]
    true, predicted = ((colors @ (2, 0, 1)).ravel() for colors in (read_test_files(source, "masks"), predicted))
    return jaccard_score(true, predicted, average="macro")


@pytest.mark.parametrize("kind", ["classification", "multi_label", "segmentation"])
def test_the_reported_score_is_that_of_the_loaded_model(finetune, source, kind, capsys):
    run = finetune(kind, blend=[1], size=SIZE)
    scores = RunDirectory(run).load_task_scores()
    assert RunDirectory(run).load_spec().task.kind == kind and scores["images"] == TEST_COUNT
    assert scores["finetuned"]["score"] == pytest.approx(100 * score_with_sklearn(run, source), abs=0.1)
    sentence = f"Fine-tuned {scores['metric']} {scores['finetuned']['score']:.1f}% ("
    assert sentence in capsys.readouterr().err and sentence in (run / "report.html").read_text()
    main(["eval", str(run)])
    assert sentence in capsys.readouterr().out


@pytest.mark.slow
def test_a_segmenter_learns_more_than_its_probe(finetune):
    scores = RunDirectory(finetune("segmentation", max_steps=120, size=SIZE)).load_task_scores()
    assert scores["finetuned"]["score"] > scores["frozen_probe"]["score"] + 10


def test_a_classifier_flags_images_unlike_its_labeled_ones(finetune, source):
    run = finetune("classification", blend=[1], size=SIZE)
    stripes = np.resize(np.uint8([0, 255]), (SIZE, 3, SIZE)).transpose(0, 2, 1).copy()
    result = fastssl.predict(run, [stripes, *read_test_files(source, "images")], out="labels.csv")
    is_outlier, *false_alarms = (int(row["is_outlier"]) for row in read_csv_rows("labels.csv"))
    assert is_outlier and sum(false_alarms) <= TEST_COUNT / 3 and result.outlier_count == 1 + sum(false_alarms)
    RunDirectory(run).outlier_detector_path.write_text("{")
    with pytest.raises(UsageError, match=r"outliers\.json is corrupt"):
        fastssl.predict(run, [stripes], out="labels.csv")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "resnet", "convnext", "swin"])
def test_a_multi_stage_classifier_trains_and_exports(datasets, local_models, source, name):
    pytest.importorskip("onnxscript")
    if name not in local_models:
        pytest.importorskip("transformers")
        save_model(name, "model")
    model, options = local_models.get(name, "local-dir:model"), {"size": 32, "grad_checkpointing": True, "blend": [1]}
    run = fastssl.finetune(model, datasets["classification"], **OPTIONS | options)
    assert len(load_task_model(run).network.head.stage_dims) > 1
    fastssl.export(run, "classifier.onnx")
    for index, path in enumerate([run, "classifier.onnx"]):
        fastssl.predict(path, source / "data/test/images", out=f"{index}.csv")
    expected, actual = ([row["label"] for row in read_csv_rows(f"{index}.csv")] for index in range(2))
    assert actual == expected and len(set(expected)) > 1


@pytest.mark.slow
def test_a_multi_stage_classifier_is_fused_and_compiles_whole(datasets):
    config = load_recipe("finetune", method="classification", backbone="resnet10t", size=SIZE, **OPTIONS)
    trainer = create_trainer(config, open_dataset(datasets["classification"]), torch.device("cpu"))
    assert trainer.objective.student.backbone.applied_fusions["frozen"] == 14  # all of its BatchNorm layers
    trainer.objective.compile_modules("aot_eager", fullgraph=True)
    assert np.isfinite(run_steps(trainer, 0, 2)).all()


def test_a_diverged_run_keeps_the_probe_until_blend_1(finetune, source):
    run = RunDirectory(finetune("classification", lr=4, size=SIZE))
    torch.testing.assert_close(load_weights(run.weights_path), load_weights(run.initial_weights_path))
    torch.testing.assert_close(load_weights(run.head_weights_path), load_weights(run.probe_weights_path))
    probe_score = run.load_task_scores()["frozen_probe"]["score"]
    assert probe_score == pytest.approx(100 * score_with_sklearn(run.path, source), abs=0.1)
    fastssl.train(out=run.path, blend=[1])
    assert run.load_task_scores()["finetuned"]["score"] < probe_score


@pytest.mark.slow
@pytest.mark.parametrize("name", ["few", "segmentation"])
def test_a_resumed_run_equals_an_uninterrupted_one(finetune, local_models, name):
    options = {"blend": [1], "checkpoint_every": 2} | (
        {"teacher": local_models["test_resnet"]} if name == "few" else {}
    )
    expected = RunDirectory(finetune(name, **options))
    with fail_at_step(3):
        finetune(name, out="resumed", **options)
    with pytest.raises(UsageError, match="unfinished"):
        load_task_model("resumed")
    resumed = RunDirectory(finetune(name, out="resumed", **options))
    for path in ("weights_path", "head_weights_path"):
        actual = load_weights(getattr(resumed, path))
        torch.testing.assert_close(actual, load_weights(getattr(expected, path)), atol=0, rtol=0)


def test_a_segmenter_does_not_resume_on_other_masks(finetune, source, local_models):
    with fail_at_step(0):
        finetune("segmentation", out="run")
    options = {"labels": f"{source / 'table.csv'}:label", "masks": "*/masks/*", "mask_ignore": "255,0,0"}
    with pytest.raises(UsageError, match=r"the masks in .* are not those it trained on"):
        fastssl.finetune(local_models["test_resnet"], source / "data", "run", **options)


@pytest.mark.slow
def test_a_module_is_finetuned_with_a_time_budget(datasets):
    module = build_convnet()
    run = fastssl.finetune(module, datasets["segmentation"], minutes=0.002, size=SIZE, device="cpu")
    assert load_task_model(run, module).network(torch.zeros(1, 3, SIZE, SIZE)).shape == (1, len(COLORS), SIZE, SIZE)


@pytest.mark.slow
def test_few_labels_all_train_and_the_run_works_as_a_model(finetune, datasets, capsys):
    run = finetune("few")
    messages = " ".join(capsys.readouterr().err.split())
    assert "54 images have no label, and are not used" in messages and "too few annotated images" in messages
    assert len(load_task_model(fastssl.finetune(run, datasets["classification"], **OPTIONS)).task.class_names) == 4
    assert fastssl.predict(run, datasets["few"], out="labels.csv").outlier_count is None
    assert "task" not in fastssl.eval(run, datasets["multi_label"])


@pytest.fixture
def local_default_teacher(local_models, monkeypatch):
    monkeypatch.setattr(default_teacher, "DEFAULT_TEACHER", local_models["test_resnet"])
    monkeypatch.setattr(default_teacher, "MIN_UNLABELED_COUNT", 10)


@pytest.mark.slow
def test_mostly_unlabeled_data_gets_a_teacher_unless_it_is_none(finetune, local_default_teacher):
    for name, options, teacher_count in [("few", {}, 1), ("few", {"teacher": "none"}, 0), ("classification", {}, 0)]:
        run = RunDirectory(finetune(name, size=SIZE, **options))
        assert len(run.load_spec().teachers) == teacher_count
        assert finetune(name, out=run.path, size=SIZE, **options) == run.path


def test_the_default_teacher_fits_the_time_budget_and_is_optional(datasets, local_default_teacher, monkeypatch):
    dataset = open_dataset(datasets["few"])

    def get_teacher_size(minutes):
        config = load_recipe("finetune", method="classification", device="cpu", minutes=minutes)
        return default_teacher.select_default_teacher(config, dataset).get("teacher_size")

    full_minutes = (TRAIN_COUNT + TEST_COUNT) / default_teacher.CPU_IMAGES_PER_MINUTE
    assert [get_teacher_size(full_minutes / divisor) for divisor in (1, 4, 9)] == [224, 112, None]
    monkeypatch.setattr(default_teacher, "DEFAULT_TEACHER", "local-dir:missing")
    assert get_teacher_size(None) is None


@pytest.mark.slow
def test_a_teacher_that_is_less_accurate_than_the_model_labels_nothing(finetune, capsys):
    teacher = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1, stride=1000), torch.nn.Flatten())  # sees one pixel
    run = RunDirectory(finetune("classification", teacher=teacher, size=SIZE))
    assert "its labels are not used" in " ".join(capsys.readouterr().err.split())
    assert load_checkpoint(run)["objective"]["terms.classification.pseudo_label_weight"] == 0


def test_smoothing_and_regression_match_scikit_learn():
    features = torch.nn.functional.normalize(torch.randn(40, 8, generator=torch.Generator().manual_seed(0)))
    neighbors = NearestNeighbors(n_neighbors=6, metric="cosine").fit(features)
    distances = neighbors.kneighbors_graph(features, mode="distance").toarray()
    graph = neighbors.kneighbors_graph(features).toarray() * (1 - distances).clip(0) ** 3
    expected = normalize((graph + graph.T) @ normalize((graph + graph.T) @ features.numpy()))
    np.testing.assert_allclose(smoothed := smoothing.smooth_features(features), expected, atol=1e-5)
    smoothing.regress_logits(layer := torch.nn.Linear(8, 8), features, smoothed)
    expected = Ridge(smoothing.RIDGE_PENALTY).fit(features, smoothed).predict(features)
    np.testing.assert_allclose(layer(features).detach(), expected, atol=1e-3)


@pytest.mark.parametrize(("step_count", "factor"), [(20, 0.25), (80, 1), (400, 1), (1600, 0.5)])
def test_short_and_long_runs_have_lower_learning_rates(step_count, factor):
    config = load_recipe("finetune", method="classification", max_steps=step_count).resolve_defaults(SIZE)
    assert Schedule(config, 1000).peak_lr == pytest.approx(factor * config.optimizer.lr)


def test_labeled_images_are_a_quarter_of_an_epoch_with_a_teacher(datasets):
    dataset = open_dataset(datasets["few"])
    train = Splits.from_dataset(dataset, 0).train
    task = make_task_spec(dataset.manifest, train, "classification")
    for teacher, fraction in {(): 1, ("dinov2",): 0.25}.items():
        config = load_recipe("finetune", method="classification", teacher=teacher, batch_size=16)
        labels = train._replace(indices=list_epoch_indices(task, train, config)).labels
        assert (labels >= 0).mean() == fraction and len(labels) >= config.schedule.batch_size


def test_validation_groups_never_train(datasets):
    dataset = open_dataset(datasets["classification"])
    train = Splits.from_dataset(dataset, 0).train
    train.reader.fields |= {"group": np.arange(TRAIN_COUNT) // 2, "label": np.append(train.labels[:-5], [-1] * 5)}
    train.reader.fields["group"][-5:] = np.arange(5)
    task = make_task_spec(dataset.manifest, train, "classification")
    validation = TaskSplits.from_subset(task, train).validation
    epoch = list_epoch_indices(task, train, load_recipe("finetune", method="classification", teacher="dinov2"))
    assert len(validation.indices) >= 4 and len(set(epoch)) + len(validation.indices) < TRAIN_COUNT
    assert set(validation.group_ids).isdisjoint(train._replace(indices=epoch).group_ids)


def test_validation_averages_only_the_classes_that_occur(datasets, monkeypatch):
    dataset = open_dataset(datasets["segmentation"])
    train = Splits.from_dataset(dataset, 0).train
    task = make_task_spec(dataset.manifest, train, "segmentation")
    index = next(index for index in train.indices if set(train.reader.read_mask(index).ravel()) == {0, 1})
    predicted = (mask := train.reader.read_mask(index)).copy()
    predicted[:12, 0] = 2
    monkeypatch.setattr(task_protocol, "iter_predicted_masks", lambda *_: iter([predicted]))
    score = selection.score_validation(task, None, None, dataset.manifest, train._replace(indices=np.array([index])))
    expected = jaccard_score(mask.ravel(), predicted.ravel(), labels=[0, 1], average="macro")
    assert score == pytest.approx(100 * expected, abs=0.02)


def test_the_only_masks_of_a_rare_class_do_not_validate(datasets):
    dataset = open_dataset(datasets["segmentation"])
    train = Splits.from_dataset(dataset, 0).train.select_first(20)
    task = make_task_spec(dataset.manifest, train, "segmentation")
    for rare_index in range(19):
        train.reader.read_mask = lambda index, start=rare_index: np.uint8([[0, 1, 2 * (0 <= index - start < 2)]])
        validation = TaskSplits.from_subset(task, train).validation
        assert len(validation.indices) == 2 and {rare_index, rare_index + 1}.isdisjoint(validation.indices)


@pytest.mark.parametrize("name", ["resnet10t", "test_convnext", "test_efficientnet", "test_vit"])
def test_a_classifier_reads_the_means_of_earlier_stages(name):
    backbone, images = timm.create_model(name, num_classes=0).eval(), torch.randn(5, 3, 160, 160)
    stages = []
    if name != "test_vit":
        stage_model = timm.create_model(name, features_only=True).eval()
        stage_model.load_state_dict(
            {
                key: backbone.state_dict()[key.replace("stages_", "stages.").replace("stem_", "stem.")]
                for key in stage_model.state_dict()
            }
        )
        stages = stage_model(images)[-3:-1]
    head = build_task_head(TaskSpec(kind="classification", class_names=NAMES), backbone, 160, 3)
    with torch.no_grad():
        expected = [backbone(images), *(stage.mean((2, 3)) for stage in stages)]
        torch.testing.assert_close(features := add_stage_pooling(backbone)(images), torch.cat(expected, 1))
        head.fit_normalization(features)
    variances = [part.square().sum().item() for part in head.normalize_features(features).split(head.stage_dims, 1)]
    assert variances == pytest.approx([4 * expected[0].var(0).sum().item()] * len(expected), rel=1e-3)


@pytest.mark.parametrize("name", ["few", "multi_label", "segmentation"])
def test_loss_and_gradients_never_synchronize(datasets, local_models, name):
    """The meta device has no values, so `.item()`, a mask or a CPU tensor would raise."""
    options = {"method": "segmentation"} if name == "segmentation" else {"teacher": local_models["test_resnet"]}
    options = {"method": "classification", "backbone": "convnet", "data": datasets[name]} | OPTIONS | options
    trainer = create_trainer(load_recipe("finetune", **options), open_dataset(datasets[name]), torch.device("cpu"))
    config, backbone, meta = trainer.config, build_convnet(), torch.device("meta")
    head = build_task_head(trainer.spec.task, backbone, SIZE, 3)
    teachers = [FrozenTeacher(cache, np.arange(8), 8, meta) for cache in trainer.teacher_features]
    objective = Objective(config, backbone, 512, ExecutionConfig(meta), frozen_teachers=teachers, task_head=head)
    views = MultiViewTransform(config.views, objective.view_groups, InputSpec([0.5] * 3, [0.5] * 3, meta))
    batch = next(trainer.iter_batches(0, 1))
    views.sample_params(0, 0, batch.descriptors, SIZE)
    inputs = StepInputs(objective.required_inputs, trainer.splits.train, 8, meta)
    step = TrainStep(objective, views, None, trainer.schedule, seed=0, inputs=inputs)
    objective(step.forward(*views.render(batch.pixels.to(meta))))["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in objective.parameters() if parameter.requires_grad)


@pytest.mark.slow
def test_two_ranks_have_the_losses_of_one(finetune, datasets, local_models):
    options = {"log_every": 1, "size": SIZE}
    flags = make_flags(data=datasets["segmentation"], out="ranks", devices=2, **OPTIONS | options)
    result = run_command([sys.executable, "-m", "fastssl", "finetune", local_models["test_resnet"], *flags])
    assert result.returncode == 0, result.stderr
    actual, expected = (read_metrics(run) for run in (Path("ranks"), finetune("segmentation", **options)))
    assert [row["loss"] for row in actual] == pytest.approx([row["loss"] for row in expected], rel=1e-2)


def test_bad_input_names_its_cause(finetune, source, local_models, finished_run):
    with pytest.raises(UsageError, match="no training image with a segmentation mask"):
        finetune("classification", task="segmentation")
    with pytest.raises(UsageError, match="--teacher does nothing in segmentation"):
        finetune("segmentation", teacher=local_models["test_resnet"])
    with pytest.raises(UsageError, match="not a run of finetune"):
        finetune("classification", out=finished_run)
    with pytest.raises(UsageError, match="has 0 labelled class"):
        fastssl.finetune(local_models["test_resnet"], shutil.copytree(source / "data/train/images", "images"))
    assert "task" not in json.loads((finished_run / "run.json").read_text())


@pytest.mark.parametrize(
    "cells", [["b c|a", "a", "[]"], ["a; b c", "a", "[]"], ["['b c', 'a']", '["a"]', "[]"], ["a,b c", " a", "[ ]"]]
)
def test_label_lists_have_one_encoding(cells):
    *names, unlabeled = encode_label_sets([*cells, ""])
    assert decode_label_sets(names) == [{"a", "b c"}, {"a"}, set()] and unlabeled == ""
