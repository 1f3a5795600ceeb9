"""Random combinations of common conventions are read correctly, or rejected as ambiguous."""

import random
from collections import defaultdict

from fastssl import UsageError
from support.images import encode_tar, encode_zip, make_mask_files, make_noise_files, read_layout, write_files

TREE_COUNT = 300
SPELLINGS = {"train": ["train", "training"], "val": ["val", "valid", "validation", "dev"], "test": ["test", "eval"]}
DECORATIONS = ["{}", "{}", "{}_set", "{}2017", "pets-{}", "{} images", "{}Data"]
CLASSES = ["cat", "Dog", "bus", "café", "7", "sea lion", "mask", "photo", "n01443537"]
MISLEADING_CLASSES = ["train", "valid", "test_tube", "bullet_train"]
SPLITS = [("train",), ("train", "test"), ("train", "val"), ("train", "val", "test")]


def make_random_images(rng):
    """Return each image's path, split and class, and the label table if there is one."""
    splits = rng.choice(SPLITS)
    splits_by = rng.choice(["directory", "directory", "inner directory", "file", "column"]) if len(splits) > 1 else None
    labels_by = rng.choice(["directory", "directory", "table", None])
    case = rng.choice([str, str.upper, str.title])
    decoration = rng.choice(DECORATIONS)
    spelled = {split: decoration.format(case(rng.choice(SPELLINGS[split]))) for split in splits}
    classes = rng.sample(CLASSES, rng.randint(2, 3)) + rng.sample(MISLEADING_CLASSES, rng.choice([0, 0, 1, 2]))
    inner = rng.choice(["", "", "images"])
    images = []
    for split in splits:
        for label in classes * rng.randint(2, 3):
            parts = [spelled[split] * (splits_by == "directory"), label * (labels_by == "directory")]
            parts += [spelled[split] * (splits_by == "inner directory"), inner]
            parts += [f"{spelled[split]}_" * (splits_by == "file") + f"{len(images):03}.bmp"]
            images.append(("/".join(filter(None, parts)), split, label if labels_by else None))
    if labels_by != "table" and splits_by != "column":
        return images, None
    key = rng.choice([str, lambda path: path.split("/")[-1], lambda path: path.split("/")[-1][:-4]])
    rows = [["image", "label", "split"], *([key(path), label, spelled[split]] for path, split, label in images)]
    columns = [0] + [1] * (labels_by == "table") + [2] * (splits_by == "column")
    rng.shuffle(columns)
    delimiter = rng.choice(",;\t")
    return images, "".join(delimiter.join(row[column] for column in columns) + "\n" for row in rows)


def make_mask_paths(rng, paths):
    style = rng.choice([None, None, "twin", "suffix", "directory"])
    if style == "directory" and all("images/" in path for path in paths):
        return ["masks/".join(path.rsplit("images/", 1)) for path in paths if "/images/" in f"/{path}"]
    ending = {"twin": ".png", "suffix": "_mask.png"}.get(style)
    return [path[:-4] + ending for path in paths] if ending else []


def pack_files(rng, files):
    """Return the files unchanged, in one archive, or in an archive for each top-level directory."""
    style = rng.choice([None, None, "whole", "each"])
    suffix, pack = rng.choice([(".zip", encode_zip), (".tar", encode_tar)])
    wrapper = rng.choice(["", "data/", "my set/v2/"])
    by_top_directory = defaultdict(dict)
    for name, data in files.items():
        top, _, rest = name.partition("/")
        by_top_directory[top][rest] = data
    if style == "each" and not any(
        "" in members for top, members in by_top_directory.items() if top.endswith((".bmp", ".png"))
    ):
        files = {
            top + suffix * ("" not in members): members.get("") or pack(members)
            for top, members in by_top_directory.items()
        }
    elif rng.random() < 0.3:
        files = files | make_noise_files(["docs/figure.png"], seed=1)
    files = {wrapper + name: data for name, data in files.items()}
    return {rng.choice(["all", "train_test"]) + suffix: pack(files)} if style == "whole" else files


def test_layout_is_correct_or_rejected(tmp_path):
    rejected_count = 0
    for seed in range(TREE_COUNT):
        rng = random.Random(seed)
        images, table = make_random_images(rng)
        paths = [path for path, _, _ in images]
        files = make_noise_files(paths) | make_mask_files(make_mask_paths(rng, paths))
        if table:
            files[rng.choice(["labels.csv", "metadata.csv"])] = table.encode()
        source = write_files(tmp_path / str(seed), pack_files(rng, files))
        try:
            actual = read_layout(source)
        except UsageError as error:
            assert "--labels" in str(error), seed
            rejected_count += 1
            continue
        by_file = {name.split("/")[-1].split("@")[0]: annotation for name, annotation in actual.items()}
        assert by_file.pop("figure.png", ("train", None)) == ("train", None), seed
        assert by_file == {path.split("/")[-1]: (split, label) for path, split, label in images}, seed
    assert rejected_count < TREE_COUNT // 10
