import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fastssl import UsageError
from fastssl.objectives.methods.byol import ByolLoss
from support.helpers import run_steps


def test_a_term_receives_the_fields_and_view_matrices_of_each_batch(make_trainer, device, monkeypatch):
    monkeypatch.setattr(ByolLoss, "required_inputs", ("label", "sample_index", "view_matrix"))
    no_color_change = {"jitter": [0, 0, 0, 0], "grey": 0, "solarise": 0}
    trainer = make_trainer(device, min_area=0.9, flip=1, cuda_graph="off", validation=5, **no_color_change)
    inputs = []
    trainer.objective.terms["byol"].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].inputs))
    reader, addresses = trainer.splits.train.reader, set()
    for step_index, batch in enumerate(list(trainer.iter_batches(0, 2))):
        run_steps(trainer, step_index, step_index + 1)
        assert inputs[-1]["sample_index"].tolist() == batch.indices.tolist()
        assert inputs[-1]["label"].tolist() == reader.fields["label"][batch.indices].tolist()
        addresses.add(inputs[-1]["label"].data_ptr())
    assert len(addresses) == 1

    pixels = trainer.step_runner.pixels
    images = torch.stack([pixels[offset : offset + 16 * 16 * 3].view(16, 16, 3) for offset, *_ in batch.descriptors])
    grid = F.affine_grid(inputs[-1]["global_view_matrix"][0, :, :2], [8, 3, 16, 16], align_corners=False)
    expected = F.grid_sample(images.movedim(3, 1).float(), grid, padding_mode="border", align_corners=False)
    views = trainer.step_runner.transform.render(pixels)[0]["global"][0]
    assert np.corrcoef(views[:, 0].flatten().cpu(), expected[:, 0].flatten().cpu())[0, 1] > 0.99


def test_a_field_that_the_data_lacks_is_rejected(make_trainer, monkeypatch):
    monkeypatch.setattr(ByolLoss, "required_inputs", ("mask",))
    with pytest.raises(UsageError, match="requires mask, and the data has sample_index, label"):
        make_trainer()
