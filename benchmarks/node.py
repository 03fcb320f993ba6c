"""Benchmarks of the node. DCMTK's storescp listens on every interface, so run them on an isolated machine."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import psutil
from pydicom import dcmread, uid

from benchmarks.harness import BenchmarkRunner, ExamSize, Measurement, register_case
from scp.database import Database
from scp.database.queries import RecordReader
from scp.database.schema import ACTIVE_STAGES
from scp.status.server import get_access_key
from tests.peers import find_free_port, find_program, is_port_listening, wait_until
from tests.scp.harness import Archive, add_finished_study, open_records, request_page, run_node_process

QUIET_S = 1
# Without TCP_NODELAY, DCMTK waits 40 ms for each object, which would bias the comparison in the node's favour.
_NO_DELAY_ENVIRONMENT = os.environ | {"TCP_NODELAY": "1"}


@register_case("receive")
def measure_receive(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time C-STORE against storescp. The node fsyncs each image before it responds, and storescp does not."""
    with _run_node(runner, "phantom") as (port, process, records, _), _run_storescp(runner) as peer_port:
        for label, studies in (
            ("small exam", [runner.get_study(ExamSize.SMALL)]),
            ("one exam", [runner.get_study(ExamSize.TYPICAL)]),
            ("large exam", [runner.get_study(ExamSize.LARGE)]),
            ("ten exams", [runner.get_study(ExamSize.TYPICAL)] * 10),
        ):
            node_durations, peer_durations = [], []
            for _ in range(runner.repeats):
                files = [path for study in studies for path in _copy_as_new_study(runner, study)]
                peer_durations.append(_time_storescu(peer_port, files))
                node_durations.append(_time_storescu(port, files))
                _wait_until_idle(records)
                for path in files:
                    path.unlink()
            seconds, peer_s = statistics.median(node_durations), statistics.median(peer_durations)
            yield Measurement(f"receive, {label}", seconds, note=f"storescp takes {peer_s:.3f} s")

        tomosynthesis = dcmread(min(runner.get_study(ExamSize.SMALL).iterdir()))
        tomosynthesis.SOPClassUID, tomosynthesis.PixelData = uid.BreastTomosynthesisImageStorage, bytes(1 << 30)
        tomosynthesis.save_as(runner.work_directory / "1GB.dcm", enforce_file_format=True)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak RSS (VmHWM)
        before_mb = process.memory_info().rss / 2**20
        seconds = _time_storescu(port, [runner.work_directory / "1GB.dcm"])
        peak_kb = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        (runner.work_directory / "1GB.dcm").unlink()
        yield Measurement("receive, 1 GB tomosynthesis", seconds, peak_kb / 1024, f"{before_mb:.0f} MB before")


