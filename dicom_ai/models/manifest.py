"""The manifest of a model bundle, and the model identity that follows from it. This module does not import torch."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, JsonValue, field_serializer, model_validator
from pydantic_core import core_schema

from dicom_ai import RESEARCH_ONLY
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.models.alignment import Alignment
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.method import Method
from dicom_ai.models.migration import migrate_manifest
from dicom_ai.outputs import BENIGN, MALIGNANT, OutputSpec, validate_output_specs
from dicom_ai.settings.reading import DeviceSettings, ReadingSettings
from dicom_ai.tables.cells import normalize_id

DEFAULT_MARKING_LEVEL = 0.1

type PatientUse = Literal["trained", "tuned", "calibrated"]


class Origin(StrEnum):
    """The source of a model's initial weights. A retrained model keeps its parent's origin."""

    NYU = "nyu"  # NYU's published files, verified by their blob ids
    UNVERIFIED = "unverified"
    SITE = "site"  # a site's own model
    PHANTOM = "phantom"

    @property
    def caveat(self) -> str | None:
        """The warning that every result from weights of this origin must include."""
        return {
            Origin.UNVERIFIED: "unverified weights",
            Origin.SITE: "the site's own model, not verified by dicom-ai",
            Origin.PHANTOM: "demonstration model, trained on phantoms",
        }.get(self)

    @property
    def notice(self) -> str:
        """The research-use notice in a score table and at the end of a command's output."""
        return f"{RESEARCH_ONLY} Model: {self.caveat}." if self.caveat else RESEARCH_ONLY


@dataclass(frozen=True)
class ModelRef:
    """Identifies a model in an analysis, a score table or a manifest.

    Scores are comparable if they have the same `model_hash` and the same preprocessing version. That version belongs to
    the score, not to the model, so that a stored threshold still applies after an upgrade.

    Only the first three fields are compared, and each is empty if its source does not state it. The other fields
    describe the model in results. They have their defaults unless the reference was created by `from_manifest`.
    """

    name: str = ""
    model_hash: str = ""  # covers the weights, the design, the input size and the device settings
    weights_hash: str = ""  # covers the bundle only
    origin: Origin = field(default=Origin.UNVERIFIED, compare=False)
    marking_level: float = field(default=DEFAULT_MARKING_LEVEL, compare=False)
    outputs: tuple[OutputSpec, ...] = field(default=(MALIGNANT, BENIGN), compare=False)

    @classmethod
    def from_manifest(cls, manifest: Manifest, site: ReadingSettings) -> ModelRef:
        """Return the reference to the model of `manifest` when it runs with the device settings of `site`."""
        model_hash = compute_model_hash(manifest.weights_hash, manifest.input, merge_reading_settings(manifest, site))
        return cls(
            manifest.name,
            model_hash,
            manifest.weights_hash,
            manifest.origin,
            manifest.marking_level,
            manifest.output_specs,
        )

    def has_weights_of(self, manifest: Manifest) -> bool:
        """Return whether this model has the weights of `manifest`. A table may abbreviate the hash."""
        return bool(self.weights_hash) and manifest.weights_hash.startswith(self.weights_hash.lower())


