"""An audit's results as text: number formats, also as template filters, and the summary."""

import base64
import math
from collections.abc import Iterator
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple

import jinja2
import numpy as np

from dicom_ai import RESEARCH_ONLY
from dicom_ai.arrays import FloatArray
from dicom_ai.audit.statistics.bootstrap import Estimate
from dicom_ai.audit.statistics.comparisons import MEAN_OF_READERS, ComparisonRow
from dicom_ai.audit.statistics.pathways import EXTRA_READ, SECOND_READER, TRIAGE
from dicom_ai.audit.statistics.results import AuditResults
from dicom_ai.audit.statistics.subgroups import AucRow
from dicom_ai.audit.statistics.thresholds import STORED_THRESHOLD_RULE, USER_THRESHOLD_RULE
from dicom_ai.pages import create_template_environment
from dicom_ai.plurals import pluralize

_MAX_LISTED_READERS = 3
_PATHWAY_LEADS = {
    SECOND_READER: "With {} as second reader,",
    TRIAGE: "With {} choosing exams for single reading,",
    EXTRA_READ: "With an extra read of what {} flags,",
}


def format_estimate(estimate: Estimate, format_spec: str = ".3f") -> str:
    """Return `estimate` with its interval in `format_spec`, as in "0.845 (0.820 to 0.870)"."""
    if math.isnan(estimate.low):
        return format_number(estimate.value, format_spec)
    return f"{format_number(estimate.value, format_spec)} ({format_interval(estimate.low, estimate.high, format_spec)})"


def format_interval(low: float, high: float, format_spec: str = ".3f") -> str:
    """Return the interval from `low` to `high` in `format_spec`, without percent signs."""
    return (
        "n/a"
        if math.isnan(low)
        else f"{format_number(low, format_spec)} to {format_number(high, format_spec)}".replace("%", "")
    )


def format_number(value: float, format_spec: str = ".3f") -> str:
    """Return `value` in `format_spec`, with no negative zero, or "n/a" if it is not finite."""
    return format(value, format_spec.replace(".", "z.")) if math.isfinite(value) else "n/a"


def format_p_value(p: float) -> str:
    """Return the p-value `p` with about two significant digits."""
    return "< 0.0001" if p < 0.0001 else format_number(p, ".4f" if p < 0.01 else ".2g")


def format_threshold(value: float, scores: FloatArray) -> str:
    """Return `value` rounded down to the fewest digits (at least 4) that flag the same `scores`."""
    if not math.isfinite(value):
        return "n/a"
    next_lower = np.max(scores, where=scores < value, initial=-np.inf)
    roundings = (Context(digits, ROUND_FLOOR).create_decimal(repr(float(value))) for digits in range(4, 18))
    return f"{next(rounded for rounded in roundings if float(rounded) > next_lower):f}"


class Statement(NamedTuple):
    """One item of the summary. The HTML report shows `lead` in bold."""

    lead: str
    body: str = ""

    def __str__(self) -> str:
        return f"{self.lead} {self.body}".strip()


def summarise_results(results: AuditResults) -> list[Statement]:
    """Return the summary of `results` for cancer, by exam if the exams have labels."""
    describers = (
        _describe_cohort,
        _describe_scores,
        _describe_model_comparisons,
        _describe_subgroups,
        _describe_readers,
        _describe_pathways,
    )
    return [statement for describe in describers for statement in describe(results)]


def _find_best_auc(results: AuditResults) -> AucRow:
    """Return the highest overall cancer AUC. Only its score is compared with the other scores and with readers."""
    level = results.cohort.cases[0].level
    aucs = [row for row in results.overall_aucs if (row.level, row.finding) == (level, "malignant")]
    return max(aucs, key=lambda row: row.auc.value)


def _describe_cohort(results: AuditResults) -> Iterator[Statement]:
    flow = results.cohort.flow
    yield Statement(
        f"{flow.analysed:,} of {pluralize(flow.studies, 'study was', 'studies were')} analysed,",
        f"from {pluralize(flow.patients, 'patient')}. {flow.analysed_cancers:,} of these studies had cancer.",
    )
    if unscored := sum(count.cancers for count in flow.not_scored):
        yield Statement(f"A further {unscored:,} with cancer could not be scored,", "and the figures leave them out.")


def _describe_scores(results: AuditResults) -> Iterator[Statement]:
    level = results.cohort.cases[0].level
    for auc in (row for row in results.overall_aucs if (row.level, row.finding) == (level, "malignant")):
        target, *others = (row for row in results.operating_points if (row.score, row.level) == (auc.score, level))
        sentences = [
            f"Set to find {format_estimate(target.sensitivity, '.0%')} of the cancers, it cleared "
            f"{format_estimate(target.specificity, '.1%')} of the {level}s without one."
        ]
        if level == "exam":
            sentences.append(
                f"Where {results.options.prevalence * 1000:g} in 1,000 exams have cancer, it would then recall "
                f"{format_estimate(target.recall_rate, '.1%')} of them."
            )
        sentences += [
            f"At {row.rule}, its sensitivity was {format_estimate(row.sensitivity, '.1%')} and its specificity "
            f"{format_estimate(row.specificity, '.1%')}."
            for row in others
            if row.rule in (USER_THRESHOLD_RULE, STORED_THRESHOLD_RULE)
        ]
        if auc.too_small:
            sentences.append("There are too few patients to judge this.")
        lead = f"{results.titles[auc.score]} had an AUC of {format_estimate(auc.auc)} by {level}."
        yield Statement(lead, " ".join(sentences))


