"""Delivers a report: to the screen or as JSON, with its plot and its output file."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import typer

from bf16cli.analysis.measures.gate import Gate, Wishes
from bf16cli.analysis.measures.profile import ErrorProfile
from bf16cli.analysis.records import Errors
from bf16cli.cli.options import ReportOptions, number_option
from bf16cli.cli.session import Session
from bf16cli.errors import InputError
from bf16cli.files.destination import Destination
from bf16cli.files.outputs import Output, parse_output, write_output
from bf16cli.formats.elements import Format
from bf16cli.render.json import to_json
from bf16cli.render.screen import Screen
from bf16cli.tensors.tensor import Source

GATE_FAILED = 1


def wishes_of(options: ReportOptions, session: Session, wants_results: bool = False) -> Wishes:
    """Call it once the inputs are open and before the work, so that a bad plot path fails early."""
    if options.plot is not None:
        if Path(options.plot).suffix.lower() not in (".png", ".svg"):
            raise InputError(f"{options.plot}: a plot must end in .png or .svg.")
        if find_spec("matplotlib") is None:
            raise InputError("--plot needs the plot extra. Install it with: pip install matplotlib")
        Destination(Path(options.plot), options.force).check(session.inputs.paths)
    limits = {"--max-ulp": options.max_ulp, "--rtol": options.rtol, "--atol": options.atol}
    gate = Gate(*(number_option(name, text, at_least=0) for name, text in limits.items()))
    return Wishes(options.top, gate, wants_results, options.plot is not None)


def checked_output(operand: str, fmt: Format, force: bool, session: Session) -> Output:
    output = parse_output(operand, fmt, force)
    if output.destination:
        output.destination.check(session.inputs.paths)
    return output


def save(output: Output, source: Source, session: Session) -> None:
    write_output(output, source, session.inputs)


def save_plot(
    options: ReportOptions, title: str, profile: ErrorProfile | None, errors: Errors
) -> None:
    if options.plot is not None and profile is not None:
        from bf16cli.render.plot import write_plot

        path = Path(options.plot)
        with Destination(path, options.force).writing() as file:
            write_plot(file, path.suffix.lower()[1:], title, profile, errors)


def deliver(
    record: object,
    as_json: bool,
    draw: Callable[[Screen], None],
    output: Output | None = None,
    failed: bool = False,
) -> None:
    """Where the data goes to stdout, the report goes to stderr."""
    file = sys.stderr if output and output.destination is None else sys.stdout
    if as_json:
        print(to_json(record), file=file)
    else:
        screen = Screen(file=file)
        draw(screen)
        screen.show()
    if failed:
        raise typer.Exit(GATE_FAILED)
