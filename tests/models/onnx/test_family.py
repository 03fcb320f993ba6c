import sys

import pytest

from dicom_ai import DicomAiError
from dicom_ai.models import onnx
from dicom_ai.models.protocol import ImportRequest


@pytest.mark.parametrize(
    ("max_python_version", "expected_message"), [((3, 13), r"needs Python 3\.13"), ((3, 99), "the 'onnx' extra")]
)
def test_family_explains_missing_runtime(tmp_path, monkeypatch, max_python_version, expected_message):
    monkeypatch.setattr(onnx, "MAX_PYTHON_VERSION", max_python_version)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for module in ("model", "importing"):
        monkeypatch.delitem(sys.modules, f"{onnx.__name__}.{module}", raising=False)
    with pytest.raises(DicomAiError, match=expected_message):
        onnx.FAMILY.load(None, b"", "fp32", "cpu")
    with pytest.raises(DicomAiError, match=expected_message):
        onnx.FAMILY.import_folder(ImportRequest(tmp_path, "mine"))
