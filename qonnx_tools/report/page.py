"""`report.html`: one file, with no scripts, that needs no network."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING

from qonnx_tools.codegen import Build
from qonnx_tools.report import charts, text
from qonnx_tools.report.noise import LayerNoise
from qonnx_tools.report.report import Report

if TYPE_CHECKING:
    import jinja2

NOISIEST_PLOTTED = 4
"""How many layers the page plots if the config names none."""


def plotted_layers(report: Report, patterns: Sequence[str]) -> list[LayerNoise]:
    layers = report.noise.layers if report.noise else []
    if patterns:
        return [layer for layer in layers if any(fnmatchcase(layer.name, pattern) for pattern in patterns)]
    noisiest_first = sorted(layers, key=lambda layer: layer.share or 0, reverse=True)
    return noisiest_first[:NOISIEST_PLOTTED]


def unmatched_patterns(report: Report, patterns: Sequence[str]) -> list[str]:
    """A warning for each."""
    return [f'plots: no layer matches "{pattern}".' for pattern in patterns if not plotted_layers(report, [pattern])]


def render_page(report: Report, build: Build | None, plotted: Sequence[LayerNoise]) -> str:
    return _template().render(
        report=report,
        summary=list(text.summary(report)),
        blocks=charts.arena_blocks(build) if build else [],
        plotted=plotted,
        charts=charts,
    )


@cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="%",
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "size": text.size,
        "setters": text.setters_text,
        "count": "{:,}".format,
        "percent": "{:.1%}".format,
    }
    return environment.get_template("report.html.j2")
