"""The case registry, and the runner that provides the inputs and timers of every benchmark case."""

import os
import statistics
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class ExamSize(Enum):
    """Sizes of phantom exams, as (image rows, relative breast size)."""

    SMALL = (416, 1.0)
    TYPICAL = (3328, 1.3)  # about 4,100 patches, the mean of NYU's four sample exams
    LARGE = (4096, 1.3)  # about 6,400 patches


@dataclass(frozen=True)
class Measurement:
    """One line of the benchmark output."""

    label: str
    seconds: float
    peak_mb: float | None = None
    note: str = ""


@dataclass(frozen=True)
class BenchmarkRunner:
    """The options of one benchmark run, with methods that create input studies and time calls."""

    work_directory: Path  # temporary, and shared by all cases
    model: str
    repeats: int
    typical_study: Path | None = None  # replaces the typical phantom of seed 0

    def get_study(self, size: ExamSize, seed: int = 0) -> Path:
        """Return the directory of the study for `size` and `seed`, generating the phantom on first use."""
        from dicom_ai.phantom import make_study

        if size is ExamSize.TYPICAL and seed == 0 and self.typical_study:
            return self.typical_study
        directory = self.work_directory / "studies" / f"{size.name}-{seed}"
        if not directory.exists():
            make_study(seed, rows=size.value[0], breast_size=size.value[1]).save(directory)
        return directory

    def get_studies(self, size: ExamSize, count: int) -> list[Path]:
        """Return the directories of `count` distinct phantom studies of `size`."""
        return [self.get_study(size, seed) for seed in range(1, count + 1)]

    def time_call(self, label: str, function: Callable[[], object], repeats: int | None = None) -> Measurement:
        """Return the median duration of `repeats` calls of `function` in this process."""
        durations = []
        for _ in range(repeats or self.repeats):
            start = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start)
        return Measurement(label, statistics.median(durations))

    def time_command(self, label: str, *arguments: object, repeats: int | None = None) -> Measurement:
        """Return the median duration of the command `arguments`, and the peak memory of its largest process."""
        search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        environment = os.environ | {"PATH": search_path}
        log_path, peak_path = self.work_directory / "command.log", self.work_directory / "peak"
        peaks_mb = []

        def run_command() -> None:
            # GNU time measures the memory, because a child forked from this process would inherit its peak RSS.
            command = ["/usr/bin/time", "--format=%M", f"--output={peak_path}", *map(str, arguments)]
            with log_path.open("w") as log:
                if exit_code := subprocess.run(command, stdout=log, stderr=log, env=environment).returncode:
                    raise RuntimeError(f"{label!r} failed with exit code {exit_code}:\n{log_path.read_text()}")
            peaks_mb.append(int(peak_path.read_text()) / 1024)

        return Measurement(label, self.time_call(label, run_command, repeats).seconds, max(peaks_mb))


type Case = Callable[[BenchmarkRunner], Iterator[Measurement]]
CASES: dict[str, Case] = {}


def register_case(name: str) -> Callable[[Case], Case]:
    """Return a decorator that registers a benchmark case under the command-line name `name`."""

    def register_function(function: Case) -> Case:
        CASES[name] = function
        return function

    return register_function
