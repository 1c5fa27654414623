"""Options that several commands share, each declared once."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Option

from bf16cli.errors import InputError
from bf16cli.formats.elements import FLOAT_FORMATS, NARROW_FORMATS, OP_FORMATS, Format
from bf16cli.formats.parsing import try_number
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.formats.scalar import keep_side
from bf16cli.text import quoted

MAX_THREADS = 64


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options: Typer sees each field as one option."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in declared.items() if is_dataclass(p.annotation)
    }
    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, whole in declared.items()
        for parameter in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [whole]
        )
    ]

    @wraps(command)
    def regrouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    regrouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regrouped


def choices(*names: str) -> str:
    """A metavar from which the completions read an option's values."""
    return "|".join(names)


def dtype_option(formats: tuple[Format, ...], default: str = "bf16") -> Any:
    names = choices(*(fmt.name for fmt in formats))
    return Option(
        "--dtype", metavar=names, show_default=False, help=f"The format. Default: {default}."
    )


def number_option(option: str, text: str | None, at_least: float = -math.inf) -> float | None:
    if text is None:
        return None
    number = try_number(text)
    if number is None or not float(number) >= at_least:
        bound = f" of at least {at_least:g}" if math.isfinite(at_least) else ""
        raise InputError(f"{option} needs a number{bound}, not {quoted(text)}.")
    return keep_side(number)


FloatDtype = Annotated[str, dtype_option(FLOAT_FORMATS)]
NarrowDtype = Annotated[str, dtype_option(NARROW_FORMATS)]
OpDtype = Annotated[str, dtype_option(OP_FORMATS)]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace an output file that exists.")]
Top = Annotated[int, Option(min=0, metavar="N", help="How many of the worst to list.")]


@dataclass(frozen=True)
class RoundingOptions:
    rounding: Annotated[
        Mode, Option(metavar=choices(*Mode), show_default=False, help="Default: nearest-even.")
    ] = Mode.NEAREST_EVEN
    seed: Annotated[int, Option(metavar="N", help="The seed of stochastic rounding.")] = 0
    ftz: Annotated[bool, Option("--ftz", help="Flush subnormal values to zero.")] = False
    via_f32: Annotated[
        bool, Option("--via-f32", help="Round wider values to f32 first, as PyTorch does.")
    ] = False

    def settled(self) -> Rounding:
        return Rounding(self.rounding, self.seed, self.ftz, self.via_f32)


@dataclass(frozen=True)
class ReadingOptions:
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a text's first row is a header.")
    ] = None
    decimal_comma: Annotated[
        bool | None,
        Option("--decimal-comma/--no-decimal-comma", help="Whether 0,5 in a text is one number."),
    ] = None
    threads: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_THREADS,
            metavar="N",
            help="Parallel workers. They never change a result.",
        ),
    ] = None


@dataclass(frozen=True)
class ReportOptions:
    max_ulp: Annotated[
        str | None, Option(metavar="X", help="Fail if an element is off by more ULP.")
    ] = None
    rtol: Annotated[
        str | None, Option(metavar="X", help="Fail unless |y - r| <= atol + rtol*|r|.")
    ] = None
    atol: Annotated[
        str | None, Option(metavar="X", help="The absolute part of that tolerance.")
    ] = None
    top: Top = 5
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw the errors to a .png or .svg.")
    ] = None
    force: Force = False
    as_json: AsJson = False


Out = Annotated[str | None, Option(metavar="OUTPUT", help="Write the results, element by element.")]
