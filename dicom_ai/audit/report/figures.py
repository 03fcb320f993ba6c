"""The audit's figures, each with the data points that it shows."""

import io
import logging
import struct
import textwrap
import unicodedata
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import imagecodecs
import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from dicom_ai import RESEARCH_ONLY
from dicom_ai.arrays import UInt8Array
from dicom_ai.audit.data.cohort import Cases, Flow, StudyCount
from dicom_ai.audit.data.strata import ALL
from dicom_ai.audit.report.tables import encode_csv
from dicom_ai.audit.report.text import format_estimate
from dicom_ai.audit.statistics.results import AuditResults
from dicom_ai.audit.statistics.roc import RocCurve

_GUIDE_LINE_STYLE: dict[str, Any] = {"color": "#999999", "linestyle": ":", "linewidth": 0.8}
LINE_HEIGHT_IN = 0.17  # of a line of text; the suffix _IN means inches

# Okabe and Ito's colours, which colour-blind readers can tell apart; the dashes survive a black-and-white print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLOURS * len(_DASHES), linestyle=_DASHES * len(_COLOURS)),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # otherwise every draw measures the ticks to position the title
    "font.size": 10,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "legend.labelspacing": 0.3,
    "svg.fonttype": "none",  # text stays text, which an author can edit
    "svg.hashsalt": "dicom-ai",
    "text.hinting": "none",  # hinting is slow, and only benefits screens
    "text.parse_math": False,
}
_PNG_DPI = 200
_PNG_HEADER_BYTES = 33
_LEGEND_WIDTH_CHARACTERS = 48
_TITLE_HEIGHT_IN, _AXIS_HEIGHT_IN, _MARGIN_IN = 0.35, 0.55, 0.2
_X_LABEL_IN, _Y_LABEL_IN = 0.3, 0.19  # from the axis, and from the figure's left edge

_SQUARE_SIZE_IN, _LEFT_MARGIN_IN = (3.4, 3.4), 0.7
_UNIT_TICKS = (0, 0.2, 0.4, 0.6, 0.8, 1)  # fixed, or matplotlib recomputes them for each file format
_UNIT_AXES = {"xticks": _UNIT_TICKS, "yticks": _UNIT_TICKS, "xlim": (-0.01, 1), "ylim": (0, 1.01)}
INK_COLOUR = "#1b2430"
FLOW_BOX_STYLE = {"boxstyle": "square,pad=0.5", "facecolor": "white", "edgecolor": INK_COLOUR}  # of a flow diagram
_LEGEND_LABEL = "drawn"  # a placeholder label, which gives an artist the next entry of the legend

_DEFAULT_FONT = "DejaVu Sans"

logger = logging.getLogger(__name__)


class NotebookFigure(Figure):
    """A figure that notebooks can display without pyplot, which would keep a reference to every figure."""

    def _repr_png_(self) -> bytes:
        return _encode_figure(self, "png", dpi=100)


@dataclass(frozen=True, eq=False)
class Chart:
    """A plot and the data points that it shows."""

    axes: Axes
    points: pd.DataFrame

    @property
    def figure(self) -> Figure:
        """The figure that holds the axes."""
        return cast(Figure, self.axes.figure)

    @cached_property
    def svg(self) -> bytes:
        """The content of the SVG file, which is deterministic."""
        return _encode_figure(self.figure, "svg", metadata={"Date": None})

    @property
    def png(self) -> bytes:
        """The content of the PNG file, at print resolution."""
        # matplotlib's own writer tries every filter on every row, which takes three times as long and saves no space.
        pixels = _rasterize_figure(self.figure, _PNG_DPI)
        png = bytes(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.NONE))
        return _insert_png_resolution(png, _PNG_DPI)

    def render_files(self) -> dict[str, bytes]:
        """Return the figure as SVG and PNG and its points as CSV, keyed by file extension."""
        return {"svg": self.svg, "png": self.png, "csv": encode_csv(self.points)}


