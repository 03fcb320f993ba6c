"""Worker processes that fail to load a model or crash."""

from scp.node import Node
from tests.peers import wait_until
from tests.scp.harness import (
    Archive,
    copy_bundle,
    create_node_settings,
    find_study_record,
    load_stub_model,
    load_with_faults,
    request_page,
    store_datasets,
)
from tests.scp.workflow.local_node import create_exam


def test_failing_model_does_not_block_other_models(tiny_model, tmp_path):
    others = [{"model": str(copy_bundle(tiny_model, tmp_path, name))} for name in ("unloadable", "crashing")]
    others[1]["silent"] = False
    with Archive() as archive:
        overrides = {"other_models": others, "destinations": [archive.to_destination(kinds=["report"])]}
        with Node(
            create_node_settings(tiny_model, tmp_path, limits={"attempts": 1}, **overrides), load_with_faults
        ) as node:
            store_datasets(node.port, images := create_exam())
            wait_until(lambda: len(archive.received) == 2, 300)
            outcomes = {
                analysis.model: analysis.outcome for analysis in find_study_record(node.records, images).analyses
            }
            assert outcomes == {"tiny": "scored", "crashing": "not analysed"}
            wait_until(
                lambda: (
                    "Cannot load the model unloadable: its weights are damaged."
                    in request_page(node.status_port, "/healthz")[1]
                )
            )


def test_restarted_worker_rejects_changed_bundle(tiny_model, tmp_path):
    bundle = copy_bundle(tiny_model, tmp_path, "tiny")
    with Node(create_node_settings(bundle, tmp_path), load_stub_model) as node:
        wait_until(lambda: node.get_health().workers_ready)
        manifest = bundle / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"none"', '"another"'))
        store_datasets(node.port, create_exam(StudyDescription="crash"))
        wait_until(lambda: "has changed since the node started" in request_page(node.status_port, "/healthz")[1], 300)
        assert not node.records.list_studies()[0].analyses
