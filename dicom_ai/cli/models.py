"""`dicom-ai models`: fetch, import, verify, export, list, calibrate and align models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.audit.options import DEFAULT_PREVALENCE, DEFAULT_TARGET, AuditOptions
from dicom_ai.cli.audit import ExcludeSeenOption, PreprocessingVersionOption, PrevalenceOption, ScoresArgument
from dicom_ai.cli.common import (
    DeviceOption,
    LabelsOption,
    ModelArgument,
    add_label_options,
    console,
    create_progress_bar,
    error_console,
    print_table,
    replace_keywords_with_flags,
)
from dicom_ai.cli.monitor import UNLABELLED_SCORES_HELP
from dicom_ai.errors import DicomAiError, require_extra
from dicom_ai.jobs.memory import suspend_garbage_collection
from dicom_ai.labels.options import LabelOptions
from dicom_ai.models.preprocessing_version import format_preprocessing_versions
from dicom_ai.settings.options import Device, Precision

if TYPE_CHECKING:
    from dicom_ai.models.installing import InstallResult

app = typer.Typer(help="Get, check and list models.", no_args_is_help=True)


@app.command("fetch")
def fetch_published_models(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="nyu2, nyu1 or gmic. Default: nyu2 and nyu1.")
    ] = None,
    samples: Annotated[bool, typer.Option("--samples", help="Also the sample exams that 'verify' replays.")] = False,
) -> None:
    """Download models that NYU published, and install them."""
    from dicom_ai.models.installing import fetch_model, fetch_samples
    from dicom_ai.models.published import find_published_family

    repositories = {name: find_published_family(name).repository for name in names or ["nyu2", "nyu1"]}
    console.print(*dict.fromkeys(repository.licence_notice for repository in repositories.values()), sep="\n")
    for name in repositories:
        with create_progress_bar() as progress:
            installation = fetch_model(name, progress)
        _finish_installation(installation)
    if samples:
        with create_progress_bar() as progress:
            for name in repositories:
                fetch_samples(name, progress)
    directories = " and ".join(
        dict.fromkeys(str(repository.download_directory) for repository in repositories.values())
    )
    console.print(f"NYU's own files are in {directories}. Next: dicom-ai models verify {next(iter(repositories))}")


@app.command("import")
def import_model_files(
    directory: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER",
            exists=True,
            file_okay=False,
            help="Holds NYU's or GMIC's checkpoint files, or an ONNX file with its model.toml.",
        ),
    ],
    name: Annotated[str, typer.Option(help="nyu2, nyu1 or gmic for NYU's own files; any other name for others.")],
    image_only: Annotated[bool, typer.Option("--image-only", help="NYU1, of a folder that holds NYU2 too.")] = False,
) -> None:
    """Install a model from files that were carried in. The files tell what kind of model it is."""
    from dicom_ai.models.installing import import_model
    from dicom_ai.models.manifest import Origin
    from dicom_ai.models.protocol import ImportRequest
    from dicom_ai.models.published import PublishedFamily

    installation = import_model(ImportRequest(directory, name, image_only))
    family = installation.bundle.family
    if installation.bundle.manifest.origin is Origin.NYU and isinstance(family, PublishedFamily):
        console.print(family.repository.licence_notice)
    _finish_installation(installation)


def _finish_installation(installation: InstallResult) -> None:
    """Report `installation` and load the model once, so that its fast-precision check delays no study."""
    bundle = installation.bundle
    caveat = bundle.manifest.origin.caveat
    console.print(f"Installed {bundle.manifest.name}{f' ({caveat})' if caveat else ''} in {bundle.directory}")
    for warning in installation.warnings:
        error_console.print(f"Warning: {warning}")
    bundle.load(Precision.FAST, Device.AUTO)


@app.command("verify")
def verify_installation(
    name: ModelArgument,
    samples: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder with NYU's sample pictures. Default: download them."),
    ] = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Prove an installation. Replays NYU's four sample exams, and compares with the published scores."""
    from dicom_ai.models.bundle import find_bundle
    from dicom_ai.models.verify import verify_bundle

    bundle = find_bundle(name)
    error_console.print("Replaying the sample exams in fp32 and at the default precision. This takes a few minutes.")
    failed_precisions = set()
    for result in verify_bundle(bundle, samples, device):
        replay = result.scores
        computed, expected = (" ".join(f"{score:.4f}" for score in row) for row in (replay.computed, replay.published))
        console.print(
            f"{'ok    ' if result.passed else 'FAILED'} {result.precision} ({result.compute_precision}), "
            f"{replay.sample_name}: {computed}; published {expected}; off by {result.max_error:.4f}"
        )
        if not result.passed:
            failed_precisions.add(result.precision)
    if Precision.FP32 in failed_precisions:
        caveat = bundle.manifest.origin.caveat
        raise DicomAiError(f"{name} does not give NYU's published scores{f': it has {caveat}' if caveat else ''}.")
    if failed_precisions:
        raise DicomAiError(f"Only fp32 gives NYU's published scores here, so {name} runs in fp32 from now on.")
    console.print(f"{name} gives NYU's published scores on this machine.")


