"""Coverage of the audit's 95% confidence intervals in simulated cohorts: `python -m benchmarks.coverage`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from dicom_ai.audit.run import run_audit
from dicom_ai.audit.statistics import pathways
from dicom_ai.audit.statistics.bootstrap import Estimate
from dicom_ai.audit.statistics.pathways import EXTRA_READ, SECOND_READER, TRIAGE
from dicom_ai.audit.statistics.results import AuditResults

PREVALENCE = 0.007
# The mean score of cancers for each model and for a reader, and the readers' recall threshold. The unit is one
# standard deviation of the controls' scores.
MODEL_A_SHIFT, MODEL_B_SHIFT, READER_SHIFT, RECALL_THRESHOLD = 1.6, 1.2, 2.4, 1.5


def simulate_cohort(generator: np.random.Generator, cancer_count: int, control_count: int) -> pd.DataFrame:
    """Return the exams of `cancer_count` patients with cancer and `control_count` without, scored and double-read.

    Half of each score's variance is a patient effect, and a third of the controls have two exams.
    """
    patient = np.concatenate(
        [np.arange(cancer_count + control_count), np.arange(cancer_count, cancer_count + control_count // 3)]
    )
    cancer, patient_effect = patient < cancer_count, generator.normal(size=cancer_count + control_count)[patient]

    def sample_scores(shift: float) -> np.ndarray:
        return shift * cancer + (patient_effect + generator.normal(size=len(patient))) / np.sqrt(2)

    first, second, third = (sample_scores(READER_SHIFT) > RECALL_THRESHOLD for _ in range(3))
    columns = {
        "patient": patient,
        "cancer": cancer,
        "a": sample_scores(MODEL_A_SHIFT),
        "b": sample_scores(MODEL_B_SHIFT),
    }
    reader_calls = {"first": first, "second": second, "third": np.where(first != second, third, np.nan)}
    return pd.DataFrame(columns | reader_calls | {"clinic": patient % 3})


def compute_coverage(cancer_count: int, control_count: int, trial_count: int, resamples: int = 1000) -> pd.Series:
    """Return, per metric, the fraction of `trial_count` simulated audits whose interval contains the true value."""
    generator = np.random.default_rng(0)
    population = simulate_cohort(generator, 100_000, 150_000)
    options = {"first_reader": "first", "second_reader": "second", "arbitration": "third", "by": "clinic"}
    coverage_rows = []
    for trial in range(trial_count):
        cohort = simulate_cohort(generator, cancer_count, control_count)
        results = run_audit(cohort, score=["a", "b"], resamples=resamples, seed=trial, **options).results
        comparisons = (*_iter_true_metrics(results), *_iter_true_pathway_metrics(results, population))
        tests = results.subgroup_tests[0]
        p_values = {"AUC": tests.auc_p, "sensitivity": tests.sensitivity_p, "specificity": tests.specificity_p}
        coverage_rows.append(
            {name: estimate.low <= true_value <= estimate.high for name, estimate, true_value in comparisons}
            | {
                f"{name}: no false subgroup difference": p_value >= 0.05
                for name, p_value in p_values.items()
                if p_value >= 0
            }
        )
    return pd.DataFrame(coverage_rows).mean()


def _iter_true_metrics(results: AuditResults) -> Iterator[tuple[str, Estimate, float]]:
    """Yield the name, the estimate in `results` and the analytic true value of each metric."""
    auc, other_auc = ndtr(np.array([MODEL_A_SHIFT, MODEL_B_SHIFT]) / np.sqrt(2))
    yield "AUC", results.aucs[0].auc, auc
    yield "AUC in a third of the cohort", results.aucs[1].auc, auc
    yield "difference between models", results.comparisons[0].difference, other_auc - auc
    for row in results.operating_points[:2]:
        sensitivity, specificity = ndtr(MODEL_A_SHIFT - row.threshold), ndtr(row.threshold)
        recall_rate = PREVALENCE * sensitivity + (1 - PREVALENCE) * (1 - specificity)
        yield f"{row.rule}: sensitivity", row.sensitivity, sensitivity
        yield f"{row.rule}: specificity", row.specificity, specificity
        yield f"{row.rule}: recall rate", row.recall_rate, recall_rate
        yield f"{row.rule}: PPV", row.ppv, PREVALENCE * sensitivity / recall_rate
    yield "the curve's specificity at 90%", results.operating_points[0].specificity, ndtr(MODEL_A_SHIFT - ndtri(0.9))
    yield "the curve's sensitivity at 90%", results.operating_points[1].sensitivity, ndtr(MODEL_A_SHIFT - ndtri(0.9))
    row = results.triage[1]
    workload_saved = PREVALENCE * ndtr(row.threshold - MODEL_A_SHIFT) + (1 - PREVALENCE) * ndtr(row.threshold)
    yield "reading saved by triage", row.workload_saved, workload_saved
    sensitivity_difference = ndtr(MODEL_A_SHIFT - RECALL_THRESHOLD) - ndtr(READER_SHIFT - RECALL_THRESHOLD)
    yield "model minus reader", results.reader_calls[0].difference, sensitivity_difference


def _iter_true_pathway_metrics(
    results: AuditResults, population: pd.DataFrame
) -> Iterator[tuple[str, Estimate, float]]:
    """Yield the name, the estimate in `results` and the value in `population` of each pathway metric."""
    first, second, third, scores, cancer = (
        population[column].to_numpy() for column in ("first", "second", "third", "a", "cancer")
    )
    calls = pathways.Calls(first, second, ~np.isnan(third), third == 1)
    double_reading = pathways.simulate_double_reading(calls)
    per_1000 = 1000 * np.where(cancer, PREVALENCE / cancer.sum(), (1 - PREVALENCE) / (~cancer).sum())
    rules = {
        SECOND_READER: lambda flagged: pathways.simulate_model_as_second_reader(calls, flagged, second),
        TRIAGE: lambda flagged: pathways.simulate_triage(calls, flagged),
        EXTRA_READ: lambda flagged: pathways.simulate_extra_read(calls, flagged),
    }
    for name, rule in rules.items():
        row = next(row for row in results.pathways if row.pathway == name)
        outcome = rule(scores >= row.threshold)
        added_recalls = outcome.recalled.astype(int) - double_reading.recalled
        yield f"{name}: cancers", row.cancers_gained_per_1000, per_1000 @ (added_recalls * cancer)
        yield f"{name}: recalls", row.recalls_added_per_1000, per_1000 @ added_recalls
        yield f"{name}: reads", row.reads_saved_per_1000, per_1000 @ (double_reading.reads - outcome.reads)


if __name__ == "__main__":
    sizes = (12, 126), (40, 400), (150, 1500)
    coverage_table = pd.DataFrame(
        {
            f"{cancer_count} and {control_count}": compute_coverage(cancer_count, control_count, 400)
            for cancer_count, control_count in sizes
        }
    )
    print(coverage_table.round(3).to_string())
