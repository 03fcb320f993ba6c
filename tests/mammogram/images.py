"""Factories for small synthetic mammograms with known contents, and helpers that read them."""

from dataclasses import replace

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.settings.reading import ReadingSettings

INPUT_SPEC = replace(
    NYU_INPUT_NEEDS, max_rows=400, working_rows=320, coarsest_pitch_mm=2, min_rows=100, trained_pitch_mm=(0.5, 1)
)
UPRIGHT_ORIENTATIONS = {"L-CC": ["A", "R"], "R-CC": ["P", "L"], "L-MLO": ["A", "FR"], "R-MLO": ["P", "FL"]}


def make_breast(rows=260, columns=200, depth=0.6, seed=0):
    """Return a textured 12-bit working image that fades to the skin. It is off-centre, so that flips are visible."""
    y, x = np.ogrid[:rows, :columns]
    inside = 1 - ((y - 0.46 * rows) / (0.4 * rows)) ** 2 - (x / (depth * columns)) ** 2
    texture = np.random.default_rng(seed).uniform(0.8, 1, (rows, columns))
    return np.ceil(3600 * np.sqrt(inside.clip(0)) * texture).astype(np.int64)


def make_dataset(**attributes):
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def make_code_item(value, scheme="SCT", **attributes):
    return make_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning="cranio-caudal", **attributes)


def make_lut_item(entries, first=0, bits=12, name=None, vr="OW"):
    dataset = make_dataset(LUTExplanation=name)
    dataset.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    entries = np.rint(entries).astype("<u2")
    dataset.add_new("LUTData", vr, entries.tobytes() if vr == "OW" else entries.tolist())
    return dataset


def make_image(view="L-CC", stored=None, bits=12, **attributes):
    """Return an upright image of `stored`, or of `make_breast()`. Attributes whose value is None are omitted."""
    side, position = view.split("-")
    stored = make_breast()[:, :: 1 if side == "L" else -1] if stored is None else np.rint(stored).astype(np.int64)
    bytes_per_pixel = 1 if bits == 8 else 2
    attributes = {
        "SOPClassUID": uid.DigitalMammographyXRayImageStorageForPresentation,
        "SOPInstanceUID": uid.generate_uid(),
        "StudyInstanceUID": "2.25.1",
        "PatientID": "P1",
        "Modality": "MG",
        "Manufacturer": "Sample Imaging",
        "ImageLaterality": side,
        "ViewPosition": position,
        "PatientOrientation": UPRIGHT_ORIENTATIONS[view],
        "ImagerPixelSpacing": [0.8, 0.8],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": stored.shape[0],
        "Columns": stored.shape[1],
        "BitsAllocated": 8 * bytes_per_pixel,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": 0,
        "PixelData": stored.astype(f"<u{bytes_per_pixel}").tobytes(),
    } | attributes
    dataset = make_dataset(**{keyword: value for keyword, value in attributes.items() if value is not None})
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.file_meta.MediaStorageSOPClassUID = uid.DigitalMammographyXRayImageStorageForPresentation
    dataset.file_meta.MediaStorageSOPInstanceUID = attributes["SOPInstanceUID"] or "2.25.2"
    return dataset


def make_four_views(seed=0, **attributes):
    """Return the four standard views. The pixels differ for each view and each `seed`."""
    pixel_arrays = [
        make_breast(seed=4 * seed + index)[:, :: 1 if view[0] == "L" else -1]
        for index, view in enumerate(UPRIGHT_ORIENTATIONS)
    ]
    return [
        make_image(view, pixels, **attributes) for view, pixels in zip(UPRIGHT_ORIENTATIONS, pixel_arrays, strict=True)
    ]


def make_rejection_note(*images, title="113037", **attributes):
    """Return a Key Object Selection that rejects `images`, as in IHE Imaging Object Change Management."""
    references = [
        make_dataset(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
        for image in images
    ]
    series = make_dataset(SeriesInstanceUID="2.25.3", ReferencedSOPSequence=references)
    study = make_dataset(StudyInstanceUID=images[0].StudyInstanceUID, ReferencedSeriesSequence=[series])
    content = [
        make_dataset(RelationshipType="CONTAINS", ValueType="IMAGE", ReferencedSOPSequence=[reference])
        for reference in references
    ]
    attributes = {
        "SOPClassUID": uid.KeyObjectSelectionDocumentStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "StudyInstanceUID": images[0].StudyInstanceUID,
        "PatientID": images[0].PatientID,
        "Modality": "KO",
        "ConceptNameCodeSequence": [make_code_item(title, "DCM")],
        "CurrentRequestedProcedureEvidenceSequence": [study],
        "ContentSequence": content,
    } | attributes
    note = make_dataset(**attributes)
    note.file_meta = FileMetaDataset()
    note.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return note


def save_dataset(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def read_sources(*sources, input_spec=INPUT_SPEC, devices=()):
    return read_exam(build_study(sources), input_spec, ReadingSettings(devices=devices))


def read_image(source, **options):
    exam = read_sources(source, **options)
    assert exam.images, exam.refusal
    return exam.images[0]


def get_exclusion_reason(source, **options):
    (excluded,) = read_sources(source, **options).left_out
    return excluded.reason
