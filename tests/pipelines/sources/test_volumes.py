"""NIfTI and HDF5 files, as nibabel and h5py write them."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastssl
from fastssl_pipelines.decoding.images import open_images
from fastssl_pipelines.sources.containers import hdf5
from fastssl_pipelines.utils.errors import UsageError
from support.images import encode_image, encode_zip, prepare_files, read_samples, scale_intensities

h5py, nibabel = pytest.importorskip("h5py"), pytest.importorskip("nibabel")


def make_noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def encode_nifti(values, affine=None):
    image = values if hasattr(values, "affine") else nibabel.Nifti1Image(values, affine)
    return gzip.compress(image.to_bytes(), 1)


def encode_hdf5(datasets, **options):
    with h5py.File("temporary.h5", "w") as file:
        for key, values in datasets.items():
            file.create_dataset(key, data=values, **options if np.ndim(values) > 2 else {})
    return Path("temporary.h5").read_bytes()


def read_slices(data, axes=None):
    with open_images(data, axes) as (pages, _):
        return np.stack([page.read_all().pixels for page in pages])


def count_groups(dataset):
    return len({keys for split in dataset.manifest.splits for keys in dataset.read_group_keys(split)})


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIR", "SLA"])
def test_slices_are_axial_and_radiological_in_any_voxel_order(codes):
    values = make_noise(10, 12, 6, dtype=np.int16)  # towards the right, the front and the top
    orientations = nibabel.orientations
    transform = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", codes)))
    image = nibabel.Nifti1Image(values, np.diag([2.0, 2, 2, 1])).as_reoriented(transform)
    assert "".join(nibabel.aff2axcodes(image.affine)) == codes
    slices = read_slices(encode_nifti(image))[..., 0]
    assert slices[0, 0, 0] == values[-1, -1, 0]  # the top left is the patient's front right
    np.testing.assert_array_equal(slices, [np.fliplr(np.rot90(values[..., index])) for index in range(6)])


def test_thick_slices_keep_their_plane_and_pixels_become_square():
    values = make_noise(4, 12, 10)
    slices = read_slices(encode_nifti(values, np.diag([5.0, 1, 2, 1])))[..., 0]
    np.testing.assert_array_equal(slices, [np.fliplr(np.rot90(plane)).repeat(2, 0) for plane in values])


@pytest.mark.parametrize("image_class, byte_order", [("Nifti1Image", ">"), ("Nifti2Image", "<")])
def test_the_slope_and_the_intercept_are_applied(image_class, byte_order):
    image_class = getattr(nibabel, image_class)
    header = image_class.header_class(endianness=byte_order)
    image_class(make_noise(8, 8, 5, dtype=float) * 7.3 - 1024, np.eye(4), header, dtype=np.int16).to_filename("a.nii")
    reference = nibabel.load("a.nii")
    assert reference.dataobj.slope != 1
    np.testing.assert_allclose(read_slices("a.nii")[..., 0], reference.get_fdata().T[:, ::-1, ::-1], rtol=1e-6)


def test_a_fourth_axis_holds_channels_or_time_points():
    values = make_noise(8, 9, 5, 20)
    few = encode_nifti(values[..., :4], np.eye(4))
    assert read_slices(few).shape == (5, 9, 8, 4)
    assert read_slices(few, "NHW").shape == (20, 9, 8, 1)
    slices = read_slices(encode_nifti(values, np.eye(4)))
    np.testing.assert_array_equal(slices[..., 0], values.T.reshape(100, 9, 8)[:, ::-1, ::-1])
    rgb = np.ascontiguousarray(values[..., :3]).view([(name, "u1") for name in "RGB"])[..., 0]
    np.testing.assert_array_equal(read_slices(encode_nifti(rgb, np.eye(4))), read_slices(few)[..., :3])
    assert read_slices(encode_nifti(values[..., 0, 0], np.eye(4))).shape == (1, 9, 8, 1)


@pytest.mark.parametrize(
    "image_name, mask_name",
    [
        ("imagesTr/liver_{}.nii.gz", "labelsTr/liver_{}.nii.gz"),
        ("imagesTr/la_00{}_0000.nii.gz", "labelsTr/la_00{}.nii.gz"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
        ("volume-{}.nii.gz", "segmentation-{}.nii.gz"),
    ],
)
def test_masks_align_with_their_volumes_which_are_one_group_each(image_name, mask_name):
    files, affine = {}, np.diag([-1.0, 1, 3, 1])
    for index in range(3):
        mask = np.zeros((24, 20, 6), np.uint8)
        mask[2 + index : 11, 3:9, 1:] = 1
        values = make_noise(24, 20, 6, seed=index, dtype=np.int16) + 1000 * mask.astype(np.int16)
        values[..., 0] = 0
        files[image_name.format(index)] = encode_nifti(values, affine)
        # The same affine, another voxel order, and the identity, as in a mask that was saved from an array.
        mask_image = nibabel.Nifti1Image(mask, np.eye(4) if index == 2 else affine)
        files[mask_name.format(index)] = encode_nifti(
            nibabel.as_closest_canonical(mask_image) if index == 1 else mask_image
        )
    dataset = prepare_files(files)
    reader = dataset.open_split("train")
    assert len(reader) == 15 and count_groups(dataset) == 3 and "Left out 3 (blank slices)" in dataset.manifest.summary
    for index in range(len(reader)):
        np.testing.assert_array_equal(reader.read_mask(index), reader.read_image(index)[..., 0] > 128)


def test_a_table_labels_volumes_in_an_archive_and_a_truncated_one_is_skipped():
    files = {f"scan{index}.nii.gz": encode_nifti(make_noise(16, 16, 4, seed=index), np.eye(4)) for index in range(5)}
    files["scan4.nii.gz"] = files["scan4.nii.gz"][:-400]
    files["labels.csv"] = b"id,label\nscan0,a\nscan1,b\nscan2,a\nscan3,b\nscan4,a\n"
    dataset = prepare_files({"a.zip": encode_zip(files)})
    assert read_samples(dataset)["scan3.nii.gz#2"][1] == "b" and list(dataset.manifest.skipped) == ["scan4.nii.gz"]


@pytest.mark.parametrize(
    "keys",
    [
        ("train/images", "train/labels", "test/images", "test/labels"),
        ("train_set_x", "train_set_y", "test_set_x", "test_set_y"),
    ],
)
@pytest.mark.parametrize("is_archived", [False, True])
def test_hdf5_splits_and_labels(keys, is_archived, monkeypatch):
    monkeypatch.setattr(hdf5, "WINDOW_BYTES", 5000)
    images, labels = make_noise(30, 3, 12, 10), np.array([b"cat", b"dog"] * 15)
    values = images[:20], labels[:20], images[20:], labels[20:]
    files = {"a.h5": encode_hdf5(dict(zip(keys, values, strict=True)), chunks=(3, 1, 6, 5), compression="gzip")}
    samples = read_samples(prepare_files({"a.zip": encode_zip(files)} if is_archived else files))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        split, actual_label, pixels = samples[f"a.h5:{keys[index // 20 * 2]}#{index % 20}"]
        assert (split, actual_label) == ("test" if index >= 20 else "train", label.decode())
        np.testing.assert_array_equal(pixels, image.transpose(1, 2, 0))


def test_hdf5_labels_in_a_separate_file():
    """The layout of PatchCamelyon."""
    files = {}
    for seed, split in enumerate(("train", "test")):
        files[f"level_2_split_{split}_x.h5"] = encode_hdf5({"x": make_noise(8, 12, 12, 3, seed=seed)})
        files[f"level_2_split_{split}_y.h5"] = encode_hdf5({"y": (np.arange(8).reshape(8, 1, 1, 1) + seed) % 2})
    samples = read_samples(prepare_files(files))
    assert len(samples) == 16 and samples["level_2_split_test_x.h5:x#2"][:2] == ("test", "1")


@pytest.mark.parametrize("count", [6, 4])
def test_hdf5_labels_do_not_apply_to_the_images_of_another_hdf5_group(count):
    datasets = {"a/images": make_noise(6, 12, 12, 3), "a/labels": np.arange(6) % 2}
    datasets["b/images"] = make_noise(count, 12, 12, 3, seed=1)
    samples = read_samples(prepare_files({"a.h5": encode_hdf5(datasets)}))
    assert (samples["a.h5:a/images#1"][1], samples["a.h5:b/images#1"][1]) == ("1", None)


def test_hdf5_encoded_images():
    images = make_noise(6, 12, 10, 3)
    with h5py.File("a.hdf5", "w") as file:
        dataset = file.create_dataset("jpegs", (6,), h5py.vlen_dtype(np.uint8))
        for index, image in enumerate(images):
            dataset[index] = np.frombuffer(encode_image(Image.fromarray(image)), np.uint8)
        file["labels"], file["names"] = ["é", "b"] * 3, list("uvwxyz")
    _, label, pixels = read_samples(fastssl.prepare("a.hdf5"))["a.hdf5:jpegs#4"]
    assert label == "é"
    np.testing.assert_array_equal(pixels, images[4])


@pytest.mark.parametrize("slice_axis", [0, 2])
def test_hdf5_volumes_are_one_group_each_and_their_masks_are_not_images(slice_axis):
    volumes = make_noise(3, 6, 20, 20, dtype=">f4")
    volumes[:, 0] = 0
    stored = np.moveaxis(volumes, 1, slice_axis + 1)
    files = {
        f"{index}.h5": encode_hdf5({"image": values, "label": values > 9, "weights": values + 1})
        for index, values in enumerate(stored)
    }
    dataset = prepare_files(files | {"3.h5": b"not HDF5"})
    samples = read_samples(dataset)
    assert len(samples) == 15 and count_groups(dataset) == 3 and list(dataset.manifest.skipped) == ["3.h5"]
    np.testing.assert_allclose(samples["2.h5:image#4"][2][..., :1], scale_intensities(volumes[2, 4], dataset), atol=1)


def test_hdf5_without_images_or_with_ambiguous_axes_is_rejected():
    with pytest.raises(UsageError, match=r"no images among a.h5:features \[20, 64\]"):
        prepare_files({"a.h5": encode_hdf5({"features": make_noise(20, 64)})})
    files = {"a.h5": encode_hdf5({"scan": make_noise(32, 32, 20)})}
    with pytest.raises(UsageError, match=r"ambiguous.*HWN"):
        prepare_files(files)
    assert len(read_samples(prepare_files(files, axes="HWN"))) == 20


def test_a_missing_extra_is_named(monkeypatch):
    files = {"a.h5": encode_hdf5({"x": make_noise(2, 8, 8, 3)}), "a.nii.gz": encode_nifti(make_noise(8, 8, 2))}
    for (name, data), module in zip(files.items(), ("h5py", "nibabel"), strict=True):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(UsageError, match=f"pip install {module}"):
            prepare_files({name: data})
