"""Command-line entry point that runs the benchmark cases."""

import importlib
import pkgutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness import CASES, BenchmarkRunner, Measurement
from dicom_ai.jobs.memory import keep_freed_memory


def main(
    cases: Annotated[list[str] | None, typer.Argument(help="Default: all of them.")] = None,
    model: str = "phantom",
    study: Annotated[Path | None, typer.Option(exists=True, help="An exam to use as the typical one.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help="A shell command to time in the same run.")] = None,
    repeats: int = 3,
) -> None:
    """Run the benchmark `cases`, which time the interfaces that users call."""
    with tempfile.TemporaryDirectory() as directory:
        runner = BenchmarkRunner(Path(directory), model, repeats, study)
        peer_measurements = [
            runner.time_command(f"peer {index}", "sh", "-c", command, repeats=1)
            for index, command in enumerate(peer or (), 1)
        ]
        for measurement in peer_measurements:
            print_measurement(measurement, [])
        keep_freed_memory()  # Use the commands' allocator settings. Peers run first to avoid inheriting them.
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            if module.name != "__main__":
                importlib.import_module(f"benchmarks.{module.name}")
        if unknown_cases := set(cases or ()) - set(CASES):
            raise typer.BadParameter(f"Unknown cases {sorted(unknown_cases)}. Choose from: {', '.join(CASES)}.")
        for name in cases or CASES:
            for measurement in CASES[name](runner):
                print_measurement(measurement, peer_measurements if "typical exam" in measurement.label else [])


def print_measurement(measurement: Measurement, peer_measurements: list[Measurement]) -> None:
    """Print `measurement` on one line, with its speed relative to each of `peer_measurements`."""
    memory = f"{measurement.peak_mb:6.0f} MB" if measurement.peak_mb else ""
    ratios = [f"{peer.seconds / measurement.seconds:.1f} times as fast as {peer.label}" for peer in peer_measurements]
    notes = "; ".join(filter(None, [measurement.note, *ratios]))
    print(f"{measurement.label:58} {measurement.seconds:9.3f} s {memory:9}  {notes}", flush=True)


if __name__ == "__main__":
    typer.run(main)
