from typing import Annotated

from typer import Argument, Option

from bf16cli.cli.options import (
    AsJson,
    NarrowDtype,
    ReadingOptions,
    RoundingOptions,
    Top,
    grouped,
    number_option,
)
from bf16cli.formats.elements import NARROW_FORMATS, choose_format

EXAMPLES = """\
bf16 scan model.safetensors --dtype f16
bf16 scan checkpoint_folder --update 1e-5 --top 20
seq 0 4095 | bf16 scan -"""


@grouped
def command(
    operands: Annotated[
        list[str], Argument(metavar="INPUT...", help="Arrays, tables or checkpoints.")
    ],
    *,
    dtype: NarrowDtype = "bf16",
    update: Annotated[
        str | None,
        Option(metavar="X", help="Count the values that a step of this size cannot change."),
    ] = None,
    top: Top = 5,
    as_json: AsJson = False,
    rounding: RoundingOptions,
    reading: ReadingOptions,
) -> None:
    """What would a cast do to this file or checkpoint?"""
    from bf16cli.analysis.casting.census import Cast
    from bf16cli.analysis.casting.scan import scan
    from bf16cli.cli.reporting import deliver
    from bf16cli.cli.session import Session
    from bf16cli.render.scan import show_scan

    fmt, step = choose_format(dtype, NARROW_FORMATS), number_option("--update", update)
    with Session(reading, fmt) as session:
        sources = [session.inputs.source(operand) for operand in operands]
        report = scan(sources, Cast(fmt, rounding.settled()), step, session.workers)
    deliver(report, as_json, lambda screen: show_scan(screen, report, fmt, top))
