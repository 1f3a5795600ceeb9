import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastssl_kernels import gpu


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_without_spills(architecture):
    script = Path(__file__).with_name("compile_for_gpu.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    environment.pop("TRITON_DEFAULT_FP_FUSION")  # importing `gpu` must set it
    lines = subprocess.check_output([sys.executable, script, str(architecture)], env=environment, text=True)
    builds = [json.loads(line) for line in lines.splitlines()]
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert {build["kernel"] for build in builds} == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert [build for build in builds if build["stack"] or build["local"]] == []
    assert all(build["fp_fusion"] for build in builds)
