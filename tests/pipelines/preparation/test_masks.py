"""Masks are paired with their images, converted to class indices, and stored."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageOps
from torch.nn import functional

import fastssl
from fastssl import UsageError
from fastssl_pipelines.preparation.prepare import has_source_changed, open_dataset
from fastssl_pipelines.storage.splits import load_split
from support.images import encode_image, encode_npy, encode_tar, encode_tiff, encode_zip, prepare_files, write_files

SHAPE = 48, 64
COUNT = 4
COLORS = np.array([(0, 0, 0), (0, 128, 0), (200, 0, 50)], np.uint8)
LEVELS = np.array([0, 128, 255], np.uint8)
GRAY_PALETTE = np.arange(256, dtype=np.uint8)[:, None].repeat(3, 1)
VOC_PALETTE = np.vstack([np.resize(COLORS, (255, 3)), (224, 224, 192)]).astype(np.uint8)


def make_photo(seed, shape=SHAPE):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8))


def make_mask(seed, shape=SHAPE, scale=1):
    """Mask 0 lacks class 1, so ranking the values of each file would give a wrong result."""
    image = Image.new("L", (shape[1] * scale, shape[0] * scale))
    ImageDraw.Draw(image).ellipse([scale * value for value in (3 + seed, 4, 27 + seed, 33)], 2)
    if seed:
        ImageDraw.Draw(image).rectangle([scale * value for value in (40, 15 + seed, 60, 40)], 1)
    return np.array(image)


def encode_pixels(pixels, format="PNG", **options):
    return encode_image(Image.fromarray(pixels), format, **options)


def encode_palette(mask, palette=COLORS):
    image = Image.fromarray(mask)
    image.putpalette(np.pad(palette, ((0, 256 - len(palette)), (0, 0))).tobytes())
    return encode_image(image)


def encode_optimized_palette(mask):
    values, indices = np.unique(mask, return_inverse=True)
    return encode_palette(indices.astype(np.uint8), COLORS[values])


def add_void(mask, value=255):
    return np.where(np.arange(mask.shape[1]) < 2, value, mask.astype(int))


def make_files(encode=encode_pixels, image_name="images/{}.png", mask_name="masks/{}.png"):
    images = {image_name.format(i): encode_image(make_photo(i)) for i in range(COUNT)}
    return images | {mask_name.format(i): encode(make_mask(i)) for i in range(COUNT)}


def read_masks(dataset):
    masks = {}
    for split in dataset.manifest.splits:
        subset, names = load_split(dataset, split, None).select_masked(), dataset.read_names(split)
        masks |= {names[index]: subset.reader.read_mask(index) for index in subset.indices}
    return masks


def assert_masks_equal(dataset, convert=np.asarray, image_name="images/{}.png", seeds=range(COUNT)):
    np.testing.assert_equal(read_masks(dataset), {image_name.format(i): convert(make_mask(i)) for i in seeds})


def get_summary(dataset):
    return "\n".join(dataset.manifest.summary)


ENCODINGS = {
    "index": ("png", encode_pixels, np.asarray),
    "index with void": ("png", lambda mask: encode_pixels(add_void(mask).astype("u1")), add_void),
    "index as RGB": ("png", lambda mask: encode_pixels(np.dstack([mask] * 3)), np.asarray),
    "palette with void": ("png", lambda mask: encode_palette(add_void(mask).astype("u1"), COLORS[::-1]), add_void),
    "optimised palette": ("png", encode_optimized_palette, np.asarray),
    "two colour schemes": ("png", lambda mask: encode_palette(mask, COLORS // (1 + mask[16, 50])), np.asarray),
    "grey palette": ("png", lambda mask: encode_palette(LEVELS[mask], GRAY_PALETTE), np.asarray),
    "palette with 0 and 255": ("png", lambda mask: encode_palette(LEVELS[2 * (mask > 0)], VOC_PALETTE), np.sign),
    "colour with VOC's void": ("png", lambda mask: encode_pixels(VOC_PALETTE[add_void(mask)]), add_void),
    "colour": ("png", lambda mask: encode_pixels(COLORS[mask]), np.asarray),
    "transparent": (
        "png",
        lambda mask: encode_pixels(np.dstack([COLORS[mask] | 1, LEVELS[2 * (mask > 0)]])),
        np.asarray,
    ),
    "alpha only": ("png", lambda mask: encode_pixels(np.dstack([0 * mask, LEVELS[2 * (mask > 0)]])), np.sign),
    "indices in alpha": ("png", lambda mask: encode_pixels(np.dstack([mask | 255, mask])), np.asarray),
    "opacity per class": ("png", lambda mask: encode_pixels(np.dstack([COLORS[mask], mask**2 * 60])), np.asarray),
    "unused alpha": ("png", lambda mask: encode_pixels(np.dstack([COLORS[mask], 0 * mask])), np.asarray),
    "binary": ("png", lambda mask: encode_pixels(LEVELS[2 * (mask > 0)]), np.sign),
    "1-bit": ("png", lambda mask: encode_pixels(mask > 0), np.sign),
    "grey levels": ("png", lambda mask: encode_pixels(LEVELS[mask]), np.asarray),
    "16-bit": ("png", lambda mask: encode_pixels(add_void(mask, 65535).astype("u2")), add_void),
    "16-bit binary": ("png", lambda mask: encode_pixels((mask > 0).astype("u2") * 65535), np.sign),
    "TIFF": ("tif", lambda mask: encode_tiff(mask.astype("f4")), np.asarray),
    "npy": ("npy", lambda mask: encode_npy(add_void(mask, -1)), add_void),
    "boolean npy": ("npy", lambda mask: encode_npy(mask > 0), np.sign),
}


@pytest.mark.parametrize(("suffix", "encode", "convert"), ENCODINGS.values(), ids=ENCODINGS)
def test_each_encoding_gives_the_class_indices(suffix, encode, convert):
    dataset = prepare_files(make_files(encode, mask_name="masks/{}." + suffix))
    assert_masks_equal(dataset, convert)
    assert len(dataset.manifest.mask_classes) == (2 if convert is np.sign else 3)


def test_fully_transparent_white_mask_is_background():
    files = make_files(lambda mask: encode_pixels(np.dstack([mask | 255, LEVELS[2 * (mask == 1)]])))
    assert_masks_equal(prepare_files(files), lambda mask: mask == 1)


def test_optimized_palettes_with_one_class_per_file_use_colors():
    def keep_one_class(mask):
        return mask * (mask == (1 if 1 in mask else 2))

    dataset = prepare_files(make_files(lambda mask: encode_optimized_palette(keep_one_class(mask))))
    assert_masks_equal(dataset, keep_one_class)


@pytest.mark.parametrize("foregrounds", [(1, 255), (255, 65535), (1, 255, 65535)])
def test_binary_masks_may_mix_bit_depths(foregrounds):
    values = [foregrounds[i % len(foregrounds)] for i in range(COUNT)]
    masks = [np.sign(make_mask(i)).astype(np.min_scalar_type(value)) * value for i, value in enumerate(values)]
    files = make_files() | {f"masks/{i}.png": encode_pixels(mask) for i, mask in enumerate(masks)}
    assert_masks_equal(prepare_files(files), np.sign)


@pytest.mark.parametrize(
    ("mask", "ignore"),
    [(add_void(make_mask(0) // 2), None), (make_mask(0) | 255, None), (add_void(0 * make_mask(0)), 255)],
)
def test_255_is_ignored_in_masks_of_0_and_1(mask, ignore):
    files = make_files(lambda mask: encode_pixels(np.sign(mask))) | {"masks/0.png": encode_pixels(mask.astype("u1"))}
    np.testing.assert_equal(read_masks(prepare_files(files, mask_ignore=ignore))["images/0.png"], mask)


def reduce_pixels(pixels):
    return np.asarray(Image.fromarray(pixels).reduce(4))


def add_noise(pixels):
    return (reduce_pixels(pixels) + np.random.default_rng(0).integers(-4, 5, SHAPE)).clip(0, 255).astype("u1")


@pytest.mark.parametrize(
    ("table", "degrade_pixels", "format"),
    [
        (LEVELS[[0, 2, 2]], reduce_pixels, "PNG"),
        (LEVELS[[0, 2, 2]], add_noise, "PNG"),
        (LEVELS[[0, 2, 2]], reduce_pixels, "JPEG"),
        (LEVELS, reduce_pixels, "PNG"),
        (COLORS, reduce_pixels, "PNG"),
        (COLORS, reduce_pixels, "JPEG"),
    ],
)
def test_noisy_masks_snap_to_their_levels(table, degrade_pixels, format):
    files = {
        f"masks/{i}.png": encode_pixels(degrade_pixels(table[make_mask(i, scale=4)]), format) for i in range(COUNT)
    }
    dataset = prepare_files(make_files() | files)
    class_count = len(np.unique(table, axis=0))
    assert len(dataset.manifest.mask_classes) == class_count
    for i in range(COUNT):
        expected = make_mask(i, scale=4)[2::4, 2::4].clip(max=class_count - 1)
        assert (read_masks(dataset)[f"images/{i}.png"] == expected).mean() > 0.9


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("train/{}.png", "trainannot/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.bmp", "{}.png"),
        ("images/img_00{}.png", "labels/mask_{}.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/{}_crop.png", "annotations/{}.png"),
        ("leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("images/caf\u00e9{}.png", "masks/cafe\u0301{}.png"),
    ],
)
def test_each_layout_is_paired(image_name, mask_name):
    assert_masks_equal(prepare_files(make_files(encode_pixels, image_name, mask_name)), image_name=image_name)


def test_names_that_differ_in_a_combining_mark_are_distinct():
    stems = ["\u0915" + chr(0x93E + i) for i in range(COUNT)]
    files = {f"images/{stem}.png": encode_image(make_photo(i)) for i, stem in enumerate(stems)}
    files |= {f"masks/{stem}_mask.png": encode_pixels(make_mask(i)) for i, stem in enumerate(stems)}
    expected = {f"images/{stem}.png": make_mask(i) for i, stem in enumerate(stems)}
    np.testing.assert_equal(read_masks(prepare_files(files)), expected)


def test_equal_names_are_paired_within_their_directory():
    directories = ["train/cat", "train/dog", "test/cat", "test/dog"]
    files = {f"images/{path}/0.png": encode_image(make_photo(i)) for i, path in enumerate(directories)}
    files |= {f"masks/{path}/0.png": encode_pixels(make_mask(i)) for i, path in enumerate(directories)}
    del files["masks/train/dog/0.png"], files["images/test/dog/0.png"]
    dataset = prepare_files(files)
    expected = {"images/train/cat/0.png": make_mask(0), "images/test/cat/0.png": make_mask(2)}
    np.testing.assert_equal(read_masks(dataset), expected)
    assert "1 mask(s) match no image, such as masks/test/dog/0.png" in get_summary(dataset)


def test_unused_val_masks_are_reported():
    splits = ["train", "train", "val", "test"]
    files = {f"{split}/images/{i}.png": encode_image(make_photo(i)) for i, split in enumerate(splits)}
    files |= {f"{split}/masks/{i}.png": encode_pixels(make_mask(i)) for i, split in enumerate(splits[:3])}
    assert "The 1 mask(s) of val are not used" in get_summary(prepare_files(files))
    summary = get_summary(prepare_files(files, exclude="test"))
    assert "2 of 2 train and 1 of 1 test images" in summary
    assert "are not used" not in summary


def test_voc_uses_class_masks_instead_of_instances_and_boxes():
    files = make_files(encode_palette, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    files |= make_files(lambda mask: encode_palette(mask[::-1]), "JPEGImages/{}.jpg", "SegmentationObject/{}.png")
    files["Annotations/0.xml"] = make_voc_xml(VOC_BOX)
    assert_masks_equal(prepare_files(files), image_name="JPEGImages/{}.jpg")


@pytest.mark.parametrize("format", ["beton", "wds"])
def test_masks_follow_the_holdout_and_leave_the_images_unchanged(format):
    names = [f"{label}/{i}" for label in ("cat", "dog") for i in range(10)]
    files = {f"{name}.png": encode_image(make_photo(i)) for i, name in enumerate(names)}
    expected = {f"{name}.png": np.roll(make_mask(1), i, 0) for i, name in enumerate(names) if i != 5}
    files |= {name.replace(".", "_mask."): encode_pixels(mask) for name, mask in expected.items()}
    dataset, unmasked = prepare_files(files, format=format), prepare_files(files, format=format, masks="none")
    assert dataset.manifest.is_holdout
    np.testing.assert_equal(read_masks(dataset), expected)
    assert not read_masks(unmasked)
    assert dataset.manifest.identity == unmasked.manifest.identity
    assert dataset.version != unmasked.version


@pytest.mark.parametrize(("name", "encode"), [("data.zip", encode_zip), ("data.tar", encode_tar)])
def test_masks_are_read_from_an_archive(name, encode):
    Path(name).write_bytes(encode(make_files()))
    assert_masks_equal(fastssl.prepare(name))


@pytest.mark.parametrize(
    ("options", "seeds"),
    [({"include": "images"}, range(COUNT)), ({"exclude": "images/1.png"}, [0, 2, 3]), ({"exclude": "masks"}, [])],
)
def test_masks_follow_the_selected_images(options, seeds):
    assert_masks_equal(prepare_files(make_files(), **options), seeds=seeds)


def test_downscaling_matches_nearest_exact():
    dataset = prepare_files(make_files(), size=17)
    tensor = torch.from_numpy(make_mask(1))[None, None]
    expected = functional.interpolate(tensor, (17, 23), mode="nearest-exact")[0, 0]
    np.testing.assert_equal(read_masks(dataset)["images/1.png"], expected.numpy())


def test_tiles_and_band_files_get_their_window():
    files = {f"masks/{i}.png": encode_pixels(make_mask(i)) for i in range(COUNT)}
    for i in range(COUNT):
        files[f"images/{i}_nir.png"] = encode_image(make_photo(i).convert("L"))
        files[f"images/{i}_red.png"] = encode_image(make_photo(9 + i, (24, 32)).convert("L"))
    corners = [(left, top) for left in (0, 30, 34) for top in (0, 18)]
    expected = {
        f"images/{i}.png#x{x},y{y}": make_mask(i)[y : y + 30, x : x + 30] for i in range(COUNT) for x, y in corners
    }
    np.testing.assert_equal(read_masks(prepare_files(files, tile=30)), expected)


def test_pages_are_paired():
    stack = np.stack([make_mask(i) for i in range(5)])
    pages = np.stack([make_photo(i).convert("L") for i in range(5)])
    files = {"images/a.tif": pages, "masks/a.tif": stack}
    files = {
        name: encode_tiff(pixels, photometric="minisblack", metadata={"axes": "TYX"}) for name, pixels in files.items()
    }
    assert_masks_equal(prepare_files(files), image_name="images/a.tif#{}", seeds=range(5))


@pytest.mark.parametrize(
    ("orientation", "mask_frame"), [(6, "stored"), (6, "displayed"), (3, "tagged"), (3, "displayed")]
)
def test_masks_follow_exif_orientation(orientation, mask_frame):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Path("tagged.png").write_bytes(encode_pixels(make_mask(1), exif=exif))
    expected = np.asarray(ImageOps.exif_transpose(Image.open("tagged.png")))
    masks = {"stored": encode_pixels(make_mask(1)), "displayed": encode_pixels(expected)}
    mask = masks.get(mask_frame) or Path("tagged.png").read_bytes()
    files = {"images/1.png": encode_image(make_photo(1), "JPEG", exif=exif), "masks/1.png": mask}
    dataset = prepare_files(make_files() | files)
    np.testing.assert_equal(read_masks(dataset)["images/1.png"], expected)
    assert ("are assumed to match" in get_summary(dataset)) == ((orientation, mask_frame) == (3, "displayed"))


def test_masks_of_another_size_are_named():
    files = make_files() | {"masks/1.png": encode_pixels(make_mask(1)[:, :50])}
    files["masks/2.png"] = encode_pixels(make_mask(2).repeat(2, 0).repeat(2, 1))
    dataset = prepare_files(files)
    assert_masks_equal(dataset, seeds=[0, 2, 3])
    message = "masks/1.png is not a valid mask for images/1.png: it is 50 x 48 px, and the image is 64 x 48 px"
    assert message in get_summary(dataset)
    assert "are resized: masks/2.png" in get_summary(dataset)
    with pytest.raises(UsageError, match=message):
        prepare_files(files, masks="masks")


def make_instance_ids(count):
    return (np.indices(SHAPE)[1] // 8).clip(max=count).astype("u1")


UNUSABLE_MASKS = {
    "instance ids": lambda i: encode_pixels(make_instance_ids(i + 2)),
    "appear to hold": lambda i: encode_pixels((np.indices(SHAPE)[1] + 64 * i).astype("u2") * 2),
    "continuous|depth": lambda i: encode_pixels((np.indices(SHAPE).sum(0) * 2 + i).astype("u1")),
    "has the values 0 and 1": lambda i: encode_pixels(
        np.sign(make_mask(i)) * (255 if i else 1), "JPEG" if i else "PNG"
    ),
    "lossily compressed": lambda i: encode_pixels(make_mask(i), "JPEG"),
    "is not a valid mask": lambda i: b"corrupt",
}


@pytest.mark.parametrize(("cause", "encode"), UNUSABLE_MASKS.items(), ids=UNUSABLE_MASKS)
def test_unusable_masks_warn_by_default_and_raise_if_requested(cause, encode):
    files = make_files() | {f"masks/{i}.png": encode(i) for i in range(COUNT)}
    dataset = prepare_files(files)
    assert not read_masks(dataset)
    with pytest.raises(UsageError, match=cause) as error:
        prepare_files(files, masks="masks/*.png")
    assert f"no masks are stored, because {error.value}" in get_summary(dataset)


def test_over_255_classes_are_refused():
    masks = [(np.indices(SHAPE)[1] + 48 * (i // 2)).astype("u2") for i in range(12)]
    files = {f"images/{i}.png": encode_image(make_photo(i)) for i in range(12)}
    with pytest.raises(UsageError, match=r"have 303 class\(es\): expected 2 to 255"):
        prepare_files(files | {f"masks/{i}.png": encode_pixels(mask) for i, mask in enumerate(masks)}, masks="masks")


def test_glob_selects_one_of_several_masks():
    files = make_files(mask_name="masks/{}_a.png") | make_files(
        lambda m: encode_pixels(m[::-1]), mask_name="masks/{}_b.png"
    )
    assert "has both masks/0_a.png and masks/0_b.png" in get_summary(prepare_files(files))
    assert_masks_equal(prepare_files(files, masks="*_b.png"), np.flipud)
    with pytest.raises(UsageError, match=r"--masks \*_c.png matches no file"):
        prepare_files(files, masks="*_c.png")


@pytest.mark.parametrize(
    ("encode", "class_files", "ignore", "classes"),
    [
        (encode_pixels, {}, 2, ["0", "1"]),
        (encode_palette, {}, "200,0,50", ["0", "1"]),
        (encode_pixels, {"classes.txt": b"sky\r\nroad sign\r\nvoid\r\n"}, "Void", ["sky", "road sign"]),
        (encode_palette, {"labelmap.txt": b"# label\na:0,0,0::\nb:0,128,0::\nc:200,0,50::"}, "c", ["a", "b"]),
        (lambda mask: encode_pixels(COLORS[mask]), {}, "#c80032", ["0,0,0", "0,128,0"]),
        (encode_optimized_palette, {"class_dict.csv": b"name,r,g,b\nc,200,0,50\nb,0,128,0\na,0,0,0"}, "c", ["a", "b"]),
    ],
)
def test_named_value_is_ignored(encode, class_files, ignore, classes):
    dataset = prepare_files(make_files(encode) | class_files, mask_ignore=ignore)
    assert_masks_equal(dataset, lambda mask: np.where(mask == 2, 255, mask))
    assert dataset.manifest.mask_classes == classes


@pytest.mark.parametrize(
    ("encode", "name", "content"),
    [
        (encode_pixels, "classes.txt", b"soil\nzone 1\nzone 2\n"),
        (encode_pixels, "classes.txt", b"0 soil\n1 zone\n2 zone\n"),
        (encode_pixels, "_classes.csv", b"Pixel Value, Class\n0, soil\n1, zone 1\n2, zone 2\n"),
        (encode_palette, "labelmap.txt", b"soil:0,0,0::\nzone 1:0,128,0::\nzone 2:200,0,50::"),
        (encode_palette, "label_colors.txt", b"0 0 0\tsoil\n0 128 0\t\tzone 1\n200 0 50\tzone 2"),
    ],
)
def test_class_names_keep_their_numbers_and_are_unique(encode, name, content):
    assert prepare_files(make_files(encode) | {name: content}).manifest.mask_classes == ["soil", "zone 1", "zone 2"]


@pytest.mark.parametrize("options", [{}, {"masks": "masks"}, {"include": "images"}, {"out": "prepared"}])
def test_changed_mask_invalidates_prepared_data(options):
    write_files(Path("data"), make_files())
    assert_masks_equal(fastssl.prepare("data", **options))
    write_files(Path("data"), make_files(lambda mask: encode_pixels(mask[::-1])))
    assert_masks_equal(fastssl.prepare("data", **options), np.flipud)
    Path("data/masks/1.png").write_bytes(encode_pixels(make_mask(1)))
    np.testing.assert_equal(read_masks(fastssl.prepare("data", **options))["images/1.png"], make_mask(1))


def test_corrupt_stored_mask_is_reported():
    dataset = prepare_files(make_files())
    path = dataset.directory / "train.masks.bin"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(UsageError, match="mask 3 cannot be decoded"):
        read_masks(dataset)


def make_coco_files(annotations):
    images = [{"id": i, "file_name": f"{i}.png", "height": SHAPE[0], "width": SHAPE[1]} for i in range(COUNT)]
    categories = [{"id": 90, "name": "cat"}, {"id": 3, "name": "dog"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    files = {f"train2017/{i}.png": encode_image(make_photo(i)) for i in range(COUNT)}
    return files | {"annotations/instances_train2017.json": json.dumps(document).encode()}


def test_coco_matches_pycocotools():
    coco = pytest.importorskip("pycocotools.mask")
    polygons = [[-5.2, 3.4, 50.6, 8.2, 30.4, 20.8, 70.2, 44.6, 10.4, 40.2], [55, 2, 62, 2, 62, 9, 55, 9]]
    noise = np.asfortranarray(np.random.default_rng(0).random(SHAPE) < 0.02, np.uint8)
    rle = coco.encode(noise)
    runs = {"size": list(SHAPE), "counts": [100, 30, SHAPE[0] * SHAPE[1] - 130]}
    dataset = prepare_files(
        make_coco_files(
            [
                {"image_id": 0, "category_id": 90, "segmentation": polygons},
                {"image_id": 1, "category_id": 3, "segmentation": rle | {"counts": rle["counts"].decode()}},
                {"image_id": 2, "category_id": 90, "segmentation": runs, "iscrowd": 1},
                {"image_id": 2, "category_id": 3, "segmentation": [[0, 0, 64, 0, 64, 48, 0, 48]]},
            ]
        )
    )
    masks = read_masks(dataset)
    assert dataset.manifest.mask_classes == ["background", "dog", "cat"]
    expected = coco.decode(coco.merge(coco.frPyObjects(polygons, *SHAPE)))
    assert (masks["train2017/0.png"] != 2 * expected).mean() < 0.005  # pycocotools rounds to a fifth of a pixel
    np.testing.assert_equal(masks["train2017/1.png"], noise)
    np.testing.assert_equal(masks["train2017/2.png"], 1 + coco.decode(coco.frPyObjects(runs, *SHAPE)))
    assert not masks["train2017/3.png"].any()


def test_changed_annotations_invalidate_masks_but_not_the_images_of_a_run():
    write_files(
        Path("data"), make_coco_files([{"image_id": 0, "category_id": 3, "segmentation": [[0, 0, 9, 0, 9, 9]]}])
    )
    before = open_dataset("data")
    path = Path("data/annotations/instances_train2017.json")
    path.write_text(path.read_text().replace('"category_id": 3', '"category_id": 90'))
    assert not has_source_changed(before)
    assert [dataset.manifest.mask_classes[1] for dataset in (before, open_dataset("data"))] == ["dog", "cat"]


VOC_BOX = "<bndbox><xmin>3</xmin><ymin>5</ymin><xmax>10</xmax><ymax>20</ymax></bndbox>"
VOC_POLYGON = "<polygon><x1>2</x1><y1>4</y1><x2>10</x2><y2>4</y2><x3>10</x3><y3>20</y3><x4>2</x4><y4>20</y4></polygon>"


def make_voc_xml(geometry):
    return f"<annotation><object><name>scratch</name>{geometry}</object></annotation>".encode()


@pytest.mark.parametrize("geometry", [VOC_BOX, VOC_POLYGON], ids=["box", "polygon"])
def test_voc_boxes_are_filled_only_on_request(geometry):
    files = make_files(lambda mask: make_voc_xml(geometry), mask_name="Annotations/{}.xml")
    dataset = prepare_files(files)
    if geometry == VOC_BOX:
        assert not read_masks(dataset)
        assert "pass --masks '*.xml'" in get_summary(dataset)
        dataset = prepare_files(files, masks="*.xml")
    assert_masks_equal(dataset, lambda mask: np.pad(np.ones((16, 8)), ((4, 28), (2, 54))))
    assert dataset.manifest.has_box_masks == ("filled boxes" in get_summary(dataset)) == (geometry == VOC_BOX)


def test_file_with_only_boxes_does_not_conflict_with_outlines():
    files = make_coco_files([{"image_id": 0, "category_id": 3, "segmentation": [[0, 0, 9, 0, 9, 9]]}])
    dataset = prepare_files(files | {f"Annotations/{i}.xml": make_voc_xml(VOC_BOX) for i in range(COUNT)})
    assert len(read_masks(dataset)) == COUNT
    assert dataset.manifest.mask_classes == ["background", "dog"]


@pytest.mark.parametrize("name", [b"Background", b"_background_"])
def test_background_category_is_class_0(name):
    files = make_coco_files([{"image_id": 0, "category_id": i, "segmentation": [[0, 0, i, 0, i, 9]]} for i in (3, 90)])
    path = "annotations/instances_train2017.json"
    files[path] = files[path].replace(b'"cat"', b'"%s"' % name)
    assert prepare_files(files).manifest.mask_classes == ["background", "dog"]


def test_invalid_annotation_file_is_only_a_warning():
    files = make_files(lambda mask: b"<annotation><size><width>inf</width></size></annotation>", mask_name="{}.xml")
    assert "0.xml is not valid COCO or VOC" in get_summary(prepare_files(files))
