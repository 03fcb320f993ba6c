"""A cache, in the cohort directory, of the outputs of frozen networks for each prepared exam."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import distributed

from dicom_ai.cohort.members import Member
from dicom_ai.cohort.store import Cohort
from dicom_ai.io.files import open_atomic_buffered
from dicom_ai.training.job import TrainingJob

# Part of every key. Increase it when the layout or the meaning of a cached value changes. Version 2 covers every image
# of a view, whereas version 1 had a random image in each round, or scores that averaged the images.
CACHE_VERSION = 2


@dataclass(frozen=True)
class FeatureCache:
    """A directory with one file per exam, named like its prepared file so that withdrawing the exam deletes it."""

    directory: Path

    @classmethod
    def from_key(cls, cohort: Cohort, cache_key: bytes) -> FeatureCache:
        """Return the cache of `cohort` for `cache_key`, which must cover every input except the exam (e.g. weights)."""
        digest = hashlib.sha256(f"{CACHE_VERSION} ".encode() + cache_key).hexdigest()
        return cls(cohort.directory / "features" / digest[:16])

    def get_path(self, member: Member, suffix: str) -> Path:
        """Return the path of the cache file with `suffix` for the exam `member`."""
        return self.directory / Path(member.prepared_file).with_suffix(suffix).relative_to("prepared")

    def load_array(self, member: Member, compute_array: Callable[[Member], np.ndarray]) -> np.ndarray:
        """Return the cached array of `member`. On a cache miss, call `compute_array` and store its result."""
        path = self.get_path(member, ".npy")
        if not path.exists():
            array = compute_array(member)
            with open_atomic_buffered(path, unique_temp_name=True) as file:
                np.save(file, array)
        return np.asarray(np.load(path))


def load_features(
    job: TrainingJob, members: Sequence[Member], cache_key: bytes, compute_features: Callable[[Member], np.ndarray]
) -> list[np.ndarray]:
    """Return the result of `compute_features` for each of `members`, cached under `cache_key`.

    If `job` is distributed, each rank computes one shard, and every rank returns the features of all exams.
    """
    cache, world_size = FeatureCache.from_key(job.cohort, cache_key), job.topology.world_size
    task = job.progress.add_task("Features", total=len(members))
    shard_features = []
    for member in members[job.topology.rank :: world_size]:
        shard_features.append(cache.load_array(member, compute_features))
        job.progress.advance(task, world_size)
    job.progress.remove_task(task)
    if world_size == 1:
        return shard_features
    distributed.barrier()  # wait until every rank has cached its shard
    return [cache.load_array(member, compute_features) for member in members]
