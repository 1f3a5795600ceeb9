"""Tests and measures every CUDA path, for at most --seconds. Repeat the command until it exits with 0 or 1.

First the tests run concurrently, while the data is prepared and the benchmarks compile. The measurements then run one
at a time. Each result is saved to --out and is not repeated, unless its row is deleted. The exit status is 1 if a
task failed, and 3 if tasks remain. With --device cpu, each task is rehearsed on tiny networks for a few steps.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from fastssl.runtime import hardware
from task_runner import ROOT, Task, TaskRunner
from timing import ResultStore

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SLOW_TESTS = [
    "tests/trainer/engine/test_compile.py",
    "tests/trainer/engine/test_experimental.py",
    "tests/trainer/training/test_cuda.py",
]
TEST_GROUPS = {
    "kernel tests": ["tests/kernels", "tests/pipelines"],
    **{Path(path).stem: [path] for path in SLOW_TESTS},
    "trainer tests": ["tests/trainer", *(f"--ignore={path}" for path in SLOW_TESTS)],
}
CHECK_SECONDS = 200
THREE_BRANCHES = "--branches 3 --geo affine"
VIT = "--backbone vit_small_patch16_224 --size 224 --precision bf16 --compile on"
STEP_CASES = {
    "three branches with affine": f"--suites step {THREE_BRANCHES}",
    "ResNet-50 at 224 px": "--suites step-large --backbone resnet50",
    "ViT-S at 224 px": f"--suites step-large {VIT}",
}
# These follow a task's own options in a rehearsal, and so override them.
REHEARSAL_OPTIONS = "--backbone convnet --batch-size 8 --size 32"
REHEARSAL_VIT_OPTIONS = "--backbone test_vit --batch-size 8 --size 32 --compile off"
REHEARSAL_TIMING_OPTIONS = "--only fastssl 'whole step' 'lightly as documented' --rounds 1 --seconds 0.01"
EXIT_FAILED, EXIT_INCOMPLETE = 1, 3


class TaskPlan:
    def __init__(self, device: str, sources: dict[str, str]) -> None:
        self.device = device
        self.sources = sources
        self.is_rehearsal = device == "cpu"

    def _adapt_options(self, options: str) -> list[str]:
        overrides = REHEARSAL_VIT_OPTIONS if VIT in options else REHEARSAL_OPTIONS
        if "--teacher" in options:
            overrides += " --teacher-size 28"
        return shlex.split(f"{options} {overrides if self.is_rehearsal else ''}")

    def _make_script_task(self, name: str, script: str, options: list[str], seconds: float) -> Task:
        return Task(name, [sys.executable, f"bench/{script}.py", *options, "--device", self.device], seconds, True)

    def _make_timing_task(self, name: str, options: str, seconds: float) -> Task:
        rounds = REHEARSAL_TIMING_OPTIONS if self.is_rehearsal else "--rounds 3 --seconds 0.3"
        return self._make_script_task(name, "throughput", self._adapt_options(f"{rounds} {options}"), seconds)

    def _make_training_tasks(self, data: str, minutes: float | None, *variants: str) -> list[Task]:
        """Return no task if `data` has no source. Without `minutes`, a run has the length of its recipe."""
        length = ["--minutes", str(minutes)] if minutes else []
        tasks = []
        for options in variants if data in self.sources else ():
            flags = [*self._adapt_options(options), *(["--max-steps", "2"] if self.is_rehearsal else length)]
            arguments = [f"--row={shlex.join(['--data', self.sources[data], *flags])}", "--neighbors", "20"]
            name = " ".join([data, *options.split(), *length])
            tasks.append(self._make_script_task(name, "accuracy", arguments, 60 * (minutes or 3) + 45))
        return tasks

    def list_concurrent_tasks(self) -> list[Task]:
        tasks = [Task(name, [*PYTEST, "-m", "cuda", *paths], CHECK_SECONDS) for name, paths in TEST_GROUPS.items()]
        for name, source in self.sources.items():
            tasks.append(Task(f"prepare {name}", [sys.executable, "-m", "fastssl", "prepare", source], 30))
        for name, options in STEP_CASES.items():  # these fill the compiler's cache, and their times are not used
            task = self._make_timing_task(f"compile {name}", f"{options} --rounds 1", CHECK_SECONDS)
            tasks.append(task._replace(writes_rows=False))
        for tool in ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ():
            # Without the caching allocator, each tensor is a separate allocation.
            sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode", "1"]
            tasks.append(Task(tool, [*sanitizer, "--tool", tool, *PYTEST, "tests/kernels", "-k", "triton"], 100))
        return tasks

    def list_measurements(self) -> list[Task]:
        """An option that changes the result is compared at equal time with the same run without it."""
        return [
            *self._make_training_tasks("cifar10", None, THREE_BRANCHES),
            self._make_timing_task("experimental kernels", "--suites speed-ups", 60),
            *self._make_training_tasks("cifar10", 0.75, "--branches 3", "--branches 3 --fold-targets"),
            *self._make_training_tasks(
                "imagenette", 1, *(f"{VIT} --branches 3 {flag}" for flag in ("", "--fp8-targets", "--patch-drop 0.5"))
            ),
            *self._make_training_tasks("imagenette", 3, "--size 128"),
            *self._make_training_tasks("cifar10", 1, "--teacher dinov2"),
            *(self._make_timing_task(name, options, 90) for name, options in STEP_CASES.items()),
            *self._make_training_tasks("cifar10", None, "--recipe geo-paper", "--recipe geo-paper --geo affine"),
            self._make_script_task("first step", "first_step", self._adapt_options(THREE_BRANCHES), 60),
            self._make_timing_task("kernels", "--suites limits ema stages augment", 100),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="the results file, from which it resumes")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit of this invocation")
    parser.add_argument("--cifar10", default="cifar10", metavar="SOURCE", help="'' omits its rows")
    parser.add_argument("--imagenette", metavar="SOURCE", help="without it, its rows are omitted")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--commit", help="the commit to record, for a source tree without git")
    args = parser.parse_args()
    commit = args.commit or subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True)
    sources = {name: source for name in ("cifar10", "imagenette") if (source := getattr(args, name))}
    plan, store = TaskPlan(args.device, sources), ResultStore(args.out, hardware.resolve_device(args.device))
    compiler_cache = user_cache_path("fastssl-bench")
    runner = TaskRunner(store, args.seconds, {"TORCHINDUCTOR_CACHE_DIR": str(compiler_cache)}, commit.strip())
    concurrent_tasks = plan.list_concurrent_tasks()
    runner.run_tasks(concurrent_tasks, 2 if plan.is_rehearsal else len(concurrent_tasks), OMP_NUM_THREADS="1")
    for config_path in compiler_cache.rglob("*.best_config"):
        config_path.unlink()  # autotuned on a busy GPU, which would slow the baselines
    runner.run_tasks(plan.list_measurements())
    failed_names = [row["key"]["task"] for row in store.record["rows"] if row["result"]["outcome"] == "failed"]
    print(f"Failed: {', '.join(failed_names) or 'none'}. Remaining: {len(runner.deferred_names)} tasks.")
    sys.exit(EXIT_INCOMPLETE if runner.deferred_names else EXIT_FAILED if failed_names else 0)


if __name__ == "__main__":
    main()
