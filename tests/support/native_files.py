"""A few images in the native layouts of CIFAR-100, SVHN, STL-10 and Tiny ImageNet, and reference readers."""

import io
import json
import pickle
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from support.images import encode_image, make_smooth_image, read_samples, write_files

WNIDS = ["n01443537", "n02124075", "n09428293"]
VALIDATION = {f"val_{index}.JPEG": WNIDS[index * 2 % 3] for index in range(4)}
STL_CLASSES = "airplane bird car cat deer dog horse monkey ship truck"


def make_noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def write_cifar100(root):
    def make_batch(count):
        fine = [index * 37 % 100 for index in range(count)]
        return {"data": make_noise(count, 3072), "fine_labels": fine, "coarse_labels": [label // 5 for label in fine]}

    meta = {"fine_label_names": [f"fine{n:02}" for n in range(100)], "coarse_label_names": list("abcdefghijklmnopqrst")}
    files = {
        name: pickle.dumps(data, 2)
        for name, data in {"train": make_batch(21), "test": make_batch(7), "meta": meta}.items()
    }
    write_files(root / "cifar-100-python", files | {"file.txt~": b""})


def write_svhn(root):
    root.mkdir(parents=True, exist_ok=True)
    for split, count in {"train": 31, "test": 12, "extra": 5}.items():
        labels = (np.arange(count, dtype=np.uint8) * 3 % 10 + 1)[:, None]
        savemat(root / f"{split}_32x32.mat", {"X": make_noise(32, 32, 3, count), "y": labels}, do_compression=True)


def write_stl10(root):
    counts = {"train": 11, "test": 6, "unlabeled": 14}
    files = {f"{split}_X.bin": make_noise(count, 3 * 96 * 96).tobytes() for split, count in counts.items()}
    files |= {f"{split}_y.bin": bytes(n * 3 % 10 + 1 for n in range(counts[split])) for split in ("train", "test")}
    files |= {"class_names.txt": STL_CLASSES.replace(" ", "\n").encode(), "fold_indices.txt": b"0 1\n"}
    write_files(root / "stl10_binary", files)


def write_tiny_imagenet(root):
    names = [f"train/{wnid}/images/{wnid}_{index}.JPEG" for wnid in WNIDS for index in range(4)]
    names += [*(f"val/images/{name}" for name in VALIDATION), *(f"test/images/test_{n}.JPEG" for n in range(5))]
    files = {
        name: encode_image(make_smooth_image(seed, (64, 64)).convert("RGB" if seed % 5 else "L"), "JPEG")
        for seed, name in enumerate(names)
    }
    files["val/val_annotations.txt"] = "".join(
        f"{name}\t{wnid}\t0\t32\t44\t62\n" for name, wnid in VALIDATION.items()
    ).encode()
    files |= {f"train/{wnid}/{wnid}_boxes.txt": b"" for wnid in WNIDS} | {"wnids.txt": "\n".join(WNIDS[::-1]).encode()}
    write_files(root / "tiny-imagenet-200", files)


WRITERS = {"cifar100": write_cifar100, "svhn": write_svhn, "stl10": write_stl10, "tiny-imagenet": write_tiny_imagenet}
ARCHIVES = {
    "cifar100": ("cifar-100-python", "gztar"),
    "stl10": ("stl10_binary", "gztar"),
    "tiny-imagenet": ("tiny-imagenet-200", "zip"),
}


def write_official_files(name, root):
    """Return the files as the official site serves them."""
    return [Path(shutil.make_archive(*ARCHIVES[name], root))] if name in ARCHIVES else sorted(root.glob("*.mat"))


def _load_torchvision_splits(name, root):
    if name == "cifar100":
        return datasets.CIFAR100(root), datasets.CIFAR100(root, train=False)
    if name == "svhn":
        return datasets.SVHN(root), datasets.SVHN(root, "test")
    if name == "stl10":
        return datasets.STL10(root, "train+unlabeled"), datasets.STL10(root, "test")
    # torchvision has no reader for it, but ImageFolder does once the validation images are sorted into classes.
    directory = root / "tiny-imagenet-200"
    by_class = {f"{wnid}/{file}": (directory / "val/images" / file).read_bytes() for file, wnid in VALIDATION.items()}
    return datasets.ImageFolder(directory / "train"), datasets.ImageFolder(
        write_files(root.parent / "sorted", by_class)
    )


def read_with_torchvision(name, root):
    """Return each image's split, class and pixels."""
    with (
        patch.object(datasets.cifar, "check_integrity"),
        patch.object(datasets.svhn, "check_integrity"),
        patch.object(datasets.stl10, "check_integrity"),
    ):
        splits = dict(zip(("train", "test"), _load_torchvision_splits(name, root), strict=True))
    return sorted(
        (split, "" if label < 0 else str(getattr(data, "classes", range(10))[label]), np.asarray(image).tobytes())
        for split, data in splits.items()
        for image, label in data
    )


def read_prepared_splits(dataset):
    return sorted((split, label or "", pixels.tobytes()) for split, label, pixels in read_samples(dataset).values())


def build_hub_files(name, samples):
    """Return `samples` as parquet files in Hugging Face's layout."""
    directory, image, label, test = {
        "cifar100": ("cifar100", "img", "fine_label", "test"),
        "svhn": ("cropped_digits", "image", "label", "test"),
        "tiny-imagenet": ("data", "image", "label", "valid"),
    }[name]
    classes, files = sorted({row[1] for row in samples}), {}
    metadata = {"huggingface": json.dumps({"info": {"features": {label: {"names": classes}}}})}
    for split, file_prefix in [("train", "train"), ("test", test), *[("train", "extra")] * (name == "svhn")]:
        rows = [row for row in samples if row[0] == split]
        size = round((len(rows[0][2]) / 3) ** 0.5)
        cells = [{"bytes": encode_image(Image.frombytes("RGB", (size, size), row[2])), "path": None} for row in rows]
        table = pa.table({image: cells, label: [classes.index(row[1]) for row in rows]}, metadata=metadata)
        pq.write_table(table, buffer := io.BytesIO())
        files[f"{directory}/{file_prefix}-00000-of-00001.parquet"] = buffer.getvalue()
    return files
