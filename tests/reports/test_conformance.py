"""Tests that the conformance statement agrees with the code."""

import re
import tomllib
from operator import attrgetter
from pathlib import Path

import pytest
from pydicom.sr.coding import Code
from pydicom.uid import UID

from reports import codes, sources
from reports.build import build_results
from reports.compress import LOSSLESS_SYNTAXES
from reports.settings import DEFAULT_KINDS, ResultKind, ResultSettings
from scp.delivery.common import OutgoingFile, classify_failure_status, classify_store_status
from scp.errors import RejectedError
from scp.network import associations, internals
from scp.network.store_handler import StoreStatus
from scp.settings import NodeSettings, Pacs
from tests.reports.analyses import analyse_refused_exam
from tests.reports.validators import save_results

DOCS = Path(__file__).parents[2] / "docs"


def read_section(heading, page="conformance.md"):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", (DOCS / page).read_text(), re.M | re.S)[1]


def read_table(heading, index=0, page="conformance.md"):
    lines = re.findall(r"(?:^\|.*\n)+", read_section(heading, page), re.M)[index].splitlines()[2:]
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def add_uid_names(uids):
    return [[UID(uid).name, uid] for uid in uids]


@pytest.mark.parametrize(
    ("heading", "uids"),
    [
        (
            "Network services",
            [
                associations.VERIFICATION,
                associations.STUDY_ROOT_FIND,
                associations.STUDY_ROOT_MOVE,
                associations.STUDY_ROOT_GET,
            ],
        ),
        ("Classes that can hold a view", associations.VIEW_CLASSES),
        ("Transfer syntaxes for views", associations.VIEW_SYNTAXES),
        ("Transfer syntaxes proposed", LOSSLESS_SYNTAXES + associations.UNCOMPRESSED_SYNTAXES),
        ("Classes proposed for C-GET", associations.GET_CLASSES),
    ],
)
def test_documented_classes_and_syntaxes_match_code(heading, uids):
    assert [row[:2] for row in read_table(heading)] == add_uid_names(uids)


def test_results_are_proposed_in_documented_syntaxes(results, tmp_path):
    for result, path in zip(results, save_results(results, tmp_path), strict=True):
        is_image = "PixelData" in result.dataset
        documented = [uid for _, uid, scope in read_table("Transfer syntaxes proposed") if is_image or scope == "all"]
        assert list(dict.fromkeys(OutgoingFile.from_path(path, compress=True).syntaxes)) == documented


def test_documented_parameters_match_defaults():
    defaults = NodeSettings(pacs=Pacs(ae_title="PACS", host="127.0.0.1", port=104))
    fixed_values = iter(
        [
            internals.MAX_PDU_BYTES,
            associations.CONNECT_TIMEOUT_S,
            internals.NEGOTIATION_TIMEOUT_S,
            internals.IDLE_TIMEOUT_S,
            internals.MIN_BYTES_PER_S,
        ]
    )
    for name, value, key in read_table("Parameters"):
        assert value == str(next(fixed_values) if key == "fixed" else attrgetter(key)(defaults)), name
    assert list(fixed_values) == []


def test_documented_store_statuses_match_code():
    documented = {
        int(status, 16): meaning.upper().replace(" ", "_") for status, meaning, _ in read_table("Statuses given")
    }
    assert documented == {status.value: status.name for status in StoreStatus}


@pytest.mark.parametrize(("column", "to_error"), [(1, classify_store_status), (2, classify_failure_status)])
def test_received_statuses_are_handled_as_documented(column, to_error):
    rules = [
        (re.compile(row[0].replace("any other", "xxxx").replace(", ", "|").replace("x", ".")), row[column])
        for row in read_table("Statuses understood")
    ]
    sop_class = associations.RESULT_CLASSES[ResultKind.REPORT]
    for status in range(0x10000):
        error = to_error(status, sop_class)
        refusal = "failed" if isinstance(error, RejectedError) else "tried again"
        documented = next(outcome for pattern, outcome in rules if pattern.fullmatch(f"{status:04X}"))
        assert documented == (refusal if error else "stored"), hex(status)


def test_documented_objects_match_results(results):
    actual_rows = {}
    for result in results:
        dataset = result.dataset
        assert dataset.SOPClassUID == associations.RESULT_CLASSES[result.kind]
        series = [dataset.Modality, str(dataset.SeriesNumber % 10), dataset.SeriesDescription.partition(":")[0]]
        actual_rows[result.kind] = [result.kind, *add_uid_names([dataset.SOPClassUID])[0], *series]
        for modality, keyword, value in read_table("Objects created", 1):
            if modality in ("all", dataset.Modality):
                assert str(dataset[keyword].value) == value
    assert read_table("Objects created") == [actual_rows[kind] for kind in ResultKind]


def test_documented_identity_attributes_match_code():
    assert tuple(re.findall(r"`(\w+)`", read_section("Identity always present"))) == sources.REQUIRED_KEYWORDS
    assert tuple(re.findall(r"`(\w+)`", read_section("Identity copied if present"))) == sources.OPTIONAL_KEYWORDS


def test_private_codes_are_documented_and_declared(results):
    documented = dict(read_table("Private codes"))
    private_codes = [
        code for code in vars(codes).values() if isinstance(code, Code) and code.scheme_designator == codes.SCHEME
    ]
    assert documented == {code.value: code.meaning for code in private_codes}
    for result in (*results, *build_results(analyse_refused_exam(), replaces=[result.reference for result in results])):
        assert result.dataset.CodingSchemeIdentificationSequence[0].CodingSchemeDesignator == codes.SCHEME
        elements = list(result.dataset.iterall())
        assert not any(element.is_private for element in elements)
        for code in (item for element in elements if element.VR == "SQ" for item in element if "CodeValue" in item):
            if code.CodingSchemeDesignator not in ("DCM", "SCT", "UCUM", "UMLS", "RFC5646"):
                assert (code.CodingSchemeDesignator, code.CodeMeaning) == (codes.SCHEME, documented[code.CodeValue])


def test_results_page_lists_kinds_and_default_settings():
    kinds = {kind: default == "yes" for kind, _, default, _ in read_table("Results", page="results.md")}
    assert kinds == {kind: kind in DEFAULT_KINDS for kind in ResultKind}
    example = re.search(r"```toml(.*?)```", read_section("Settings", "results.md"), re.S)[1]
    assert tomllib.loads(example)["results"] == ResultSettings().model_dump(exclude_none=True)
    assert [key for key, _ in read_table("Settings", page="results.md")] == list(ResultSettings.model_fields)
