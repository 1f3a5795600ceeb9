"""Features of unaugmented images. Every command reaches a frozen backbone through `FeatureExtractor`."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fastssl.config.schema import InferencePrecision
from fastssl.inference.encoders import Encoder
from fastssl.inference.preprocessing import EvalTransform, Preprocessing
from fastssl.models.dense_features import BackboneOutput, DenseBackbone
from fastssl.models.fusion.cpu_inference import CpuInferenceMode
from fastssl.models.multi_view import ExecutionConfig, MultiViewWrapper
from fastssl.runtime import hardware
from fastssl.runtime.cpu_scheduler import wait_for_time_slice
from fastssl.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fastssl.runtime.kernel_checks import verify_kernels
from fastssl.runtime.torch_internals import BatchNorm
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.storage.splits import Subset
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import track_progress
from fastssl_pipelines.views.renderer import Batch

CALIBRATION_IMAGE_COUNT = 2048
BASELINE_CALIBRATION_IMAGE_COUNT = 512  # for random weights, which are only scored
PIXELS_PER_BATCH = {"cuda": 1 << 22, "cpu": 1 << 19}  # on a CPU, enough to amortise the transforms of the filters
MIN_BATCH_SIZE, MIN_INT8_BATCH_SIZE = 16, 32  # int8 layers also read their float32 weights once in a batch
MAX_BATCH_BYTES = 1 << 27


class FeatureExtractor:
    """Maps images to float32 features [N, D] on `device`. It copies `backbone`, so training state is never modified."""

    dense_backbone_class = DenseBackbone
    distributed = SINGLE_PROCESS

    def __init__(
        self,
        backbone: nn.Module,
        preprocessing: Preprocessing,
        device: torch.device,
        dtype: torch.dtype,
        center_crop: bool = False,
    ) -> None:
        self.cpu_mode = CpuInferenceMode(uses_int8=dtype == torch.int8)  # see `resolve_inference_dtype`
        dtype = torch.float32 if dtype == torch.int8 else dtype
        verify_kernels(device, dtype, ["render_views"])
        self.backbone = copy.deepcopy(backbone).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self.device = device
        self.dtype = dtype
        self.transform = EvalTransform(preprocessing, device, dtype, center_crop)
        self.uncropped_transform = EvalTransform(preprocessing.remove_crop(), device, dtype)
        min_batch_size = MIN_INT8_BATCH_SIZE if self.cpu_mode.uses_int8 else MIN_BATCH_SIZE
        self.batch_size = max(min_batch_size, min(1024, PIXELS_PER_BATCH[device.type] // preprocessing.size**2))

    @classmethod
    def from_encoder(
        cls, encoder: Encoder, device: torch.device, precision: InferencePrecision = "auto", center_crop: bool = False
    ) -> Self:
        dtype = hardware.resolve_inference_dtype(precision, device)
        return cls(encoder.backbone, encoder.preprocessing, device, dtype, center_crop)

    def distribute_batches(self, distributed: DistributedContext) -> Self:
        """Divide the batches of prepared images among the ranks, which must then make the same calls.

        All ranks receive all results, and take rank 0's buffers, since BatchNorm statistics may differ between ranks.
        """
        self.distributed = distributed
        if distributed.world_size > 1:
            buffers = list(self.backbone.buffers())
            main_buffers = distributed.run_on_main_process(lambda: [buffer.cpu() for buffer in buffers])
            for buffer, main_buffer in zip(buffers, main_buffers, strict=True):
                buffer.copy_(main_buffer)
        return self

    @contextmanager
    def _use_inference_mode(self, is_pooled: bool = False) -> Iterator[None]:
        is_cpu_float32 = self.device.type == "cpu" and self.dtype == torch.float32
        with (
            torch.no_grad(),
            self.cpu_mode.apply_to(self.backbone, is_pooled) if is_cpu_float32 else nullcontext(),
            torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32),
            torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False),
        ):
            yield

    def _count_batches(self, subset: Subset) -> int:
        return -(-len(subset.indices) // self.batch_size)

    def _load_batches(self, subset: Subset, selection: slice = slice(None)) -> Iterator[Batch]:
        batch_indices = np.array_split(subset.indices, self._count_batches(subset))[selection]
        batches = MmapLoader(subset.reader, self.device).iter_batches([batch_indices])  # type: ignore[list-item]
        actual, expected = subset.reader.channel_count, len(self.transform.preprocessing.mean)
        if expected not in (actual, 3):
            raise UsageError(f"the images have {actual} channel(s), and the model expects {expected}: pass --bands")
        return batches if expected == actual else (batch.select_rgb_channels(actual) for batch in batches)

    def calibrate_batch_norms(
        self, train: Subset, names: Sequence[str], image_count: int = CALIBRATION_IMAGE_COUNT
    ) -> None:
        """Re-estimate the running statistics of the BatchNorm layers `names` on unaugmented training images."""
        if not names:
            return
        verify_kernels(self.device, self.dtype, ["batch_norm"])
        for name in names:
            norm = self.backbone.get_submodule(name).train()
            norm.reset_running_stats()  # type: ignore[operator]
            norm.momentum = None  # type: ignore[assignment]
        network = MultiViewWrapper(self.backbone, ExecutionConfig(self.device, self.dtype, fusions=()))
        with self._use_inference_mode():
            for batch in self._load_batches(train.select_first(image_count)):
                for windows in self.transform(batch, self.batch_size)[1]:
                    network(windows[None])
        self.backbone.eval()

    def calibrate_uninitialized_norms(self, train: Subset, image_count: int = BASELINE_CALIBRATION_IMAGE_COUNT) -> None:
        """Calibrate the layers that still have default statistics, which understate a random backbone's accuracy."""
        names = [
            name
            for name, norm in self.backbone.named_modules()
            if isinstance(norm, BatchNorm) and norm.running_var is not None and bool((norm.running_var == 1).all())
        ]
        self.calibrate_batch_norms(train, names, image_count)

    def extract_batch(self, batch: Batch) -> Tensor:
        """Return each image's features, averaged over its windows."""
        wait_for_time_slice()
        window_counts, chunks = self.transform(batch, self.batch_size)
        with self._use_inference_mode(is_pooled=True):
            features = torch.cat([self.backbone(windows).flatten(1).float() for windows in chunks])
        return self._average_windows(features, window_counts)

    def _average_windows(self, features: Tensor, window_counts: np.ndarray) -> Tensor:
        if len(features) == len(window_counts):
            return features
        return torch.segment_reduce(features, "mean", lengths=torch.from_numpy(window_counts).to(self.device))

    def _run_dense_backbone(self, images: Tensor) -> BackboneOutput:
        with self._use_inference_mode():
            pooled, feature_map = self.dense_backbone_class(self.backbone)(images)
        return BackboneOutput(pooled.flatten(1).float(), feature_map.float())

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Map normalised images [N, C, S, S] to float32 feature maps [N, D, H, W]."""
        return self._run_dense_backbone(images).feature_map

    def extract_dense_batch(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return the features [N, D] and each image's feature map [C, H, W], both of the whole image.

        The maps of an elongated image's windows are concatenated along its longer edge. The features equal those of
        `extract_batch` unless `transform.is_cropping`.
        """
        wait_for_time_slice()
        window_counts, chunks = self.uncropped_transform(batch, self.batch_size)
        features, window_maps = map(torch.cat, zip(*map(self._run_dense_backbone, chunks), strict=True))
        images = zip(window_maps.split(window_counts.tolist()), batch.descriptors.tolist(), strict=True)
        maps = [
            windows[0] if len(windows) == 1 else torch.cat(list(windows), 1 if height > width else 2)
            for windows, (_, height, width) in images
        ]
        return self._average_windows(features, window_counts), maps

    def extract_feature_maps(self, batch: Batch) -> list[Tensor]:
        return self.extract_dense_batch(batch)[1]

    def iter_dense_batches(self, subset: Subset) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Several ranks gather after each batch, since the maps of all images may not fit in memory."""
        rank, world_size = self.distributed.rank, self.distributed.world_size
        results = map(self.extract_dense_batch, self._load_batches(subset, slice(rank, None, world_size)))
        for _ in range(0, self._count_batches(subset), world_size):
            tensors = [result[0], *result[1]] if (result := next(results, None)) else []
            for features, *maps in filter(None, self.distributed.all_gather_lists(tensors, self.device)):
                yield features, maps

    def iter_feature_maps(self, subset: Subset) -> Iterator[Tensor]:
        """Yield the feature map [C, H, W] of each prepared image."""
        return (feature_map for _, maps in self.iter_dense_batches(subset) for feature_map in maps)

    def iter_image_batches(self, images: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Pack decoded uint8 images [H, W, C] of any sizes into batches."""
        iterator = iter(images)
        while True:
            buffers, descriptors, byte_count = [], [], 0
            for pixels in iterator:
                buffers.append(pixels.ravel())
                descriptors.append((byte_count, *pixels.shape[:2]))
                byte_count += pixels.size
                if len(buffers) == self.batch_size or byte_count > MAX_BATCH_BYTES:
                    break
            if not buffers:
                return
            yield Batch(torch.from_numpy(np.concatenate(buffers)), np.array(descriptors))

    def extract_images(self, images: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """Yield the features of decoded images, one batch at a time."""
        return map(self.extract_batch, self.iter_image_batches(images))

    def __call__(self, subset: Subset, description: str | None = None) -> Tensor:
        """Return the features of prepared images. A `description` enables the progress bar."""
        partition = self.distributed.get_partition(self._count_batches(subset))
        batches = self._load_batches(subset, slice(partition.start, partition.stop))
        if description:
            batches = track_progress(batches, description, len(partition))
        features = self.distributed.all_gather_lists(list(map(self.extract_batch, batches)), self.device)
        return torch.cat(list(chain.from_iterable(features)))


def compute_effective_rank(features: Tensor) -> float:
    """Return the exponential of the entropy of the centred features' singular values, or 0 for constant features."""
    features = features.double()
    centered = features - features.mean(0)
    if not centered.norm() > 1e-3 * features.norm():
        return 0.0
    gram = (centered @ centered.T if len(centered) < centered.shape[1] else centered.T @ centered).cpu()
    with hardware.use_single_thread():
        singular_values = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt()
    return torch.special.entr(singular_values / singular_values.sum()).sum().exp().item()
