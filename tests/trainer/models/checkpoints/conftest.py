import pytest
import torch

from fastssl.models import backbones, checkpoints

TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def randomize():
    """Give every scale, bias and running statistic its own value, so that a swap of two changes the features."""

    def randomize_model(model):
        for name, tensor in model.state_dict().items():
            if name.endswith(("gamma", "layer_scale", "token", "tokens")):
                tensor.uniform_(0.1, 0.5)
            elif tensor.is_floating_point() and tensor.ndim == 1:
                tensor.add_(torch.rand_like(tensor), alpha=0.02)
        return model.eval()

    return randomize_model


@pytest.fixture
def save_file(tmp_path):
    def save_content(content, name="checkpoint.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save_content


@pytest.fixture
def check_round_trip(randomize, tmp_path):
    """Compare a file's inferred backbone with `compute_features`, then change it and export it to `load_content`."""

    def check_file(path, compute_features, load_content, size=32, channel_count=3):
        checkpoint = checkpoints.read_checkpoint(path)
        spec = checkpoints.infer_backbone_spec(checkpoint)
        backbone = backbones.build_backbone(spec).eval()
        checkpoints.load_checkpoint_weights(backbone, checkpoint, spec.name)
        images = torch.randn(1, channel_count, size, size)
        initial_features = compute_features(images).flatten(1)
        torch.testing.assert_close(backbone(images), initial_features, atol=TOLERANCE, rtol=0)

        checkpoints.write_checkpoint_like(path, randomize(backbone), tmp_path / "output")
        load_content(torch.load(tmp_path / "output", weights_only=True))
        features = compute_features(images).flatten(1)
        torch.testing.assert_close(backbone(images), features, atol=TOLERANCE, rtol=0)
        assert (features - initial_features).abs().max() > 10 * TOLERANCE
        return spec

    return check_file