@contextmanager
def open_chart_axes(
    notice: str, size_in: tuple[float, float], left_in: float, right_in: float = _MARGIN_IN, legend: Sequence[str] = ()
) -> Iterator[Axes]:
    """Yield the axes of a new figure. On exit, draw the legend below the axes and `notice` below the legend.

    Args:
        size_in: The width and height of the axes in inches.
        left_in: The margin to the left of the axes in inches. `right_in` is the margin to the right.
        legend: One entry for each labelled artist, in drawing order.
    """
    width_in = left_in + size_in[0] + right_in
    entries = [textwrap.fill(entry, _LEGEND_WIDTH_CHARACTERS) for entry in legend]
    notice_lines = textwrap.wrap(notice, int(width_in * 17))
    notice_in = 0.1 + 0.12 * len(notice_lines)
    legend_in = LINE_HEIGHT_IN * sum(entry.count("\n") + 1 for entry in entries) + 0.1 * bool(entries)
    bottom_in = notice_in + legend_in + _AXIS_HEIGHT_IN
    height_in = bottom_in + size_in[1] + _TITLE_HEIGHT_IN
    with matplotlib.rc_context(_STYLE):
        figure = NotebookFigure(figsize=(width_in, height_in))
        axes = figure.add_axes(
            (left_in / width_in, bottom_in / height_in, size_in[0] / width_in, size_in[1] / height_in)
        )
        # Without fixed label positions, matplotlib lays out and measures every tick again for each file format.
        axes.xaxis.set_label_coords(0.5, -_X_LABEL_IN / size_in[1])
        axes.yaxis.set_label_coords((_Y_LABEL_IN - left_in) / size_in[0], 0.5)
        yield axes
        if entries:
            corner = 0.1 / width_in, (notice_in + legend_in) / height_in
            handles, _ = axes.get_legend_handles_labels()
            figure.legend(handles, entries, loc="upper left", bbox_to_anchor=corner, borderaxespad=0)
        figure.text(0.1 / width_in, 0.06 / height_in, "\n".join(notice_lines), size=7, color="#566270", va="bottom")
        _add_fallback_fonts(figure)


@contextmanager
def _apply_render_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `_add_fallback_fonts` has already logged one warning
        yield


