import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from dicom_ai.mammogram.pixels.decoding import TRANSFER_SYNTAXES
from tests.mammogram.images import make_code_item, make_lut_item
from tests.mammogram.syntaxes import save_encoded_image

ITERATION_COUNT = 1000
HEADER = {
    "SpecificCharacterSet": ["", "ISO 2022 IR 87"],
    "PatientName": "Mihon^Hanako=見本^花子",
    "PatientBirthDate": "19640312",
    "StudyDate": "20260105",
    "ImageType": ["ORIGINAL", "PRIMARY"],
    "NumberOfFrames": 1,
    "ViewCodeSequence": [make_code_item("399162004", ViewModifierCodeSequence=[])],
    "RescaleSlope": "1.000",
    "RescaleIntercept": "0.000",
    "WindowCenter": ["2048.0", "1000.0"],
    "WindowWidth": ["4096.0", "2000.0"],
    "VOILUTFunction": "SIGMOID",
}


def test_corrupt_files_are_used_or_excluded_without_crashing(tmp_path):
    """The fuzzer runs in a subprocess with memory and time limits, so that a crash or a hang fails only this test."""
    for index, syntax in enumerate(TRANSFER_SYNTAXES):
        tables = [make_lut_item(np.arange(64) * 64, 1000)] * (index % 2)
        save_encoded_image(syntax, tmp_path / f"{index:02}", VOILUTSequence=tables, **HEADER)
    process = subprocess.run(
        [sys.executable, "-m", "tests.mammogram.fuzz", tmp_path, str(ITERATION_COUNT)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-2000:]
    counts = json.loads(process.stdout)
    assert counts.pop("used") > ITERATION_COUNT / 10
    for prefix in ("corrupt file", "corrupt header", "corrupt pixel data", "truncated pixel data"):
        assert any(reason.startswith(prefix) for reason in counts)
