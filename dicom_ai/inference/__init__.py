"""Running models on studies, and reading and writing score tables. This module has the Python API for scoring."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path

from pydicom import Dataset

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.errors import OptionError
from dicom_ai.inference.pipeline import Scorer, create_scorers, score_study
from dicom_ai.inference.writer import ScoreRow
from dicom_ai.mammogram.find import Study, find_studies, group_datasets
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision
from dicom_ai.settings.reading import load_settings

type Source = str | PathLike[str] | Dataset


def score(
    sources: Source | Iterable[Source],
    model: str | Path | Sequence[str | Path] = DEFAULT_MODEL,
    *,
    precision: Precision | str = Precision.FAST,
    device: Device | str = Device.AUTO,
    settings: str | Path | None = None,
    images: str | Path | None = None,
) -> list[ScoreRow]:
    """Return a row of a score table for each study and model. A study that cannot be scored has a row with a reason.

    Args:
        sources: Files and directories, or pydicom data sets, such as those that `wrap_array` returns.
        model: The name or bundle directory of one model, or a list of them. Models stay loaded between calls.
        precision: "fast" or "fp32".
        device: "auto", "cpu" or "cuda".
        settings: The settings file, if it is not the site's default one.
        images: A table that describes the image files. PNG, JPEG and PGM files are read only if it lists them.
    """
    _validate_options(precision, device)
    models = [model] if isinstance(model, str | PathLike) else model
    scorers = create_scorers(models, Precision(precision), device, load_settings(_to_path(settings)))
    return [row for study in _collect_studies(sources, images) for row in score_study(scorers, study)]


def analyse(
    sources: Source | Iterable[Source],
    model: str | Path = DEFAULT_MODEL,
    *,
    precision: Precision | str = Precision.FAST,
    device: Device | str = Device.AUTO,
    settings: str | Path | None = None,
    images: str | Path | None = None,
) -> Iterator[Analysis]:
    """Return an iterator over the `Analysis` of each study in `sources` by one `model`, including its maps.

    `precision`, `device`, `settings` and `images` are the same as for `score`.
    """
    _validate_options(precision, device)
    studies = _collect_studies(sources, images)
    scorer = Scorer.from_model(model, Precision(precision), device, load_settings(_to_path(settings)))
    return map(scorer.get_analyser().analyse, studies)


def _validate_options(precision: str, device: str) -> None:
    for name, value, choices in (("precision", precision, Precision), ("device", device, Device)):
        if value not in tuple(choices):
            raise OptionError(f"`{name}` must be one of {', '.join(choices)}, not '{value}'.")


def _collect_studies(sources: Source | Iterable[Source], images: str | Path | None) -> Sequence[Study]:
    source_list = [sources] if isinstance(sources, str | PathLike | Dataset) else list(sources)
    if not all(isinstance(source, str | PathLike | Dataset) for source in source_list):
        raise OptionError("sources must be paths or data sets. Convert an array with dicom_ai.wrap_array.")
    if not source_list:
        raise OptionError("There is nothing to score, because sources is empty. Give files, directories or data sets.")
    datasets = [source for source in source_list if isinstance(source, Dataset)]
    paths = [Path(source) for source in source_list if not isinstance(source, Dataset)]
    if datasets and (paths or images):
        raise OptionError("Give either data sets, or paths with an optional `images` table, but not both.")
    return group_datasets(datasets) if datasets else find_studies(paths, _to_path(images))


def _to_path(path: str | Path | None) -> Path | None:
    return Path(path) if path else None
