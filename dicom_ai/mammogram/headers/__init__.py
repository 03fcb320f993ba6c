"""DICOM headers: parsing, attribute access, eligibility and UIDs. No module here decodes pixel data."""
