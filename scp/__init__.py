"""The DICOM node, which receives studies, analyses them, delivers the results and serves a status page."""