def _build_ref_schema(*keys: str) -> GetPydanticSchema:
    """Return an annotation that stores a `ModelRef` as a JSON object with exactly the fields in `keys`."""

    def serialize(model: ModelRef) -> dict[str, str]:
        return {key: getattr(model, key) for key in keys}

    def validate(value: object) -> ModelRef:
        fields: Any = serialize(value) if isinstance(value, ModelRef) else value
        if not isinstance(fields, dict) or {key: type(fields[key]) for key in fields} != dict.fromkeys(keys, str):
            raise ValueError(f"expected an object with the strings {' and '.join(keys)}")
        return ModelRef(**fields)

    serialization = core_schema.plain_serializer_function_ser_schema(serialize)
    return GetPydanticSchema(
        lambda _source, _handler: core_schema.no_info_plain_validator_function(validate, serialization=serialization)
    )


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class OperatingPoint(_FrozenModel):
    """A site's threshold on the exam's malignant score, written by `dicom-ai models calibrate`."""

    threshold: float  # a score greater than or equal to this is "above"
    sensitivity: float
    specificity: float
    exams: int
    cancers: int
    percentiles: tuple[float, ...]  # the site's exam scores at percentiles 0, 1, ... 100
    covers_one_image: bool = False  # whether the calibration included incomplete exams, which another network scores
    covers_complete: bool = True  # False if it included only incomplete exams
    # The model that produced the calibration scores; None if their table did not state its device settings.
    scored_by: Annotated[ModelRef, _build_ref_schema("model_hash", "weights_hash")] | None = None
    alignments: tuple[Alignment, ...] = ()  # they map onto `percentiles`, so a new calibration discards them

    def get_alignment(self, unit: str, software_version: str) -> Alignment | None:
        """Return the alignment that `dicom-ai models align` stored for `unit` and `software_version`, if any."""
        for alignment in self.alignments:
            if (alignment.unit, alignment.software_version) == (unit, software_version):
                return alignment
        return None

    def covers(self, method: Method) -> bool:
        """Return whether the calibration included scores computed by `method`."""
        return self.covers_one_image if method is Method.ONE_IMAGE else self.covers_complete


class SeenPatients(_FrozenModel):
    """Salted hashes of the ids of patients whose data influenced a model, so that an audit can exclude them.

    Short ids can be recovered by brute force if the salt is known, so a bundle stores the salt in a private file.
    """

    use: PatientUse
    salt: str | None = None  # None if the salt file is missing or not readable by this user
    salt_id: str = Field(default="", pattern="^[0-9a-f]{16}$", validate_default=True)
    hashes: tuple[str, ...]

    @property
    def salt_file(self) -> str:
        """The name of the salt file in the bundle directory."""
        return f"{self.use}-{self.salt_id}.salt"

    @model_validator(mode="before")
    @classmethod
    def _add_salt_id(cls, fields: Any) -> Any:
        has_salt = isinstance(fields, dict) and isinstance(fields.get("salt"), str)
        return fields | {"salt_id": compute_salt_id(fields["salt"])} if has_salt else fields


class Manifest(_FrozenModel):
    """The contents of a bundle's manifest.json."""

    format_version: Literal[2, 3] = 2
    name: str
    family: str
    weights_hash: str = ""  # SHA-256 of the weights, the design and `outputs`; set when the bundle is written
    origin: Origin
    licence: str
    design: dict[str, JsonValue]  # the family's configuration, which only the family reads
    input: InputNeeds
    devices: tuple[DeviceSettings, ...] = ()  # the device settings with which its training images were read
    benign: bool = True  # whether the benign score was trained; ignored if `outputs` is declared
    marking_level: float = Field(default=DEFAULT_MARKING_LEVEL, ge=0, le=1)  # applies if no threshold does
    parent: Annotated[ModelRef, _build_ref_schema("name", "weights_hash")] | None = None  # retrained from this model
    training: dict[str, JsonValue] | None = None  # the training record: data summary, settings and validation
    seen: tuple[SeenPatients, ...] = ()
    operating_point: OperatingPoint | None = None
    outputs: tuple[OutputSpec, ...] = Field(default=(), exclude_if=lambda outputs: not outputs)  # see `output_specs`

    @property
    def output_specs(self) -> tuple[OutputSpec, ...]:
        """All of the model's outputs. A manifest that declares none has the malignant and benign breast scores."""
        return self.outputs or ((MALIGNANT, BENIGN) if self.benign else (MALIGNANT,))

    def get_site_fields(self) -> dict[str, Any]:
        """Return the fields that calibration sets, which are preserved when the same model is reinstalled."""
        return {"operating_point": self.operating_point, "seen": self.seen}

    def get_operating_point(
        self, model: ModelRef, method: Method | None = None, site: ReadingSettings | None = None
    ) -> OperatingPoint | None:
        """Return the operating point if its threshold applies to a score from this bundle, and otherwise None.

        Args:
            model: The model that produced the score. It must have used the calibration's device settings.
            method: How the score was computed. If None, the caller checks each score with `OperatingPoint.covers`.
            site: The site's device settings, if they are known.
        """
        point = self.operating_point
        if point is None or (method and not point.covers(method)):
            return None
        if point.scored_by is None or point.scored_by.model_hash == model.model_hash:
            return point
        # Adding the one-image network changes both hashes, but no score of a complete exam. The threshold therefore
        # still applies if the same device settings reproduce each model hash from its own weights hash.
        reading = merge_reading_settings(self, site or ReadingSettings())
        has_same_settings = all(
            compute_model_hash(ref.weights_hash, self.input, reading) == ref.model_hash
            for ref in (model, point.scored_by)
        )
        return point if has_same_settings else None

    @field_serializer("format_version")
    def _serialize_format_version(self, _: int) -> int:
        """Return the lowest version that can hold this manifest, so that as many releases as possible can read it."""
        return 3 if self.outputs else 2

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {"format_version": 3 if fields.get("outputs") else 2} | migrate_manifest(fields)

    @model_validator(mode="after")
    def _validate_outputs(self) -> Self:
        validate_output_specs(self.outputs)
        return self


