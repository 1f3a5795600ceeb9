"""Times a teacher's pass against timm's eager and compiled forms on the same images, and compares their accuracy."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastssl.evaluation.protocol import EvaluationSplit, FeatureFunction
from fastssl.inference.encoders import load_encoder
from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.teacher_features import create_teacher_extractor
from fastssl.runtime import hardware
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.storage.splits import Splits, Subset
from timing import CPU, Benchmark, Implementation, format_record, format_row

TIMED_IMAGE_COUNT = 32
TIMM_BATCH_SIZES = (4, 16)
SHOTS = 10


@torch.inference_mode()
def _run_in_batches(network: Callable[[Tensor], Tensor], images: Tensor, batch_size: int) -> list[Tensor]:
    return [network(batch) for batch in images.split(batch_size)]


def _preprocess_images(extractor: FeatureExtractor, subset: Subset) -> Tensor:
    """Return one input for each image, whose aspect ratio must be below 2."""
    batches = extractor.iter_image_batches(map(subset.reader.read_image, subset.indices))
    return torch.cat([chunk for batch in batches for chunk in extractor.transform(batch, extractor.batch_size)[1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled images")
    parser.add_argument("--model", default="dinov2")
    parser.add_argument("--images", type=int, default=150, help="the training and the test images to score")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("teacher-speed.json"))
    args = parser.parse_args()
    hardware.configure_device(CPU)
    dataset, encoder = open_dataset(args.data, None), load_encoder(args.model).remove_crop()
    split = EvaluationSplit.from_dataset(dataset, Splits.from_dataset(dataset, 0), args.images, args.images, False)
    extractor, subset = create_teacher_extractor(encoder, CPU), split.train.select_first(TIMED_IMAGE_COUNT)
    images = _preprocess_images(extractor, subset)  # outside timm's time, which favours it
    network: Any = encoder.backbone.forward_features
    frozen_network = torch.compile(network, dynamic=False, options={"freezing": True})
    implementations = {"fastssl": Implementation(lambda: list(extractor.iter_dense_batches(subset)))}
    for batch_size in TIMM_BATCH_SIZES:
        implementations[f"timm, batch {batch_size}"] = Implementation(
            partial(_run_in_batches, network, images, batch_size)
        )
    implementations["timm, compiled and frozen"] = Implementation(
        partial(_run_in_batches, frozen_network, images, TIMM_BATCH_SIZES[0])
    )
    rows = list(
        Benchmark(CPU, args.rounds, 0.1, False).compare_speed(args.model, implementations, len(images), "images/s")
    )

    def extract_with_timm(subset: Subset) -> Tensor:
        return torch.cat(_run_in_batches(encoder.backbone, _preprocess_images(extractor, subset), TIMM_BATCH_SIZES[0]))

    extractors: dict[str, FeatureFunction] = {"fastssl": extractor, "timm": extract_with_timm}
    for name, extract in extractors.items():
        accuracy = split.extract_features(extract).score_few_shot(SHOTS)["few_shot"]
        rows.append({"case": f"{SHOTS}-shot accuracy", "contender": name, "value": accuracy, "unit": "%"})
    print("\n".join(map(format_row, rows)))
    args.json.write_text(format_record({"environment": hardware.describe_environment(CPU), "rows": rows}))


if __name__ == "__main__":
    main()
