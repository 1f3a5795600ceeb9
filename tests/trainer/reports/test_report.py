import re
import shutil

import pytest

import fastssl
from fastssl.runs.run_directory import RunDirectory
from support.browser import MARKUP_NAME, HtmlPage, load_in_browser
from support.figures import capture_figures
from support.images import make_image_files, write_files


@pytest.mark.figures
@pytest.mark.slow
def test_chromium_loads_every_image_and_names_are_escaped(tiny, tmp_path, finished_run, needs):
    needs("chromium")
    data = write_files(tmp_path / "data", make_image_files(MARKUP_NAME, "猫", count=10))
    run = fastssl.train(**tiny | {"data": data, "max_steps": 3}, out=MARKUP_NAME)
    page = load_in_browser(fastssl.report(run, finished_run, out="both.html"))
    assert MARKUP_NAME in page.text
    assert any(image["alt"].startswith(f"{MARKUP_NAME}/") for image in page.images)
    assert {"Confusion matrix", "Predicted against true warp parameters"} <= {image["alt"] for image in page.images}


@pytest.mark.figures
def test_without_a_full_evaluation_the_table_and_curves_show_the_sample_scores(finished_run, monkeypatch):
    run = RunDirectory(shutil.copytree(finished_run, "run", ignore=shutil.ignore_patterns("eval.json")))
    figures = capture_figures(monkeypatch, "plot_training_curves")
    table = HtmlPage(re.search("<table.*?</table>", fastssl.report(run.path).read_text(), re.DOTALL)[0]).text
    arrays = run.load_report_data()
    lines = {line.get_label(): line.get_xydata() for axis in figures[0].axes for line in axis.lines}
    for name in ("knn", "linear", "rank"):
        assert re.search(rf"{arrays[name]:.1f}.*initial weights.*{arrays[f'start_{name}']:.1f}", table, re.DOTALL)
    for name in ("knn", "rank"):
        line = lines[f"sample_{name}"]
        assert line[0].tolist() == [0, arrays[f"start_{name}"]] and line[-1, 1] == arrays[name]
    assert "a sample: 24 held-out images" in table
    fastssl.eval(run.path)
    assert "<td>24 held-out images" in fastssl.report(run.path).read_text()


@pytest.mark.figures
def test_a_report_without_labels_has_no_accuracies(tiny, tmp_path, capsys):
    data = write_files(tmp_path / "data", make_image_files("", count=9))
    run = fastssl.train(**tiny | {"data": data, "max_steps": 3})
    text, output = HtmlPage((run / "report.html").read_text()).text, capsys.readouterr().err
    assert "Nearest neighbours" in text and "torch" in text and "Confusion" not in text and "kNN" not in text
    assert "Effective rank" in output and "Next: fastssl embed" in output