def merge_reading_settings(manifest: Manifest, site: ReadingSettings) -> ReadingSettings:
    """Return the device settings of `manifest`, then those of `site`, so that images are read as in training."""
    return ReadingSettings(devices=tuple(dict.fromkeys([*manifest.devices, *site.devices])))


def get_site_calibration(manifest: Manifest, site: ReadingSettings) -> OperatingPoint | None:
    """Return the operating point of `manifest` if it applies under the device settings of `site`."""
    return manifest.get_operating_point(ModelRef.from_manifest(manifest, site), site=site)


def compute_model_hash(weights_hash: str, input_spec: InputNeeds, reading: ReadingSettings) -> str:
    """Return the hash of `weights_hash`, `input_spec` and the device settings in `reading`.

    With NYU's input and no device settings, it equals `weights_hash`. Stored score tables depend on this.
    """
    if input_spec.get_preprocessing_fields() == NYU_INPUT_NEEDS.get_preprocessing_fields() and not reading.devices:
        return weights_hash
    devices = [device.model_dump(mode="json", exclude_defaults=True) for device in reading.devices]
    input_fields = input_spec.get_preprocessing_fields()
    if any(device.enlarge for device in reading.devices):  # the target of the enlargement
        input_fields["trained_pitch_mm"] = input_spec.trained_pitch_mm
    serialized = json.dumps([weights_hash, input_fields, devices], sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()


def hash_patients(use: PatientUse, patient_ids: Iterable[str]) -> SeenPatients:
    """Return a record, with a new salt, that `patient_ids` were used for `use`."""
    salt = secrets.token_hex(16)
    hashes = {_hash_patient_id(salt, patient_id) for patient_id in patient_ids}
    return SeenPatients(use=use, salt=salt, hashes=tuple(sorted(hashes)))


def find_seen_patients(seen: SeenPatients, patient_ids: Iterable[str]) -> set[str]:
    """Return those of `patient_ids` that are in `seen`. Raise DicomAiError if its salt is not available."""
    if seen.salt is None:
        raise DicomAiError(
            f"Cannot determine on which patients the model was {seen.use}, because {seen.salt_file} in its directory "
            "is missing, damaged or not readable. Ask the model's owner for a copy of that file, or for read access."
        )
    hashes = set(seen.hashes)
    return {patient_id for patient_id in set(patient_ids) if _hash_patient_id(seen.salt, patient_id) in hashes}


def compute_salt_id(salt: str) -> str:
    """Return an identifier for `salt` that does not reveal it."""
    return hashlib.sha256(salt.encode()).hexdigest()[:16]


def _hash_patient_id(salt: str, patient_id: str) -> str:
    return hashlib.sha256(f"{salt}:{normalize_id(patient_id)}".encode()).hexdigest()[:16]
