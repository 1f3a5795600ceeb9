import pytest
import torch
from torch import nn

import fastssl
from fastssl.training import batch_size_finder
from support.helpers import assert_same_weights, run_steps


class MemoryLimitedModule(nn.Module):
    """Raises an out-of-memory error when it trains on more than `max_pixel_count` pixels."""

    def __init__(self, max_pixel_count):
        super().__init__()
        self.max_pixel_count = max_pixel_count
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        torch.empty(2**55 * (torch.is_grad_enabled() and x[:, 0].numel() > self.max_pixel_count))
        return self.conv(x).mean((2, 3))


def count_saved_bytes(trainer):
    sizes = {}

    def record_tensor(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    trainer.step_runner.copy_inputs(0, next(trainer.iter_batches(0, 1)))
    images, _ = trainer.step_runner.transform.render(trainer.step_runner.pixels)
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        trainer.objective.encode_views(images)
    return sum(sizes.values())


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_vit", "test_convnext"])
def test_checkpointing_keeps_less_and_gives_the_same_gradients_and_statistics(make_trainer, device, backbone):
    options = {"backbone": backbone, "size": 64, "branches": 2, "geo": "affine", "turn_weight": 1, "optimiser": "sgd"}
    plain, checkpointed = (make_trainer(device, grad_checkpointing=on, **options) for on in (False, True))
    assert run_steps(checkpointed, 0, 1) == pytest.approx(run_steps(plain, 0, 1), rel=1e-4)
    actual, expected = (
        torch.cat([grad.flatten() for grad in trainer.step_runner.optimizer.grads]) for trainer in (checkpointed, plain)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    torch.testing.assert_close(
        list(checkpointed.objective.buffers()), list(plain.objective.buffers()), atol=1e-4, rtol=1e-4
    )
    assert count_saved_bytes(checkpointed) < count_saved_bytes(plain) / 3


def test_growing_views_fail_at_the_start_with_a_batch_size_that_fits(tiny):
    options = tiny | {"backbone": MemoryLimitedModule(2 * 9 * 16**2), "recipe": "byol", "scales": [0.5, 1]}
    rows = []
    with pytest.raises(RuntimeError, match="a new run fits with --batch-size 8,"):
        fastssl.train(**options | {"batch_size": 32, "max_steps": 500}, log_every=1, callback=rows.append)
    assert rows == []
    assert (fastssl.train(**options | {"batch_size": 8}) / "backbone.safetensors").exists()


def test_no_batch_size_is_suggested_if_none_fits(tiny):
    with pytest.raises(RuntimeError, match="no smaller batch fits"):
        fastssl.train(**tiny | {"backbone": MemoryLimitedModule(1)})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"method": "dino", "local_crops": 2, "prototypes": 24}], ids=str)
def test_the_memory_check_changes_no_state(tiny, options, monkeypatch):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    options = tiny | options | {"backbone": nn.Sequential(*layers), "max_steps": 4}
    plain = fastssl.train(**options)
    monkeypatch.setattr(batch_size_finder, "MIN_STEPS_FOR_MEMORY_CHECK", 1)
    assert_same_weights(fastssl.train(**options), plain)


@pytest.mark.cuda
def test_the_suggested_batch_size_fits_a_real_gpu(tiny):
    options = tiny | {"device": "cuda", "recipe": "byol", "backbone": "resnet18", "size": 448, "max_steps": 4}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(4 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError) as caught:
            fastssl.train(**options | {"batch_size": 64})
        batch_size = int(caught.value.__notes__[0].partition("--batch-size ")[2].partition(",")[0])
        assert (fastssl.train(**options | {"batch_size": batch_size}) / "backbone.safetensors").exists()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
