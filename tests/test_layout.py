"""The rules of docs/contributing.md that import-linter cannot check."""

import re
from collections import Counter
from pathlib import Path

from fastssl.config.methods import METHODS

ROOT = Path(__file__).parents[1]
SOURCES = [path for package in ("fastssl", "pipelines", "kernels") for path in (ROOT / package).rglob("*.py")]


def find_matching_files(pattern):
    return {str(path.relative_to(ROOT)) for path in SOURCES if re.search(pattern, path.read_text())}


def test_no_package_has_over_15_modules():
    assert max(Counter(path.parent for path in SOURCES if path.stem != "__init__").values()) <= 15


def test_no_module_branches_on_a_method_name():
    names = "|".join(METHODS.keys() - {"none"})  # `--geo` and `--labels` have that value too
    assert find_matching_files(rf'(==|!=|\bin|case) [(\[{{]?"({names})"|"({names})" (==|!=|in)') == set()


def test_private_torch_calls_are_in_one_file():
    assert find_matching_files(r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import _") == {
        "fastssl/runtime/torch_internals.py"
    }
