"""What `qonnx-tools passes` prints."""

import textwrap
from collections.abc import Iterable

from qonnx_tools.config.reference import PassReference, RecipeReference

_NAME_WIDTH = 18
_LINE_WIDTH = 100


def passes_text(passes: Iterable[PassReference], recipes: Iterable[RecipeReference]) -> str:
    lines = ["Passes (`qonnx-tools passes NAME` explains the options):"]
    for reference in passes:
        first_line, _, _ = reference.description.partition("\n")
        lines.append(_row(reference.name, first_line))
        if reference.options:
            names = ", ".join(option.name for option in reference.options)
            lines.append(_row("", f"options: {names}"))
    lines += ["", "Recipes:"]
    lines += [_row(recipe.name, recipe.description) for recipe in recipes]
    return "\n".join(lines)


def pass_text(reference: PassReference) -> str:
    """One pass in full, with the default and the meaning of each option."""
    paragraphs = [reference.description]
    for option in reference.options:
        meaning = option.description
        if option.choices:
            meaning += f" One of: {', '.join(map(str, option.choices))}."
        wrapped = textwrap.fill(meaning, _LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")
        paragraphs.append(f"  {option.name}: {option.default}\n{wrapped}")
    return "\n\n".join(paragraphs)


def _row(name: str, text: str) -> str:
    return f"  {name:<{_NAME_WIDTH}}{text}"
