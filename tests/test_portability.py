import sys
from pathlib import Path

import pytest

from support.helpers import run_command

ROOT = Path(__file__).parents[1]
# The libraries load first, since each has its own build for other systems. Then fastssl loads anew, without Linux.
PROGRAM = """
import importlib, os, signal, socket, sys

names = sys.argv[1:]
for name in names:
    importlib.import_module(name)
for name in [name for name in sys.modules if name.startswith(("fastssl", "pydicom"))]:  # it takes a plugin only once
    del sys.modules[name]
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "triton", "triton.language"]))
del signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL, socket.AF_UNIX
del os.sched_getaffinity, os.fork, os.getuid, os.geteuid, os.posix_fadvise, os.pread, os.sysconf, os.uname
sys.platform = "win32"
for name in names:
    importlib.import_module(name)
sys.modules["fastssl.cli"].main(["--help"])
"""


@pytest.mark.slow
def test_no_module_needs_linux_to_be_imported():
    packages = [ROOT / "fastssl", ROOT / "pipelines" / "fastssl_pipelines", ROOT / "kernels" / "fastssl_kernels"]
    modules = [path.relative_to(top.parent).with_suffix("").parts for top in packages for path in top.rglob("*.py")]
    # The first three load only when they are asked for, and need libraries that only Linux has.
    optional = {"gpu", "ffcv_loader", "dali_loader", "__main__"}
    names = [".".join(parts).removesuffix(".__init__") for parts in modules if optional.isdisjoint(parts)]
    result = run_command([sys.executable, "-c", PROGRAM, *names])
    assert result.returncode == 0 and "usage: fastssl" in result.stdout, result.stderr


def test_reporting_on_runs_does_not_import_torch():
    program = "import sys, fastssl.reports.report; sys.exit('torch' in sys.modules)"
    assert run_command([sys.executable, "-c", program]).returncode == 0
