"""The table of writers, and an OUTPUT operand, whose ending chooses one."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.destination import Destination
from bf16cli.files.inputs import Inputs
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format, find_format
from bf16cli.formats.encoding import word_type
from bf16cli.reporter import Reporter
from bf16cli.tensors.tensor import Source, Tensor


class FileWriter(NamedTuple):
    # A module of this package with `write(file, source, output)`, imported when it is needed.
    module: str
    # Otherwise the source has exactly one tensor.
    holds_checkpoints: bool = False


WRITERS = {
    ".npy": FileWriter("npy"),
    ".safetensors": FileWriter("safetensors", holds_checkpoints=True),
    ".bin": FileWriter("raw"),
    ".hex": FileWriter("text.writer"),
    ".txt": FileWriter("text.writer"),
}


@fast_dataclass
class Output:
    # None is stdout.
    destination: Destination | None
    suffix: str
    fmt: Format
    reporter: Reporter
    as_bits: bool = False
    big_endian: bool = False

    @property
    def name(self) -> str:
        return str(self.destination.path) if self.destination else "stdout"

    @property
    def holds_checkpoints(self) -> bool:
        return WRITERS[self.suffix].holds_checkpoints

    def words(self, source: Source) -> Iterator[Array]:
        """The bit patterns of the source's one tensor, chunk by chunk."""
        (tensor,) = source.tensors
        return (tensor.read(*span).view(word_type(self.fmt)) for span in tensor.spans())


def parse_output(operand: str, fmt: Format, may_replace: bool, reporter: Reporter) -> Output:
    stem, at, written_type = operand.rpartition("@")
    named = find_format(written_type.lower().removesuffix("be")) if at else None
    path = stem if named else operand
    stdout_suffix = ".bin" if named else ".txt"
    suffix = stdout_suffix if path == "-" else Path(path).suffix.lower()
    if suffix not in WRITERS:
        raise InputError(f"{operand}: an output must end in {', '.join(WRITERS)}, or be -.")
    if named and named is not fmt:
        raise InputError(
            f"{operand} asks for bits of {named.name}, but the format is {fmt.name}."
            f' Add `dtype="{named.name}"`.'
        )
    big_endian = bool(named) and written_type.lower().endswith("be")
    if big_endian and suffix != ".bin":
        raise InputError(f"{operand}: only a .bin file can be big-endian.")
    destination = None if path == "-" else Destination(Path(path), may_replace)
    return Output(destination, suffix, fmt, reporter, as_bits=bool(named), big_endian=big_endian)


def with_progress(source: Source, name: str, reporter: Reporter) -> Source:
    """Its tensors report how much of the whole has been read for writing."""
    total, done = sum(tensor.count for tensor in source.tensors), 0

    def reporting(tensor: Tensor) -> Tensor:
        def read(start: int, stop: int) -> Array:
            nonlocal done
            done += stop - start
            reporter.progress(f"writing {name}", done, total)
            return tensor.read(start, stop)

        return replace(tensor, read=read)

    return replace(source, tensors=list(map(reporting, source.tensors)))


def write_output(output: Output, source: Source, inputs: Inputs) -> None:
    """The source's float tensors must already hold the output's format."""
    writer = import_module(f"bf16cli.files.{WRITERS[output.suffix].module}")
    destination = output.destination
    with destination.writing() if destination else nullcontext(sys.stdout.buffer) as file:
        writer.write(file, with_progress(source, output.name, output.reporter), output)
        file.flush()
        inputs.confirm_unchanged()
