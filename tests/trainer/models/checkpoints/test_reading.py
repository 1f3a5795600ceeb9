import argparse
import collections
import io
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn

from fastssl.models import checkpoints
from fastssl.models.convnets import build_convnet6
from fastssl_pipelines.utils.errors import UsageError


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class AttributeDict(dict):
    pass


@pytest.fixture
def state():
    return timm.create_model("test_resnet", num_classes=0).state_dict()


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_training_checkpoint_loads_and_nothing_in_it_runs(state, save_file, tmp_path, is_zip, protocol):
    marker = tmp_path / "marker"
    content = {
        "state_dict": state,
        "hook": CreatesDirectory(marker),
        "args": argparse.Namespace(arch="test_resnet", output=tmp_path, device=torch.device("cpu"), dtype=torch.half),
        "metrics": [np.float64(0.5), np.arange(3), collections.deque([1, 2]), {1, 2}, b"bytes"],
        "config": AttributeDict(counts=collections.defaultdict(int, a=1)),
    }
    path = save_file(content, _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    checkpoint = checkpoints.read_checkpoint(path)
    torch.testing.assert_close(checkpoint.tensors, state)
    assert checkpoint.conventions.architectures == ("test_resnet",)
    checkpoints.write_checkpoint_like(path, timm.create_model("test_resnet", num_classes=0), tmp_path / "output")
    torch.load(tmp_path / "output", weights_only=True)
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def test_the_tar_format_of_the_first_torchvision_weights(tmp_path):
    weight = torch.arange(6.0).view(2, 3)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "2" if value is weight else None

    def dump_values(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    Pickler(index := io.BytesIO(), 2).dump({"weight": weight})
    storage = struct.pack("<q", 6) + weight.numpy().tobytes()
    members = {
        "storages": dump_values(1, (1, "cpu", torch.FloatStorage)) + storage + dump_values([]),
        "tensors": dump_values(1, (2, 1, None)) + struct.pack("<6q", 2, 2, 3, 3, 1, 0),
        "pickle": index.getvalue(),
    }
    with tarfile.open(path := tmp_path / "old.pth", "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    torch.testing.assert_close(checkpoints.read_checkpoint(path).tensors, torch.load(path, weights_only=False))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_module_gives_its_tensors_but_is_no_template(save_file, tmp_path, is_zip):
    model = timm.create_model("test_resnet", num_classes=0)
    path = save_file(model, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(checkpoints.read_checkpoint(path).tensors, model.state_dict())
    with pytest.raises(UsageError, match="holds a pickled module"):
        checkpoints.write_checkpoint_like(path, model, tmp_path / "output")


def test_a_legacy_file_cannot_make_torch_write_a_source_patch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header = b"".join(pickle.dumps(value, 2) for value in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    # The persistent ID ("module", function, "a.py", "source"), whose function has the attribute `dump_patches`.
    function = b"ctorch._utils\n_rebuild_parameter\n}Vdump_patches\n\x88sb"
    body = b"\x80\x02(Vmodule\n" + function + b"Va.py\nVsource\ntQ."
    (path := tmp_path / "model.pth").write_bytes(header + body + pickle.dumps([], 2))
    with pytest.raises(UsageError, match="holds a function"):
        checkpoints.read_checkpoint(path)
    assert not list(tmp_path.glob("*.patch"))


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("stride", [0, 1])
def test_a_tensor_far_larger_than_its_storage_is_rejected(save_file, is_zip, stride):
    class OversizedTensor:
        def __reduce__(self):
            rebuild, (storage, offset, _, _, *arguments) = torch.ones(1).__reduce_ex__(2)
            return rebuild, (storage, offset, (25 * 10**9,), (stride,), *arguments)

    path = save_file({"weight": OversizedTensor()}, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UsageError, match=r"shape \[25000000000\] has only 1 stored"):
        checkpoints.read_checkpoint(path)


def write_truncated_file(path, is_zip):
    torch.save({"weight": torch.ones(1000)}, path, _use_new_zipfile_serialization=is_zip)
    os.truncate(path, 2000)


def write_torchscript_records(path):
    torch.save({"weight": torch.ones(1)}, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/constants.pkl", pickle.dumps(()))


INVALID_FILES = {
    "does not exist": lambda path: None,
    "is empty": lambda path: path.touch(),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n"),
    "a JPEG image": lambda path: Image.new("RGB", (8, 8)).save(path, "JPEG"),
    "an HTML": lambda path: path.write_text("<!DOCTYPE html>"),
    "a text file": lambda path: path.write_text("Entry not found"),
    "in another format": lambda path: path.write_bytes(pickle.dumps({"model": {}})),
    "truncated.*zip": lambda path: write_truncated_file(path, True),
    "truncated.*EOF": lambda path: write_truncated_file(path, False),
    "truncated.*header": lambda path: path.write_bytes(safetensors.torch.save({"weight": torch.ones(99)})[:-8]),
    "TorchScript": write_torchscript_records,
    "holds a list": lambda path: torch.save([torch.ones(1)], path),
    "holds a Tensor": lambda path: torch.save(torch.ones(1), path),
    "no named tensors": lambda path: torch.save({"epoch": 1}, path),
    "text model": lambda path: torch.save({"bert.embeddings.word_embeddings.weight": torch.ones(9, 2)}, path),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_an_invalid_file_gets_one_line_with_the_cause(cause, tmp_path):
    INVALID_FILES[cause](path := tmp_path / "model.pth")
    with pytest.raises(UsageError, match=rf"^\S+model\.pth [^\n]*{cause}[^\n]*$"):
        checkpoints.read_checkpoint(path)


@pytest.mark.parametrize(
    ("prefix", "other_prefix"),
    [
        ("module._orig_mod.", "module.criterion."),
        ("module.encoder_q.", "module.encoder_k."),
        ("teacher_backbone.", "student_backbone."),
        ("online_network.encoder.", "target_network.encoder."),
        ("target_encoder.module.", "encoder.module."),
        ("backbone.", "momentum_backbone."),
    ],
)
@pytest.mark.parametrize("channel_count", [3, 1])
def test_the_evaluated_network_is_selected(prefix, other_prefix, channel_count):
    state, other = (timm.create_model("test_resnet", in_chans=channel_count).state_dict() for _ in range(2))
    other = {"center": torch.ones(1)} if "criterion" in other_prefix else other
    checkpoint = checkpoints.make_checkpoint("file", add_prefix(other_prefix, other) | add_prefix(prefix, state))
    torch.testing.assert_close(checkpoint.tensors, state)


def test_a_backbone_under_any_name_is_found(state):
    content = add_prefix("feature_extractor.", state) | {"mlp.weight": torch.ones(2, 2), "queue": torch.ones(2, 2)}
    assert checkpoints.make_checkpoint("file", content).prefix == "feature_extractor."


@pytest.mark.parametrize("name", ["convnet6", "densenet121", "resnet101", "vit_tiny_r_s16_p8_224", "crossvit_tiny_240"])
def test_a_plain_state_dict_is_not_split(name):
    with torch.device("meta"):
        state = (build_convnet6() if name == "convnet6" else timm.create_model(name)).state_dict()
    state = {key: torch.ones(()).expand(tensor.shape) for key, tensor in state.items()}
    assert checkpoints.make_checkpoint("file", state).tensors.keys() == state.keys()


@pytest.mark.parametrize(
    ("names", "other_architecture"), [(("left", "right"), "test_resnet"), (("teacher", "student"), "test_vit")]
)
def test_two_different_backbones_are_rejected_by_name(names, other_architecture):
    first, second = (timm.create_model(name) for name in ("test_resnet", other_architecture))
    both = nn.ModuleDict(dict(zip(names, (first, second), strict=True)))
    checkpoint = checkpoints.make_checkpoint("file", both.state_dict())
    message = f"holds several backbones, {names[0]} and {names[1]}"
    with pytest.raises(UsageError, match=message):
        checkpoints.infer_backbone_spec(checkpoint)
    with pytest.raises(UsageError, match=message):
        checkpoints.convert_checkpoint(first, checkpoint, "test_resnet")
    assert checkpoints.convert_checkpoint(both, checkpoint, "module").keys() == both.state_dict().keys()
