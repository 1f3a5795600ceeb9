"""Teachers that are passed as an `nn.Module`. A run stores only their class names and their hashes."""

import hashlib
from contextlib import suppress

import torch
from torch import Tensor, nn

from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX
from fastssl.inference.encoders import Encoder, load_encoder, load_teacher_encoder
from fastssl.runs.spec import TeacherSpec
from fastssl.runtime import torch_internals
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.errors import UsageError


def hash_computation(module: nn.Module, image_size: int, channel_count: int) -> str:
    """Hash the operators that `module` runs on fixed images, with their arguments and the data flow between them.

    Unlike a hash of the source, it covers attributes, closures, hooks and constants. Unlike a hash of the output, it
    does not depend on rounding.
    """
    shape = torch.Size([2, channel_count, image_size, image_size])
    images = (torch.arange(shape.numel()) % 251 / 64 - 2).view(shape).contiguous(memory_format=torch.channels_last)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch_internals.OperatorRecorder() as recorder:
        features = module(images)
    digest = hashlib.sha256()
    indices: dict[int, int] = {}  # by `id`, which is unique while the recorder holds the tensors
    for operator, inputs, outputs in [*recorder.calls, ("return", [features], [])]:
        digest.update(str(operator).encode())
        for value in inputs:
            if not isinstance(value, Tensor):
                digest.update(f"{value!r},".encode())
            elif id(value) in indices:
                digest.update(f"#{indices[id(value)]},".encode())
            else:  # no operator produced it, so it is a weight or a constant
                content = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
                digest.update(f"{value.dtype}{list(value.shape)}".encode() + content)
        for value in outputs:
            indices.setdefault(id(value), len(indices))
    return digest.hexdigest()


class _ModuleTeacher(Encoder):
    def compute_hash(self) -> str:
        """Also hash the computation, which the weights of an arbitrary module do not determine."""
        computation_hash = hash_computation(self.backbone, self.preprocessing.size, self.spec.bands)
        return compute_short_hash(super().compute_hash() + computation_hash)


def load_module_teacher(
    name: str, module: nn.Module | None, manifest: Manifest, size: int | None = None, max_size: int | None = None
) -> Encoder:
    """Return a copy of `module` as `eval` runs it, but at no more than `max_size` if it accepts that size."""
    if module is None:
        raise UsageError(f"a run does not store the teacher {name}: pass the module to fastssl.train as teacher=")
    encoder = load_encoder(module, size=size, manifest=manifest)
    if max_size and encoder.preprocessing.size > max_size:
        with suppress(UsageError):
            encoder = load_encoder(module, size=max_size, manifest=manifest)
    return _ModuleTeacher(*encoder)


def reload_teacher(teacher: TeacherSpec, module: nn.Module | None, manifest: Manifest) -> Encoder:
    """Load `teacher` as its run did: from `module` if it was passed as one, and otherwise by its name."""
    if not teacher.name.startswith(CUSTOM_MODULE_PREFIX):
        return load_teacher_encoder(teacher.name, teacher)
    encoder = load_module_teacher(teacher.name, module, manifest, teacher.size)
    return encoder.remove_crop() if teacher.grid_shape else encoder
