"""Runs the console examples of the README and the manual.

Run this file to write their output, and the manual's picture, afresh. That needs PyTorch.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text
from support import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PICTURE = ROOT / "docs" / "report.svg"
_PICTURED = "bf16 check gelu pre_gelu.npy --got gelu_torch_bf16_bits.npy@bf16 --top 3"
_BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.S)
# These need PyTorch, and their last digits vary with the processor.
TRACES = re.compile(r"(?<=```text\n)\$ (?:bf16 trace|bf16 diff|python).*?(?=```)", re.S)
# A command may carry a here-document, which ends at EOF.
_COMMAND = re.compile(r"^\$ (.*<<'EOF'\n(?s:.*?)\nEOF|.*)$", re.M)
_FUNCTIONS = 'bf16() { "$PYTHON" -m bf16cli "$@"; }; python() { "$PYTHON" "$@"; }\n'


def _run(command, folder, **settings):
    plain = {key: value for key, value in os.environ.items() if "COLOR" not in key}
    environment = {
        **plain,
        "PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT),
        "COLUMNS": "80",
        **settings,
    }
    return subprocess.run(
        ["bash", "-c", _FUNCTIONS + command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ).stdout


def refreshed(page, blocks=_BLOCK):
    """The page with real output. The README runs above examples/, and the manual in it."""
    with tempfile.TemporaryDirectory() as scratch:
        examples = shutil.copytree(EXAMPLES, Path(scratch, "examples"))
        folder = scratch if page.parent == ROOT else examples

        def transcript(block):
            return "".join(f"$ {line}\n{_run(line, folder)}" for line in _COMMAND.findall(block[0]))

        return blocks.sub(transcript, page.read_text(encoding="utf-8"))


def picture():
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(_run(_PICTURED, EXAMPLES, FORCE_COLOR="1", TERM="xterm").rstrip()))
    drawing = console.export_svg(title=_PICTURED, theme=MONOKAI, unique_id="report")
    drawing = drawing.replace("<text ", '<text xml:space="preserve" ')
    # The picture must not fetch a font from anywhere.
    return re.sub(r"@font-face \{.*?\}", "", drawing, flags=re.S)


if __name__ == "__main__":
    for path in PAGES:
        for blocks in (_BLOCK, TRACES):
            path.write_text(refreshed(path, blocks), encoding="utf-8")
    PICTURE.write_text(picture(), encoding="utf-8")
