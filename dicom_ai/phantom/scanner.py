"""The simulated scanner: vendor post-processing, pixel encoding and the DICOM dataset.

The datasets are Digital Mammography X-Ray Images, For Presentation (PS3.3 A.27).
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import UID, DigitalMammographyXRayImageStorageForPresentation, ExplicitVRLittleEndian

from dicom_ai.arrays import FloatArray, UInt16Array
from dicom_ai.mammogram.headers.uids import derive_uid_from_name
from dicom_ai.mammogram.views import Projection, View
from dicom_ai.phantom.anatomy import FIELD_MM, GRID_SHAPE, MIN_TISSUE_LEVEL
from dicom_ai.phantom.spec import Vendor

BITS = 12
WHITE = 2**BITS - 1

_SIGMOID_CENTRES = {"User": 2300, "Bright": 2450, "Normal": 2048, "Dark": 1700}
_SIGMOID_WIDTH = 1600

# Increment this when the same metadata gives different pixels, because they need a different SOP Instance UID.
_PIXEL_VERSION = 2
_ORIENTATIONS = {View.L_CC: "A\\R", View.R_CC: "P\\L", View.L_MLO: "A\\FR", View.R_MLO: "P\\FL"}
# Hard-coded, because importing pydicom's code dictionary takes longer than drawing a study.
_VIEW_CODES = {Projection.CC: ("399162004", "cranio-caudal"), Projection.MLO: ("399368009", "medio-lateral oblique")}
_BREAST_CODE = ("76752008", "Breast")


@dataclass(frozen=True)
class Shift:
    """A domain shift: the post-processing of a vendor that is not in the training data. The defaults are a no-op."""

    gamma: float = 1
    sharpening: float = 0  # the unsharp-mask gain for detail finer than `detail_mm`
    detail_mm: float = 1
    noise: float = 0  # standard deviation, as a fraction of white
    rows: int = GRID_SHAPE[0]  # the image height, which determines the pixel pitch

    @classmethod
    def from_seed(cls, seed: int) -> Shift:
        """Return the random shift for `seed`."""
        generator = np.random.default_rng(seed)
        return cls(
            gamma=2 ** generator.uniform(-1, 1),
            sharpening=generator.uniform(0, 2),
            detail_mm=math.exp(generator.uniform(math.log(1.5), math.log(10))),
            noise=generator.uniform(0, 0.03),
            rows=int(generator.integers(320, 520)),
        )

    def apply_to(self, pixels: FloatArray, generator: np.random.Generator) -> FloatArray:
        """Return `pixels`, which range from 0 to 1, after this shift. `generator` draws the noise. Air remains 0."""
        noisy = pixels + self.noise * generator.standard_normal(pixels.shape, np.float32)
        gamma_corrected = noisy.clip(0, 1) ** self.gamma
        blurred = cv2.GaussianBlur(gamma_corrected, (0, 0), self.detail_mm * len(pixels) / FIELD_MM[0])
        sharpened = gamma_corrected + self.sharpening * (gamma_corrected - blurred)
        return np.asarray(sharpened.clip(MIN_TISSUE_LEVEL, 1) * (pixels > 0), np.float32)


# Each parameter is the median of its distribution in `Shift.from_seed`. The pixel pitch is that of the training data.
TYPICAL_SHIFT = Shift(gamma=1, sharpening=1, detail_mm=math.sqrt(1.5 * 10), noise=0.015)


def build_identity_presentation(bits: int) -> Dataset:
    """Return the attributes that display the full range of `bits`-bit values linearly, from black to white."""
    header = Dataset()
    header.BitsAllocated, header.BitsStored, header.HighBit = 16, bits, bits - 1
    header.PhotometricInterpretation, header.PresentationLUTShape = "MONOCHROME2", "IDENTITY"
    header.PixelIntensityRelationship, header.PixelIntensityRelationshipSign = "LOG", -1
    header.WindowCenter, header.WindowWidth = 2 ** (bits - 1), 2**bits
    return header


def encode_pixels(pixels: FloatArray, vendor: Vendor) -> tuple[UInt16Array, Dataset]:
    """Return the stored values of `vendor` for `pixels`, which range from 0 to 1, and the attributes to decode them."""
    header = build_identity_presentation(BITS)
    if vendor is Vendor.SIGMOID:
        header.PhotometricInterpretation, header.PresentationLUTShape = "MONOCHROME1", "INVERSE"
        header.PixelIntensityRelationshipSign = 1
        header.VOILUTFunction = "SIGMOID"
        header.WindowCenterWidthExplanation = list(_SIGMOID_CENTRES)
        header.WindowCenter = list(_SIGMOID_CENTRES.values())
        header.WindowWidth = [_SIGMOID_WIDTH] * len(_SIGMOID_CENTRES)
        stored = _SIGMOID_CENTRES["Normal"] + _SIGMOID_WIDTH / 4 * np.log(1 / (0.01 + 0.98 * pixels) - 1)
    elif vendor is Vendor.TABLE:
        table = Dataset()
        table.add_new("LUTDescriptor", "US", [WHITE + 1, 0, BITS])
        table.LUTExplanation = "NORMAL"
        table.add_new("LUTData", "OW", np.rint(np.arange(WHITE + 1) ** 2 / WHITE).astype("<u2").tobytes())
        header.VOILUTSequence = [table]
        del header.WindowCenter, header.WindowWidth
        stored = WHITE * np.sqrt(pixels)
    else:
        stored = WHITE * pixels
    return np.rint(stored).astype(np.uint16), header


@dataclass(frozen=True)
class StudyMetadata:
    """The attributes that all images of a study have in common."""

    key: str  # the UIDs are derived from it
    patient_name: str
    patient_id: str
    description: str
    manufacturer: str
    age_years: int | None = None

    def derive_uid(self, part: str) -> UID:
        """Return the UID of `part` of this study, such as "series L-CC". It depends only on `key` and `part`."""
        return derive_uid_from_name(f"dicom-ai {self.key} {part}")


def build_dataset(
    metadata: StudyMetadata, view: View, stored: UInt16Array, pitch_mm: float, presentation: Dataset
) -> Dataset:
    """Return the image of `view` with the pixel values `stored` and the greyscale attributes `presentation`.

    `stored` must be in the standard hanging: superior edge up, and a right breast facing left.
    """
    view_number = list(View).index(view) + 1
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SOPClassUID = image.file_meta.MediaStorageSOPClassUID = DigitalMammographyXRayImageStorageForPresentation
    image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = metadata.derive_uid(
        f"image {view}, edition {_PIXEL_VERSION}"
    )
    image.preamble = bytes(128)

    image.PatientName, image.PatientID = metadata.patient_name, metadata.patient_id
    image.PatientBirthDate, image.PatientSex = "", "F"
    if metadata.age_years is not None:
        image.PatientAge = f"{metadata.age_years:03d}Y"
    image.StudyInstanceUID, image.StudyID = metadata.derive_uid("study"), "1"
    image.AccessionNumber = metadata.derive_uid("accession")[-12:]
    image.StudyDescription, image.ReferringPhysicianName = metadata.description, ""
    image.StudyDate = image.ContentDate = image.AcquisitionDate = "20240115"
    image.StudyTime = "090000"
    image.ContentTime = image.AcquisitionTime = f"09{view_number:02d}00"

    image.Modality, image.PresentationIntentType = "MG", "FOR PRESENTATION"
    image.SeriesInstanceUID, image.SeriesNumber, image.InstanceNumber = (
        metadata.derive_uid(f"series {view}"),
        view_number,
        1,
    )
    image.SeriesDescription = f"{view.side} {view.projection}"
    image.Manufacturer, image.ManufacturerModelName, image.DetectorType = metadata.manufacturer, "Simulator", ""
    image.ImageType = ["ORIGINAL", "PRIMARY", ""]
    image.AcquisitionContextSequence = []

    image.BodyPartExamined = image.OrganExposed = "BREAST"
    image.AnatomicRegionSequence = [_build_code_item(*_BREAST_CODE)]
    image.ImageLaterality, image.ViewPosition = view.side.value, view.projection.value
    image.ViewCodeSequence = [_build_code_item(*_VIEW_CODES[view.projection])]
    image.ViewCodeSequence[0].ViewModifierCodeSequence = []
    image.PatientOrientation = _ORIENTATIONS[view]
    image.PositionerType, image.BreastImplantPresent = "MAMMOGRAPHIC", "NO"

    image.ImagerPixelSpacing = [f"{pitch_mm:.6g}"] * 2
    image.Rows, image.Columns = stored.shape
    image.SamplesPerPixel, image.PixelRepresentation = 1, 0
    image.RescaleIntercept, image.RescaleSlope, image.RescaleType = "0", "1", "US"
    image.LossyImageCompression, image.BurnedInAnnotation = "00", "NO"
    image.update(presentation)
    image.add_new("PixelData", "OW", stored.astype("<u2", copy=False).tobytes())
    return image


def _build_code_item(value: str, meaning: str) -> Dataset:
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, "SCT", meaning
    return item
