"""The setup of Lightning Fabric for one process or for the processes that torchrun or srun has started."""

import os
from typing import Literal, override

import torch
from lightning.fabric import Fabric
from lightning.fabric.accelerators.cuda import CUDAAccelerator
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from dicom_ai.errors import DicomAiError
from dicom_ai.training.job import ProcessTopology

_FABRIC_PRECISIONS: dict[torch.dtype, Literal["32-true", "bf16-mixed", "16-mixed"]] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


def start_fabric(topology: ProcessTopology, device: torch.device, dtype: torch.dtype) -> Fabric:
    """Return a launched Fabric that computes in `dtype` on `device` and has joined the processes of `topology`."""
    if topology.world_size % topology.node_count:
        raise DicomAiError(
            f"{topology.world_size} processes were started on {topology.node_count} nodes. "
            "Start the same number of processes on each node."
        )
    is_single_process = topology.world_size == 1
    processes_per_node = topology.world_size // topology.node_count
    # Given a count, Fabric selects the first GPUs. A single process may have been assigned another GPU.
    devices = [device.index] if is_single_process and device.index else processes_per_node
    fabric = Fabric(
        accelerator=_CudaAccelerator() if device.type == "cuda" else device.type,
        devices=devices,
        num_nodes=topology.node_count,
        strategy="auto" if is_single_process else "ddp",
        plugins=[LightningEnvironment() if is_single_process else _ExternalClusterEnvironment(topology)],
        precision=_FABRIC_PRECISIONS[dtype],
    )
    fabric.launch()
    return fabric


class _CudaAccelerator(CUDAAccelerator):
    """Fabric's CUDA accelerator without its hint to enable TF32.

    The hint calls the legacy `torch.get_float32_matmul_precision`, which raises if a host program has enabled TF32
    through `fp32_precision`.
    """

    @override
    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)


class _ExternalClusterEnvironment(ClusterEnvironment):
    """Describes a `ProcessTopology` to Fabric.

    Fabric's detection ignores srun in a job named `bash` or `interactive`, as the jobs of salloc are. Each task would
    then start an independent training run.
    """

    def __init__(self, topology: ProcessTopology) -> None:
        self._topology = topology

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @property
    @override
    def main_address(self) -> str:
        node_list = os.environ.get("SLURM_STEP_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(node_list)

    @property
    @override
    def main_port(self) -> int:
        """MASTER_PORT, or a port derived from the job id, which is equal in all tasks and differs between most jobs."""
        return int(os.environ.get("MASTER_PORT") or 15000 + int(os.environ["SLURM_JOB_ID"]) % 10000)

    @staticmethod
    @override
    def detect() -> bool:
        return True

    @override
    def world_size(self) -> int:
        return self._topology.world_size

    @override
    def global_rank(self) -> int:
        return self._topology.rank

    @override
    def local_rank(self) -> int:
        return self._topology.local_rank

    @override
    def node_rank(self) -> int:
        return self._topology.node_rank

    @override
    def set_world_size(self, size: int) -> None:
        """Ignore `size`, because the launcher determines the world size."""

    @override
    def set_global_rank(self, rank: int) -> None:
        """Ignore `rank`, because the launcher determines the rank."""
