"""The interfaces through which the rest of dicom-ai uses a model or a model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from pydantic import BaseModel, JsonValue

from dicom_ai.arrays import FloatArray
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.views import Side
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import Box, Prediction, Refusal, Score
from dicom_ai.settings.options import Precision


class DeviceUnavailableError(DicomAiError):
    """A family's runtime cannot use the requested GPU, although torch may. The model can still load on "auto"."""


class Model(Protocol):
    """A loaded model."""

    @property
    def arithmetic(self) -> str:
        """The compute precision that is actually used, such as "fp32"."""

    def predict(self, exam: Exam) -> Prediction | Refusal:
        """Return the result for `exam`, which has at least one image and was read as the manifest's `input` says."""


class StagedModel[Inputs, Outputs](ABC):
    """A model whose prediction has three stages, so that the stages of different exams can overlap.

    No stage may change process-wide state, and several threads may run any stage at once. An exam's result must not
    depend on the other exams in its batch.
    """

    @abstractmethod
    def preprocess(self, exam: Exam) -> Inputs | Refusal:
        """Return the network inputs for `exam`, or a refusal. This stage runs on the CPU, without torch."""

    @abstractmethod
    def infer(self, batch: Sequence[Inputs]) -> list[Outputs]:
        """Return the network outputs for each exam in `batch`, in order. This stage runs on one device."""

    @abstractmethod
    def postprocess(self, inputs: Inputs, outputs: Outputs) -> Prediction | Refusal:
        """Return the result for the exam that has these `inputs` and `outputs`. This stage runs on the CPU."""

    def predict(self, exam: Exam) -> Prediction | Refusal:
        """Run the three stages on `exam` and return the result."""
        inputs = self.preprocess(exam)
        if isinstance(inputs, Refusal):
            return inputs
        (outputs,) = self.infer([inputs])
        return self.postprocess(inputs, outputs)


@dataclass(frozen=True)
class ImportRequest:
    """The arguments of `dicom-ai models import`."""

    folder: Path
    name: str
    image_only: bool = False  # if the directory has models with and without heatmaps, import the one without


@dataclass(frozen=True, eq=False)
class Imported:
    """The contents of a bundle that is not installed yet."""

    manifest: Manifest
    weights: bytes
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Framing:
    """The regions of a working image that a model uses, which `inspect` draws. `window` may extend past the image."""

    crop: Box
    window: Box


@dataclass(frozen=True)
class Abilities:
    """A model's capabilities, which `models list` shows."""

    heatmaps: bool
    any_views: bool  # whether it scores an exam with a missing view


class Family(Protocol):
    """Imports and loads one kind of model. Other packages register theirs in the group `dicom_ai.families`."""

    @property
    def design(self) -> type[BaseModel]:
        """The schema of a manifest's `design`, which is the configuration that the family needs besides weights."""

    @property
    def weights_file(self) -> str:
        """The name of the weights file in a bundle."""

    def recognises(self, folder: Path) -> bool:
        """Return whether `folder` contains files that `import_folder` accepts."""

    def import_folder(self, request: ImportRequest) -> Imported:
        """Return the bundle contents for the files that `request` names. Raise DicomAiError if they are invalid."""

    def load(self, manifest: Manifest, weights: bytes, precision: Precision, device: str) -> Model:
        """Return the model on `device` at `precision`. The caller has verified `weights` against `manifest`."""

    def abilities(self, manifest: Manifest) -> Abilities:
        """Return the capabilities of the model of `manifest`, without loading its weights."""

    def frame(self, manifest: Manifest, exam: Exam) -> tuple[Exam, Sequence[Framing]]:
        """Return the images of `exam` that the model of `manifest` uses, and their framings. Needs no weights."""


@runtime_checkable
class TensorInputFamily(Family, Protocol):
    """A family whose networks receive one tensor for each image, which `inspect` can save."""

    def describe_input(self, manifest: Manifest) -> str:
        """Return one line that states the shape and the preprocessing of the input of the model of `manifest`."""

    def build_input_tensors(self, manifest: Manifest, exam: Exam) -> Sequence[FloatArray]:
        """Return the exact network input for each image of `exam`, which `frame` returned for `manifest`."""


@dataclass(frozen=True, eq=False)
class PreparedImages:
    """An exam after the preprocessing that retraining does not change. A cohort stores these."""

    crops: Sequence[Crop]  # in view order; a view may have several
    grids: Sequence[PatchGrid | None]


@runtime_checkable
class TrainableModel(Model, Protocol):
    """A model for which a cohort can be prepared."""

    def prepare(self, exam: Exam) -> tuple[Exam, PreparedImages] | Refusal:
        """Return the prepared images of `exam`, or a refusal if the model cannot be trained on it."""

    def score_prepared(self, images: PreparedImages) -> tuple[Mapping[Side, Score], Method]:
        """Return the scores that `predict` gives the exam from which `images` were prepared."""


@dataclass(frozen=True)
class Preparation:
    """The properties of a model, other than its input specification, that determine its prepared images."""

    geometry: dict[str, JsonValue]
    patch_classifier: str | None = None  # the hash of the patch classifier's weights


@runtime_checkable
class TrainableFamily(Family, Protocol):
    """A family whose models implement `TrainableModel`."""

    def preparation(self, manifest: Manifest, weights_path: Path) -> Preparation:
        """Return the preparation for `manifest` and `weights_path`. Models with equal ones can share a cohort."""