@app.command("export")
def export_model(
    name: ModelArgument,
    output: Annotated[Path, typer.Option(file_okay=False, help="A new folder for the copy.")],
) -> None:
    """Copy a model for another site. The copy has neither its patients' hashed ids nor this site's threshold."""
    from dicom_ai.models.bundle import export_bundle, find_bundle

    manifest = export_bundle(find_bundle(name), output).manifest
    console.print(
        f"Exported {manifest.name} to {output}, with no patient hashes and no threshold. Its licence: "
        f"{manifest.licence}.\n"
        "At the other site, give that directory as the model, or copy it into the models directory."
    )


@app.command("list")
def list_models() -> None:
    """Show the installed models."""
    from dicom_ai.models.bundle import get_models_directory, list_installed_bundles

    rows = []
    for bundle in list_installed_bundles():
        manifest, capabilities = bundle.manifest, bundle.family.abilities(bundle.manifest)
        rows.append(
            (
                manifest.name,
                manifest.weights_hash[:12],
                "yes" if capabilities.heatmaps else "no",
                "yes" if capabilities.any_views else "no",
                manifest.family,
                manifest.parent.name if manifest.parent else "",
                str(manifest.operating_point.threshold) if manifest.operating_point else "",
                manifest.origin.caveat or "",
            )
        )
    print_table(("name", "weights hash", "heatmaps", "one image", "family", "parent", "threshold", "note"), rows)
    console.print(f"Models are installed in {get_models_directory()}")


@app.command("calibrate")
@add_label_options
def calibrate_threshold(
    label_options: LabelOptions,
    model: ModelArgument,
    tables: ScoresArgument,
    labels: LabelsOption = None,
    sensitivity: Annotated[
        float | None, typer.Option(help=f"Find at least this share of the cancers. Default: {DEFAULT_TARGET}.")
    ] = None,
    specificity: Annotated[float | None, typer.Option(help="Instead, clear at least this share of the others.")] = None,
    prevalence: PrevalenceOption = DEFAULT_PREVALENCE,
    exclude_seen: ExcludeSeenOption = False,
    preprocessing_version: PreprocessingVersionOption = None,
) -> None:
    """Set a model's threshold from validation data. The node then uses it, and the scores' percentiles."""
    if sensitivity is not None and specificity is not None:
        raise typer.BadParameter("Give --sensitivity or --specificity, not both.")
    with require_extra("audit"), suspend_garbage_collection():
        from dicom_ai.audit.calibrate import calibrate_model

    options = AuditOptions(
        sensitivity=DEFAULT_TARGET if sensitivity is None else sensitivity,
        specificity=DEFAULT_TARGET if specificity is None else specificity,
        prevalence=prevalence,
        exclude_seen=exclude_seen,
        preprocessing_versions=tuple(preprocessing_version or ()),
    )
    result = calibrate_model(
        model, tables, labels or [], options, label_options, by_specificity=specificity is not None
    )
    point, manifest = result.operating_point, result.manifest
    console.print(
        f"The threshold of {manifest.name} is now {point.threshold}. On these {point.exams:,} exams, "
        f"{point.cancers:,} with cancer, its sensitivity is {point.sensitivity:.1%} and its specificity "
        f"{point.specificity:.1%}."
    )
    for warning in result.warnings:
        console.print(replace_keywords_with_flags(warning))
    console.print("Test it by auditing other patients. A running node must be restarted to use it.")
    console.print(manifest.origin.notice)


@app.command("align")
@add_label_options
def align_unit(
    model: ModelArgument,
    tables: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SCORES]...", exists=True, dir_okay=False, help=UNLABELLED_SCORES_HELP),
    ] = None,
    unit: Annotated[str | None, typer.Option(help="The unit, if the scores are from several.")] = None,
    software_version: Annotated[str | None, typer.Option(help="Default: the unit's latest.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the unit's alignment out of the model.")] = False,
    labels: LabelsOption = None,
    preprocessing_version: PreprocessingVersionOption = None,
    *,
    label_options: LabelOptions,
) -> None:
    """Make a model's threshold hold for a shifted unit. It maps the unit's scores onto those of the calibration.

    Labels are not needed. If you give some, a cohort that is enriched with cancers is refused.
    """
    if remove == bool(tables) or (remove and unit is None):
        raise typer.BadParameter("Give tables of scores, or --remove with --unit.")
    from dicom_ai.monitor.alignment import remove_alignments, store_alignment
    from dicom_ai.monitor.formatting import format_unit_name
    from dicom_ai.monitor.tables import read_tables

    if remove and unit is not None:
        for alignment in remove_alignments(model, unit, software_version):
            console.print(f"{format_unit_name(alignment.unit, alignment.software_version)} is no longer aligned.")
        console.print("A running node must be restarted.")
        return
    scores = read_tables(tables or [], "scores", label_options.encoding)
    result = store_alignment(
        model, scores, unit, software_version, labels or [], label_options, preprocessing_version or ()
    )
    alignment = result.alignment
    unit_name = format_unit_name(alignment.unit, alignment.software_version)
    console.print(
        f"{unit_name} is now aligned, from {alignment.exams:,} exams with "
        f"{format_preprocessing_versions(result.preprocessing_versions)}. The threshold flags "
        f"{result.aligned_flagged_fraction:.1%} of them, in place of {result.raw_flagged_fraction:.1%}.\n"
        "This is right only if the unit screens patients like those of the calibration. "
        "A running node must be restarted to use it."
    )
    console.print(result.manifest.origin.notice)
