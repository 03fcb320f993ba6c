"""The report of a replication for co-authors: an HTML page, the paper's tables and figures, and both audits.

It contains aggregate statistics and no patient data.
"""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

import jinja2
import pandas as pd

from dicom_ai.audit.report.figures import (
    FLOW_BOX_STYLE,
    INK_COLOUR,
    LINE_HEIGHT_IN,
    Chart,
    draw_roc_chart,
    open_chart_axes,
)
from dicom_ai.audit.report.output import FIGURES_DIRECTORY, REPORT_FILE, write_files_atomically
from dicom_ai.audit.report.tables import encode_csv
from dicom_ai.audit.report.text import create_report_environment, format_estimate
from dicom_ai.audit.statistics.bootstrap import Estimate
from dicom_ai.audit.statistics.subgroups import AucRow
from dicom_ai.cohort.members import OutcomeClass, Split
from dicom_ai.cohort.summary import CohortFlow, FlowCounts, build_patient_table, compute_cohort_flow
from dicom_ai.errors import DicomAiError
from dicom_ai.plurals import pluralize
from dicom_ai.training.record import Record
from dicom_ai.training.replication import LOW_PREVALENCE, TEST, Arm, Replication, Variant

PAPER_FILE = "paper.html"
TEST_SET_TITLES = {TEST: "Test set 1", LOW_PREVALENCE: "Test set 2"}

_AUDIT_DIRECTORY = "audit"
_FLOW_FIGURE = "flow"
_ALL_SPLITS, _NOT_RECORDED = "all", "not recorded"
_MIN_AGE_COUNT = 5  # the mean and standard deviation of fewer values would disclose individual ages
_SPLIT_TITLES = {
    Split.TRAIN: "Training",
    Split.VALIDATION: "Validation",
    Split.TEST: TEST_SET_TITLES[TEST],
    Split.RESERVE: "Further controls\nfor test set 2",
}
_MAIN_COLUMN_X, _EXCLUSIONS_X = 0.125, 0.3  # fractions of the width of the flow diagram


def check_output_directory(output_directory: Path) -> None:
    """Raise if `output_directory` has the patient-level tables of release 0.1, which would be shared along with it."""
    table_paths = [
        output_directory / test_set / name for test_set in TEST_SET_TITLES for name in ("labels.csv", "scores.csv")
    ]
    if private_paths := [path for path in (output_directory / "scores", *table_paths) if path.exists()]:
        raise DicomAiError(
            f"The directory {output_directory} is for co-authors, but it has patients' data from an earlier run. "
            f"Choose another `output`, or move these paths out of it: {', '.join(map(str, private_paths))}."
        )


def write_paper(replication: Replication, output_directory: Path) -> None:
    """Write the report of `replication` to `output_directory`, replacing that of an earlier run."""
    check_output_directory(output_directory)
    tables = {
        "table1": _build_patient_table(replication),
        "table2": _build_model_table(replication),
        "table3": _build_subgroup_table(replication),
    }
    charts = _draw_figures(replication)
    files = {PAPER_FILE: _render_page(replication, tables, charts).encode()}
    files |= {f"{name}.csv": encode_csv(table) for name, table in tables.items()}
    for name, chart in charts.items():
        files |= {
            f"{FIGURES_DIRECTORY}/{name}.{extension}": content for extension, content in chart.render_files().items()
        }
    content_by_path = {output_directory / name: content for name, content in files.items()}
    roc_patterns = (f"{FIGURES_DIRECTORY}/{_get_roc_name(test_set, '*')}" for test_set in TEST_SET_TITLES)
    previous_roc_paths = {path for pattern in roc_patterns for path in output_directory.glob(pattern)}
    for test_set, audit in replication.audits.items():
        audit.write(output_directory / test_set / _AUDIT_DIRECTORY)
    write_files_atomically(content_by_path, shareable=True)
    for path in previous_roc_paths - set(content_by_path):
        path.unlink()


def _render_page(replication: Replication, tables: Mapping[str, pd.DataFrame], charts: Mapping[str, Chart]) -> str:
    environment = create_report_environment()
    assert environment.loader
    environment.loader = jinja2.ChoiceLoader([jinja2.PackageLoader(__package__, ""), environment.loader])
    return environment.get_template("paper.html.jinja").render(
        replication=replication,
        summary=list(_summarize_results(replication)),
        rows={
            name: table.astype(object).where(table.notna(), None).to_dict("records") for name, table in tables.items()
        },
        flow_chart=charts[_FLOW_FIGURE],
        get_roc_chart=lambda test_set, parent: charts[_get_roc_name(test_set, parent)],
        get_audit_url=lambda test_set: f"{test_set}/{_AUDIT_DIRECTORY}/{REPORT_FILE}",
        Variant=Variant,
        ARMS=list(Arm),
        TEST_SET_TITLES=TEST_SET_TITLES,
        LOW_PREVALENCE=LOW_PREVALENCE,
    )


