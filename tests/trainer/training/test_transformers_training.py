"""Training and evaluation with models of transformers as the backbone, the initial weights and the teacher."""

import shutil

import numpy as np
import pytest
import torch

import fastssl
from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.engine.step import TrainStep
from fastssl.engine.step_inputs import StepInputs
from fastssl.models.dense_features import DenseBackbone
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.transformers_backbone import wrap_if_transformers
from fastssl.objectives.objective import Objective
from fastssl.runs.run_directory import RunDirectory
from fastssl.runtime.cuda_graph import find_capture_blocker
from support.helpers import assert_same_weights, fail_at_step, load_run_weights
from support.images import encode_image, make_smooth_image, write_files
from support.transformers_models import MEAN, MODELS, STD, compute_library_features, create_model, save_model

transformers = pytest.importorskip("transformers")


@pytest.fixture
def options(tiny):
    return {key: value for key, value in tiny.items() if key != "backbone"} | {"max_steps": 3}


@pytest.mark.parametrize("name", MODELS)
def test_the_forward_pass_can_be_captured_as_a_cuda_graph(name):
    backbone = DenseBackbone(wrap_if_transformers(create_model(name)).train())
    # BEiT builds its relative position index on the host, so its step runs without a graph.
    assert (find_capture_blocker(backbone, [32, 24]) is None) == (name != "beit")


@pytest.mark.parametrize(("name", "objective_options"), [("dinov2", {"geo": "affine"}), ("resnet", {"branches": 2})])
def test_loss_and_gradients_never_synchronize(name, objective_options, make_trainer):
    """The meta device has no values, so `.item()`, a mask or a CPU tensor would raise."""
    trainer, meta = make_trainer(**objective_options), torch.device("meta")
    backbone = wrap_if_transformers(create_model(name)).train().to(meta)
    pooled, feature_map = DenseBackbone(backbone)(torch.empty(2, 3, 16, 16, device=meta))
    objective = Objective(
        trainer.config, backbone, pooled.shape[1], ExecutionConfig(meta), feature_map_dim=feature_map.shape[1]
    )
    views = MultiViewTransform(trainer.config.views, objective.view_groups, InputSpec(MEAN, STD, meta))
    batch = next(trainer.iter_batches(0, 1))
    views.sample_params(0, 0, batch.descriptors, 16)
    inputs = StepInputs(objective.required_inputs, trainer.splits.train, 8, meta)
    step = TrainStep(objective, views, None, trainer.schedule, seed=0, inputs=inputs)
    objective(step.forward(*views.render(batch.pixels.to(meta))))["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in backbone.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "system_options"),
    [("dinov2_swiglu", {}), ("resnet", {"precision": "bf16"}), ("swin", {"grad_checkpointing": True})],
)
def test_a_run_resumes_without_its_source(name, system_options, options):
    source_state = wrap_if_transformers(save_model(name, "source")).state_dict()
    options |= {"init": "local-dir:source", "branches": 2, "geo": "affine", "blend": [1], "checkpoint_every": 1}
    options |= system_options
    uninterrupted_run = fastssl.train(**options, out="uninterrupted")
    with fail_at_step(2):
        fastssl.train(**options, out="resumed")
    shutil.rmtree("source")
    run = fastssl.train(**options, out="resumed")
    assert_same_weights(run, uninterrupted_run)
    state, spec = load_run_weights(run), RunDirectory(run).load_spec()
    assert state.keys() == source_state.keys() and (spec.mean, spec.image_size) == (MEAN, 32)
    assert not all(torch.equal(state[key], source_state[key]) for key in state)


@pytest.mark.slow
def test_last_blocks_trains_only_those(options):
    source_state = wrap_if_transformers(save_model("vit", "source")).state_dict()
    run = fastssl.train(**options, backbone="local-dir:source", init="pretrained", last_blocks=1, blend=[1])
    changed_keys = [key for key, tensor in load_run_weights(run).items() if not tensor.equal(source_state[key])]
    assert changed_keys and all(key.startswith(("encoder.layer.2.", "layernorm.")) for key in changed_keys)


def test_a_modified_model_is_not_exported_as_its_config():
    model = create_model("dinov2")
    model.layernorm = torch.nn.Sequential(model.layernorm, torch.nn.Linear(16, 16))
    with pytest.raises(fastssl.UsageError, match=r"export a \.pt file"):
        fastssl.export(model, "exported")


@pytest.mark.slow
def test_a_run_on_four_channels_exports_them(options):
    save_model("vit", "source")
    arrays = np.random.default_rng(0).integers(256, size=(16, 32, 32, 4), dtype=np.uint8)
    run = fastssl.train(**options | {"data": arrays}, init="local-dir:source", bands=[1, 2, 3, 4], blend=[1])
    exec(fastssl.export(run, "exported"), namespace := {})
    inputs = transformers.AutoImageProcessor.from_pretrained("exported")(arrays[0], input_data_format="channels_last")
    images = namespace["preprocess"](arrays[0])[None]
    torch.testing.assert_close(inputs["pixel_values"][0], images[0])
    for network in (namespace["model"], fastssl.load_backbone("local-dir:exported")):
        torch.testing.assert_close(network(images), fastssl.load_backbone(run)(images))


@pytest.mark.slow
def test_a_model_in_memory_is_a_backbone_and_a_teacher(options, tiny_without_projector):
    model, images = create_model("vit"), torch.randn(2, 3, 32, 32)
    expected = compute_library_features(model, images)
    run = fastssl.train(**options, backbone=model, size=32, lr=0)
    fastssl.export(run, "exported", backbone=model)
    torch.testing.assert_close(transformers.AutoModel.from_pretrained("exported")(images).pooler_output, expected)
    assert fastssl.eval(model, data=options["data"], device="cpu")["linear"] > 80
    fastssl.train(**tiny_without_projector | {"max_steps": 2}, teacher=model, out="student")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2", "convnext"])
def test_a_directory_is_a_dense_teacher_and_embeds_feature_maps(name, tiny_without_projector, tmp_path):
    save_model(name, "source")
    run = fastssl.train(**tiny_without_projector | {"max_steps": 2}, teacher="local-dir:source")
    assert RunDirectory(run).load_spec().teachers[0].grid_shape
    write_files(tmp_path / "images", {"0.png": encode_image(make_smooth_image(0, (40, 40)))})
    with np.load(fastssl.embed("local-dir:source", "images", "features.npz", dense=True, device="cpu")) as arrays:
        assert arrays["feature_maps"].shape == (1, 4, 4, 16 if name == "dinov2" else 40)
