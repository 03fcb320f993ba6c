"""An end-to-end demonstration on loopback: sample studies go to a node, and its results go to a mock archive."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from pydicom import Dataset
from pynetdicom import AE, evt

from dicom_ai.errors import DicomAiError
from dicom_ai.inference.writer import ScoreRow
from dicom_ai.io.files import open_atomic
from dicom_ai.mammogram.views import View
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.demonstration import SAMPLE_NAME, load_sample_study
from dicom_ai.models.manifest import Origin
from dicom_ai.phantom.cohort import draw_samples
from dicom_ai.phantom.study import get_view, save_dataset, save_views
from dicom_ai.settings.options import Device, Precision
from scp.delivery import send_files
from scp.network.associations import RESULT_CLASSES
from scp.node import Node
from scp.settings import Destination, Limits, NodeSettings

_LOOPBACK = "127.0.0.1"


def run_demo(
    model: str, output: Path, precision: Precision, device: Device, samples: Path | None
) -> dict[Path, ScoreRow]:
    """Send the sample studies for `model` through a node, and return each study's scores by its directory.

    Each study gets a directory under `output`, with its images, results and PNG previews. `samples` is a directory with
    NYU's sample images, which are otherwise downloaded.
    """
    manifest = find_bundle(model).manifest
    if manifest.origin is not Origin.PHANTOM:
        studies = {SAMPLE_NAME: load_sample_study(samples)}
    elif samples:
        raise DicomAiError(
            f"`samples` holds NYU's images, but `model` is {manifest.name}, which runs only on phantoms."
        )
    else:
        studies = {name: study.datasets for name, study in draw_samples().items()}
    directories = {images[0].StudyInstanceUID: output / manifest.name / name for name, images in studies.items()}
    paths = [
        path for images in studies.values() for path in save_views(images, directories[images[0].StudyInstanceUID])
    ]

    received_results: list[Dataset] = []
    with tempfile.TemporaryDirectory() as data_dir, _run_archive(received_results) as archive:
        settings = NodeSettings(
            model=model,
            precision=precision,
            device=device,
            port=0,
            status_port=0,
            data_dir=Path(data_dir),
            quiet_s=0.2,
            incomplete_quiet_s=3,  # the sample download may lack a view; the other views arrive together
            destinations=(archive,),
            limits=Limits(free_disk_mb=0),
        )
        with Node(settings) as node:
            send_files(paths, Destination(name="node", ae_title=settings.ae_title, host=_LOOPBACK, port=node.port))
            node.wait_until_idle(settings.limits.analysis_s)
            records = {record.uid: record for record in node.records.list_studies()}

    views = {image.SOPInstanceUID: get_view(image) for images in studies.values() for image in images}
    for result in received_results:
        _save_result(result, directories[result.StudyInstanceUID], views)
    for uid, directory in directories.items():
        if records[uid].reason:
            raise DicomAiError(f"The node could not deliver scores for {directory.name}: {records[uid].reason}")
    return {directory: dict(records[uid].scores) for uid, directory in directories.items()}


@contextmanager
def _run_archive(received_results: list[Dataset]) -> Iterator[Destination]:
    """Run a storage SCP that appends each object to `received_results`, and yield it as a destination."""

    def handle_store(event: evt.Event) -> int:
        event.dataset.file_meta = event.file_meta
        received_results.append(event.dataset)
        return 0x0000

    entity = AE("ARCHIVE")
    for sop_class in set(RESULT_CLASSES.values()):
        entity.add_supported_context(sop_class)
    server = entity.start_server((_LOOPBACK, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, handle_store)])
    assert server is not None
    try:
        yield Destination(name="archive", ae_title=entity.ae_title, host=_LOOPBACK, port=server.server_address[1])
    finally:
        entity.shutdown()


def _save_result(result: Dataset, directory: Path, views: Mapping[str, View]) -> None:
    """Save `result` in `directory` under a name that tells its kind, with a PNG preview if it is an image."""
    source_views = [views[source.ReferencedSOPInstanceUID] for source in result.get("SourceImageSequence", [])]
    name = (
        "report" if "PixelData" not in result else f"overlay_{source_views[0]}" if len(source_views) == 1 else "summary"
    )
    save_dataset(result, directory / f"{name}.dcm")
    if "PixelData" in result:
        with open_atomic(directory / f"{name}.png", shareable=True) as file:
            Image.fromarray(result.pixel_array).save(file, "PNG")