@register_case("turnaround")
def measure_turnaround(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time the interval from the last C-STORE response to the first archived result, with the model loaded."""
    with _run_node(runner, runner.model) as (port, _, records, archive):
        for label, size in (("typical exam", ExamSize.TYPICAL), ("large exam", ExamSize.LARGE)):
            first_result_durations, last_result_durations = [], []
            for _ in range(runner.repeats):
                archive.received.clear()
                _time_storescu(port, _copy_as_new_study(runner, runner.get_study(size)))
                start = time.perf_counter()
                wait_until(lambda: archive.received, 3600)
                first_result_durations.append(time.perf_counter() - start)
                _wait_until_idle(records)
                last_result_durations.append(time.perf_counter() - start)
            note = f"all results after {statistics.median(last_result_durations):.1f} s; quiet time {QUIET_S} s"
            yield Measurement(
                f"last image in to first result out, {label}", statistics.median(first_result_durations), note=note
            )


@register_case("analyze")
def measure_analyze(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time `dicom-ai-scp analyze`."""
    command = "dicom-ai-scp", "analyze", "--output", runner.work_directory / "analyzed", "--model"
    yield runner.time_command("analyze, typical exam", *command, runner.model, runner.get_study(ExamSize.TYPICAL))
    yield runner.time_command(
        "analyze, small exam, phantom model", *command, "phantom", runner.get_study(ExamSize.SMALL)
    )
    yield runner.time_command(
        "analyze, ten small exams, phantom model", *command, "phantom", *runner.get_studies(ExamSize.SMALL, 10)
    )


@register_case("status")
def measure_status(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time the operator's commands and the status pages on a database of 100,000 studies that span two years."""
    data_dir, now = Path(mkdtemp(dir=runner.work_directory)), time.time()
    with closing(Database(data_dir, create=True)) as database, database.transaction():
        for index in range(1, 100_001):
            scores = {
                "device": f"Scanner {index % 5}",
                "model": "m",
                "malignant": index % 97 / 97,
                "notes": " " * 600,
            }
            timestamp = now - (100_000 - index) * 630
            add_finished_study(database, timestamp, scores)
    yield runner.time_command("find, 100,000 studies", "dicom-ai-scp", "find", "A50000", "--data-dir", data_dir)
    yield runner.time_command("status, 100,000 studies", "dicom-ai-scp", "status", "--data-dir", data_dir)
    options = "--data-dir", data_dir, "--output", runner.work_directory / "export.csv"
    yield runner.time_command("export, 100,000 studies", "dicom-ai-scp", "export", *options)
    backup_command = "dicom-ai-scp", "backup", "--data-dir", data_dir, "--output", runner.work_directory / "backup"
    yield runner.time_command("backup, 100,000 studies", *backup_command, repeats=1)
    erase_command = "dicom-ai-scp", "erase", "P70000", "--yes", "--data-dir", data_dir
    yield runner.time_command("erase, 100,000 studies", *erase_command, repeats=1)
    port = find_free_port()
    with run_node_process(
        runner.work_directory / "node.log", "--model", "phantom", "--port", 0, "--status-port", port, *options[:2]
    ):
        wait_until(lambda: request_page(port, "/healthz")[0] == 200)
        page_path = f"/{get_access_key(data_dir)}/"
        search_path, old_studies_path = f"{page_path}search", f"{page_path}studies?sender=PACS&after=99"
        yield runner.time_call("status page, 100,000 studies", lambda: request_page(port, page_path))
        for description, name in (("accession number", "A50000"), ("patient id", "P7"), ("unknown UID", "2.25.0")):
            yield runner.time_call(
                f"search by {description}, 100,000 studies",
                partial(request_page, port, search_path, form=f"name={name}"),
            )
        yield runner.time_call("an old page of studies, 100,000 studies", lambda: request_page(port, old_studies_path))
        yield runner.time_call("metrics, 100,000 studies", lambda: request_page(port, "/metrics"))


@contextmanager
def _run_node(runner: BenchmarkRunner, model: str) -> Iterator[tuple[int, psutil.Process, RecordReader, Archive]]:
    """Run a node with `model`, and yield its DICOM port, process, records and destination archive."""
    directory, port, status_port = Path(mkdtemp(dir=runner.work_directory)), find_free_port(), find_free_port()
    (directory / "settings.toml").write_text(f'quiet_s = {QUIET_S}\nkeep_days = 0\ndata_dir = "node"')
    options = "--settings", directory / "settings.toml", "--model", model, "--port", port, "--status-port", status_port
    with (
        Archive() as archive,
        run_node_process(directory / "log", *options, "--destination", archive.to_destination().address) as process,
        open_records(directory / "node") as records,
    ):
        wait_until(lambda: request_page(status_port, "/healthz")[0] == 200, 600)
        yield port, psutil.Process(process.pid), records, archive


@contextmanager
def _run_storescp(runner: BenchmarkRunner) -> Iterator[int]:
    """Run DCMTK's storescp and yield its port."""
    port = find_free_port()
    command = [find_program("storescp"), "--unique-filenames", "-od", mkdtemp(dir=runner.work_directory), str(port)]
    with subprocess.Popen(command, env=_NO_DELAY_ENVIRONMENT) as process:
        try:
            wait_until(lambda: is_port_listening(port))
            yield port
        finally:
            process.kill()


def _time_storescu(port: int, files: list[Path]) -> float:
    """Send `files` to `port` with DCMTK's storescu, and return the duration in seconds."""
    os.sync()  # Otherwise the node's fsync calls would wait for the files that the benchmark wrote.
    start = time.perf_counter()
    subprocess.run(
        [find_program("storescu"), "-R", "-aec", "DICOM_AI", "127.0.0.1", str(port), *files],
        check=True,
        env=_NO_DELAY_ENVIRONMENT,
    )
    return time.perf_counter() - start


def _copy_as_new_study(runner: BenchmarkRunner, study: Path) -> list[Path]:
    """Return the files of a copy of `study` with a new UID and corner pixels, which the node sees as a new study."""
    directory, study_uid = Path(mkdtemp(dir=runner.work_directory)), uid.generate_uid()
    for path in study.iterdir():
        dataset = dcmread(path)
        dataset.StudyInstanceUID = study_uid
        dataset.PixelData = os.urandom(1) + dataset.PixelData[1:-4] + os.urandom(1) + b"\0" + os.urandom(1) + b"\0"
        dataset.save_as(directory / path.name)
    return sorted(directory.iterdir())


def _wait_until_idle(records: RecordReader) -> None:
    wait_until(lambda: not any(map(records.count_by_stage().get, ACTIVE_STAGES)), 3600)
