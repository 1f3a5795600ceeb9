"""The page of `select`, driven in Chromium by key presses and clicks."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import fastssl
from fastssl.curation import labeling_page
from fastssl.curation.outputs import CsvWriter
from fastssl_pipelines.utils.spreadsheets import escape_label, unescape_cell
from support.browser import CHROMIUM_FLAGS, MARKUP_NAME
from support.helpers import read_csv_rows

pytestmark = pytest.mark.slow

CLASS_NAMES = [
    'say "hi", twice',
    "</script><!--",
    "=1+1",
    "007",
    "'007",
    "'tis",
    "@a",
    "-5",
    "стекло",
    "猫",
    "__proto__",
]


@pytest.fixture(scope="module")
def launch_browser():
    """A function that returns the module's browser, which it launches on the first call."""
    with sync_playwright() as playwright:
        yield cache(lambda: playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS))


@pytest.fixture
def open_page(launch_browser, needs):
    """A function that opens a file in a new tab. No tab may log an error or request anything but that file."""
    needs("chromium")
    errors, request_urls, file_urls = [], set(), set()

    def open_tab(path="page.html"):
        file_urls.add(url := Path(path).resolve().as_uri())
        page = context.new_page()
        page.goto(url)
        return page

    with launch_browser().new_context(offline=True) as context:
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("console", lambda message: errors.append(message.text))
        context.on("request", lambda request: request_urls.add(request.url))
        yield open_tab
    assert not errors and request_urls == file_urls


@pytest.fixture
def page(open_page, model, photo_labels):
    """The page of a selection of 12 images, with no known classes."""
    fastssl.select(model, "photos", 12, "next.csv", page="page.html")
    return open_page()


