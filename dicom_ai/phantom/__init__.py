"""Synthetic mammograms with lesions at known locations, and the small model that is trained on them."""

from typing import TYPE_CHECKING

from dicom_ai.phantom.spec import Finding, Kind, Vendor

if TYPE_CHECKING:
    from dicom_ai.phantom.study import Lesion, PhantomStudy, make_study
else:

    def __getattr__(name):
        """Import `name` lazily, so that `--help` can list the vendors without importing NumPy and pydicom."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dicom_ai.phantom import study

        return getattr(study, name)


__all__ = ["Finding", "Kind", "Lesion", "PhantomStudy", "Vendor", "make_study"]
