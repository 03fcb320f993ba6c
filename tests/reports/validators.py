"""Wrappers that run independent DICOM validators and return their error lines."""

import os
import re
import subprocess

from pydicom import dcmread

from tests.peers import find_program

# Java 17's default limits on XPath stop PixelMed's style sheets. The other options speed up a short run.
JAVA_OPTIONS = (
    "-Djdk.xml.xpathExprOpLimit=0 -Djdk.xml.xpathExprGrpLimit=0 -Djdk.xml.xpathTotalOpLimit=0 "
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
)


def run_program(name, *arguments):
    environment = os.environ | {"JAVA_TOOL_OPTIONS": JAVA_OPTIONS}
    process = subprocess.run(
        [find_program(name), *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    )
    return process.returncode, process.stdout.decode("latin-1").splitlines()


def find_errors(name, *paths):
    status, lines = run_program(name, *paths)
    error_lines = [line for line in lines if re.match(r"Error|Abort|[EF]: ", line)]
    return error_lines or ([f"{name} exited with {status}"] if status else [])


def save_results(results, directory):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{result.kind}-{result.dataset.InstanceNumber}.dcm" for result in results]
    for result, path in zip(results, paths, strict=True):
        result.dataset.save_as(path)
    return paths


def find_study_errors(sources, results):
    """Return the errors of every validator except the slow PixelMed, for the files `results` of `sources`."""
    error_lines = []
    for path in results:
        is_document = dcmread(path, stop_before_pixels=True).Modality == "SR"
        for name in ["dciodvfy", "dsrdump"] if is_document else ["dciodvfy"]:
            error_lines += [f"{path.name}, {name}: {line}" for line in find_errors(name, path)]
    # Inconsistencies among the sources are not errors of the results.
    source_errors = set(find_errors("dcentvfy", *sources))
    return error_lines + [line for line in find_errors("dcentvfy", *sources, *results) if line not in source_errors]


def find_template_errors(path, template):
    """Return PixelMed's errors for `path`. It always exits with 0, even if the root does not match `template`."""
    _, lines = run_program("DicomSRValidator", path)
    assert any(line.startswith(f"Found Root Template TID_{template}") for line in lines), lines
    assert "Root Template Validation Complete" in lines, lines
    unmatched_root = re.compile(r"Warning: 1: .*not in template")
    return [line for line in lines if line.startswith("Error") or unmatched_root.match(line)]