def _summarize_results(replication: Replication) -> Iterator[str]:
    """Yield sentences on the effect of training each parent, measured on the first test set."""
    for parent in replication.parents:
        published = replication.get_auc_row(TEST, Variant(parent, Arm.PUBLISHED))
        yield f"As published, {parent} had an AUC of {format_estimate(published.auc)}."
        for arm in (Arm.SCRATCH, Arm.RETRAINED):
            gain = replication.get_auc_row(TEST, Variant(parent, arm)).auc - published.auc
            if published.too_small:
                verdict = "cannot be judged on so few patients"
            elif gain.low > 0:
                verdict = "was better"
            elif gain.high < 0:
                verdict = "was worse"
            else:
                verdict = "was not clearly better or worse"
            yield f"{arm.capitalize()}, it {verdict}: its AUC changed by {format_estimate(gain, '+.3f')}."


def _build_patient_table(replication: Replication) -> pd.DataFrame:
    """Return Table 1: patients by outcome, finding and vendor, and their age, for each split and for all splits."""
    patients = build_patient_table(replication.cohort).replace("", _NOT_RECORDED)
    groups = {str(split): group for split in Split if len(group := patients[patients["split"] == split])}
    columns = {
        name: pd.Series(dict(_describe_patients(group, patients)), dtype=object)  # `object` keeps counts as integers
        for name, group in (groups | {_ALL_SPLITS: patients}).items()
    }
    return pd.DataFrame(columns).rename_axis(["group", "row"]).reset_index()


def _describe_patients(
    patients: pd.DataFrame, all_patients: pd.DataFrame
) -> Iterator[tuple[tuple[str, str], float | None]]:
    """Yield the cells of one column of Table 1. `all_patients` determines the rows, so that all columns align."""
    yield ("total", "patients"), len(patients)
    yield ("total", "exams"), int(patients["exams"].sum())
    for outcome in OutcomeClass:
        yield ("outcome", str(outcome)), int((patients["outcome"] == outcome).sum())
    for outcome in (OutcomeClass.MALIGNANT, OutcomeClass.BENIGN):
        findings = patients.loc[patients["outcome"] == outcome, "finding"]
        for finding in all_patients.loc[all_patients["outcome"] == outcome, "finding"].value_counts().index:
            yield (f"{outcome} finding", finding), int((findings == finding).sum())
    for vendor in all_patients["manufacturer"].value_counts().index:
        yield ("vendor", vendor), int((patients["manufacturer"] == vendor).sum())
    ages = patients["age"].dropna()
    has_enough_ages = len(ages) >= _MIN_AGE_COUNT
    yield ("age", "mean"), round(ages.mean(), 1) if has_enough_ages else None
    yield ("age", "standard deviation"), round(ages.std(), 1) if has_enough_ages else None
    yield ("age", f"patients with age {_NOT_RECORDED}"), len(patients) - len(ages)


def _build_model_table(replication: Replication) -> pd.DataFrame:
    """Return Table 2: each model's exam-level AUC, its paired gain over its parent, and its epoch count."""
    rows = []
    for test_set in replication.audits:
        for variant, bundle in replication.models.items():
            auc_row = replication.get_auc_row(test_set, variant)
            cells = _get_model_cells(replication, test_set, variant) | _get_auc_cells(auc_row)
            cells["notice"] = bundle.manifest.origin.caveat
            if variant.arm is not Arm.PUBLISHED:
                history = Record.of(bundle.manifest).history
                assert history
                gain = auc_row.auc - replication.get_auc_row(test_set, Variant(variant.parent, Arm.PUBLISHED)).auc
                cells |= {"epochs": history.epoch_count, "kept_epoch": history.best_epoch}
                cells |= _get_interval_cells(gain, ("gain", "gain_ci_low", "gain_ci_high"))
            rows.append(cells | {"too_small": auc_row.too_small})
    table = pd.DataFrame(rows).astype({"epochs": "Int64", "kept_epoch": "Int64"})
    return table[[*table.columns.drop("too_small"), "too_small"]]


def _build_subgroup_table(replication: Replication) -> pd.DataFrame:
    """Return Table 3: each model's exam-level AUC in every subgroup and in every comparison of two subgroups."""
    return pd.DataFrame(
        _get_model_cells(replication, test_set, variant)
        | {"stratum": auc_row.stratum, "against": auc_row.against}
        | _get_auc_cells(auc_row)
        | {"too_small": auc_row.too_small, "notice": bundle.manifest.origin.caveat}
        for test_set in replication.audits
        for variant, bundle in replication.models.items()
        for auc_row in replication.get_auc_rows(test_set, variant)
    )


def _get_model_cells(replication: Replication, test_set: str, variant: Variant) -> dict[str, object]:
    model_name = replication.models[variant].manifest.name
    return {"test_set": test_set, "parent": variant.parent, "arm": str(variant.arm), "model": model_name}


