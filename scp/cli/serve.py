"""The commands that analyse studies: `serve`, and its offline equivalent, `analyze`."""

import logging
import os
import signal
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Annotated

import typer

from dicom_ai import RESEARCH_ONLY
from dicom_ai.cli.common import ImagesOption, PathsArgument, SettingsOption, console, create_progress_bar
from scp.cli.common import (
    DataDirOverride,
    DeviceOverride,
    ModelOverride,
    PrecisionOverride,
    ResultsOption,
    format_node_options,
    load_node_settings,
    parse_result_kinds,
    raise_as_usage_error,
)

log = logging.getLogger(__name__)


def serve_node(
    model: ModelOverride = None,
    ae_title: Annotated[str | None, typer.Option(help="The node's AE title. Default: DICOM_AI.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="The DICOM port. Default: 11112.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="AE@ADDRESS", help="A sender to let in. May be repeated.")
    ] = None,
    destination: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AE@HOST:PORT", help="Where results go; also a DICOMweb URL or ./FOLDER. May be repeated."
        ),
    ] = None,
    results: ResultsOption = None,
    data_dir: DataDirOverride = None,
    status_port: Annotated[int | None, typer.Option(help="The status page's port. Default: 11180.")] = None,
    precision: PrecisionOverride = None,
    device: DeviceOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Receive studies, analyse them and deliver the results. Ctrl-C stops it. Options override the settings file."""
    from scp import logs
    from scp.node import Node
    from scp.settings import parse_destination, parse_sender
    from scp.workers.process import describe_models

    kinds = parse_result_kinds(results) if results else ()
    with raise_as_usage_error():
        senders = [parse_sender(text) for text in allow or ()]
        destinations = [parse_destination(text) for text in destination or ()]
    node_settings = load_node_settings(
        settings,
        data_dir=data_dir,
        senders=senders,
        destinations=destinations,
        model=model,
        ae_title=ae_title,
        host=host,
        port=port,
        status_port=status_port,
        precision=precision,
        device=device,
    )
    if kinds:
        node_settings = node_settings.override_kinds(kinds)
    addresses = ", ".join(target.address for target in node_settings.effective_destinations)

    logs.configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Node(node_settings, options=format_node_options(settings, data_dir)) as node:
        log.info(
            "%s is listening on %s port %d. %s", node_settings.ae_title, node_settings.host, node.port, RESEARCH_ONLY
        )
        log.info("Models: %s", describe_models(node.models, node_settings))
        log.info("Results go to %s", addresses)
        log.info(
            "Status page: on port %d. For its link, run: %s", node.status_port, node.remediation_guide.status_command
        )
        node.wait_for_stop()
    log.info("Stopped")
    # The database is closed. A normal exit would wait for a pynetdicom thread blocked on an unresponsive destination.
    os._exit(0)


def analyze_studies(
    paths: PathsArgument,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for the results, with one for each study.")],
    model: ModelOverride = None,
    results: ResultsOption = None,
    precision: PrecisionOverride = None,
    device: DeviceOverride = None,
    images: ImagesOption = None,
    settings: SettingsOption = None,
) -> None:
    """Write the results that the node would send, as files. PNG and JPEG images are also written as DICOM."""
    from dicom_ai.mammogram.find import find_studies
    from dicom_ai.mammogram.read import StudyReader
    from dicom_ai.models.bundle import find_bundle
    from reports.build import build_results
    from reports.findings import summarise_analysis
    from scp import disk
    from scp.workers.process import encode_result, load_model

    kinds = parse_result_kinds(results)
    node_settings = load_node_settings(settings, model=model, precision=precision, device=device)
    notice = find_bundle(node_settings.model).manifest.origin.notice
    studies = find_studies(paths, images)
    output.mkdir(mode=0o700, parents=True, exist_ok=True)
    analyser, _ = load_model(node_settings, node_settings.device)
    lines = []
    with create_progress_bar() as progress_bar:
        for study in progress_bar.track(studies, description="Analysing"):
            reader, study_uid = StudyReader(study), study.study_instance_uid
            analysis = analyser.analyse_with_reader(reader)
            for image in reader.get_wrapped_datasets():  # a viewer needs the images to which the results refer
                buffer = BytesIO()
                image.save_as(buffer, enforce_file_format=True)
                disk.write_study_file(output, study_uid, image.SOPInstanceUID, buffer.getvalue(), prefix="image-")
            study_results = build_results(analysis, kinds, node_settings.results)
            for result in study_results:
                sop_uid = result.reference.sop_instance_uid
                disk.write_study_file(
                    output, study_uid, sop_uid, encode_result(result).content, prefix=f"{result.kind}-"
                )
            summary = summarise_analysis(analysis, marking_level=node_settings.results.marking_level)
            lines.append(f"{disk.to_safe_name(study_uid)}  files: {len(study_results)}; {summary}")
    console.print("\n".join(lines))
    console.print(f"Results are in {output}")
    console.print(notice)
