"""What `calibration:` and `evaluation:` hold in a config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    model_validator,
)

from qonnx_tools.data.paths import FilePath, native_path


def _fraction(value: Any) -> Any:
    if not (isinstance(value, str) and "/" in value):
        return value
    try:
        numerator, denominator = map(float, value.split("/"))
        return numerator / denominator
    except (ValueError, ZeroDivisionError):
        raise ValueError(f'"{value}" is not a number or a fraction such as 1/255') from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _one_character(delimiter: str) -> str:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError('give one character that is no quote or line break. Write a tab as "\\t", in double quotes')
    return delimiter


_LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Number = Annotated[FiniteFloat, BeforeValidator(_fraction, json_schema_input_type=float | str)]
_PerChannel = Annotated[
    tuple[_Number, ...],
    Field(min_length=1),
    BeforeValidator(_listed, json_schema_input_type=float | str | list[float | str]),
]


class DataSource(BaseModel):
    """Where samples come from and how to read them. A bare path stands for `{path: ...}`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)

    path: FilePath | None = None
    """An .npz, .npy, .csv or image file, or a folder of them."""
    generator: str | None = Field(default=None, pattern=r"^[^\x00]+:\w+$")
    """Instead of a path, `module:function` or `file.py:function`: it is called, and yields the samples."""

    limit: PositiveInt | None = None
    """Read only this many samples, from the start. Class folders alternate."""
    skip_non_finite: bool = False
    """Leave out samples that contain NaN or infinity, with a warning, instead of stopping."""
    keys: dict[str, str] = {}
    """For an input whose data has another name, that name."""
    labels: str | int | None = None
    """The key or CSV column of the labels. A column may be a position, counted from 0; -1 is the last."""
    classes: tuple[str, ...] = ()
    """The names of the classes, in the order of the model's output. By default, the names found are sorted."""

    scale: _PerChannel = (1.0,)
    """The model gets `(value * scale + offset - mean) / std`. Each is one number, or one for each channel."""
    offset: _PerChannel = (0.0,)
    """See `scale`."""
    mean: _PerChannel = (0.0,)
    """See `scale`."""
    std: _PerChannel = (1.0,)
    """See `scale`."""
    layout: Annotated[Literal["channels_first", "channels_last"] | None, _LowerCase] = None
    """Where the model's input has its channels, if its shape does not tell."""

    resize: bool | tuple[PositiveInt, PositiveInt] = False
    """Resize images: `true` for the size of the model's input, or `[height, width]`."""
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "box", "lanczos"], _LowerCase] = "bilinear"
    """The filter that resizes images."""
    center_crop: bool = False
    """Keep the aspect ratio when resizing, and cut off what is over."""
    channel_order: Annotated[Literal["rgb", "bgr"], _LowerCase] = "rgb"
    """The order in which the model takes the colours of an image."""

    columns: tuple[str | int, ...] = ()
    """The CSV columns to read, by name or position. By default, all but the labels and recordings."""
    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """The character between the cells of a CSV file. By default, the usual one that most rows hold."""
    header: bool | None = None
    """Whether a CSV file has a row of column names, if that cannot be seen."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a CSV file, if that cannot be seen."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.path is None) == (self.generator is None):
            raise ValueError('give either "path" or "generator"')
        if 0 in self.std:
            raise ValueError('"std" must not be 0')
        return self

    def resolved(self, base: Path) -> Self:
        """The same source, with its relative paths taken from the folder `base`."""
        if self.path is not None:
            return self.model_copy(update={"path": base / self.path})
        module, _, function = str(self.generator).rpartition(":")
        file = base / native_path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
        if module.endswith(".py") or file.is_file():
            return self.model_copy(update={"generator": f"{file}:{function}"})
        return self
