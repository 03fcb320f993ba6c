"""Create the README's image: `DICOM_AI_OHIF=$(.ci/ohif) python -m tests.reports.screenshot docs/images/ohif.png`."""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

from dicom_ai.analyser import Analyser
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.views import Side
from dicom_ai.phantom import Finding, Kind, make_study
from reports.build import build_results
from tests.reports.ohif import start_ohif


def main(output_path):
    findings = Finding(Side.LEFT, Kind.MASS, malignant=True), Finding(Side.RIGHT, Kind.MASS, malignant=False)
    sources = make_study(1, findings=findings, rows=1248, breast_size=1.05).datasets
    results = [result.dataset for result in build_results(Analyser("phantom").analyse(build_study(sources)))]
    with (
        tempfile.TemporaryDirectory() as directory,
        start_ohif(Path(directory), [*sources, *results], 1900, 820) as viewer,
    ):
        viewer.open_study(sources[0].StudyInstanceUID, "default")
        viewer.wait_for_images(1)
        viewer.split_viewport()
        viewer.show_series("AI report", 1)
        viewer.wait_for_outline(1, "Mark 1")
        viewer.show_series("AI summary", 0)
        viewer.page.wait_for_timeout(5000)
        Image.open(io.BytesIO(viewer.page.screenshot())).convert("RGB").save(output_path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
