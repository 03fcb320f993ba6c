"""Benchmarks of reading DICOM files into cropped model inputs, of `inspect` and of generating phantoms."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

from benchmarks.harness import BenchmarkRunner, ExamSize, Measurement, register_case
from dicom_ai.mammogram.find import build_study, find_studies
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.phantom import Vendor, make_study
from dicom_ai.settings.reading import ReadingSettings

ENCODERS: dict[str, tuple[uid.UID, Callable[..., bytes | bytearray]]] = {
    "JPEG Lossless": (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=16)),
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "JPEG 2000": (uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True)),
    "HTJ2K": (uid.HTJ2KLossless, partial(imagecodecs.htj2k_encode, reversible=True)),
}


def _read_crops(*files: Path) -> None:
    """Read and crop `files`, and check that each yields one crop."""
    _, crops = crop_exam(read_exam(build_study(files), NYU_INPUT_NEEDS, ReadingSettings()), Geometry())
    assert len(crops) == len(files)


def _write_lossy_tiles(runner: BenchmarkRunner) -> Iterator[Path]:
    """Write 40 shifted copies of the typical study's images, and yield their paths.

    They are flagged as lossy, so duplicate detection has to compare every pair.
    """
    for index in range(40):
        image = pydicom.dcmread(sorted(runner.get_study(ExamSize.TYPICAL).rglob("*.dcm"))[index % 4])
        image.PixelData = np.roll(image.pixel_array, -10 * (index // 4), axis=0).tobytes()
        image.SOPInstanceUID, image.LossyImageCompression = uid.generate_uid(), "01"
        image.save_as(path := runner.work_directory / f"tile-{index}.dcm")
        yield path


@register_case("reading")
def measure_reading(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time finding, decoding and cropping images in each transfer syntax."""
    files = find_studies([runner.get_study(ExamSize.TYPICAL)])[0].files
    yield runner.time_call("files to crops, typical exam", partial(_read_crops, *files))
    yield runner.time_call("file to crop, typical image", partial(_read_crops, files[0]))
    path = runner.work_directory / "reading.dcm"
    for name, (syntax, encode) in ENCODERS.items():
        image = pydicom.dcmread(files[0])
        image.PixelData = encapsulate([bytes(encode(image.pixel_array))])
        image.file_meta.TransferSyntaxUID = syntax
        image.save_as(path)
        yield runner.time_call(f"file to crop, typical image in {name}", partial(_read_crops, path))
    make_study(0, vendor=Vendor.SIGMOID, rows=5355).datasets[0].save_as(path, enforce_file_format=True)
    yield runner.time_call("file to crop, sigmoid image of 5355 rows", partial(_read_crops, path))
    yield runner.time_call(
        "files to crops, 40 tiles marked as lossy", partial(_read_crops, *_write_lossy_tiles(runner)), repeats=1
    )
    for count in (25, 250):
        yield runner.time_call(
            f"find {4 * count} files", partial(find_studies, runner.get_studies(ExamSize.SMALL, count))
        )


@register_case("inspect")
def measure_inspect(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time `dicom-ai inspect` with a contact sheet."""
    command = ("dicom-ai", "inspect", "--output", runner.work_directory / "sheet.png")
    yield runner.time_command("inspect with a sheet, one exam", *command, runner.get_study(ExamSize.TYPICAL))
    yield runner.time_command("inspect with a sheet, one large exam", *command, runner.get_study(ExamSize.LARGE))
    yield runner.time_command("inspect with a sheet, ten exams", *command, *runner.get_studies(ExamSize.TYPICAL, 10))


@register_case("phantom")
def measure_phantom(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time generating a phantom of each size, and the demo command."""
    for size in ExamSize:
        rows, breast_size = size.value
        yield runner.time_call(
            f"draw a phantom of {rows} rows", partial(make_study, 0, rows=rows, breast_size=breast_size)
        )
    yield runner.time_command("demo", "dicom-ai-scp", "demo", "--output", runner.work_directory / "demo")
