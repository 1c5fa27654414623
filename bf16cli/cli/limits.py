from typing import Annotated

from typer import Argument, Option

from bf16cli.cli.options import AsJson, choices
from bf16cli.formats.elements import FLOAT_FORMATS, choose_format
from bf16cli.formats.limits import limits
from bf16cli.render.json import to_json

EXAMPLES = """\
bf16 limits
bf16 limits --dtype bf16,f16
bf16 limits --dtype all --json"""

_NAMES = [fmt.name for fmt in FLOAT_FORMATS]


def command(
    names: Annotated[
        list[str] | None, Argument(metavar="[FORMAT]...", help="The same as --dtype.")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option(metavar=choices(*_NAMES, "all"), help="One or more formats. Default: bf16."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """What can the format hold?"""
    asked = (
        ",".join([*(dtype or ()), *(names or ())] or ["bf16"])
        .lower()
        .replace("all", ",".join(_NAMES))
        .split(",")
    )
    tables = {
        fmt.name: limits(fmt) for fmt in (choose_format(name, FLOAT_FORMATS) for name in asked)
    }
    if as_json:
        print(to_json(tables))
        return
    from bf16cli.render.scalars import show_limits
    from bf16cli.render.screen import Screen

    screen = Screen()
    show_limits(screen, tables)
    screen.show()
