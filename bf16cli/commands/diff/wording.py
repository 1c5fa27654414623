"""How messages and the screen name a place and a gap."""

import math
import os

from bf16cli.commands.diff.record import Place
from bf16cli.formats.printing import rough


def gap_text(gap: float) -> str:
    """A percentage with two digits, and without an exponent unless it is huge."""
    if math.isinf(gap):
        return "NaN or inf"
    if 0 < gap < 1e-8:
        return "under 0.000001%"
    rounded = float(f"{100 * gap:.2g}")
    return f"{rough(rounded) if rounded >= 1 else f'{rounded:.7f}'.rstrip('0').rstrip('.')}%"


def module_text(name: str) -> str:
    return f"module {name}" if name[:1].isdigit() else name or "the model's own code"


def line_text(place: Place) -> str:
    return f"{os.path.basename(place.file)}:{place.line}" if place.file else ""


def place_text(place: Place) -> str:
    line = f" ({line_text(place)})" if place.file else ""
    if place.file and not place.module:
        return f"the {place.op} at {line_text(place)}"
    return f"the {place.op} in {module_text(place.module)}{line}"
