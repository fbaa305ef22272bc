"""Depthwise convolution of any size: copy one channel of a band into a padded plane, then filter that."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, driver_call
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.kernel import Call
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.fixedpoint import Array, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Work

EXTRACT = ("const void *x", "void *plane", "const void *record", "int32_t rows")
PREPARE = ("const void *record", "void *taps")
FILTER = ("const void *plane", "void *y", "const void *record", "const void *taps")

_DRIVER = """
    void NAME(const uint8_t *x, uint8_t *y, const uint8_t *records, uint8_t *scratch,
              int32_t top, int32_t rows, int32_t height) {
        uint8_t *const plane = scratch + {{kernel.taps_bytes}};
        for (int32_t first = -top; rows > 0; first += {{band * stride}}, rows -= {{band}}, y += {{band * out_row}}) {
            const int32_t count = rows < {{band}} ? rows : {{band}};
            const int32_t end = first + (count - 1) * {{stride}} + {{image.window.span(0)}};
            const int32_t from = first < 0 ? 0 : first, to = end < height ? end : height;
            const uint8_t *record = records;
            uint8_t *out = y;
    % if image.is_padded
            if (first == -top || end > height) { /* Volatile, or this becomes a call of memset. */
                volatile uint32_t *const words = (void *)plane;
                for (int32_t i = 0; i < {{kernel.plane_bytes // 4}}; i++) words[i] = {{kernel.padding_word}}u;
            }
    % endif
            for (int32_t channel = 0; channel < {{image.pixel_bytes}}; channel += {{x_size}}) {
                if (from < to)
                    {{extract}}(x + from * {{image.row_bytes}} + channel,
                        plane + (from - first) * {{pitch}}, record, to - from);
                for (int32_t n = 0; n < {{multiplier}}; n++, record += {{record_bytes}}, out += {{y_size}}) {
    % if prepare
                    {{prepare}}(record, scratch);
    % endif
                    for (int32_t row = 0; row < count; row++) {
    % if spare
                        const int32_t above = ({{dilation - 1}} - first - row * {{stride}}) / {{dilation}};
                        const int32_t skipped = above < 0 ? 0 : above < {{spare}} ? above : {{spare}};
    % else
                        const int32_t skipped = 0;
    % endif
                        {{filter}}(plane + (row * {{stride}} + skipped * {{dilation}}) * {{pitch}},
                            out + row * {{out_row}}, record,
                            {{"scratch" if prepare else "record"}} + skipped * {{kernel.tap_row_bytes}});
                    }
                }
            }
        }
    }
"""


def rows_seen(image: Image) -> int:
    """The most rows of the window that are ever inside the image together."""
    return min(image.window.size[0], -(-image.source[0] // image.window.dilation[0]))


def band_heights(image: Image, pitch: int, budget: int) -> Iterator[int]:
    """Worth offering: as many output rows as fit a scratch budget, and a few that let output and input overlap."""
    most = max((budget // pitch - image.window.span(0)) // image.window.stride[0] + 1, 2)
    yield from dict.fromkeys(min(rows, image.result[0]) for rows in (most, min(most, 4), 1))


@dataclass(frozen=True, eq=False)
class PlaneKernel(Tuned[Conv]):
    """A core supplies the routines, and a record of constants for each output channel."""

    image: Image
    band: int
    """The output rows that the plane serves."""

    driver_bytes = 240
    driver_stack = 72

    @property
    @abstractmethod
    def pitch(self) -> int:
        """The bytes of a row of the plane, a multiple of four. It holds at least `image.padded_width` cells."""

    @property
    @abstractmethod
    def padding_word(self) -> int:
        """What the plane is filled with, for all channels alike."""

    @property
    @abstractmethod
    def filter_rows(self) -> int:
        """The rows of the window that `filter` applies. If padding adds nothing, `rows_seen` are enough."""

    @property
    @abstractmethod
    def extract(self) -> Routine:
        """Takes EXTRACT, and copies rows of one channel to the right of the plane's left padding."""

    @property
    def prepare(self) -> Routine | None:
        """Takes PREPARE, and unpacks a record's weights. Without it, `filter` gets the record as its taps."""
        return None

    @property
    @abstractmethod
    def filter(self) -> Routine:
        """Takes FILTER, and computes one row of one output channel."""

    @property
    @abstractmethod
    def tap_row_bytes(self) -> int:
        """Of one window row's taps."""

    @property
    @abstractmethod
    def records(self) -> Array: ...

    @property
    def taps_bytes(self) -> int:
        return round_up(self.tap_row_bytes * self.image.window.size[0], 4) if self.prepare else 0

    @property
    def plane_bytes(self) -> int:
        return ((self.band - 1) * self.image.window.stride[0] + self.image.window.span(0)) * self.pitch

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [routine for routine in (self.extract, self.prepare, self.filter) if routine]

    @property
    def tables(self) -> Sequence[Array]:
        return [self.records]

    @property
    def scratch(self) -> int:
        return self.taps_bytes + self.plane_bytes

    @property
    def work(self) -> Work:
        image = self.image
        window = image.window
        rows = image.result[0]
        bands = -(-rows // self.band)
        copied = min((rows - bands) * window.stride[0] + bands * window.span(0), bands * image.source[0])
        each_input = self.extract.work(copied, bands) + Work(operations=20) * bands
        each_output = (self.filter.work() + Work(operations=14)) * rows
        if self.prepare:
            each_output += self.prepare.work(calls=bands)
        clearing = min(bands, 2) * self.plane_bytes * 5 // 4 if image.is_padded else 0
        return Work(operations=60 * bands + clearing) + each_input * self.op.groups + each_output * len(self.op.weights)

    def overlap_offset(self, index: int) -> int | None:
        return window_overlap_offset(self.op, self.op.window, self.band * self.image.result[1])

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        op, image, window = self.op, self.image, self.image.window
        text = render(
            _DRIVER,
            kernel=self,
            image=image,
            band=self.band,
            stride=window.stride[0],
            dilation=window.dilation[0],
            spare=window.size[0] - self.filter_rows,
            pitch=self.pitch,
            out_row=image.out_row_bytes,
            x_size=op.inputs[0].dtype.itemsize,
            y_size=op.output.dtype.itemsize,
            multiplier=len(op.weights) // op.groups,
            record_bytes=self.records.nbytes // len(op.weights),
            extract=self.extract.add_to(unit),
            prepare=self.prepare and self.prepare.add_to(unit),
            filter=self.filter.add_to(unit),
        )
        return driver_call(unit, call, unit.function("depthwise", text), self.records, *image.heights)
