"""Run in one process or under torchrun: saves the results of one step of each method on rank 0."""

import json
import sys

import torch
from torch import nn

from fastssl.config.recipes import load_recipe
from fastssl.engine.builder import Resources, build_trainer
from fastssl.runtime import gradient_reducer
from fastssl.runtime.distributed import init_distributed
from fastssl.training.run_spec import build_base_spec
from fastssl_pipelines.preparation.prepare import open_dataset

CASES = [
    {},
    {"branches": 3, "geo": "affine"},
    {"branches": 3, "geo": "homography", "pairing": "rotate", "loss": "contrastive"},
    {"branches": 3, "loss": "contrastive", "mix": "cutmix", "turn_weight": 0.5},
    {"method": "simclr", "geo": "affine", "simclr_views": 3},
    {"method": "dino", "branches": 2, "geo": "affine", "local_crops": 2, "prototypes": 24, "max_grad_norm": 1e9},
    {"method": "vicreg", "geo": "affine"},
    {"method": "simclr", "hidden": 0, "backbone": "test_vit", "size": 32, "lora_rank": 2},
    {"method": "lejepa", "local_crops": 2},
    {"teacher": "teacher", "teacher_hidden": 32, "branches": 2},
    {"teacher": "teacher", "teacher_hidden": 32, "mix": "cutmix", "geo": "affine"},
    {"batch_norm": "per-rank"},
    {"branches": 2, "geo": "affine", "experimental": ["overlap"], "grad_checkpointing": True},
]


def measure_overlapped_reduction(distributed, dtype):
    """Run two backward passes on different inputs for each rank. One layer is unused, and the last stays fp32."""
    torch.manual_seed(0)
    unused, *layers = [nn.Linear(30, 30, bias=False) for _ in range(4)] + [nn.LayerNorm(30)]
    network = nn.Sequential(*layers)
    reducer = gradient_reducer.BucketedAllReduce([unused.weight, *network.parameters()], distributed, dtype)
    for inputs in torch.randn(2, distributed.world_size, 5, 30):
        network.zero_grad()
        network(inputs[distributed.rank]).pow(3).sum().backward()
        early_bucket_count = len(reducer.reductions)
        reducer.finish_reduction()
    expected = torch.autograd.grad(network(inputs).pow(3).sum() / distributed.world_size, list(network.parameters()))
    errors = [
        ((parameter.grad - expected_grad).norm() / expected_grad.norm()).item()
        for parameter, expected_grad in zip(network.parameters(), expected, strict=True)
    ]
    return {"early_bucket_count": early_bucket_count, "errors": errors}


def collect_results(options, distributed):
    results = []
    for case in CASES:
        # A smooth backbone: rounding can flip a ReLU, which alone moves a gradient by 1e-3.
        config = load_recipe("byol", **options | {"backbone": "test_efficientnet"} | case)
        resources = Resources(open_dataset(config.dataset.data), torch.device("cpu"), distributed)
        trainer = build_trainer(*build_base_spec(config, resources), resources)
        step, objective = trainer.step_runner, trainer.objective
        losses = step(9, trainer.iter_batches(9, 10)).losses
        rates = [
            step.optimizer.lr[None],
            *(teacher.ema.update_rates for name, teacher in objective.teachers.items() if name == "moving"),
        ]
        images = step.transform.render(step.pixels)[0]
        results.append(
            {
                "views": torch.cat([distributed.all_gather(views.flatten(2)).flatten() for views in images.values()]),
                "schedules": torch.cat(rates),
                "losses": torch.stack(list(losses.values())),
                "statistics": torch.cat([buffer.flatten().float() for buffer in objective.buffers()]),
                "gradients": torch.cat([grad.flatten() for grad in step.optimizer.grads]),
                "centres": objective.state_dict().get("terms.dino.centres"),
            }
        )
    return results


if __name__ == "__main__":
    with init_distributed(torch.device("cpu")) as distributed:
        results = collect_results(json.loads(sys.argv[1]), distributed)
        gradient_reducer.BUCKET_BYTES = 1000
        overlaps = [measure_overlapped_reduction(distributed, dtype) for dtype in (torch.float32, torch.bfloat16)]
        if distributed.is_main_process:
            torch.save(overlaps, "overlaps.pt")
            torch.save(results, "results.pt")
