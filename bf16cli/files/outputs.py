"""Writes an OUTPUT in the form that its extension names."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files import npy, safetensors
from bf16cli.files.destination import Destination
from bf16cli.files.inputs import Inputs
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import INTEGER_FORMATS, Format, find_format
from bf16cli.formats.encoding import from_bits, hex_lines, word_type
from bf16cli.formats.printing import exact
from bf16cli.host import Host
from bf16cli.tensors.tensor import Source, Tensor, computed_from

_SUFFIXES = (".npy", ".safetensors", ".bin", ".hex", ".txt")

Chunks = Callable[[Tensor], Iterator[Array]]


@dataclass(frozen=True)
class Output:
    # None is stdout.
    destination: Destination | None
    suffix: str
    fmt: Format
    as_bits: bool = False
    big_endian: bool = False

    @property
    def name(self) -> str:
        return str(self.destination.path) if self.destination else "stdout"

    @property
    def holds_checkpoints(self) -> bool:
        return self.suffix == ".safetensors"


def parse_output(operand: str, fmt: Format, may_replace: bool) -> Output:
    stem, at, written_type = operand.rpartition("@")
    named = find_format(written_type.lower().removesuffix("be")) if at else None
    path = stem if named else operand
    suffix = (".bin" if named else ".txt") if path == "-" else Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"{operand}: an output must end in {', '.join(_SUFFIXES)}, or be -.")
    if named and named is not fmt:
        raise InputError(
            f"{operand} asks for bits of {named.name}, but the format is {fmt.name}."
            f' Add `dtype="{named.name}"`.'
        )
    big_endian = bool(named) and written_type.lower().endswith("be")
    if big_endian and suffix != ".bin":
        raise InputError(f"{operand}: only a .bin file can be big-endian.")
    destination = None if path == "-" else Destination(Path(path), may_replace)
    return Output(destination, suffix, fmt, bool(named), big_endian)


def _write_lines(file: BinaryIO, chunks: Iterable[Array], fmt: Format) -> None:
    @lru_cache(1 << 16)
    def line(word: int) -> str:
        return f"{word if fmt in INTEGER_FORMATS else exact(fmt.value(word))}\n"

    for chunk in chunks:
        file.write("".join(map(line, chunk.tolist())).encode())


def _write(file: BinaryIO, output: Output, source: Source, chunks: Chunks) -> None:
    fmt, tensor = output.fmt, source.tensors[0]
    words = (chunk.view(word_type(fmt)) for chunk in chunks(tensor))
    if output.suffix == ".safetensors":
        safetensors.write(file, source.tensors, source.metadata, chunks)
    elif output.suffix == ".npy" and output.as_bits:
        npy.write(file, tensor.shape, word_type(fmt), words)
    elif output.suffix == ".npy":
        npy.write(file, tensor.shape, np.dtype("<f4"), (from_bits(chunk, fmt) for chunk in words))
    elif output.suffix == ".bin":
        file.writelines((c.byteswap() if output.big_endian else c).tobytes() for c in words)
    elif output.suffix == ".hex" or output.as_bits:
        file.writelines(hex_lines(chunk, fmt) for chunk in words)
    else:
        _write_lines(file, chunks(tensor), fmt)


def chunks_with_progress(source: Source, name: str, host: Host) -> Chunks:
    total, done = sum(tensor.count for tensor in source.tensors), 0

    def chunks(tensor: Tensor) -> Iterator[Array]:
        nonlocal done
        for start, stop in tensor.spans():
            yield tensor.read(start, stop)
            done += stop - start
            host.progress(f"writing {name}", done, total)

    return chunks


def for_safetensors(source: Source, host: Host) -> Source:
    """With the values of each format that safetensors has no dtype for as f32."""

    def widened(tensor: Tensor) -> Tensor:
        if not tensor.element.fmt or safetensors.has_dtype(tensor.element):
            return tensor
        host.note(f"values of {tensor.element.name} go into safetensors as F32.")
        return computed_from(tensor, tensor.values)

    return replace(source, tensors=list(map(widened, source.tensors)))


def write_output(output: Output, source: Source, inputs: Inputs) -> None:
    """The source's float tensors already hold the output's format."""
    host, destination = inputs.options.host, output.destination
    source = for_safetensors(source, host) if output.holds_checkpoints else source
    with destination.writing() if destination else nullcontext(sys.stdout.buffer) as file:
        _write(file, output, source, chunks_with_progress(source, output.name, host))
        file.flush()
        inputs.confirm_unchanged()
