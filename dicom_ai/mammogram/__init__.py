"""Reading DICOM mammograms into exams.

`views`, `needs`, `image` and `exam` define the value types. `find` groups files into studies, and `read` turns a study
into an exam, using `header_scan` and `view_selection`. `wrapping` converts raster files and arrays to DICOM. The
sub-packages `headers` and `pixels` work on one image.
"""
