"""A verdict as sentences and SVG charts, for the terminal, the report and the node's status page.

The node imports this module, so it needs neither pandas nor matplotlib.
"""

import math

import numpy as np
from markupsafe import Markup

from dicom_ai.arrays import Float64Array
from dicom_ai.monitor.change_detection import Alarm, SignalSeries
from dicom_ai.monitor.exams import INPUT_SIGNALS, ReferenceSample, ReferenceSource, Signal
from dicom_ai.monitor.verdict import MIN_EXAM_COUNT, UnitStatus, UnitVerdict
from dicom_ai.pages import create_template_environment
from dicom_ai.plurals import pluralize

TEMPLATES = create_template_environment("dicom_ai.monitor")

CHART_LEGEND = (
    "Each line is a running mean. The dotted line is the reference, and the band holds shifts too small to matter. "
    "A line may leave the band by chance: only a lasting stray raises an alarm, which is marked in red."
)

_INPUT_CHANGE_DESCRIPTIONS = {  # of a decrease and of an increase
    Signal.BRIGHTNESS: ("darker tissue", "brighter tissue"),
    Signal.CONTRAST: ("less contrast", "more contrast"),
    Signal.SHARPNESS: ("less fine detail", "more fine detail or noise"),
    Signal.TISSUE_FRACTION: ("less of the picture filled", "more of the picture filled"),
}
_CHART_TITLES = {
    Signal.SCORE: "Scores, as percentiles of the reference",
    Signal.FLAGGED: "Exams flagged, %",
    Signal.CONCENTRATION: "Pairs of exams with like scores, %",
    Signal.NOT_ANALYSED: "Studies not analysed, %",
    Signal.BRIGHTNESS: "Brightness of the input, as percentiles",
    Signal.CONTRAST: "Contrast of the input, as percentiles",
    Signal.SHARPNESS: "Fine detail of the input, as percentiles",
    Signal.TISSUE_FRACTION: "Tissue's share of the picture, as percentiles",
}
_LEFT, _RIGHT, _TOP, _BOTTOM = 30, 414, 18, 118  # the plot area, in the SVG coordinates of chart.html
_MAX_POINT_COUNT = 200
_MIN_WINDOW_SIZE, _MAX_WINDOW_SIZE = 15, 1000  # of the running mean


def format_unit_name(unit: str, software_version: str) -> str:
    """Return `unit` with its `software_version`, if it has one, as in "ROOM2, software 1.4"."""
    return f"{unit}, software {software_version}" if software_version else unit


def format_headline(verdict: UnitVerdict) -> str:
    """Return the status of `verdict` in one or two sentences."""
    if verdict.active_alarm:
        exam = _format_exam(verdict, verdict.active_alarm.raised_index)
        return f"Shifted: the alarm was raised at {exam}. The threshold may not hold."
    if verdict.status is UnitStatus.STEADY and verdict.has_recent_input_change:
        return "Steady so far, but its images have changed. A small shift of the scores may take longer to show."
    if verdict.status is UnitStatus.STEADY:
        return "Steady: no shift that matters has been found."
    if verdict.first_aligned_index is not None:
        exam = _format_exam(verdict, verdict.first_aligned_index)
        return f"Too few exams to judge since it was aligned, at {exam}: that takes {MIN_EXAM_COUNT}."
    return f"Too few exams to judge: that takes {MIN_EXAM_COUNT} with a score, besides those of the reference."


def format_details(verdict: UnitVerdict) -> list[str]:
    """Return sentences on what changed in `verdict`, the effect on the flagged fraction, and the reference."""
    sentences = []
    scores, flagged = verdict.series.get(Signal.SCORE), verdict.series.get(Signal.FLAGGED)
    if scores and scores.active_alarm:
        direction = "higher" if scores.active_alarm.is_increase else "lower"
        percentile = 100 * scores.compute_mean_since(min(verdict.current_start_index, int(scores.exam_indices[-1])))
        sentences.append(f"Scores are {direction}: on average at the reference's percentile {percentile:.0f}, not 50.")
    elif (concentration := verdict.series.get(Signal.CONCENTRATION)) and concentration.active_alarm:
        sentences.append("Scores lie closer together than in the reference: the model may no longer tell exams apart.")
    if flagged and verdict.status is not UnitStatus.TOO_FEW and not math.isnan(verdict.flagged_fraction):
        period = f" since {_format_exam(verdict, verdict.current_start_index)}" if verdict.current_start_index else ""
        sentences.append(
            f"A threshold of {flagged.threshold:.4g} flags {verdict.flagged_fraction:.1%} of the exams{period}, "
            f"against {verdict.reference_flagged_fraction:.1%} in the reference."
        )
    if uncovered_count := np.count_nonzero(verdict.exams.is_analysed & np.isnan(verdict.exams.scores)):
        sentences.append(
            f"These figures leave out {pluralize(int(uncovered_count), 'exam')} that the calibration does not cover, "
            "whether flagged or not."
        )
    not_analysed = verdict.series.get(Signal.NOT_ANALYSED)
    if not_analysed and (alarm := not_analysed.active_alarm):
        sentences.append(
            f"{not_analysed.compute_mean_since(alarm.onset_index):.0%} of the studies since "
            f"{_format_exam(verdict, alarm.onset_index)} were not analysed, "
            f"against {not_analysed.bounds.reference_mean:.0%} in the reference."
        )
    if input_changes := describe_input_changes(verdict):
        sentences.append(f"The model's input has changed: {', '.join(input_changes)}.")
    cleared = [(alarm.raised_index, alarm.cleared_index) for alarm in verdict.alarms if alarm.cleared_index is not None]
    if cleared:
        raised_exam, cleared_exam = (_format_exam(verdict, index) for index in max(cleared))
        sentences.append(f"An earlier alarm, raised at {raised_exam}, cleared at {cleared_exam}.")
    if verdict.first_aligned_index is not None:
        exam = _format_exam(verdict, verdict.first_aligned_index)
        sentences.append(f"Its scores are aligned since {exam}, and judged as aligned.")
    if scores:
        sentences.append(f"The reference is {_describe_reference(scores.sample)}.")
    return sentences


