"""Type aliases for the NumPy arrays that the packages pass to each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.integer[Any]]
type FloatArray = NDArray[np.floating[Any]]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type UInt8Array = NDArray[np.uint8]
type UInt16Array = NDArray[np.uint16]
type StoredPixelArray = NDArray[np.uint8 | np.uint16]  # pixel values as a DICOM file stores them
type DateArray = NDArray[np.datetime64]
