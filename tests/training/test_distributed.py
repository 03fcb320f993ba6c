"""Two processes on loopback, started as torchrun and as Slurm's srun start them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dicom_ai.models.bundle import find_bundle, list_installed_bundles
from dicom_ai.training.job import ProcessTopology
from dicom_ai.training.recipe import Recipe
from dicom_ai.training.record import Record
from dicom_ai.training.train import train
from tests.cohort.sites import QUIET_PROGRESS
from tests.peers import find_free_port

BIN_DIRECTORY = Path(sys.executable).parent
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def build_train_command(cohort, model, *options):
    return [
        BIN_DIRECTORY / "dicom-ai",
        "train",
        cohort.directory,
        "--from",
        model,
        "--name",
        "distributed",
        "--device",
        "cpu",
        *options,
    ]


def test_torchrun_installs_one_bundle_with_losses_of_single_process(cohort, tiny_model):
    assert_torchrun_matches_single_process(cohort, tiny_model)


@pytest.mark.parametrize("tiled_parent", ["nyu"], indirect=True)
def test_torchrun_matches_single_process_when_ranks_have_different_image_counts(tiled_cohort, tiled_parent):
    assert_torchrun_matches_single_process(tiled_cohort, tiled_parent.directory)


def assert_torchrun_matches_single_process(cohort, model):
    torchrun = [
        BIN_DIRECTORY / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    # With 3 exams per step, the two ranks get shards of unequal size.
    options = ["--epochs=2", "--effective-batch=3", "--batch-size=1", "--learning-rate=0.001"]
    result = subprocess.run(
        [*torchrun, "--no-python", *build_train_command(cohort, model, *options)],
        env=os.environ | LOOPBACK_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Installed distributed") == result.stderr.count("Epoch 2:") == 1
    assert [bundle.manifest.name for bundle in list_installed_bundles()] == ["distributed", "phantom"]

    bundle = train(
        cohort,
        find_bundle(model),
        "single-process",
        Recipe(epochs=2, learning_rate=0.001, effective_batch=3, batch_size=1),
        QUIET_PROGRESS,
    )
    distributed, single_process = Record.of(find_bundle("distributed").manifest), Record.of(bundle.manifest)
    assert (distributed.settings["processes"], single_process.settings["processes"]) == (2, 1)
    assert distributed.history.train_loss == pytest.approx(single_process.history.train_loss, rel=1e-4)
    assert distributed.history.validation_loss == pytest.approx(single_process.history.validation_loss, rel=1e-4)


def test_srun_inside_salloc_trains_one_gmic_on_two_nodes(gmic_cohort, gmic):
    job_variables = {"JOB_ID": 1, "JOB_NAME": "interactive", "NNODES": 2, "NTASKS": 2, "LOCALID": 0}
    job_variables |= {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2}
    rendezvous = LOOPBACK_ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    tasks = [
        subprocess.Popen(
            build_train_command(gmic_cohort, gmic.directory, "--epochs=1"),
            env=os.environ
            | rendezvous
            | {
                f"SLURM_{name}": str(value)
                for name, value in (job_variables | {"PROCID": rank, "NODEID": rank}).items()
            },
        )
        for rank in range(2)
    ]
    try:
        assert [task.wait(300) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    settings = Record.of(find_bundle("distributed").manifest).settings
    assert (settings["processes"], settings["batch_norm_statistics"]) == (2, "updated")
    assert len(list(gmic_cohort.directory.glob("runs/distributed/events*"))) == 1


def test_topology_is_single_process_when_batch_script_has_no_srun():
    assert ProcessTopology.from_environment({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) == ProcessTopology()


def test_topology_is_single_process_when_srun_shell_is_interactive():
    step_variables = {"PROCID": "0", "STEP_NUM_TASKS": "4", "STEP_NUM_NODES": "1", "LOCALID": "0", "NODEID": "0"}
    environment = {f"SLURM_{name}": value for name, value in step_variables.items()}
    assert ProcessTopology.from_environment(environment).world_size == 4
    assert ProcessTopology.from_environment(environment, is_interactive=True) == ProcessTopology()
