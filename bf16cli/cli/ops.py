from typing import Annotated

from typer import Argument

from bf16cli.cli.options import AsJson

EXAMPLES = """\
bf16 ops
bf16 ops gelu
bf16 ops --json"""


def command(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="An op to show in full.")] = None,
    as_json: AsJson = False,
) -> None:
    """Which ops are there, with what formula and parameters?"""
    from bf16cli.ops import catalogue
    from bf16cli.render.catalogue import op_entry, show_op, show_ops
    from bf16cli.render.json import to_json
    from bf16cli.render.screen import Screen

    ops = list(catalogue.OPS.values()) if name is None else [catalogue.lookup(name)]
    if as_json:
        print(to_json([op_entry(op) for op in ops]))
        return
    screen = Screen()
    if name is None:
        show_ops(screen, ops)
    else:
        show_op(screen, ops[0])
    screen.show()
