"""`dicom-ai score`."""

from collections import Counter

import typer

from dicom_ai.cli.common import (
    ClusterOption,
    DeviceOption,
    ImagesOption,
    ModelsOption,
    PathsArgument,
    PrecisionOption,
    ScoresOutputOption,
    SettingsOption,
    console,
    create_progress_bar,
)
from dicom_ai.plurals import pluralize
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision

_MAX_LISTED_REASONS = 10

app = typer.Typer()


@app.command("score")
def score_files(
    paths: PathsArgument,
    output: ScoresOutputOption,
    models: ModelsOption = None,
    precision: PrecisionOption = Precision.FAST,
    device: DeviceOption = Device.AUTO,
    settings: SettingsOption = None,
    images: ImagesOption = None,
    cluster: ClusterOption = None,
) -> None:
    """Score the studies in files and folders. A run that was stopped goes on from where it was."""
    from dicom_ai.inference.pipeline import create_scorers, write_scores
    from dicom_ai.inference.writer import SCORED
    from dicom_ai.mammogram.find import find_studies
    from dicom_ai.settings.reading import load_settings

    scorers = create_scorers(models or [DEFAULT_MODEL], precision, device, load_settings(settings))
    studies = find_studies([path.absolute() for path in paths], images)
    with create_progress_bar() as progress:
        rows = write_scores(studies, scorers, output, cluster, progress)
    total_text = pluralize(len(studies), "study", "studies")
    for index, scorer in enumerate(scorers):
        reason_counts = Counter(row["reason"] for row in rows[index :: len(scorers)] if row["status"] != SCORED)
        scored_count = len(studies) - reason_counts.total()
        console.print(f"Scored {scored_count:,} of {total_text} with {scorer.model_ref.name}: {output}")
        for reason, count in reason_counts.most_common(_MAX_LISTED_REASONS):
            console.print(f"  {count} not scored: {reason}")
    console.print(*dict.fromkeys(scorer.model_ref.origin.notice for scorer in scorers), sep="\n")
