"""Chooses where and how `convert` writes, from the name of its output."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bf16cli.commands.convert.options import ConvertSettings
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.folders import Folder, names_a_folder
from bf16cli.files.outputs import WRITERS, write_output
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.session import Session
from bf16cli.tensors.tensor import Source, only_tensor
from bf16cli.text import counted, typed


@fast_dataclass
class Destination:
    name: str
    # The part of the input that this kind of output can hold.
    kept: Source
    write: Callable[[Source], None]


def _scaled_advice(whole: Source, fmt: ScaledFormat) -> str:
    advice = f"A cast to {fmt.name} is written as values, to .npy, .txt or -"
    if len(whole.tensors) > 1:
        example = next((t for t in whole.tensors if t.element.is_float), whole.tensors[0])
        advice += f", one tensor at a time: convert {typed(example.label)} to out.npy, for example"
    return f"{advice}. bf16 does not write quantised checkpoints."


def destination_for(whole: Source, operand: str, session: Session[ConvertSettings]) -> Destination:
    (fmt,) = session.formats
    path, is_scaled = Path(operand), isinstance(fmt, ScaledFormat)
    suffix = ".txt" if operand == "-" else path.suffix.lower()
    if isinstance(fmt, ScaledFormat) and suffix not in (".npy", ".txt"):
        raise InputError(_scaled_advice(whole, fmt))
    # A path object cannot end in a slash, so for shards a name with no ending is a folder too.
    is_bare_name = not path.suffix and not operand.startswith("-")
    has_files = whole.shards or whole.parts
    if not is_scaled and (names_a_folder(operand) or (has_files and is_bare_name)):
        folder = Folder(path, session.settings.force, session.fmt)
        folder.check(whole, session.inputs)
        return Destination(operand, whole, lambda source: folder.write(source, session.inputs))
    if len(whole.tensors) > 1 and suffix not in WRITERS and "@" not in path.name:
        raise InputError(
            f"{operand}: an output of {counted(len(whole.tensors), 'tensor')} must end in"
            " .safetensors, or in / for a folder."
        )
    output = session.output(operand)
    other_way = "" if is_scaled else "(or write a .safetensors file)"
    kept = replace(whole, other_files={})
    if not output.holds_checkpoints:
        kept = Source([only_tensor(whole, other_way)])
    return Destination(
        output.name, kept, lambda source: write_output(output, source, session.inputs)
    )
