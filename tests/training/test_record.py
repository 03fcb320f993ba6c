import pytest

from dicom_ai.training.recipe import Recipe
from dicom_ai.training.record import Comparison, History, Interval


@pytest.mark.parametrize(
    ("case_count", "gain", "expected_text"),
    [
        (50, (0.1, 0.02, 0.2), "Retraining helped: validation AUC went from 0.700 to 0.800, by +0.100"),
        (50, (0.1, -0.02, 0.2), "did not clearly help"),
        (3, (0.1, 0.02, 0.2), "too few patients to judge"),
        (50, (0.0, -0.1, 0.1), "Retraining did not help"),
    ],
)
def test_verdict_reports_gain_only_when_significant(case_count, gain, expected_text):
    assert (
        expected_text in Comparison(case_count, Interval(0.8, 0.7, 0.9), Interval(0.7, 0, 1), Interval(*gain)).verdict
    )


def test_gain_is_not_significant_when_retrained_auc_may_be_at_chance():
    """This occurs with shuffled labels, on which the parent's AUC can be below 0.5."""
    comparison = Comparison(29, Interval(0.62, 0.48, 0.75), Interval(0.4, 0.27, 0.54), Interval(0.22, 0.03, 0.41))
    assert not comparison.is_significant_gain and "could be chance" in comparison.verdict


@pytest.mark.parametrize(
    ("losses", "epochs", "patience", "expected"),
    [
        ([3], 100, 6, False),
        ([3], 1, 6, True),
        ([3, 2], 1, 6, False),
        ([3, 2, 4, 4], 100, 2, True),
        ([3, 2, 4, 4], 50, 2, True),
        ([3, 2, 4, 4], 100, 3, False),
        ([3, 4, 2, 4], 100, 1, False),
    ],
)
def test_history_is_complete_run_only_when_recipe_stops_at_last_epoch(losses, epochs, patience, expected):
    assert History(validation_loss=losses).is_complete_run(Recipe(epochs=epochs, patience=patience)) is expected
