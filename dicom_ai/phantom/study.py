"""A phantom study: the four screening views of one synthetic patient, and their ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from pydicom import Dataset

from dicom_ai.io.files import attach_path_to_errors
from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.phantom.anatomy import (
    FIELD_MM,
    GRID_SHAPE,
    MIN_TISSUE_LEVEL,
    add_lesion,
    draw_breast,
    draw_mimics,
    draw_outline,
    resize_image,
)
from dicom_ai.phantom.scanner import TYPICAL_SHIFT, StudyMetadata, build_dataset, encode_pixels
from dicom_ai.phantom.spec import Finding, Kind, Vendor

_NOISE_SD = 0.006  # standard deviation, as a fraction of white


@dataclass(frozen=True)
class Lesion:
    """A finding in one view, in stored pixel coordinates. The centre of the first pixel is (0.5, 0.5)."""

    view: View
    kind: Kind
    malignant: bool
    centre: tuple[float, float]  # (row, column)
    radius: float


@dataclass(frozen=True, eq=False)
class PhantomStudy:
    """Four DICOM images and the locations of their lesions."""

    datasets: tuple[Dataset, ...]  # in view order
    findings: tuple[Finding, ...]
    lesions: tuple[Lesion, ...]  # two for each finding: one in each view of its breast

    def save(self, directory: Path) -> list[Path]:
        """Write the images to `directory`, named by view (such as L-CC.dcm), and return their paths."""
        return save_views(self.datasets, directory)


def make_study(
    seed: int,
    *,
    vendor: Vendor = Vendor.WINDOW,
    findings: Sequence[Finding] | None = None,
    rows: int = GRID_SHAPE[0],
    breast_size: float | None = None,
    mimics: bool = True,
) -> PhantomStudy:
    """Return the study of the synthetic patient for `seed`. The anatomy does not depend on `vendor` or `rows`.

    Args:
        seed: Determines the patient and every random choice.
        vendor: Determines the post-processing and the pixel encoding.
        findings: The lesions to draw. By default they are random.
        rows: The image height. The field is always 291 × 224 mm.
        breast_size: 1 is 120 mm from the chest wall to the nipple, and 0.6 to 1.4 fit the field. By default, random.
        mimics: Whether to add the dense islands and axillary nodes to which a heatmap responds.
    """
    generator = np.random.default_rng(seed)
    age_years, density = int(generator.integers(40, 75)), generator.uniform(0.1, 0.7)
    default_size, default_findings = generator.uniform(0.85, 1.15), _draw_findings(generator)
    size = default_size if breast_size is None else breast_size
    findings = tuple(default_findings if findings is None else findings)
    lesion_layouts = [(finding, _draw_lesion_position(generator), generator.uniform(6, 10)) for finding in findings]

    finding_keys = [(str(finding.side), str(finding.kind), bool(finding.malignant)) for finding in findings]
    key = repr((seed, str(vendor), finding_keys, rows, size))
    metadata = StudyMetadata(
        key=key if mimics else f"{key} without mimics",
        patient_name=f"Phantom^{seed:02d}",
        patient_id=f"PHANTOM-{seed:02d}",
        description="Phantom screening",
        manufacturer=vendor.manufacturer,
        age_years=age_years,
    )
    shape, pitch_mm = (rows, round(rows * GRID_SHAPE[1] / GRID_SHAPE[0])), FIELD_MM[0] / rows
    datasets, lesions = [], []
    for view, view_generator in zip(View, generator.spawn(len(View)), strict=True):
        mirrored = view.side is Side.RIGHT  # breasts are drawn facing right, but a right breast is hung facing left
        outline = draw_outline(view.projection, size, view_generator)
        tissue, coarse_depth_mm = draw_breast(outline, density, view_generator)
        if mimics:
            tissue += draw_mimics(outline, density, *view_generator.spawn(1))
        pixels, depth_mm = resize_image(tissue, shape), resize_image(coarse_depth_mm, shape)
        for finding, positions, radius_mm in lesion_layouts:
            if finding.side is view.side:
                y_mm, x_mm = outline.to_field_mm(*positions[view.projection])
                add_lesion(pixels, pitch_mm, finding, (y_mm, x_mm), radius_mm, view_generator)
                row, chest_wall_distance = y_mm / pitch_mm, x_mm / pitch_mm
                column = shape[1] - chest_wall_distance if mirrored else chest_wall_distance
                lesions.append(Lesion(view, finding.kind, finding.malignant, (row, column), radius_mm / pitch_mm))
        pixels += _NOISE_SD * view_generator.standard_normal(shape, np.float32)
        pixels = np.clip(pixels, MIN_TISSUE_LEVEL, 1) * (depth_mm > 0)
        if vendor is Vendor.SHIFTED:
            pixels = TYPICAL_SHIFT.apply_to(pixels, view_generator)
        stored, presentation = encode_pixels(pixels[:, ::-1] if mirrored else pixels, vendor)
        datasets.append(build_dataset(metadata, view, stored, pitch_mm, presentation))
    return PhantomStudy(tuple(datasets), findings, tuple(lesions))


def get_view(image: Dataset) -> View:
    """Return the view of `image`, which must be a phantom image."""
    return View(f"{image.ImageLaterality}-{image.ViewPosition}")


def save_views(images: Sequence[Dataset], directory: Path) -> list[Path]:
    """Write `images` to `directory`, named by view (such as L-CC.dcm), and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{get_view(image)}.dcm" for image in images]
    for image, path in zip(images, paths, strict=True):
        save_dataset(image, path)
    return paths


def save_dataset(dataset: Dataset, path: Path) -> None:
    """Write `dataset` to `path`. It is encoded in memory, as pydicom's I/O errors contain a traceback but no path."""
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    with attach_path_to_errors(path):
        path.write_bytes(buffer.getvalue())


def _draw_findings(generator: np.random.Generator) -> list[Finding]:
    """Return a cancer and a benign lesion, each with probability 0.4, which is far above screening prevalence."""
    return [
        Finding(list(Side)[generator.integers(2)], list(Kind)[generator.integers(2)], malignant)
        for malignant in (True, False)
        if generator.random() < 0.4
    ]


def _draw_lesion_position(generator: np.random.Generator) -> dict[Projection, tuple[float, float]]:
    """Return a point well inside the breast, as (transverse, anterior) in each projection. MLO is at 45° to CC."""
    anterior = generator.uniform(0.25, 0.7)
    off_axis, angle = np.sqrt((0.75**2 - anterior**2) * generator.random()), generator.uniform(0, 2 * np.pi)
    return {
        Projection.CC: (float(off_axis * np.cos(angle)), anterior),
        Projection.MLO: (float(off_axis * np.cos(angle - np.pi / 4)), anterior),
    }