def _describe_model_comparisons(results: AuditResults) -> Iterator[Statement]:
    best, titles = _find_best_auc(results), results.titles
    for row in results.comparisons:
        if row.level != best.level or best.score not in (row.score, row.other):
            continue
        other, advantage = _orient_comparison(best.score, row)
        details = f"its AUC was higher by {format_estimate(advantage)}, p {_format_p_relation(row.difference.p)}"
        if advantage.low > 0 and not best.too_small:
            yield Statement(f"{titles[best.score]} was better than {titles[other]}:", f"{details}.")
        else:
            caveat = "but there are too few patients to judge" if best.too_small else "which could be chance"
            lead = f"{titles[best.score]} was not clearly better than {titles[other]}:"
            yield Statement(lead, f"{details}, {caveat}.")


def _orient_comparison(score: str, row: ComparisonRow) -> tuple[str, Estimate]:
    """Return the other score in `row`, and the AUC of `score` minus that score's."""
    return (row.other, row.difference) if row.score == score else (row.score, -row.difference)


def _describe_subgroups(results: AuditResults) -> Iterator[Statement]:
    """Yield only the differences that are significant after Bonferroni correction, since many are tested."""
    tests = [
        (row, metric, p)
        for row in results.subgroup_tests
        for metric, p in (("AUC", row.auc_p), ("sensitivity", row.sensitivity_p), ("specificity", row.specificity_p))
        if not math.isnan(p)
    ]
    significant: dict[tuple[str, str], list[str]] = {}
    for row, metric, p in tests:
        if p < 0.05 / len(tests):
            significant.setdefault((row.score, row.column), []).append(f"{metric} (p {_format_p_relation(p)})")
    for (score, column), details in significant.items():
        yield Statement(f"{results.titles[score]} differed by {column}", f"in {' and '.join(details)}.")


def _describe_readers(results: AuditResults) -> Iterator[Statement]:
    level, titles = results.cohort.cases[0].level, results.titles
    for mean in (row for row in results.readers if (row.reader, row.level) == (MEAN_OF_READERS, level)):
        yield Statement(
            f"The readers’ mean AUC was {format_estimate(mean.reader_auc)}",
            f"alone, and {format_estimate(mean.averaged_auc)} averaged with {titles[mean.score]}.",
        )
    calls = [row for row in results.reader_calls if (row.score, row.level) == (_find_best_auc(results).score, level)]
    if len(calls) > _MAX_LISTED_READERS:
        return
    for row in calls:
        yield Statement(
            f"At the specificity of {row.reader},",
            f"{titles[row.score]} found {format_number(row.model_sensitivity.value, '.1%')} of "
            f"{pluralize(row.positives, 'cancer')} and the reader {format_number(row.sensitivity.value, '.1%')}, "
            f"a difference of {format_estimate(row.difference, '+.1%')}.",
        )


def _describe_pathways(results: AuditResults) -> Iterator[Statement]:
    """Yield the first row of each pathway, which is at the site's threshold if there is one."""
    best = _find_best_auc(results)
    for pathway, lead in _PATHWAY_LEADS.items():
        if row := next((row for row in results.pathways if (row.score, row.pathway) == (best.score, pathway)), None):
            changes = (
                f"at {row.rule}, cancers found would change by {format_estimate(row.cancers_gained_per_1000, '+.2f')}, "
                f"recalls by {format_estimate(row.recalls_added_per_1000, '+.1f')} and reads by "
                f"{format_estimate(-row.reads_saved_per_1000, '+.0f')} in 1,000 exams, against double reading."
            )
            if row.assumption and row.assumed:
                changes += f" For {pluralize(row.assumed, 'exam')} that nobody read again, {row.assumption} here."
            yield Statement(lead.format(results.titles[row.score]), changes)


def _format_p_relation(p: float) -> str:
    text = format_p_value(p)
    return text if text.startswith("<") else f"= {text}"


def create_report_environment() -> jinja2.Environment:
    """Return a Jinja environment with the audit's templates and formatting filters."""
    environment = create_template_environment("dicom_ai.audit")
    environment.globals["RESEARCH_ONLY"] = RESEARCH_ONLY
    environment.filters |= {
        "ci": format_estimate,
        "number": format_number,
        "p": format_p_value,
        "n": "{:,}".format,
        "counted": pluralize,
        "heading": lambda column: column[:1].upper() + column[1:].replace("_", " "),
        "data_url": lambda content, image_type: f"data:image/{image_type};base64,{base64.b64encode(content).decode()}",
    }
    return environment
