"""Compares continued pretraining by LoRA and by the last blocks with the frozen model, by 10-shot accuracy on the CPU.

`lora` is the `adapt-vit` recipe for --steps steps, and each other variant gets the same CPU time. Every --blend
fraction is scored. The first 400 training images provide the support sets and select a fraction. Each measurement is
saved to --out and is not repeated.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from torch import Tensor

from dense import SHOTS, Options
from fastssl.config.recipes import load_recipe
from fastssl.engine.trainer import Trainer
from fastssl.evaluation.few_shot import evaluate_few_shot
from fastssl.inference.extractor import FeatureExtractor
from fastssl.training.feature_retention import MIN_RETENTION, SAMPLE_SIZE, compute_neighbor_recall
from fastssl.training.run_spec import create_trainer
from fastssl.training.weight_interpolation import WeightInterpolator
from fastssl_pipelines.preparation.prepare import open_dataset
from timing import CPU, ResultStore, Row, record_time

VARIANTS: dict[str, Options] = {
    "lora": {},
    "last-blocks": {"method": "byol", "lora_rank": 0, "last_blocks": 2, "layer_decay": 0.9, "transformer_rate": 0.5},
}
MAX_TEST_IMAGES = 500
TIMED_STEP_COUNT = 3


def time_steps(trainer: Trainer, step_count: int) -> list[float]:
    """Run `step_count` steps, and return the CPU seconds of each."""
    batches, seconds = trainer.iter_batches(0, step_count), []
    for step_index in range(step_count):
        with record_time() as times:
            trainer.train_step(step_index, batches)
        seconds.append(times["cpu_seconds"])
    return seconds


def score_features(trainer: Trainer, extractor: FeatureExtractor, reference: Tensor | None) -> tuple[Row, Tensor]:
    """Return the scores and the training features. `reference` is those of the frozen model, or None for itself."""
    train = trainer.splits.train.select_labeled().select_first(SAMPLE_SIZE)
    test = trainer.splits.evaluation.select_labeled().select_first(MAX_TEST_IMAGES)
    features = extractor(train)
    results = {
        "train": evaluate_few_shot(features, train.labels, SHOTS, group_ids=train.group_ids),
        "test": evaluate_few_shot(features, train.labels, SHOTS, (extractor(test), test.labels)),
    }
    scores = {split: round(100 * float(result.accuracies.mean()), 2) for split, result in results.items()}
    retention = compute_neighbor_recall(features if reference is None else reference, features)
    return scores | {"retention": round(retention, 3), "test_images": len(test.indices)}, features


def measure_variants(source: str, args: argparse.Namespace, store: ResultStore) -> dict[str, Row]:
    dataset = open_dataset(source)
    shared_options = {"backbone": "dinov2", "init": "pretrained", "seed": args.seed} | args.options
    key = {"data": Path(dataset.manifest.name).name, "data_version": dataset.version, "options": shared_options}
    frozen: tuple[Row, Tensor] | None = None

    def build_trainer(variant: str, step_count: int) -> Trainer:
        config = load_recipe("adapt-vit", VARIANTS[variant], **shared_options, data=source, max_steps=step_count)
        return create_trainer(config, dataset, CPU)

    def measure_variant(variant: str, step_count: int, cpu_seconds: float = 0) -> Row:
        nonlocal frozen
        if cpu_seconds:
            step_count = round(cpu_seconds / median(time_steps(build_trainer(variant, step_count), step_count)))
        trainer = build_trainer(variant, step_count)
        extractor = trainer.make_extractor()
        frozen = frozen or score_features(trainer, extractor, None)
        cpu_seconds = sum(time_steps(trainer, step_count))
        interpolator = WeightInterpolator(trainer, extractor.backbone.state_dict())
        scores = {
            f"{fraction:g}": score_features(trainer, interpolator.load_fraction(fraction), frozen[1])[0]
            for fraction in sorted(set(trainer.config.model.blend) - {0})
        }
        return {"steps": step_count, "cpu_seconds": round(cpu_seconds, 2), "blend": {"0": frozen[0]} | scores}

    results: dict[str, Row] = {}
    for variant, options in VARIANTS.items():
        length = (TIMED_STEP_COUNT, results["lora"]["cpu_seconds"]) if results else (args.steps,)
        variant_key = key | {"variant": variant, "variant_options": options, "lora_steps": args.steps}
        results[variant] = store.get_or_compute(variant_key, partial(measure_variant, variant, *length))
    return results


def format_result(result: Row) -> str:
    """Return the test accuracy frozen, trained, and at the fractions that --blend selects with and without labels."""
    candidates = list(result["blend"].values())[::-1]  # ties go to the largest fraction
    by_labels = max(candidates, key=lambda scores: scores["train"])
    by_retention = next(scores for scores in candidates if scores["retention"] >= MIN_RETENTION)
    accuracies = (f"{scores['test']:.1f}" for scores in (candidates[-1], candidates[0], by_labels, by_retention))
    return " | ".join([str(result["steps"]), f"{result['cpu_seconds']:.0f} s", *accuracies])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sources", nargs="+", help="labelled images")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--options", type=json.loads, default={}, help="training options of all variants, as JSON")
    parser.add_argument("--out", type=Path, default=Path("adaptation.json"))
    args = parser.parse_args(argv)
    store = ResultStore(args.out)
    results = {source: measure_variants(source, args, store) for source in args.sources}
    print("| Data | Variant | Steps | CPU time | Frozen | Trained | Blend, labels | Blend, no labels |")
    for source, results_by_variant in results.items():
        for variant, result in results_by_variant.items():
            print(f"| {Path(source).name} | {variant} | {format_result(result)} |")


if __name__ == "__main__":
    main()
