"""Detection of test patients who were used to train, tune or calibrate the audited models."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dicom_ai.arrays import BoolArray
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.reader import ScoreTable
from dicom_ai.labels.parsing import TextArray
from dicom_ai.models.bundle import PHANTOM_NAME, Bundle, find_bundle
from dicom_ai.models.manifest import ModelRef, Origin, find_seen_patients
from dicom_ai.models.registry import PUBLISHED_MODELS


def select_models(
    tables: Sequence[ScoreTable], model_names: Sequence[str]
) -> tuple[list[ScoreTable], dict[ModelRef, Bundle]]:
    """Return `tables` restricted to `model_names` (all models if empty), and the selected models' bundles.

    Raises DicomAiError if a bundle is missing, because its model may have been trained on these patients. Published
    models are exempt, since no retrained model can take their names.
    """
    models = list(dict.fromkeys(model for table in tables for model in table.models if model.model_hash))
    bundles: dict[ModelRef, Bundle] = {}
    selected_models = [] if model_names else models
    for name in model_names:
        matches = [model for model in models if model.name == name]
        if not matches:
            bundle = find_bundle(name)
            matches = [model for model in models if model.has_weights_of(bundle.manifest)]
            bundles |= dict.fromkeys(matches, bundle)
        if not matches:
            raise DicomAiError(f"None of these scores is from the model {name}, according to their model_hash column.")
        selected_models += matches
    for model in selected_models:
        with suppress(DicomAiError):
            installed = find_bundle(model.name)
            if model.has_weights_of(installed.manifest):
                bundles[model] = _merge_seen_patients(installed, bundles.get(model, installed))
        if model not in bundles and model.name not in (*PUBLISHED_MODELS, PHANTOM_NAME):
            raise DicomAiError(
                f"These scores are from the model {model.name} ({model.weights_hash[:12]}), which is not installed "
                "here, so its training patients cannot be checked against these. "
                "Give its directory with `model`; it needs only its manifest.json and any .salt files."
            )
    selected_rows = [
        [row for row, model in enumerate(table.models) if not model.model_hash or model in selected_models]
        for table in tables
    ]
    return list(map(ScoreTable.select_rows, tables, selected_rows, strict=True)), bundles


def find_leaked_studies(
    bundles: Mapping[ModelRef, Bundle],
    ids: Sequence[TextArray],
    candidates: BoolArray,
    forbidden_uses: Collection[str],
    exclude_seen: bool,
) -> dict[str, BoolArray]:
    """Return masks of the `candidates` whose patients a model in `bundles` may have seen, keyed by reason.

    Args:
        ids: Each study's patient id, followed by any alternative id columns.
        forbidden_uses: The uses of a patient that count as leakage, such as "trained".
        exclude_seen: If false, a seen patient raises DicomAiError.
    """
    patients = ids[0]
    leaked: dict[str, BoolArray] = {}
    for model, bundle in bundles.items():
        for seen in (seen for seen in bundle.manifest.seen if seen.use in forbidden_uses):
            leaked["No patient id, so the model may have seen this patient"] = patients == ""
            seen_ids = find_seen_patients(seen, np.concatenate(ids)) - {""}
            is_seen = candidates & np.any([[patient_id in seen_ids for patient_id in column] for column in ids], axis=0)
            if is_seen.any() and not exclude_seen:
                patient_count = len(set(patients[candidates]) - {""})
                subject = (
                    "this patient"
                    if patient_count == 1
                    else f"{len(set(patients[is_seen])):,} of these {patient_count:,} patients"
                )
                raise DicomAiError(
                    f"The model {model.name} was {seen.use} on {subject}, which would inflate its accuracy. "
                    "Use other patients, or leave these out with `exclude_seen`. If it is another hospital's model, "
                    "whose ids only look like yours, audit a copy made by 'dicom-ai models export'."
                )
            reason = f"The model {model.name} was {seen.use} on this patient"
            leaked[reason] = leaked.get(reason, is_seen) | is_seen
    return leaked


def has_training_patient_record(bundle: Bundle) -> bool:
    """Return whether `bundle` can be checked for leakage. Externally trained and exported bundles list no patients."""
    manifest = bundle.manifest
    if manifest.training is None:
        return manifest.origin is not Origin.SITE
    return any(seen.use == "trained" for seen in manifest.seen)


def _merge_seen_patients(installed: Bundle, requested: Bundle) -> Bundle:
    """Return `requested` with the seen patients of `installed` added, because an exported copy omits them."""
    # If both bundles have a record, the one whose salt is readable overwrites the other.
    records_with_salt_last = sorted(
        (*requested.manifest.seen, *installed.manifest.seen), key=lambda record: record.salt is not None
    )
    seen = tuple({record.salt_file: record for record in records_with_salt_last}.values())
    return replace(requested, manifest=requested.manifest.model_copy(update={"seen": seen}))
