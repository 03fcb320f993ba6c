"""The entry point of the package, which converts an analysis to DICOM result objects."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime

from pydicom import Dataset

from dicom_ai.analyser.analysis import Analysis, compute_verdict
from dicom_ai.analyser.marks import mark_images
from reports.cad_report import build_cad_report
from reports.envelope import assign_uids
from reports.findings import Findings
from reports.images.overlays import build_heatmaps, build_overlays
from reports.images.presentation_state import build_presentation_states
from reports.images.summary import build_summary
from reports.measurement_report import build_measurement_report
from reports.settings import DEFAULT_KINDS, ResultKind, ResultReference, ResultSettings
from reports.sources import to_study_timezone

_DEFAULT_SETTINGS = ResultSettings()
_SERIES_BUILDERS: dict[ResultKind, Callable[[Findings], list[Dataset]]] = {
    ResultKind.OVERLAY: build_overlays,
    ResultKind.SUMMARY: build_summary,
    ResultKind.REPORT: build_measurement_report,
    ResultKind.CAD: build_cad_report,
    ResultKind.PRESENTATION_STATE: build_presentation_states,
    ResultKind.HEATMAPS: build_heatmaps,
}


@dataclass(frozen=True, eq=False)
class Result:
    """One DICOM result object."""

    kind: ResultKind
    version: int
    dataset: Dataset  # ready to save or send
    satisfied_kinds: frozenset[ResultKind]  # a destination that requests any of these kinds must get this object

    @property
    def reference(self) -> ResultReference:
        """The reference to pass in `replaces` when a later result is built."""
        uids = self.dataset.SOPClassUID, self.dataset.SeriesInstanceUID, self.dataset.SOPInstanceUID
        return ResultReference(self.kind, self.version, *map(str, uids))


def build_results(
    analysis: Analysis,
    kinds: Collection[ResultKind] = DEFAULT_KINDS,
    settings: ResultSettings = _DEFAULT_SETTINGS,
    replaces: Iterable[ResultReference] = (),
    *,
    analysed_at: datetime | None = None,
    version: int | None = None,
    withdrawn: bool = False,
) -> list[Result]:
    """Return the DICOM objects that report `analysis`, or an empty list if the study's patient is uncertain.

    The same arguments, including `analysed_at`, always give the same bytes.

    Args:
        kinds: The kinds to build. The summary replaces any kind that needs a map which the analysis lacks, so that
            every destination gets a result.
        replaces: The results that have already been issued for the study.
        analysed_at: The time to state in the results. The default is the current time.
        version: The version to state. The default is one more than the highest version in `replaces`.
        withdrawn: Whether a refused analysis withdraws the results in `replaces`.
    """
    header, replaces = analysis.exam.header, tuple(replaces)
    if header is None:
        return []
    findings = Findings(
        analysis,
        header,
        compute_verdict(analysis),
        mark_images(analysis, settings.marking_level),
        settings,
        replaces,
        version or 1 + max((reference.version for reference in replaces), default=0),
        to_study_timezone(analysed_at or datetime.now(), header),
        withdrawn,
    )
    results = []
    for kind, satisfied_kinds in _map_satisfied_kinds(findings).items():
        if not satisfied_kinds.isdisjoint(kinds):
            series = _SERIES_BUILDERS[kind](findings)
            assign_uids(series)
            results += [Result(kind, findings.version, dataset, satisfied_kinds) for dataset in series]
    return results


def _map_satisfied_kinds(findings: Findings) -> dict[ResultKind, frozenset[ResultKind]]:
    """Map each available kind to the requests that it satisfies: its own, and for the summary the unavailable ones."""
    unavailable_kinds = _find_unavailable_kinds(findings)
    satisfied_kinds = {kind: frozenset({kind}) for kind in ResultKind if kind not in unavailable_kinds}
    satisfied_kinds[ResultKind.SUMMARY] |= unavailable_kinds
    return satisfied_kinds


def _find_unavailable_kinds(findings: Findings) -> set[ResultKind]:
    if not findings.has_maps:
        return {ResultKind.OVERLAY, ResultKind.PRESENTATION_STATE, ResultKind.HEATMAPS}
    return set() if findings.has_heatmaps else {ResultKind.HEATMAPS}