def _encode_figure(figure: Figure, file_format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    with _apply_render_style():
        figure.savefig(file, format=file_format, **options)
    return file.getvalue()


def _rasterize_figure(figure: Figure, dpi: int) -> UInt8Array:
    canvas, original_dpi = FigureCanvasAgg(figure), figure.dpi
    figure.set_dpi(dpi)
    try:
        with _apply_render_style():
            canvas.draw()  # type: ignore[no-untyped-call]
        return np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    finally:
        figure.set_dpi(original_dpi)


def _insert_png_resolution(png: bytes, dpi: int) -> bytes:
    """Return `png` with a pHYs chunk for `dpi`, from which word processors take the figure's size."""
    pixels_per_metre = round(dpi / 0.0254)
    data = struct.pack(">IIB", pixels_per_metre, pixels_per_metre, 1)
    chunk = struct.pack(">I", len(data)) + b"pHYs" + data + struct.pack(">I", zlib.crc32(b"pHYs" + data))
    return png[:_PNG_HEADER_BYTES] + chunk + png[_PNG_HEADER_BYTES:]


def draw_charts(results: AuditResults) -> dict[str, Chart]:
    """Return every chart of `results`, keyed by its file name without the extension."""
    cohort = results.cohort
    notice = " ".join([RESEARCH_ONLY, *(f"Model: {model_notice}." for model_notice in cohort.notices)])
    charts = {"flow": _draw_audit_flow(cohort.flow, notice)}
    for cases in cohort.cases:
        charts[f"roc_{cases.finding}_{cases.level}"] = _draw_cohort_roc(results, cases, notice)
    for cases in cohort.cancer_cases:
        charts[f"precision_{cases.level}"] = _draw_precision_chart(cases, notice)
        if any(row.level == cases.level and row.stratum != ALL for row in results.aucs):
            charts[f"subgroups_{cases.level}"] = _draw_subgroup_chart(results, cases, notice)
    return charts | {
        "published": _draw_published_chart(results, notice),
        "calibration": _draw_calibration_chart(results, notice),
    }


def _format_title(cases: Cases) -> str:
    return f"{'Cancer' if cases.finding == 'malignant' else 'Benign findings'}, by {cases.level}"


def _concat_series(series: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the points of all `series` in one table, whose first column is the series name."""
    return pd.concat(series, names=["series"]).reset_index("series").reset_index(drop=True)


def _find_run_endpoints(values: pd.Series[float]) -> pd.Series[bool]:
    """Return a mask that is false inside each run of equal `values`. Those points do not change a plotted line."""
    return (values.diff() != 0) | (values.diff(-1) != 0)


def _draw_cohort_roc(results: AuditResults, cases: Cases, notice: str) -> Chart:
    """Return the ROC chart of `cases`, with a point for each reader's recalls."""
    aucs = {row.score: row.auc for row in results.overall_aucs if row.level == cases.level}
    series = {}
    for score in cases.scores:
        curve = RocCurve.from_scores(score.values[cases.indices], cases.positive)
        points = pd.DataFrame(
            {"threshold": curve.thresholds, "sensitivity": curve.sensitivity, "specificity": curve.specificity}
        )
        is_corner = _find_run_endpoints(points["sensitivity"]) & _find_run_endpoints(points["specificity"])
        series[score.name] = points[is_corner]
    calls = [row for row in results.reader_calls if (row.score, row.level) == (cases.scores[0].name, cases.level)]
    readers = {
        row.reader: pd.DataFrame({"sensitivity": [row.sensitivity.value], "specificity": [row.specificity.value]})
        for row in calls
    }
    legend = [f"{score.title}: AUC {format_estimate(aucs[score.name])}" for score in cases.scores]
    return draw_roc_chart(series, legend, f"ROC curve. {_format_title(cases)}", notice, readers)


def draw_roc_chart(
    series: Mapping[str, pd.DataFrame],
    legend: Sequence[str],
    title: str,
    notice: str,
    readers: Mapping[str, pd.DataFrame] | None = None,
) -> Chart:
    """Return an ROC chart with a curve and a `legend` entry for each of `series`, and a point for each of `readers`."""
    readers = readers or {}
    with open_chart_axes(
        notice, _SQUARE_SIZE_IN, _LEFT_MARGIN_IN, legend=[*legend, "Readers"] if readers else legend
    ) as axes:
        for curve in series.values():
            axes.plot(1 - curve["specificity"], curve["sensitivity"], label=_LEGEND_LABEL)
        if readers:
            reader_points = pd.concat(readers)
            axes.plot(
                1 - reader_points["specificity"],
                reader_points["sensitivity"],
                "o",
                ms=4,
                color="#444444",
                label=_LEGEND_LABEL,
            )
        axes.plot((0, 1), (0, 1), **_GUIDE_LINE_STYLE)
        axes.set(title=title, xlabel="1 − specificity", ylabel="Sensitivity", **_UNIT_AXES)
    return Chart(axes, _concat_series({**series, **readers}))


def _draw_precision_chart(cases: Cases, notice: str) -> Chart:
    series, legend = {}, []
    for score in cases.scores:
        curve = RocCurve.from_scores(score.values[cases.indices], cases.positive)
        points = pd.DataFrame(
            {"threshold": curve.thresholds, "sensitivity": curve.sensitivity, "precision": curve.precision}
        )
        points = points.dropna().sort_values("threshold")
        series[score.name] = points[_find_run_endpoints(points["sensitivity"])]
        legend.append(f"{score.title}: average precision {curve.average_precision:.3f}")
    with open_chart_axes(notice, _SQUARE_SIZE_IN, _LEFT_MARGIN_IN, legend=legend) as axes:
        for series_points in series.values():
            axes.plot(
                series_points["sensitivity"], series_points["precision"], drawstyle="steps-post", label=_LEGEND_LABEL
            )
        axes.axhline(cases.positive.mean(), **_GUIDE_LINE_STYLE)
        axes.set(
            title=f"Precision. {_format_title(cases)}", xlabel="Sensitivity", ylabel="Precision (PPV)", **_UNIT_AXES
        )
    return Chart(axes, _concat_series(series))


def _draw_calibration_chart(results: AuditResults, notice: str) -> Chart:
    cases, rows = results.cohort.cases[0], pd.DataFrame(results.calibration)
    series = {score.name: rows[rows["score"] == score.name].drop(columns="score") for score in cases.scores}
    on_unit_scale = bool(rows["mean_score"].between(0, 1).all())
    legend = [score.title for score in cases.scores]
    if on_unit_scale:
        legend.append("If scores were probabilities")
    with open_chart_axes(notice, _SQUARE_SIZE_IN, _LEFT_MARGIN_IN, legend=legend) as axes:
        for series_points in series.values():
            (line,) = axes.plot(
                series_points["mean_score"], series_points["cancer_rate"], marker="o", ms=3, label=_LEGEND_LABEL
            )
            limits = series_points["cancer_rate_low"], series_points["cancer_rate_high"]
            axes.vlines(series_points["mean_score"], *limits, color=line.get_color(), linewidth=0.8, alpha=0.6)
        if on_unit_scale:
            max_score = rows["mean_score"].max()
            axes.plot((0, max_score), (0, max_score), label=_LEGEND_LABEL, **_GUIDE_LINE_STYLE)
        axes.set(title=f"Calibration, by {cases.level}", xlabel="Mean score", ylabel="Share with cancer")
        axes.set_ylim(bottom=0)
    return Chart(axes, _concat_series(series))


def _draw_subgroup_chart(results: AuditResults, cases: Cases, notice: str) -> Chart:
    rows = [row for row in results.aucs if (row.finding, row.level) == ("malignant", cases.level)]
    entries = [(results.titles[row.score], row.stratum, row.auc.value, *row.auc.limits) for row in rows]
    return _draw_forest_plot(entries, f"Subgroups, by {cases.level}", notice)


def _draw_published_chart(results: AuditResults, notice: str) -> Chart:
    entries = []
    for cases in results.cohort.cancer_cases:
        level_aucs = [row for row in results.overall_aucs if (row.finding, row.level) == ("malignant", cases.level)]
        for row in level_aucs:
            entries.append(("Here", f"{results.titles[row.score]}, by {row.level}", row.auc.value, *row.auc.limits))
        for reference in (
            row for row in results.published if (row.score, row.level) == (level_aucs[0].score, cases.level)
        ):
            limits = (
                reference.published_auc - reference.published_margin,
                reference.published_auc + reference.published_margin,
            )
            entries.append(
                ("Published", f"{reference.published}, by {reference.level}", reference.published_auc, *limits)
            )
    return _draw_forest_plot(entries, "With the published figures", notice)


def _draw_forest_plot(entries: Sequence[tuple[str, str, float, float, float]], title: str, notice: str) -> Chart:
    """Return a forest plot of `entries`, each (series, row, AUC, low, high). A row's series are stacked."""
    points = pd.DataFrame(entries, columns=["series", "row", "auc", "ci_low", "ci_high"])
    row_indices, row_names = pd.factorize(points["row"])
    series_by_row = points.groupby("row")["series"]
    y_positions = row_indices + 0.6 * ((series_by_row.cumcount() + 0.5) / series_by_row.transform("size") - 0.5)
    labels = [name if len(name) <= 60 else f"{name[:59]}…" for name in row_names]
    size_in = 3.0, len(labels) * max(0.2, 0.12 * series_by_row.size().max())
    left_in = 0.3 + 0.075 * max(map(_measure_text_width, labels))
    with open_chart_axes(notice, size_in, left_in, legend=list(points["series"].unique())) as axes:
        for index, (_, series_points) in enumerate(points.groupby("series", sort=False)):
            colour = _COLOURS[index % len(_COLOURS)]
            axes.hlines(
                y_positions[series_points.index],
                series_points["ci_low"],
                series_points["ci_high"],
                color=colour,
                linewidth=1.2,
            )
            axes.plot(
                series_points["auc"], y_positions[series_points.index], "o", ms=3.5, color=colour, label=_LEGEND_LABEL
            )
        for index, label in enumerate(labels):  # ticks would take several times as long to draw
            axes.text(-0.03, index, label, size=9, ha="right", va="center", transform=axes.get_yaxis_transform())
        axes.grid(axis="x", **_GUIDE_LINE_STYLE)
        x_min = 0 if points["ci_low"].min() < 0.4 else 0.4
        axes.set(title=title, xlabel="AUC (95% interval)", xlim=(x_min, 1.01), ylim=(len(labels) - 0.5, -0.5))
        axes.set_yticks([])
    return Chart(axes, points)


def _draw_audit_flow(flow: Flow, notice: str) -> Chart:
    unscored_studies = sum(count.studies for count in flow.not_scored)
    unscored_cancers = sum(count.cancers for count in flow.not_scored)
    stages = [
        StudyCount("studies given", flow.studies, flow.cancers),
        StudyCount("studies scored", flow.studies - unscored_studies, flow.cancers - unscored_cancers),
        StudyCount("studies analysed", flow.analysed, flow.analysed_cancers),
    ]
    return _draw_flow_chart(stages, (flow.not_scored, flow.left_out), notice)


def _draw_flow_chart(stages: Sequence[StudyCount], exclusions: Sequence[Sequence[StudyCount]], notice: str) -> Chart:
    """Return a flow diagram with `stages` on the left, and the `exclusions` between consecutive stages on the right."""
    texts = [
        [
            line
            for count in step_exclusions
            for line in textwrap.wrap(_format_exclusion(count), 52, subsequent_indent="    ")
        ]
        for step_exclusions in exclusions
    ]
    stage_positions = np.cumsum([0, *(len(lines) + 5 for lines in texts)])  # in lines of text
    with open_chart_axes(notice, (5.8, LINE_HEIGHT_IN * (stage_positions[-1] + 2)), 0.1) as axes:
        axes.plot((0.17, 0.17), (0, stage_positions[-1]), color=INK_COLOUR, linewidth=1)
        for y, stage in zip(stage_positions, stages, strict=True):
            label = f"{stage.studies:,} {stage.reason}\n{stage.cancers:,} with cancer"
            axes.text(0.17, y, label, size=9, ha="center", va="center", bbox=FLOW_BOX_STYLE)
        for middle, lines in zip((stage_positions[:-1] + stage_positions[1:]) / 2, texts, strict=True):
            if lines:
                axes.plot((0.17, 0.36), (middle, middle), "-", color=INK_COLOUR, linewidth=1)
                axes.text(0.36, middle, "\n".join(lines), size=9, va="center", bbox=FLOW_BOX_STYLE)
        axes.set(xlim=(0, 1), ylim=(stage_positions[-1] + 1, -1))
        axes.set_axis_off()
    rows = [
        ("stage" if count is stage else "left out", count.reason, count.studies, count.cancers)
        for stage, step_exclusions in zip(stages, (*exclusions, ()), strict=True)
        for count in (stage, *step_exclusions)
    ]
    return Chart(axes, pd.DataFrame(rows, columns=["step", "reason", "count", "cancers"]))


def _format_exclusion(exclusion: StudyCount) -> str:
    return f"{exclusion.studies:,} ({exclusion.cancers:,} with cancer): {exclusion.reason}"


def _measure_text_width(text: str) -> int:
    """Return the width of `text` in Latin characters. An East Asian wide character counts as two."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def _add_fallback_fonts(figure: Figure) -> None:
    """Give the texts of `figure` fallback fonts for characters that matplotlib's font lacks, such as CJK scripts."""
    default_characters = _read_font_characters(font_manager.findfont(_DEFAULT_FONT))
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.texts)]
    texts += [text for axes in figure.axes for text in (axes.title, *axes.texts)]
    missing_characters = (
        frozenset(character for text in texts for character in text.get_text() if character.isprintable())
        - default_characters
    )
    if missing_characters:
        for text in texts:
            text.set_fontfamily([_DEFAULT_FONT, *_find_font_families(missing_characters), "sans-serif"])


@cache
def _find_font_families(characters: frozenset[str]) -> list[str]:
    """Return system font families that cover `characters`. matplotlib's cache omits new fonts, so search the files."""
    families = []
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("regular" not in path.lower(), path)):
        with suppress(OSError, RuntimeError):  # a file that FreeType cannot read or scale
            if covered := characters & _read_font_characters(path):
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                characters -= covered
        if not characters:
            return families
    logger.warning(
        "No font on this machine has %s, so PNG figures show boxes for them. The SVG figures and the report are "
        "unaffected. Install a font with these characters, such as Noto's.",
        " ".join(sorted(characters)[:10]),
    )
    return families


def _read_font_characters(font_file: str) -> Set[str]:
    return set(map(chr, font_manager.get_font(font_file).get_charmap()))
