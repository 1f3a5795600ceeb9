"""Fits anomalib's PatchCore with its defaults, and saves each test image's score and anomaly map.

bench/anomalies.py runs this script with the interpreter of a separate environment. Only work that is not needed for the
scores is disabled: validation, checkpoints and visualisation.
"""

import argparse
import tempfile
from pathlib import Path

import anomalib
import numpy as np
import torch
from anomalib.data import Folder, PredictDataset
from anomalib.engine import Engine
from anomalib.models import Patchcore
from lightning import seed_everything


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory of test images")
    parser.add_argument("--normal", type=Path, required=True, help="a directory of normal images")
    parser.add_argument("--out", type=Path, required=True, help="a .npz file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seed_everything(args.seed)
    # The post-processor needs labelled defects, and its clipping would only add ties to the scores.
    model = Patchcore(post_processor=False, evaluator=False, visualizer=False)
    # The network occupies every core, so there are no loader workers.
    data = Folder("normal", args.normal, test_split_mode="none", val_split_mode="none", num_workers=0)
    with tempfile.TemporaryDirectory() as directory:
        engine = Engine(default_root_dir=directory, accelerator="cpu", limit_val_batches=0, barebones=True)
        engine.fit(model, datamodule=data)
        batches = engine.predict(model, dataset=PredictDataset(args.source))
    np.savez(
        args.out,
        names=[Path(path).name for batch in batches for path in batch.image_path],
        scores=torch.cat([batch.pred_score for batch in batches]).flatten().numpy(),
        maps=torch.cat([batch.anomaly_map for batch in batches]).numpy(),
        version=anomalib.__version__,
    )


if __name__ == "__main__":
    main()
