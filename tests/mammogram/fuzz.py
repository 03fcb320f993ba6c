"""Corrupt files at random, read them, and print the count of each outcome as JSON.

Usage: python -m tests.mammogram.fuzz DIRECTORY ITERATION_COUNT
"""

import json
import random
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import cv2

from dicom_ai.errors import DicomAiError, UnusableImageError
from dicom_ai.mammogram.find import find_studies
from dicom_ai.mammogram.headers.attributes import get_age_years, get_device_name
from dicom_ai.mammogram.headers.parsing import read_header
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.training.phantom import GEOMETRY
from tests.mammogram.images import INPUT_SPEC

MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 2 * 2**30, 20
VRS = [b"US", b"SS", b"UL", b"FD", b"AT", b"DS", b"IS", b"CS", b"PN", b"UI", b"DA", b"SQ", b"OB", b"OW", b"UN"]
EDGE_CASE_VALUES = [
    b"nan",
    b"inf",
    b"-1",
    b"1e99",
    b"1e-99",
    b"0",
    b"\\",
    b"\x1b$B",
    b"\xff" * 4,
    bytes(4),
    b"\xfe\xff\x00\xe0",
]


def corrupt_bytes(data, rng):
    data = bytearray(data)
    pixel_data_offset = data.find(b"\xe0\x7f\x10\x00") % len(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, end = rng.choice(
            [
                (132, pixel_data_offset),
                (132, pixel_data_offset),
                (pixel_data_offset, pixel_data_offset + 200),
                (0, len(data)),
            ]
        )
        offset = rng.randrange(start, end)
        match rng.randrange(12):
            case 0:
                del data[offset : offset + rng.choice([2, 100, len(data)])]
            case 1 | 2 | 3:
                value = rng.choice(EDGE_CASE_VALUES)
                data[offset : offset + len(value)] = value
            case 4 | 5 | 6 if (vr_offset := data.find(rng.choice(VRS), offset)) > 0:
                data[vr_offset : vr_offset + 2] = rng.choice(VRS)
            case _:
                data[offset : offset + 1] = rng.randbytes(1)
        if len(data) <= pixel_data_offset:
            break
    return data


def iter_outcomes(path):
    try:
        studies = find_studies([path])
    except DicomAiError as error:
        assert "no DICOM files" in str(error)
        studies = []
    for study in studies:
        exam, _ = crop_exam(read_exam(study, INPUT_SPEC, ReadingSettings()), GEOMETRY)
        yield from ("used" for _ in exam.images)
        yield from (entry.reason for entry in exam.left_out)
    try:
        header = read_header(path)
    except UnusableImageError:
        return
    get_age_years(header), get_device_name(header), [str(element.value) for element in header.iterall()]


def main(directory, iteration_count):
    cv2.setNumThreads(1)
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    originals = [path.read_bytes() for path in sorted(directory.iterdir())]
    counts = Counter()
    with tempfile.TemporaryDirectory() as temp_directory:
        for seed in range(iteration_count):
            print(seed, file=sys.stderr)
            path = Path(temp_directory, "damaged")
            path.write_bytes(corrupt_bytes(originals[seed % len(originals)], random.Random(seed)))
            signal.alarm(TIMEOUT_SECONDS)
            counts.update(iter_outcomes(path))
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