def _get_auc_cells(row: AucRow) -> dict[str, object]:
    return {"n": row.n, "positives": row.positives, **_get_interval_cells(row.auc, ("auc", "ci_low", "ci_high"))}


def _get_interval_cells(estimate: Estimate, columns: tuple[str, str, str]) -> dict[str, float]:
    values = (estimate.value, estimate.low, estimate.high)
    return {column: round(value, 6) for column, value in zip(columns, values, strict=True)}


def _draw_figures(replication: Replication) -> dict[str, Chart]:
    """Return the patient flow diagram and each parent's ROC curves, by file stem."""
    charts = {_FLOW_FIGURE: _draw_flow_diagram(compute_cohort_flow(replication.cohort), replication.notice)}
    for test_set in replication.audits:
        for parent in replication.parents:
            charts[_get_roc_name(test_set, parent)] = _draw_roc_curves(replication, test_set, parent)
    return charts


def _get_roc_name(test_set: str, parent: str) -> str:
    return f"roc_{test_set}_{parent}"


def _draw_roc_curves(replication: Replication, test_set: str, parent: str) -> Chart:
    points = replication.audits[test_set].points["roc_malignant_exam"]
    rows = {arm: replication.get_auc_row(test_set, Variant(parent, arm)) for arm in Arm}
    curves = {str(arm): points[points["series"] == row.score].drop(columns="series") for arm, row in rows.items()}
    legend = [f"{arm.capitalize()}: AUC {format_estimate(row.auc)}" for arm, row in rows.items()]
    published = rows[Arm.PUBLISHED]
    title = f"{parent}. {TEST_SET_TITLES[test_set]}: {published.positives:,} of {published.n:,} with cancer"
    return draw_roc_chart(curves, legend, title, replication.notice)


def _draw_flow_diagram(cohort_flow: CohortFlow, notice: str) -> Chart:
    """Draw the flow of patients to the splits. The y coordinates are in lines of text, counted from the top."""
    splits, exclusions = cohort_flow.splits, cohort_flow.exclusions
    included = FlowCounts(
        patients=sum(counts.patients for counts in splits.values()),
        exams=sum(counts.exams for counts in splits.values()),
        cancers=sum(counts.cancers for counts in splits.values()),
    )
    exclusion_lines = [
        line
        for reason, counts in exclusions.items()
        for line in ("", *textwrap.wrap(f"{reason[:1].upper()}{reason[1:]}", 64), ", ".join(_format_counts(counts)))
    ]
    total_y = 2.5
    included_y = total_y + len(exclusion_lines) + 8
    branch_y, splits_y = included_y + 3.5, included_y + 7.5
    splits_x = [_MAIN_COLUMN_X + 0.25 * index for index in range(len(splits))]

    with open_chart_axes(notice, (6.6, LINE_HEIGHT_IN * (splits_y + 3)), 0.1) as axes:

        def draw_line(xs: tuple[float, float], ys: tuple[float, float]) -> None:
            axes.plot(xs, ys, "-", color=INK_COLOUR, linewidth=1)

        def draw_box(x: float, y: float, title: str, counts: FlowCounts) -> None:
            axes.text(
                x, y, "\n".join([title, *_format_counts(counts)]), size=9, ha="center", va="center", bbox=FLOW_BOX_STYLE
            )

        draw_line((_MAIN_COLUMN_X, _MAIN_COLUMN_X), (total_y, branch_y))
        draw_box(_MAIN_COLUMN_X, total_y, "Found", cohort_flow.total)
        if exclusion_lines:
            middle_y = (total_y + included_y) / 2
            draw_line((_MAIN_COLUMN_X, _EXCLUSIONS_X), (middle_y, middle_y))
            axes.text(
                _EXCLUSIONS_X,
                middle_y,
                "\n".join(["Left out", *exclusion_lines]),
                size=9,
                va="center",
                bbox=FLOW_BOX_STYLE,
            )
        draw_box(_MAIN_COLUMN_X, included_y, "The cohort", included)
        draw_line((splits_x[0], splits_x[-1]), (branch_y, branch_y))
        for x, (split, counts) in zip(splits_x, splits.items(), strict=True):
            draw_line((x, x), (branch_y, splits_y))
            draw_box(x, splits_y, _SPLIT_TITLES[split], counts)
        axes.set(xlim=(0, 1), ylim=(splits_y + 3, 0))
        axes.set_axis_off()

    flow_steps = [
        ("found", "", cohort_flow.total),
        *(("left out", reason, counts) for reason, counts in exclusions.items()),
        ("cohort", "", included),
        *((str(split), "", counts) for split, counts in splits.items()),
    ]
    table = pd.DataFrame({"step": step, "reason": reason, **asdict(counts)} for step, reason, counts in flow_steps)
    return Chart(axes, table)


def _format_counts(counts: FlowCounts) -> list[str]:
    return [pluralize(counts.patients, "patient"), pluralize(counts.exams, "exam"), f"{counts.cancers:,} with cancer"]
