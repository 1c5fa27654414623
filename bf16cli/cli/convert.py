from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from bf16cli.cli.options import (
    AsJson,
    FloatDtype,
    Force,
    ReadingOptions,
    RoundingOptions,
    choices,
    grouped,
)
from bf16cli.formats.elements import FLOAT_FORMATS, choose_format
from bf16cli.tensors.tensor import Source, only_tensor

EXAMPLES = """\
bf16 convert model.safetensors model-bf16.safetensors
bf16 convert weights.npy weights.hex --rounding truncate
bf16 convert dump.bin@bf16 values.npy
bf16 convert all inputs.npy"""


class Overflow(StrEnum):
    REFUSE = "refuse"
    ALLOW = "allow"
    SATURATE = "saturate"


@grouped
def command(
    operand: Annotated[str, Argument(metavar="INPUT", help="A tensor or a checkpoint.")],
    destination: Annotated[
        str,
        Argument(metavar="OUTPUT", help=".safetensors, .npy, .npy@bf16, .bin, .hex, .txt or -."),
    ],
    *,
    dtype: FloatDtype = "bf16",
    overflow: Annotated[
        Overflow,
        Option(
            metavar=choices(*Overflow),
            help="What to do with finite values that the format cannot hold.",
        ),
    ] = Overflow.REFUSE,
    force: Force = False,
    as_json: AsJson = False,
    rounding: RoundingOptions,
    reading: ReadingOptions,
) -> None:
    """Write the cast of a tensor or a checkpoint."""
    from bf16cli.analysis.casting.census import Cast
    from bf16cli.analysis.casting.convert import converted, refuse_overflow
    from bf16cli.analysis.casting.scan import scan
    from bf16cli.cli.reporting import checked_output, deliver, save
    from bf16cli.cli.session import Session
    from bf16cli.render.scan import show_conversion

    fmt = choose_format(dtype, FLOAT_FORMATS)
    cast = Cast(fmt, rounding.settled(), saturate=overflow is Overflow.SATURATE)
    with Session(reading, fmt) as session:
        source = session.inputs.source(operand)
        output = checked_output(destination, fmt, force, session)
        if not output.holds_checkpoints:
            source = Source([only_tensor(source, "(or write a .safetensors file)")])
        report = scan([source], cast, None, session.workers)
        if overflow is Overflow.REFUSE:
            refuse_overflow(report, cast)
        save(output, converted(source, cast), session)
    name = output.name
    deliver(report, as_json, lambda screen: show_conversion(screen, report, name), output)
