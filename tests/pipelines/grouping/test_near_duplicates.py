"""Copies are grouped, and distinct images are not."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.datasets import load_digits

from fastssl_pipelines.grouping import near_duplicates, signatures
from fastssl_pipelines.grouping.near_duplicates import find_near_duplicates, merge_near_duplicates
from fastssl_pipelines.grouping.signatures import compute_signature
from support.images import encode_image, prepare_files


def make_images(count, size, grid_size=6, low=0, high=256):
    grids = np.random.default_rng(0).integers(low, high, (count, grid_size, grid_size, 3), dtype=np.uint8)
    return [Image.fromarray(grid).resize((size, size), Image.BICUBIC) for grid in grids]


def recompress_image(image, quality):
    return Image.open(io.BytesIO(encode_image(image, "JPEG", quality=quality)))


def compute_signatures(images):
    return np.stack([compute_signature(np.asarray(image)) for image in images])


def find_group_ids(images):
    return find_near_duplicates(compute_signatures(images)).tolist()


def make_frames(count, size=128, object_size=8):
    background = np.asarray(make_images(1, size, low=60, high=180)[0])
    frames = np.tile(background, (count, 1, 1, 1))
    for index, frame in enumerate(frames):
        top, left = (object_size * coordinate for coordinate in divmod(index, size // object_size))
        frame[top : top + object_size, left : left + object_size] = 255
    return list(map(Image.fromarray, frames))


@pytest.mark.parametrize(
    "options",
    [
        {"size": 96},
        {"size": 20},
        {"size": 32, "grid_size": 32},
        {"size": 96, "grid_size": 96},
        {"size": 96, "low": 116, "high": 140},
    ],
    ids=["smooth", "tiny", "tiny noise", "noise", "low contrast"],
)
def test_recompressed_and_resized_copies_join_their_original(options):
    originals = make_images(20, **options)
    copies = [recompress_image(image, quality) for quality in (90, 30) for image in originals]
    copies += [image.resize((round(scale * image.width),) * 2) for scale in (0.75, 2) for image in originals]
    assert find_group_ids(originals + copies) == list(range(20)) * 5


def test_slightly_darker_copies_join_their_original():
    originals = make_images(20, 64)
    darker = [ImageEnhance.Brightness(image).enhance(0.9) for image in originals]
    assert find_group_ids(originals + darker) == list(range(20)) * 2


def test_many_copies_of_one_image_form_one_group():
    originals = make_images(3, 64)
    copies = [recompress_image(image, quality) for quality in range(30, 100) for image in originals]
    assert find_group_ids(copies) == [0, 1, 2] * 70


@pytest.mark.parametrize("channel_count", [1, 2, 13])
def test_multiband_copies_join_their_original(channel_count):
    planes = np.stack([image.convert("L") for image in make_images(10 * channel_count, 40)])
    originals = planes.reshape(10, channel_count, 40, 40).transpose(0, 2, 3, 1)
    assert find_group_ids([*originals, *originals.repeat(2, 1).repeat(2, 2)]) == list(range(10)) * 2


def test_frames_with_a_small_distinct_object_stay_apart_and_keep_their_copies():
    frames = make_frames(100)
    assert find_group_ids(frames + [recompress_image(frame, 75) for frame in frames]) == list(range(100)) * 2


def test_colors_of_one_shape_and_blank_images_stay_apart():
    images = [Image.new("RGB", (64, 64), (level,) * 3) for level in range(100, 110)]
    for color in ("red", "green", "blue", "yellow", "white", "orange", "purple"):
        images.append(Image.new("RGB", (64, 64)))
        ImageDraw.Draw(images[-1]).ellipse((20, 20, 40, 40), color)
    assert find_group_ids(images) == list(range(17))


def test_different_digits_never_share_a_group():
    digits = load_digits()
    group_ids = find_group_ids(np.uint8(15 * digits.images[..., None]))
    assert (digits.target[group_ids] == digits.target).all() and len(set(group_ids)) > 0.99 * len(group_ids)


def test_a_background_shared_by_several_classes_is_not_a_group():
    copies = compute_signatures(make_images(1, 32) * 12)
    no_groups = np.arange(12)
    assert merge_near_duplicates(no_groups, copies, no_groups % 2).tolist() == no_groups.tolist()
    assert not merge_near_duplicates(no_groups, copies, np.zeros(12, int)).any()


def test_a_class_of_empty_frames_is_not_a_group_but_a_class_of_copies_is():
    empty_frame = make_images(1, 128, low=60, high=180)
    labels, no_groups = np.arange(20) // 10, np.arange(20)
    frames, photos = (
        compute_signatures(empty_frame * 10 + images) for images in (make_frames(10), make_images(11, 128)[1:])
    )
    assert merge_near_duplicates(no_groups, frames, labels).tolist() == list(range(20))
    assert merge_near_duplicates(no_groups, photos, labels).tolist() == [0] * 10 + list(range(10, 20))


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 45, 3), (10, 12, 3), (7, 40, 1), (50, 9, 5)])
def test_a_batch_gives_each_images_own_signature(shape):
    images = np.random.default_rng(0).integers(0, 256, (256, *shape), dtype=np.uint8)
    np.testing.assert_allclose(signatures.compute_signatures(images), compute_signatures(images).astype(int), atol=1)


def test_prepare_groups_copies_of_any_size_and_bit_depth():
    files = {}
    for index, image in enumerate(make_images(6, 200)):
        gray = image.convert("L")
        files |= {f"{index}_{size}.png": encode_image(gray.resize((size, size))) for size in (32, 48, 200)}
        pixels_16_bit = np.asarray(gray).astype(np.uint16) * 257
        files[f"{index}_deep.png"] = encode_image(Image.fromarray(pixels_16_bit))
    dataset = prepare_files(files)
    pairs = {
        (name[0], *keys)
        for name, keys in zip(dataset.read_names("train"), dataset.read_group_keys("train"), strict=True)
    }
    assert len(pairs) == len({key for _, key in pairs}) == 6


def test_a_dense_cluster_costs_a_bounded_number_of_comparisons_for_each_image(monkeypatch):
    pair_counts = []

    def reject_pairs(first, second):
        pair_counts.append(len(first))
        return np.zeros(len(first), bool)

    monkeypatch.setattr(near_duplicates, "match_signatures", reject_pairs)
    noise = np.random.default_rng(0).integers(0, 8, (20_000, 769), dtype=np.uint8)
    find_near_duplicates(compute_signatures(make_images(1, 32, high=200)) + noise)
    assert 0 < sum(pair_counts) < 4 * len(noise)
