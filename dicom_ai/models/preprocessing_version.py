"""The version of the code between an image file and its score, which `model_hash` does not cover."""

from collections.abc import Iterable

# Increment this when a change to the selection, decoding, cropping or pooling of images can change any score.
PREPROCESSING_VERSION = 3
# These releases did not record their version, so the migrations infer it.
RELEASE_0_1_PREPROCESSING_VERSION, RELEASE_0_2_PREPROCESSING_VERSION = 1, 2

PREPROCESSING_VERSION_COLUMN = "preprocessing_version"


def format_preprocessing_versions(versions: Iterable[int]) -> str:
    """Return the distinct `versions` as a phrase, such as "preprocessing versions 1, 2 and 3"."""
    *earlier, latest = map(str, sorted(set(versions)))
    return f"preprocessing versions {', '.join(earlier)} and {latest}" if earlier else f"preprocessing version {latest}"
