"""Writes one value, or one hex word, to a line."""

from functools import lru_cache
from typing import BinaryIO

from bf16cli.files.outputs import Output
from bf16cli.formats.elements import INTEGER_FORMATS
from bf16cli.formats.encoding import hex_lines
from bf16cli.formats.printing import exact
from bf16cli.tensors.tensor import Source


def write(file: BinaryIO, source: Source, output: Output) -> None:
    fmt, (tensor,) = output.fmt, source.tensors
    if output.suffix == ".hex" or output.as_bits:
        file.writelines(hex_lines(words, fmt) for words in output.words(source))
        return

    @lru_cache(1 << 16)
    def line(stored: int) -> str:
        return f"{stored if fmt in INTEGER_FORMATS else exact(fmt.value(stored))}\n"

    for span in tensor.spans():
        file.write("".join(map(line, tensor.read(*span).tolist())).encode())
