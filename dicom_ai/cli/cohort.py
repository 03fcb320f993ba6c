"""`dicom-ai cohort`: prepare labelled studies for training."""

from collections import Counter, defaultdict
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.cli.common import (
    LABELS_HELP,
    ClusterOption,
    DeviceOption,
    ImagesOption,
    ModelOption,
    ModelsOption,
    PathsArgument,
    PrecisionOption,
    ScoresOutputOption,
    SettingsOption,
    add_label_options,
    console,
    create_progress_bar,
    print_table,
    replace_keywords_with_flags,
)
from dicom_ai.cohort.members import Split
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.plurals import pluralize
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision

if TYPE_CHECKING:
    from dicom_ai.cohort.build import BuildResult

_MAX_LISTED_UIDS = 3  # per kind of change

app = typer.Typer(help="Prepare labelled studies for training, and score them.", no_args_is_help=True)

CohortArgument = Annotated[
    Path, typer.Argument(metavar="COHORT", exists=True, file_okay=False, help="A folder from 'dicom-ai cohort build'.")
]


@app.command("build")
@add_label_options
def prepare_cohort(
    label_options: LabelOptions,
    paths: PathsArgument,
    labels: Annotated[list[Path], typer.Option(exists=True, dir_okay=False, help=LABELS_HELP)],
    output: Annotated[Path, typer.Option(file_okay=False, help="The cohort's folder, new or to be added to.")],
    model: ModelOption = DEFAULT_MODEL,
    controls: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, help="Age-matched controls for each patient with cancer. Default: every control."
        ),
    ] = None,
    low_prevalence: Annotated[
        float | None,
        typer.Option(help="Reserve more controls, who bring cancers down to this share of a second test set."),
    ] = None,
    allow_lost_cancers: Annotated[
        bool, typer.Option("--allow-lost-cancers", help="Go on even if exams that had cancer lose it, or are left out.")
    ] = False,
    allow_mixed_preprocessing: Annotated[
        bool,
        typer.Option("--allow-mixed-preprocessing", help="Keep exams that another preprocessing version prepared."),
    ] = False,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The table's own train, validation and test split. Default: a column 'split', or else 70/15/15.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the controls and the split.")] = 0,
    precision: PrecisionOption = Precision.FAST,
    device: DeviceOption = Device.AUTO,
    settings: SettingsOption = None,
    images: ImagesOption = None,
    cluster: ClusterOption = None,
) -> None:
    """Choose exams, split them by patient, and prepare them once. Run it again to resume or to add exams."""
    from dicom_ai.cohort.build import BuildOptions, build_cohort

    options = BuildOptions(
        model=model,
        labels=label_options,
        split=split,
        controls=controls,
        seed=seed,
        precision=precision,
        device=device,
        settings=settings,
        images=images,
        cluster=cluster,
        low_prevalence=low_prevalence,
        allow_lost_cancers=allow_lost_cancers,
        allow_mixed_preprocessing=allow_mixed_preprocessing,
    )
    with create_progress_bar() as progress:
        result = build_cohort(paths, [*labels], output, options, progress)
    _print_build_summary(result, output)
    if not result.cohort.members:
        raise DicomAiError(f"No exam is left in the cohort {output}.")


