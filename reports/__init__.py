"""Conversion of an analysis to DICOM result objects and HL7 messages, without disk or network access."""
