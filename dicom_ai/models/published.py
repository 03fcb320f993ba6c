"""The protocol of a family whose authors published weights, with sample scores that can verify an installation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from dicom_ai.errors import DicomAiError
from dicom_ai.models.download import Repository
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.protocol import Family, Model
from dicom_ai.models.registry import PUBLISHED_MODELS, find_family


@dataclass(frozen=True)
class PublishedFiles:
    """One model's files, by their paths in its repository."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class SampleScores:
    """One sample's scores, from the published code and from this installation."""

    sample_name: str
    published: tuple[float, ...]
    computed: tuple[float, ...]


@runtime_checkable
class PublishedModel(Model, Protocol):
    """A loaded model of a `PublishedFamily`."""

    def score_samples(self, directory: Path | None) -> Iterator[SampleScores]:
        """Yield the scores of the sample images, which are read from `directory`, or downloaded if it is None."""


@runtime_checkable
class PublishedFamily(Family, Protocol):
    """A family that `models fetch` and `models verify` support."""

    @property
    def repository(self) -> Repository:
        """The source of the weights and the sample images."""

    @property
    def files(self) -> Mapping[str, PublishedFiles]:
        """The files of each model, by the model's name."""

    def has_published_geometry(self, manifest: Manifest) -> bool:
        """Return whether `manifest` has the crop and window sizes of the published models, whatever its weights."""


def find_published_family(name: str) -> PublishedFamily:
    """Return the family of the published model `name`."""
    if name not in PUBLISHED_MODELS:
        raise DicomAiError(f"No model named '{name}' is published. There are {', '.join(PUBLISHED_MODELS)}.")
    family = find_family(PUBLISHED_MODELS[name])
    assert isinstance(family, PublishedFamily)
    return family