def _print_build_summary(result: BuildResult, output_directory: Path) -> None:
    from dicom_ai.cohort.members import SplitCounts
    from dicom_ai.cohort.store import EXCLUSIONS_FILE

    cohort = result.cohort
    splits = [split for split in Split if split is not Split.RESERVE or cohort.get_split(split)]
    print_table(
        ["Split", "Patients", "Exams", "With cancer", "Benign only"],
        ([split, *map(str, astuple(SplitCounts.from_members(cohort.get_split(split))))] for split in splits),
    )
    if Split.RESERVE in splits:
        members = [*cohort.get_split(Split.TEST), *cohort.get_split(Split.RESERVE)]
        patient_count = len({member.patient for member in members})
        prevalence = len({member.patient for member in members if member.malignant.anywhere}) / patient_count
        console.print(f"\nTest and reserve together: {prevalence:.1%} of {patient_count:,} patients have cancer.")
    if result.exclusions:
        console.print(f"\nStudies left out, listed in {output_directory / EXCLUSIONS_FILE}:")
        cancers_by_reason = Counter(study.reason for study in result.exclusions if study.cancer)
        for reason, count in Counter(study.reason for study in result.exclusions).most_common():
            cancer_suffix = f" ({cancers_by_reason[reason]} with cancer)" if cancers_by_reason[reason] else ""
            console.print(f"{count:>8}  {reason}{cancer_suffix}")
    if result.changes:
        console.print("\nChanged since the last build:")
        uids_by_change = defaultdict(list)
        for change in result.changes:
            uids_by_change[f"{change.before} is now {change.after}"].append(change.study_instance_uid)
        for description, uids in uids_by_change.items():
            suffix = " and more" if len(uids) > _MAX_LISTED_UIDS else ""
            console.print(f"{len(uids):>8}  {description}: {', '.join(uids[:_MAX_LISTED_UIDS])}{suffix}")
    if result.unmatched_row_count:
        console.print(f"\nLabel rows that match no study: {result.unmatched_row_count}")
    if result.warnings:
        console.print("\n" + replace_keywords_with_flags("\n".join(result.warnings)))
    if result.missing_control_count:
        console.print(f"\nControls missing, for want of patients of the right age: {result.missing_control_count}")


@app.command("withdraw")
def withdraw_exams(
    cohort: CohortArgument,
    patient: Annotated[list[str] | None, typer.Option(metavar="ID", help="With all her exams. Repeatable.")] = None,
    study: Annotated[list[str] | None, typer.Option(metavar="UID", help="One exam. Repeatable.")] = None,
) -> None:
    """Delete patients or exams from a cohort. Later builds do not add them again."""
    if not patient and not study:
        raise typer.BadParameter("Give --patient or --study.")
    from dicom_ai.cohort.store import withdraw_from_cohort

    exam_count = withdraw_from_cohort(cohort, patient or [], study or [])
    console.print(f"Exams withdrawn and deleted from {cohort}: {exam_count}")
    console.print("Models that were trained on them, and tables of scores, are unchanged.")


@app.command("score")
def score_splits(
    cohort: CohortArgument,
    output: ScoresOutputOption,
    models: ModelsOption = None,
    splits: Annotated[
        list[Split] | None,
        typer.Option("--split", help="Choose and calibrate on validation; test once. Repeatable. Default: test."),
    ] = None,
    device: DeviceOption = Device.AUTO,
    cluster: ClusterOption = None,
) -> None:
    """Score prepared exams. The table is for 'dicom-ai audit --labels COHORT/exams.csv'."""
    from dicom_ai.cohort.processing import write_member_scores
    from dicom_ai.cohort.store import open_cohort
    from dicom_ai.models.bundle import find_bundle

    prepared_cohort = open_cohort(cohort)
    # A split or a model that is named twice is scored once.
    splits = list(dict.fromkeys(splits or [Split.TEST]))
    bundles = list(
        {bundle.directory.resolve(): bundle for bundle in map(find_bundle, models or [DEFAULT_MODEL])}.values()
    )
    members = [member for split in splits for member in prepared_cohort.get_split(split)]
    with create_progress_bar() as progress:
        write_member_scores(output, prepared_cohort, members, bundles, device, cluster, progress)
    split_names = f"{' and '.join(splits)} {'split' if len(splits) == 1 else 'splits'}"
    console.print(f"Scored {pluralize(len(members), 'exam')} of the {split_names}: {output}")
    console.print(*dict.fromkeys(bundle.manifest.origin.notice for bundle in bundles), sep="\n")
