"""For each fastssl command, the script that a user would write with timm, lightly and scikit-learn instead.

Run one as `python command_scripts.py COMMAND SOURCE OUTPUT_DIRECTORY`. SOURCE has a directory for each class. Each
function imports what it needs, as a script of its own would.
"""

import itertools
import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

MODEL = "resnet18.a1_in1k"
IMAGE_SIZE = 64
STORED_SIZE = 256
BATCH_SIZE = 32
STEP_COUNT = 10
SELECTED_COUNT = 30
WORKER_COUNT = len(os.sched_getaffinity(0))


def _create_model(**arguments: Any) -> Any:
    import timm
    import torch

    return timm.create_model(MODEL, pretrained=True, **arguments).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _create_loader(source: Path, is_training: bool = False, transform: Any = None) -> Any:
    from timm.data import create_transform
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    images = ImageFolder(source, transform or create_transform(IMAGE_SIZE, is_training))
    return DataLoader(images, BATCH_SIZE, is_training, num_workers=WORKER_COUNT, multiprocessing_context="fork")


def _extract_features(source: Path, model: Any = None) -> tuple[Any, Any]:
    import torch

    model, loader = (model or _create_model(num_classes=0)).eval(), _create_loader(source)
    with torch.inference_mode():
        return torch.cat([model(images) for images, _ in loader]).numpy(), torch.tensor(loader.dataset.targets).numpy()


def _resize_image(directory: Path, path: Path) -> None:
    from PIL import Image, ImageOps

    ImageOps.cover(Image.open(path).convert("RGB"), (STORED_SIZE, STORED_SIZE)).save(directory / path.name, quality=95)


def run_prepare(source: Path, directory: Path) -> None:
    with multiprocessing.get_context("fork").Pool(WORKER_COUNT) as pool:
        pool.map(partial(_resize_image, directory), sorted(source.glob("*/*")))


def run_train(source: Path, directory: Path) -> None:
    import timm
    import torch
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    model = torch.nn.Sequential(timm.create_model(MODEL, num_classes=0), SimCLRProjectionHead(512, 2048, 256))
    optimizer, loader = (
        torch.optim.SGD(model.parameters(), 0.06),
        _create_loader(source, True, SimCLRTransform(IMAGE_SIZE)),
    )
    for views, _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), STEP_COUNT):
        NTXentLoss()(*map(model, views)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model[0].state_dict(), directory / "backbone.pt")


def run_finetune(source: Path, directory: Path) -> None:
    import torch

    loader = _create_loader(source, True)
    model = _create_model(num_classes=len(loader.dataset.classes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for images, labels in loader:
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), directory / "classifier.pt")


def run_eval(source: Path, directory: Path) -> None:
    from sklearn import linear_model, model_selection, neighbors

    train, test, train_labels, test_labels = model_selection.train_test_split(*_extract_features(source), test_size=0.1)
    probes = neighbors.KNeighborsClassifier(10, metric="cosine"), linear_model.LogisticRegression()
    (directory / "scores.txt").write_text(str([p.fit(train, train_labels).score(test, test_labels) for p in probes]))


def run_embed(source: Path, directory: Path) -> None:
    import numpy as np

    np.savez(directory / "features.npz", *_extract_features(source))


def run_predict(source: Path, directory: Path) -> None:
    import numpy as np
    from sklearn import linear_model, model_selection

    probe = linear_model.LogisticRegression()  # all images are labelled, so the result is cross-validated
    np.savetxt(directory / "labels.csv", model_selection.cross_val_predict(probe, *_extract_features(source)))


def run_similar(source: Path, directory: Path) -> None:
    import numpy as np
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(metric="cosine").fit(_extract_features(source)[0])
    np.savetxt(directory / "pairs.csv", index.kneighbors()[1])


def run_select(source: Path, directory: Path) -> None:
    import numpy as np
    from sklearn.cluster import KMeans

    np.savetxt(directory / "selected.csv", KMeans(SELECTED_COUNT).fit_transform(_extract_features(source)[0]).argmin(0))


def run_anomalies(source: Path, directory: Path) -> None:
    """Score each image by its patch that is furthest from those of the first class, as PatchCore does."""
    import numpy as np
    import torch

    backbone = _create_model(num_classes=0, global_pool="")
    backbone.layer4 = torch.nn.Identity()
    feature_maps, labels = map(torch.from_numpy, _extract_features(source, backbone))
    patches = feature_maps.flatten(2).mT
    memory = patches[labels == 0].flatten(0, 1)
    scores = [torch.cdist(batch, memory).amin(2).amax(1) for batch in patches.split(BATCH_SIZE)]
    np.savetxt(directory / "scores.csv", torch.cat(scores))


def run_export(source: Path, directory: Path) -> None:
    from safetensors.torch import save_file

    state = _create_model(num_classes=0).state_dict()
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, directory / "backbone.safetensors")


def run_preview(source: Path, directory: Path) -> None:
    import torch
    from lightly.transforms import SimCLRTransform
    from torchvision.utils import save_image

    views, _ = next(iter(_create_loader(source, True, SimCLRTransform(IMAGE_SIZE))))
    save_image(torch.cat(views), directory / "views.png", normalize=True)


SCRIPTS = {name.removeprefix("run_"): function for name, function in dict(globals()).items() if name.startswith("run_")}

if __name__ == "__main__":
    SCRIPTS[sys.argv[1]](*map(Path, sys.argv[2:]))
