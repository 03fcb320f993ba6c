"""The schema of model.toml, which describes an ONNX model's input and outputs."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, model_validator

from dicom_ai.models.common.config import FamilyConfig

type _InputLength = Annotated[StrictInt, Field(ge=16, le=8192)]


class Scaling(StrEnum):
    """How pixel values are normalised. Air has the lowest value."""

    UNIT = "0-1"  # the brightest pixel is 1
    BYTE = "0-255"
    STANDARDISED = "standardised"  # mean 0 and standard deviation 1


class Resize(StrEnum):
    """The library and the interpolation with which an image is resized to the network's input."""

    AUTO = "auto"  # opencv-area to downscale, and opencv-linear to upscale
    OPENCV_NEAREST = "opencv-nearest"
    OPENCV_LINEAR = "opencv-linear"
    OPENCV_CUBIC = "opencv-cubic"
    OPENCV_AREA = "opencv-area"
    OPENCV_LANCZOS4 = "opencv-lanczos4"
    PILLOW_NEAREST = "pillow-nearest"
    PILLOW_BOX = "pillow-box"
    PILLOW_BILINEAR = "pillow-bilinear"
    PILLOW_HAMMING = "pillow-hamming"
    PILLOW_BICUBIC = "pillow-bicubic"
    PILLOW_LANCZOS = "pillow-lanczos"
    TORCHVISION_BILINEAR = "torchvision-bilinear"  # transforms.Resize, with antialias=True
    TORCHVISION_BICUBIC = "torchvision-bicubic"
    TORCH_NEAREST = "torch-nearest"  # nn.functional.interpolate, with antialias=False and align_corners=False
    TORCH_BILINEAR = "torch-bilinear"
    TORCH_BICUBIC = "torch-bicubic"


class Layout(StrEnum):
    """The axis order of an input or a map."""

    CHANNELS_FIRST = "channels-first"  # (1, channels, rows, columns)
    CHANNELS_LAST = "channels-last"  # (1, rows, columns, channels)


class Activation(StrEnum):
    """The function that maps an output to the range from 0 to 1."""

    NONE = "none"
    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"  # over the output's classes
    PEAK = "peak"  # for a map: its positive part, divided by its maximum


def _create_optional_field(default: object) -> Any:
    """Return a field that a manifest omits if it equals `default`, so that release 0.2.0 can read that manifest."""
    return Field(default=default, exclude_if=lambda value: value == default)


class TomlSection(BaseModel):
    """A table of model.toml."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class OnnxInput(TomlSection):
    """The network's only input, which holds one image."""

    rows: _InputLength
    columns: _InputLength
    channels: Annotated[StrictInt, Field(ge=1, le=4)] = 1  # every channel receives the same image
    crop: Literal["breast", "none"]
    fit: Literal["pad", "stretch"] = "pad"
    # The direction of the nipple. With "as hung", a left breast faces right and a right breast faces left.
    facing: Literal["right", "left", "as hung"] = "right"
    scaling: Scaling
    # These are applied after the scaling. Each has one value, or one per channel.
    subtract: tuple[StrictFloat, ...] = (0.0,)
    divide: tuple[Annotated[StrictFloat, Field(gt=0)], ...] = (1.0,)
    resize: Resize = _create_optional_field(Resize.AUTO)
    scale_before_resize: StrictBool = _create_optional_field(False)  # resizing changes the maximum and the variance
    # The import reads these from the graph, unless model.toml sets them.
    layout: Layout = _create_optional_field(Layout.CHANNELS_FIRST)
    dtype: Literal["float32", "float16"] = _create_optional_field("float32")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the input tensor."""
        if self.layout is Layout.CHANNELS_LAST:
            return 1, self.rows, self.columns, self.channels
        return 1, self.channels, self.rows, self.columns

    @model_validator(mode="after")
    def _validate_channel_counts(self) -> Self:
        if not {len(self.subtract), len(self.divide)} <= {1, self.channels}:
            raise ValueError(
                f"subtract={list(self.subtract)} and divide={list(self.divide)} need one value, "
                f"or one for each channel (channels={self.channels})"
            )
        return self


class OnnxOutput(TomlSection):
    """The location of a score or a map among the network's outputs."""

    output: str
    index: Annotated[StrictInt, Field(ge=0)] | None = None  # the class index; required if there are several classes
    activation: Activation


class OnnxMap(OnnxOutput):
    """A malignancy map, whose cells tile the input."""

    layout: Layout = _create_optional_field(Layout.CHANNELS_FIRST)  # detected by the import, unless model.toml sets it


class OnnxConfig(TomlSection, FamilyConfig):
    """The `design` in the manifest of an ONNX model."""

    input: OnnxInput
    malignant: OnnxOutput
    benign: OnnxOutput | None = None
    map: OnnxMap | None = None

    @property
    def outputs(self) -> dict[str, OnnxOutput]:
        """The configured outputs, by the name of their section."""
        sections = {"malignant": self.malignant, "benign": self.benign, "map": self.map}
        return {section: output for section, output in sections.items() if output}

    @property
    def output_names(self) -> list[str]:
        """The names of the network outputs that are read. Its other outputs need not be numeric."""
        return list(dict.fromkeys(output_config.output for output_config in self.outputs.values()))

    @model_validator(mode="after")
    def _validate_scores(self) -> Self:
        if self.benign and (self.benign.output, self.benign.index) == (self.malignant.output, self.malignant.index):
            raise ValueError(
                f"[benign] and [malignant] name the same value (output={self.benign.output}, index={self.benign.index})"
            )
        if any(score and score.activation is Activation.PEAK for score in (self.malignant, self.benign)):
            raise ValueError('the activation "peak" is for a map, not for a score')
        return self
