"""Axis inference and band selection."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import fastssl
from fastssl import UsageError
from fastssl_pipelines.preparation.prepare import open_dataset
from fastssl_pipelines.sources.read_options import ReadOptions
from support.images import (
    encode_image,
    encode_npy,
    encode_tiff,
    encode_zip,
    make_smooth_image,
    prepare_files,
    read_samples,
    read_stored_pixels,
)


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def transpose_to_axes(values, axes):
    """Return the [N, H, W, C] `values` transposed to `axes`, and the pixels expected in storage."""
    data = np.einsum(f"NHWC->{axes}", values) if len(axes) == 4 else np.einsum(f"NHW->{axes}", values[..., 0])
    return data, values.repeat(3, 3) if values.shape[3] == 1 else values


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes", "flag"),
    [
        *[((5, 16, 16, bands), axes, None) for bands in (2, 4, 13, 20) for axes in ("NHWC", "NCHW")],
        *[((5, 24, 32, 13), axes, None) for axes in ("NHWC", "NCHW")],
        ((9, 12, 12, 1), "NHW", None),
        ((5, 8, 8, 8), "NCHW", "nchw"),
        ((5, 8, 8, 8), "NHWC", "HWC"),
        ((7, 9, 10, 3), "HWCN", "HWCN"),
    ],
)
def test_stack_axes_are_inferred(shape, axes, flag, in_memory):
    data, expected = transpose_to_axes(make_noise(*shape), axes)
    dataset = (
        open_dataset(data, read_options=ReadOptions(axes=flag))
        if in_memory
        else prepare_files({"a.npy": encode_npy(data)}, axes=flag)
    )
    samples = read_stored_pixels(dataset)
    np.testing.assert_array_equal([samples[name] for name in sorted(samples)], expected)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((64, 64, 13), "HWC"),
        ((24, 32, 13), "HWC"),
        ((13, 24, 32), "CHW"),
        ((3, 20, 30), "CHW"),
        ((12, 10, 4), "HWC"),
        ((20, 30), "HW"),
    ],
)
@pytest.mark.parametrize("form", ["npy", "npz", "zip"])
def test_one_file_for_each_image(shape, axes, form, tmp_path):
    images = make_noise(6, *shape)
    names = [f"{'ab'[index % 2]}/tile_x0_y{index}.{form.replace('zip', 'npy')}" for index in range(6)]
    files = {}
    for name, image in zip(names, images, strict=True):
        np.savez("one.npz", image=image)
        files[name] = (tmp_path / "one.npz").read_bytes() if form == "npz" else encode_npy(image)
    samples = read_samples(prepare_files({"all.zip": encode_zip(files)} if form == "zip" else files))
    assert len(samples) == 6
    for name, image in zip(names, images, strict=True):
        _, label, pixels = samples[name + ":image" * (form == "npz")]
        expected = image[..., None].repeat(3, 2) if axes == "HW" else np.einsum(f"{axes}->HWC", image)
        assert label == name[0] and np.array_equal(pixels, expected)


def test_single_images_with_an_axis_of_one_or_in_memory():
    cubes = make_noise(2, 16, 16, 5)
    files = {f"{index}.npy": encode_npy(cube[None]) for index, cube in enumerate(cubes)}
    np.testing.assert_array_equal(read_stored_pixels(prepare_files(files))["1.npy"], cubes[1])
    np.testing.assert_equal(read_stored_pixels(open_dataset(cubes[0])), {"0": cubes[0]})


def test_tables_and_masks_apply_to_array_files():
    files = {f"images/{index}.npy": encode_npy(image) for index, image in enumerate(make_noise(4, 5, 16, 16))}
    files |= {f"masks/{index}.npy": encode_npy(np.eye(16, dtype=bool)) for index in range(4)}
    files["labels.csv"] = b"file,label\n" + b"".join(b"images/%d.npy,%c\n" % (n, 97 + n % 2) for n in range(4))
    samples = read_samples(prepare_files(files))
    assert {name: label for name, (_, label, _) in samples.items()} == {
        f"images/{n}.npy": "ab"[n % 2] for n in range(4)
    }


@pytest.mark.parametrize(
    ("shape", "files"),
    [((5, 8, 8, 8), 1), ((8, 8, 8), 1), ((3, 40, 3), 2), ((20, 20, 20), 3), ((20, 20, 60), 2), ((40, 24, 24), 17)],
)
def test_ambiguous_axes_error_suggests_the_flag(shape, files):
    with pytest.raises(UsageError, match=r"0\.npy: the axes .* ambiguous: pass --axes"):
        prepare_files({f"{index}.npy": encode_npy(make_noise(*shape)) for index in range(files)})


def test_arrays_beside_images_are_read_only_if_the_images_are_masks():
    arrays = {f"images/{index}.npy": encode_npy(image) for index, image in enumerate(make_noise(17, 16, 16))}
    for directory, suffix in (("masks", ".npy"), ("photos", ".png")):
        samples = read_samples(
            prepare_files(arrays | {f"{directory}/{n}.png": encode_image(make_smooth_image(n)) for n in range(17)})
        )
        assert [name[-4:] for name in samples] == [suffix] * 17


def test_stacks_of_few_images_stay_stacks():
    uneven = {f"{count}.npy": encode_npy(make_noise(count, 20, 20)) for count in (3, 8)}
    splits = {
        f"x_{split}.npy": encode_npy(make_noise(6, 20, 20) // part) for split, part in (("train", 1), ("test", 2))
    }
    labeled = {"images.npy": encode_npy(make_noise(3, 20, 20)), "labels.npy": encode_npy([0, 1, 0])}
    assert [len(read_samples(prepare_files(files))) for files in (uneven, splits, labeled)] == [11, 12, 3]


def test_items_in_memory_keep_their_bands_and_only_pil_has_alpha():
    cubes = make_noise(2, 20, 24, 4)
    for items in (list(cubes), list(torch.from_numpy(cubes).movedim(3, 1))):
        np.testing.assert_array_equal(read_stored_pixels(open_dataset(items))["1"], cubes[1])
    assert read_stored_pixels(open_dataset([Image.new("RGBA", (4, 4))] * 2))["0"].tolist() == [[[255] * 3] * 4] * 4


@pytest.mark.parametrize(
    ("bands", "expected_bands"),
    [("4,3,2", [4, 3, 2]), ([4, "3", 2, "rest"], [4, 3, 2, 1, 5, 6]), (["6", "1-2"], [6, 1, 2]), (5, [5])],
)
def test_bands_are_selected_in_order(bands, expected_bands):
    cubes = make_noise(2, 16, 16, 6)
    dataset = prepare_files({"a.npy": encode_npy(cubes)}, bands=bands)
    np.testing.assert_array_equal(read_stored_pixels(dataset)["a.npy#1"], cubes[1][..., np.array(expected_bands) - 1])
    assert dataset.manifest.picked_bands == tuple(expected_bands) and not dataset.manifest.colour


def test_band_selection_on_color_and_grayscale_files():
    near_infrared = encode_tiff(make_noise(8, 8, 4), photometric="rgb", extrasamples=["unspecified"])
    files = {
        "a.tif": near_infrared,
        "b.png": encode_image(make_smooth_image()),
        "grey.png": encode_image(make_smooth_image().convert("L")),
    }
    assert prepare_files(files, bands="1-3").manifest.colour
    green = read_stored_pixels(prepare_files(files, bands=2))
    np.testing.assert_array_equal(green["b.png"][..., 0], make_smooth_image().getchannel("G"))
    np.testing.assert_array_equal(green["grey.png"][..., 0], make_smooth_image().convert("L"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": [0]}, "counted from 1"),
        ({"bands": "2 1-3"}, "twice"),
        ({"bands": "1-9999"}, "from 1 to 256"),
        ({"bands": [7]}, "has 6 band"),
        ({"axes": "NHH"}, "--axes cannot"),
        ({"axes": "NHW"}, "does not fit"),
        ({"tile": 3}, "--tile cannot"),
        ({"encoding": "jpeg"}, "jpeg requires 3 channels"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        prepare_files({"a.npy": encode_npy(make_noise(2, 16, 16, 6))}, **options)


def test_few_channel_count_mismatches_are_skipped_and_many_are_rejected():
    files = {f"{'ab'[n % 2]}/{n}.tif": encode_tiff(cube) for n, cube in enumerate(make_noise(20, 16, 16, 6))}
    quicklooks = {f"a/look{n}.png": encode_image(make_smooth_image(n)) for n in range(5)}
    dataset = prepare_files({"a/look.png": encode_image(make_smooth_image())} | files)
    assert dataset.manifest.skipped == {"a/look.png": "it has 3 band(s), and most have 6"}
    assert {name: label for name, (_, label, _) in read_samples(dataset).items()} == {name: name[0] for name in files}
    np.testing.assert_allclose(dataset.manifest.mean, 0.5, atol=0.02)
    with pytest.raises(UsageError, match=r"has 6 bands, and a/look0\.png has 3"):
        prepare_files(files | quicklooks)


def test_options_are_inherited_until_reset():
    np.save("a.npy", make_noise(2, 16, 16, 6))
    fastssl.prepare("a.npy", bands=[2, 1], tile=8)

    def get_shape(**options):
        return open_dataset("a.npy", read_options=ReadOptions(**options)).open_split("train").read_image(0).shape

    assert [get_shape(labels="none"), get_shape(bands=("rest",)), get_shape(tile=0)] == [
        (8, 8, 2),
        (8, 8, 6),
        (16, 16, 2),
    ]


def test_dataset_of_an_old_reader_version_warns_and_is_prepared_again(capsys):
    np.save("a.npy", make_noise(2, 16, 16, 3))
    old = fastssl.prepare("a.npy", out="old").directory / "dataset.json"
    old.write_text(json.dumps(json.loads(old.read_text()) | {"format_version": 1, "rules": 2}, indent=2))
    open_dataset("old")
    assert "prepare it again" in capsys.readouterr().err
    fastssl.prepare("a.npy", out="old")
    assert "Preparing" in capsys.readouterr().err
