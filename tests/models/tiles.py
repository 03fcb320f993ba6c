"""Exams with several images of one view."""

from copy import deepcopy
from datetime import datetime, timedelta

from pydicom.uid import generate_uid

from dicom_ai.phantom.study import get_view


def create_tile(original, source_study, minutes_later):
    """Return a partial view that follows `original`, with the pixels of the same view in `source_study`."""
    (source,) = (dataset for dataset in source_study.datasets if get_view(dataset) is get_view(original))
    tile = deepcopy(original)
    tile.PixelData, tile.PartialView = source.PixelData, "YES"
    tile.SOPInstanceUID = generate_uid(entropy_srcs=[original.SOPInstanceUID, source.SOPInstanceUID])
    acquired_at = datetime.strptime(original.ContentTime, "%H%M%S") + timedelta(minutes=minutes_later)
    tile.AcquisitionTime = tile.ContentTime = acquired_at.strftime("%H%M%S")
    return tile