def press_keys(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def enter_class(page, name):
    page.keyboard.press("Enter")
    page.keyboard.insert_text(name)
    page.keyboard.press("Enter")


def get_labels(page):
    return page.locator("figure b").all_text_contents()


def get_classes(page):
    return page.locator("#classes bdi").all_text_contents()


def get_index(page):
    return int(page.locator("[aria-selected=true]").get_attribute("id").removeprefix("image-"))


def download_table(page):
    with page.expect_download() as event:
        page.keyboard.press("Control+s")
    path = Path("downloads", event.value.suggested_filename)
    event.value.save_as(path)
    return path


def test_predict_eval_and_train_read_the_download(open_page, model, tiny_without_rotation, write_photos):
    colors = write_photos("photos", {f"{index}.png": ("red", "blue")[index % 2] for index in range(60)})
    table = fastssl.select(model, "photos", 52, "next.csv", page="page.html")
    expected = {row["name"]: colors[row["name"]] for row in read_csv_rows(table)[:50]}
    page = open_page()
    assert download_table(page).read_bytes() == table.read_bytes()
    classes = []
    for index, color in enumerate(expected.values()):
        if color not in classes:
            classes.append(color)
            page.keyboard.type(f"{color}\n")
        elif index % 10:
            page.keyboard.press(str(classes.index(color) + 1))
        else:
            page.get_by_role("button", name=color).click()
    expect(page.locator("#progress-text")).to_have_text("50 of 52 labelled")
    with page.expect_download() as event:
        page.get_by_role("button", name="Save").click()
    event.value.save_as(saved := Path("downloads/next.csv").resolve())
    assert read_csv_rows(saved) == [row | {"label": expected.get(row["name"], "")} for row in read_csv_rows(table)]

    assert fastssl.predict(model, "photos", saved, out="all.csv").examples == 50
    assert {row["name"]: row["label"] for row in read_csv_rows("all.csv")} == colors
    run = fastssl.train(**tiny_without_rotation | {"data": "photos", "max_steps": 1}, labels=str(saved), out="run")
    scores = fastssl.eval(model, data="photos", labels=str(saved))
    assert scores["images"] == json.loads((run / "eval.json").read_text())["images"] == 50 and scores["linear"] == 100


def test_names_stay_text_in_the_page_and_the_table(open_page, model, write_photos):
    known_classes = [MARKUP_NAME, "two\nlines"]
    names = [f"{MARKUP_NAME}.png", "=1+1.png", "007", 'e,"f".png', "猫.png", "g\nh.png", "</script>.png", "\udce9.png"]
    write_photos("photos", dict.fromkeys([*names, *(f"{index}.png" for index in range(5))], "red"))
    write_photos("sorted", {f"{name}/{index}.png": "blue" for name in known_classes for index in range(2)}, seed=1)
    table = fastssl.select(model, "photos", 13, "метки.csv", labelled="sorted", page="page.html")
    page = open_page()
    assert get_classes(page) == known_classes
    assert {f"{MARKUP_NAME}.png", "</script>.png", "猫.png"} < set(page.locator("figure bdi").all_text_contents())
    press_keys(page, "1 2")
    for name in CLASS_NAMES:
        enter_class(page, name)
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    labels = [*known_classes, *CLASS_NAMES]
    assert get_labels(page) == get_classes(page) == labels
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [16] * 13

    saved, rows = download_table(page), read_csv_rows(table)
    cells = [list((row | {"label": escape_label(label)}).values()) for row, label in zip(rows, labels, strict=True)]
    CsvWriter("expected.csv", "select", False).write(list(rows[0]), cells, labels)
    assert saved.name == table.name and saved.read_bytes() == Path("expected.csv").read_bytes()
    assert fastssl.predict(model, "photos", saved, out="all.csv").counts == dict.fromkeys(labels, 1)
    predicted = {row["name"]: unescape_cell(row["label"]) for row in read_csv_rows("all.csv")}
    assert [predicted[row["name"]] for row in rows] == labels


def test_keys_move_clear_undo_and_enlarge(page):
    page.keyboard.type("cat\ndog\n1")
    press_keys(page, "ArrowLeft Delete")
    assert get_labels(page)[:3] == ["cat", "dog", ""] and get_index(page) == 2
    press_keys(page, "Control+z")
    assert get_labels(page)[:3] == ["cat", "dog", "cat"]
    press_keys(page, "Control+z Control+z")
    assert get_labels(page)[:3] == ["cat", "", ""] and get_classes(page) == ["cat"] and get_index(page) == 1

    box = page.locator("[aria-selected=true]").bounding_box()
    press_keys(page, "ArrowDown")
    next_box = page.locator("[aria-selected=true]").bounding_box()
    assert next_box["x"] == box["x"] and 1 < (next_box["y"] - box["y"]) / box["height"] < 2
    press_keys(page, "ArrowUp ArrowRight")
    assert get_index(page) == 2
    press_keys(page, "End 1")
    assert get_index(page) == 1  # wraps around to the first unlabelled image
    press_keys(page, "1 Home Shift+ArrowRight")
    assert get_index(page) == 2

    for _ in range(3):  # the second and third are auto-repeats
        page.keyboard.down("1")
    page.keyboard.up("1")
    press_keys(page, "Space 1")
    assert get_index(page) == 4 and page.locator("img:visible").bounding_box()["height"] > 2 * box["height"]
    press_keys(page, "Escape")
    assert page.locator("img:visible").count() == 12


def test_clicks_select_clear_undo_and_enlarge(page):
    page.keyboard.type("cat\n")
    page.locator("figure").nth(7).click()
    page.get_by_role("button", name="cat").click()
    page.locator("figure").first.dblclick()
    assert page.locator("img:visible").count() == 1
    page.get_by_role("button", name="Clear").click()
    assert get_labels(page) == [""] * 7 + ["cat"] + [""] * 4
    for name in ("Undo", "Enlarge", "Next unlabelled"):
        page.get_by_role("button", name=name).click()
    assert get_labels(page)[0] == "cat" and get_index(page) == 1 and page.locator("img:visible").count() == 12


def test_typed_names_are_matched_validated_and_renamed(page):
    page.keyboard.type("glass\nGLASS.\nglas\n7\n7a|b\n")
    expect(page.locator("#error")).to_contain_text("“a|b” is read as a list")
    press_keys(page, "Escape")
    press_keys(page, "s s Tab Enter")  # Tab moves to the only matching class
    assert get_labels(page)[:7] == ["glass", "glass", "glas", "7", "7", "glass", ""]
    for keys, name in {"Home F2": "Glass", "ArrowRight ArrowRight F2": "glass"}.items():
        page.once("dialog", lambda dialog, *, name=name: dialog.accept(name))
        press_keys(page, keys)
    assert get_labels(page)[:6] == ["Glass", "Glass", "Glass", "7", "7", "Glass"]
    assert get_classes(page) == ["Glass", "7"]


def test_a_long_class_list_keeps_its_scroll_position(page):
    for index in range(25):
        enter_class(page, f"class {index}")
    button = page.get_by_role("button", name="class 24")
    button.click()
    expect(button).to_be_in_viewport()


def test_a_cyrillic_layout_types_and_undoes(page):
    session = page.context.new_cdp_session(page)  # Playwright's keyboard has only the US layout
    session.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": "я", "code": "KeyZ", "text": "я"})
    press_keys(page, "Enter")
    assert get_labels(page)[0] == "я"
    session.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": "я", "code": "KeyZ", "modifiers": 2})  # Control
    assert not any(get_labels(page))


def test_labels_persist_for_each_selection_and_unsaved_ones_warn(page, open_page, model):
    dialog_types = []
    page.context.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.keyboard.type("cat\n")
    page.reload()
    assert dialog_types == ["beforeunload"] and get_labels(page)[0] == "cat" and get_index(page) == 1
    second_tab = open_page()
    second_tab.keyboard.type("dog\n")
    expect(page.locator("#progress-text")).to_have_text("2 of 12 labelled")
    saved = download_table(page)
    assert [row["label"] for row in read_csv_rows(saved)[:3]] == ["cat", "dog", ""]
    page.reload()
    assert len(dialog_types) == 1

    fastssl.select(model, "photos", 12, "next.csv", labelled=saved, page="page.html")
    page.reload()
    assert get_classes(page) == ["cat", "dog"] and not any(get_labels(page))


def test_labeling_works_when_storage_is_full(page):
    page.evaluate("for (let size = 1 << 23; size; size >>= 1) try { localStorage[size] = 'x'.repeat(size) } catch {}")
    page.keyboard.type("cat\n")
    expect(page.locator("#storage-error")).to_be_visible()
    assert read_csv_rows(download_table(page))[0]["label"] == "cat"


def test_a_large_selection_keeps_the_rows_beyond_the_image_limit(open_page, model, monkeypatch, caplog):
    monkeypatch.setattr(labeling_page, "MAX_IMAGE_COUNT", 1000)
    images = np.random.default_rng(0).integers(0, 256, (1002, 8, 8, 3), dtype=np.uint8)
    fastssl.select(model, images, 1002, "next.csv", page="page.html")
    assert "only the first 1,000 of 1,002 images" in caplog.text
    page = open_page()
    press_keys(page, "End")
    expect(page.locator("figure").last).to_be_in_viewport()
    page.keyboard.type("cat\n")
    assert [row["label"] for row in read_csv_rows(download_table(page))] == [""] * 999 + ["cat", "", ""]