def describe_input_changes(verdict: UnitVerdict) -> list[str]:
    """Return a phrase, such as "more contrast", for each active alarm on an input statistic in `verdict`."""
    alarms = (verdict.series[signal].active_alarm for signal in INPUT_SIGNALS if signal in verdict.series)
    return [_describe_input_change(alarm) for alarm in alarms if alarm]


def render_charts(verdict: UnitVerdict) -> list[Markup]:
    """Return charts of the scores, the flagged fraction, and every other signal of `verdict` that raised an alarm.

    The charts take their text colour from the page.
    """
    if verdict.status is UnitStatus.TOO_FEW:
        return []
    plotted = {
        signal: series
        for signal, series in verdict.series.items()
        if signal in (Signal.SCORE, Signal.FLAGGED) or series.alarms
    }
    if Signal.SCORE in plotted and plotted[Signal.SCORE].alarms:
        plotted.pop(Signal.CONCENTRATION, None)  # redundant: a large shift of the scores also concentrates their ranks
    return [_render_chart(verdict, series) for series in plotted.values() if len(series.values) > _MIN_WINDOW_SIZE]


def _describe_reference(sample: ReferenceSample) -> str:
    return {
        ReferenceSource.TABLE: f"a table of {sample.exam_count:,} exams",
        ReferenceSource.CALIBRATION: f"the model's calibration, on {sample.exam_count:,} exams without cancer",
        ReferenceSource.FIRST_EXAMS: f"the unit's own first {sample.exam_count:,} exams",
    }[sample.source]


def _describe_input_change(alarm: Alarm) -> str:
    decrease, increase = _INPUT_CHANGE_DESCRIPTIONS[alarm.signal]
    return increase if alarm.is_increase else decrease


def _format_exam(verdict: UnitVerdict, index: int) -> str:
    """Return the 1-based position and the date of the exam at `index`, as in "exam 412 (2026-03-02)"."""
    study_date = verdict.exams.get_date(index)
    return f"exam {index + 1:,}" + (f" ({study_date})" if study_date else "")


def _render_chart(verdict: UnitVerdict, series: SignalSeries) -> Markup:
    window_size = int(np.clip(len(series.values) // 12, _MIN_WINDOW_SIZE, _MAX_WINDOW_SIZE))
    window_stops = np.unique(np.linspace(window_size, len(series.values), _MAX_POINT_COUNT).astype(int))
    cumulative_sums = np.concatenate([[0], np.cumsum(series.values)])
    means = (cumulative_sums[window_stops] - cumulative_sums[window_stops - window_size]) / window_size
    axis_max = _compute_axis_max(series, means)
    last_index = len(verdict.exams) - 1

    def to_x(exam_index: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * exam_index / last_index, 1)

    def to_y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / axis_max, 1)

    svg = TEMPLATES.get_template("chart.html").render(
        title=_CHART_TITLES[series.signal],
        window_size=window_size,
        series=series,
        points=zip(series.exam_indices[window_stops - 1].tolist(), means.tolist(), strict=True),
        ticks=(0, axis_max / 2, axis_max),
        first_exam=_format_exam(verdict, 0),
        last_exam=_format_exam(verdict, last_index),
        last_index=last_index,
        to_x=to_x,
        to_y=to_y,
    )
    return Markup(svg)


def _compute_axis_max(series: SignalSeries, means: Float64Array) -> float:
    """Return 1, or for a typically small proportion its maximum plus 5%, rounded up to a tenth."""
    if series.signal not in (Signal.FLAGGED, Signal.NOT_ANALYSED):
        return 1
    return min(math.ceil(10.5 * max(means.max(), series.bounds.high)) / 10, 1)
