"""Memory as gdb's x/4f prints it: each line has an address, and then the numbers stored there."""

import re

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.numbers import CellSpool
from bf16cli.files.text.rows import Blocks
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import quoted

_ADDRESS = r"0x([0-9a-f]{1,16})(?: <[^\n]{1,200}>)?:[ \t]++"
_LINE = re.compile(_ADDRESS + r"(.+)")
# Bit patterns are not read here, since the width of gdb's words need not be that of the values.
START = re.compile(rf"(?:\s*+\(gdb\).*+)*+\s*+{_ADDRESS}(?!0x|0\d)-?(?:\d|nan|inf)")


def read_examined(blocks: Blocks, request: ReadRequest) -> Tensor:
    spool, sizes, before = CellSpool(request, None), set[float](), None
    for first, block in blocks():
        cells = list[str]()
        for number, line in enumerate(map(str.strip, block.split("\n")), first):
            if not line or line.startswith(("(gdb)", "#")):
                continue
            if found := _LINE.fullmatch(line):
                address, row = int(found[1], 16), re.sub(r"\(0x\w+\)", "", found[2]).split()
                sizes |= {(address - before[0]) / before[1]} if before else set()
                before = address, len(row) or 1
                cells += row
            if not found or len(sizes) > 1 or not sizes <= {1, 2, 4, 8, 16}:
                raise InputError(
                    f"{request.place}, line {number}: {quoted(line)} does not go on at the next"
                    " address. Keep one dump, and put # before a line that is not data."
                )
        spool.add(cells)
    request.note("skipped the addresses, which leave no gap.")
    return spool.flat()
