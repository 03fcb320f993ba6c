"""Installs new weights as a bundle, with their training record and model card."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pydantic import TypeAdapter

from dicom_ai import RESEARCH_ONLY
from dicom_ai.cohort.members import Split
from dicom_ai.models.bundle import Bundle, install_bundle
from dicom_ai.models.manifest import Manifest, ModelRef, hash_patients
from dicom_ai.outputs import BENIGN, MALIGNANT, OutputSpec
from dicom_ai.training.evaluation import get_inherited_patients, read_train_column
from dicom_ai.training.job import TrainingJob, TrainingResult
from dicom_ai.training.record import History, Record

MODEL_CARD_FILE, CURVES_FILE = "MODEL_CARD.md", "curves.png"


def install_result(
    job: TrainingJob, result: TrainingResult, record: Record, additional_outputs: Sequence[OutputSpec]
) -> Bundle:
    """Install `result` and its `record` under the name of `job`, and return the bundle.

    The bundle inherits the parent's origin, licence and input specification, but not its operating point. It
    declares `additional_outputs` after the standard scores.
    """
    parent = job.parent.manifest
    site_manufacturers = [name.lower() for name in read_train_column(job, "manufacturer") if name]
    manufacturers = tuple(dict.fromkeys([*parent.input.trained_makers, *site_manufacturers]))
    train_patients = hash_patients("trained", (member.patient for member in job.members[Split.TRAIN]))
    validation_patients = hash_patients("tuned", (member.patient for member in job.members[Split.VALIDATION]))
    standard_outputs = (MALIGNANT, BENIGN) if job.trains_benign_score else (MALIGNANT,)
    manifest = Manifest(
        name=job.name,
        origin=parent.origin,
        licence=parent.licence,
        family=parent.family,
        design=result.config,
        devices=job.cohort.reading.devices,
        benign=job.trains_benign_score,
        marking_level=parent.marking_level,
        input=replace(parent.input, trained_makers=manufacturers),
        parent=ModelRef(name=parent.name, weights_hash=parent.weights_hash),
        training=TypeAdapter(Record).dump_python(record, mode="json"),
        seen=(*get_inherited_patients(parent), train_patients, validation_patients),
        # A manifest with only the standard scores needs no declaration, and then remains readable by older releases.
        outputs=(*standard_outputs, *additional_outputs) if additional_outputs else (),
    )
    card_rows = {**result.card_rows, **_create_output_card_rows(parent, additional_outputs)}
    files = {MODEL_CARD_FILE: _render_model_card(manifest, record, card_rows).encode()}
    if record.history:
        files[CURVES_FILE] = _plot_curves(record.history)
    return install_bundle(manifest, result.weights, files)


def find_removed_outputs(parent: Manifest, additional_outputs: Sequence[OutputSpec]) -> list[str]:
    """Return the names of the additional outputs of `parent` that are not among `additional_outputs`."""
    retained_names = {spec.name for spec in additional_outputs}
    return [spec.name for spec in parent.output_specs if not spec.is_standard and spec.name not in retained_names]


def _create_output_card_rows(parent: Manifest, additional_outputs: Sequence[OutputSpec]) -> dict[str, str]:
    names_by_heading = {
        "Additional outputs, not validated": [spec.name for spec in additional_outputs],
        "Removed outputs": find_removed_outputs(parent, additional_outputs),
    }
    return {heading: ", ".join(names) for heading, names in names_by_heading.items() if names}


def _render_model_card(manifest: Manifest, record: Record, card_rows: Mapping[str, str]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, ""), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"interval": format, "code": _format_code_span}
    return environment.get_template("card.md.jinja").render(
        manifest=manifest, record=record, card_rows=card_rows, notice=RESEARCH_ONLY, curves_file=CURVES_FILE
    )


def _format_code_span(value: object) -> str:
    """Return `value`, which comes from a header or a settings file, as a Markdown code span that is safe in a table."""
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "/").split()) + "`"


def _plot_curves(history: History) -> bytes:
    """Return a PNG image of the losses and the learning rate by epoch."""
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    loss_axes, rate_axes = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    epochs = range(1, history.epoch_count + 1)
    loss_axes.plot(epochs, history.train_loss, ".-", label="train")
    loss_axes.plot(epochs, history.validation_loss, ".-", label="validation")
    loss_axes.axvline(history.best_epoch, color="grey", linestyle=":", label="kept")
    loss_axes.set(ylabel="loss per exam")
    loss_axes.legend()
    rate_axes.semilogy(epochs, history.learning_rate, color="grey", drawstyle="steps-mid")
    min_rate, max_rate = min(history.learning_rate), max(history.learning_rate)
    rate_axes.set_yticks([min_rate, max_rate], [f"{min_rate:.1e}", f"{max_rate:.1e}"])
    rate_axes.minorticks_off()
    rate_axes.set(xlabel="epoch", ylabel="learning rate")
    rate_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
