"""Parses COCO's JSON files, VOC's XML files, and lists of class names."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from fastssl_pipelines.decoding.masks import pack_values
from fastssl_pipelines.sources.segmentation.rasterization import Region
from fastssl_pipelines.utils.outputs import make_provenance_tag

BACKGROUND = "background"
DELIMITER = re.compile(r"[,;:\t]")
CLASS_FILE_HEADER = f"# {make_provenance_tag('predict')} Mask value, colour and name:"
CLASS_FILE_LINE = re.compile(r'(\d+)\t(\d+,\d+,\d+)\t("(?:[^"\\\0-\x1f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*")')
VOC_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


class ImageAnnotation(NamedTuple):
    path: str  # a path to match to the image's
    shape: tuple[int, int]  # (height, width), with 0 where the file does not state it
    regions: list[Region]


class AnnotationFile(NamedTuple):
    images: list[ImageAnnotation]
    class_ids: dict[str, int]  # empty for VOC, whose classes are sorted by name


def _normalize_name(name: str) -> str:
    return BACKGROUND if name.strip("_ ").casefold() == BACKGROUND else name.strip()


def parse_coco(path: str, content: bytes) -> AnnotationFile:
    """Return no images if `content` is other JSON, or has no regions, as in COCO's files of captions."""
    document = json.loads(content)
    if not isinstance(document, dict) or not document.keys() >= {"images", "annotations", "categories"}:
        return AnnotationFile([], {})
    names = {category["id"]: _normalize_name(str(category["name"])) for category in document["categories"]}
    regions = defaultdict(list)
    for annotation in document["annotations"]:
        if geometry := annotation.get("segmentation"):
            is_flat_polygon = isinstance(geometry, list) and not isinstance(geometry[0], list)
            region = Region(names[annotation["category_id"]], [geometry] if is_flat_polygon else geometry)
        elif annotation.get("bbox"):
            left, top, width, height = map(float, annotation["bbox"])
            region = Region.from_box(names[annotation["category_id"]], left, top, left + width, top + height)
        else:
            continue
        regions[str(annotation["image_id"])].append(region)
    images = []
    for image in document["images"] if regions else ():
        image_path = posixpath.splitext(path)[0] + "/" + image["file_name"].replace("\\", "/")
        shape = int(image.get("height") or 0), int(image.get("width") or 0)
        images.append(ImageAnnotation(image_path, shape, regions[str(image["id"])]))
    return AnnotationFile(images, {name: int(class_id) for class_id, name in names.items()} if images else {})


def parse_voc(path: str, content: bytes) -> AnnotationFile:
    """Return no images if `content` is other XML. The file's own name identifies the image: `filename` goes stale."""
    root = ElementTree.fromstring(content)
    if root.tag != "annotation":
        return AnnotationFile([], {})
    regions = []
    for element in root.iterfind("object"):
        name = _normalize_name(element.findtext("name", ""))
        coordinates = (node for node in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", node.tag))
        if polygon := [float(node.text or "") for node in coordinates]:
            regions.append(Region(name, [polygon]))
        elif (box := element.find("bndbox")) is not None:
            left, top, right, bottom = (float(box.findtext(tag, "")) for tag in VOC_BOX_TAGS)
            regions.append(Region.from_box(name, left - 1, top - 1, right, bottom))  # 1-based and inclusive
    height, width = (int(float(root.findtext(f"size/{tag}") or 0)) for tag in ("height", "width"))
    return AnnotationFile([ImageAnnotation(path, (height, width), regions)], {})


def parse_color(text: str) -> int | None:
    """Return the mask value of `R,G,B` or `#RRGGBB`, or None for any other `text`."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        channels = list(bytes.fromhex(text[1:]))
    else:
        channels = [int(part) for part in text.split(",")] if re.fullmatch(r"\d+(, *\d+){2}", text) else []
    return int(pack_values(np.array([channels]))[0]) if channels and max(channels) <= 255 else None


def format_class_names(classes: Iterable[tuple[int, Iterable[int], str]]) -> str:
    """Return a class file of (value, RGB, name) rows. Names are JSON strings, so `parse_class_names` restores any."""
    lines = (
        f"{value}\t{','.join(map(str, rgb))}\t{json.dumps(name, ensure_ascii=False)}" for value, rgb, name in classes
    )
    return "\n".join([CLASS_FILE_HEADER, *lines, ""])


def parse_class_names(content: bytes) -> list[dict[int, str]]:
    """Return the names by mask value in each interpretation of a file whose lines have a name and an index or colour.

    In a plain list of names, a name's index is its line number.
    """
    text = content.decode("utf-8-sig", "replace")
    if text.startswith(CLASS_FILE_HEADER):
        entries = [
            (int(value), parse_color(rgb) or 0, json.loads(name)) for value, rgb, name in CLASS_FILE_LINE.findall(text)
        ]
        return [{value: name for value, _, name in entries}, {color: name for _, color, name in entries}]
    lines = (line.strip() for line in text.splitlines())
    rows, by_line = [], dict(enumerate(line for line in lines if line and not line.startswith(("#", "__ignore__"))))
    for line in by_line.values():
        fields = [field.strip('" ') for field in (DELIMITER.split(line) if DELIMITER.search(line) else line.split())]
        numeric = [field for field in fields if field.replace(" ", "").isdecimal()]
        if name := " ".join(field for field in fields if field and field not in numeric):
            rows.append((name, " ".join(numeric).split()))
    if not any(numbers for _, numbers in rows):
        return [dict(enumerate(name for name, _ in rows))]
    is_plain_list = not all(numbers for _, numbers in rows) and not any(map(DELIMITER.search, by_line.values()))
    rows = [(name, numbers) for name, numbers in rows if numbers]  # without the header
    colors = {parse_color(",".join(numbers[-3:])): name for name, numbers in rows}
    indices = {int(numbers[0]): name for name, numbers in rows if len(numbers) in (1, 4)}
    return [{color: name for color, name in colors.items() if color is not None}, indices] + [by_line] * is_plain_list
