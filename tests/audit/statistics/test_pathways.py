import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from benchmarks.coverage import simulate_cohort
from dicom_ai.audit.run import run_audit
from dicom_ai.errors import DicomAiError

READER_OPTIONS = {"first_reader": "first", "second_reader": "second"}
# The tests use a threshold of 0.5.
EXAMPLE_CSV = """patient,cancer,first,second,third,score
a,1,yes,yes,,0.9
b,1,yes,yes,,0.1
c,1,no,yes,yes,0.2
d,1,no,no,,0.8
e,1,yes,no,no,0.7
f,1,no,yes,yes,0.6
g,0,no,no,,0.15
h,0,no,no,,0.65
i,0,yes,no,no,0.3
j,0,no,yes,yes,0.25
k,0,yes,no,,0.35
l,0,no,no,,0.05
m,0,no,,,0.95
"""


def read_example_table():
    return pd.read_csv(io.StringIO(EXAMPLE_CSV))


def get_pathway_counts(audit):
    rows = audit.tables["pathways"].query("rule in ('', 'the given threshold')")
    return rows[["cancers_found", "recalls", "reads", "assumed"]].to_numpy().tolist()


def test_pathway_counts_match_manual_calculation():
    audit = run_audit(
        read_example_table(), arbitration="third", threshold=0.5, prevalence=0.01, resamples=200, **READER_OPTIONS
    )
    assert get_pathway_counts(audit) == [
        [4, 6, 29, 1],  # double reading recalls a b c f, j, and k unarbitrated; c e f i j are arbitrated
        [4, 5, 17, 4],  # second reader: a b e f, k; b d h go to arbitration anew, and f i as before
        [5, 7, 17, 4],  # the same with d and h recalled
        [3, 5, 19, 0],  # triage: a d e f h are double read, e f arbitrated; recalls a b f, i k
        [6, 9, 32, 4],  # extra read: d e h are read again
    ]
    triage = audit.tables["pathways"].query("pathway.str.startswith('triage')").iloc[0]
    assert (triage["exams"], triage["cancers"]) == (12, 6)
    assert triage["cancers_gained_per_1000"] == pytest.approx(10 * -1 / 6, abs=1e-5)
    assert triage["recalls_added_per_1000"] == pytest.approx(10 * -1 / 6 + 990 * 0 / 6, abs=1e-5)
    assert triage["reads_saved_per_1000"] == pytest.approx(10 * 3 / 6 + 990 * 7 / 6, abs=1e-5)
    assert triage["cancers_gained_per_1000_ci_low"] < -10 / 6 < 0 < triage["cancers_gained_per_1000_ci_high"]
    assert "What is assumed" in audit.render_files()["report.html"].decode()


def test_either_reader_recalls_when_there_is_no_arbitration():
    audit = run_audit(read_example_table(), threshold=0.5, resamples=100, **READER_OPTIONS)
    assert get_pathway_counts(audit)[:2] == [[5, 8, 24, 0], [5, 8, 12, 0]]


def test_agreed_recall_is_kept_when_arbitration_column_defaults_to_no():
    table = read_example_table().fillna({"third": "no"})
    assert get_pathway_counts(run_audit(table, arbitration="third", resamples=100, **READER_OPTIONS)) == [[4, 5, 30, 0]]


def test_arbitration_overrides_agreed_recall_when_recorded():
    table = read_example_table()
    table.loc[1, "third"] = "no"
    assert get_pathway_counts(run_audit(table, arbitration="third", resamples=100, **READER_OPTIONS)) == [[3, 5, 30, 1]]


def test_pathways_raise_when_reader_calls_are_missing():
    with pytest.raises(DicomAiError, match="need `first_reader` and `second_reader`"):
        run_audit(read_example_table(), first_reader="first")
    with pytest.raises(DicomAiError, match="Set `reader_threshold`"):
        run_audit(read_example_table().assign(first=range(13)), **READER_OPTIONS)
    with pytest.raises(DicomAiError, match="first holds only recalls"):
        run_audit(read_example_table().replace({"first": {"no": ""}}), **READER_OPTIONS)
    with pytest.raises(DicomAiError, match="third has no call"):
        run_audit(read_example_table().assign(third=""), arbitration="third", **READER_OPTIONS)


def test_pathways_match_majority_vote_on_nyu_reader_pairs(shared):
    table = pd.read_csv(shared / "audit" / "nyu_reader_study.csv")
    exams = table.drop(columns="side").groupby("case_ID").max()
    options = {"patient": "case_ID", "score": "AI_DMVCNN_POM", "reader_threshold": 0.02, "threshold": 0.1}
    for names in combinations(["Reader01_POM", "Reader02_POM", "Reader03_POM"], 2):
        readers = {"first_reader": names[0], "second_reader": names[1], "arbitration": "Reader14_POM"}
        double, _, _, triage, extra = get_pathway_counts(run_audit(table, resamples=100, **options, **readers))
        first, second, third = (exams[name] >= 0.02 for name in readers.values())
        majority, flagged = first.astype(int) + second + third >= 2, exams["AI_DMVCNN_POM"] >= 0.1
        for actual, recalled in (
            (double, majority),
            (triage, majority.where(flagged, first)),
            (extra, majority | flagged),
        ):
            assert actual[:2] == [(recalled & exams["label"]).sum(), recalled.sum()]
        assert double[2] == 2 * 720 + (first != second).sum()


def test_reader_difference_is_zero_when_calls_are_thresholded_model_scores():
    table = simulate_cohort(np.random.default_rng(0), 100, 600).assign(recall=lambda table: table["a"] > 1.3)
    audit = run_audit(table, score="a", reader="recall", resamples=500)
    assert audit.tables["readers"].empty
    (calls,) = audit.tables["reader_calls"].itertuples()
    assert (calls.n, calls.positives, calls.difference, calls.difference_p) == (900, 100, 0, 1)


def test_exam_level_calls_get_no_breast_level_rows():
    exams = simulate_cohort(np.random.default_rng(0), 30, 90).reset_index(names="exam")
    breasts = pd.concat([exams.assign(side="L"), exams.assign(side="R", cancer=False, a=0.0, b=0.0)])
    breasts["by_side"] = breasts["b"] > 1
    calls = run_audit(breasts, score="a", reader=["first", "by_side"], resamples=100).tables["reader_calls"]
    assert calls[["reader", "level"]].to_numpy().tolist() == [
        ["first", "exam"],
        ["by_side", "exam"],
        ["by_side", "breast"],
    ]


@pytest.mark.parametrize(("name", "filled"), [("r3", False), ("r_consensus", True)])
def test_arbitration_column_is_excluded_from_readers(name, filled):
    table = simulate_cohort(np.random.default_rng(0), 30, 300).rename(
        columns={"first": "r1", "second": "r2", "third": name}
    )
    audit = run_audit(table.fillna(0) if filled else table, score="a", reader="r*", resamples=100)
    assert list(audit.tables["reader_calls"]["reader"]) == ["r1", "r2"]
    assert f"{name} is taken as arbitration" in audit.summary


def test_readers_are_kept_when_they_split_the_second_read():
    table = simulate_cohort(np.random.default_rng(0), 30, 300)
    odd = table.index % 2 == 1
    table = table.assign(r1=table["first"] * 1, r2=(table["second"] * 1).where(odd), r3=(table["second"] * 1).mask(odd))
    assert len(run_audit(table, score="a", reader="r*", resamples=100).tables["reader_calls"]) == 3
