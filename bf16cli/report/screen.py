"""A page of Rich text and tables. Nothing on it is read as markup, and no number is cut."""

import io
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bf16cli.text import printable

if TYPE_CHECKING:
    from bf16cli.report.records import Finding

WIDTH = 80
# These stay legible on light and dark backgrounds, as yellow and white do not.
GOOD, BAD, NOTICE, ACCENT, FAINT = "bold green", "bold red", "bold magenta", "cyan", "dim"
_INDENT = "  "
_UNBOUNDED = 10_000
# So short a name on a line of its own would only make a table ragged.
_SHORT_NAME = 10
# For an output that is not Unicode. One character for one, so that tables stay aligned.
_IN_ASCII = str.maketrans("≤→·±┄━▁▂▃▄▅▆▇█", "<>.+-=..::||##")

Cell = str | Text
# A title, and a cell for each row.
Column = tuple[str, Sequence[Cell]]


def styled(text: Cell, style: str = "") -> Text:
    return text if isinstance(text, Text) else Text(printable(text), style)


def faint(text: str) -> Text:
    return styled(text, FAINT)


def badge(passed: bool) -> Text:
    return styled("PASS  ", GOOD) if passed else styled("FAIL  ", BAD)


def bar(share: float, width: int = 10) -> Text:
    """Any share of half a percent or more is visible."""
    filled = max(round(share * width), 1 if share >= 0.005 else 0)
    return Text.assemble(("█" * filled, ACCENT), ("·" * (width - filled), FAINT))


def spark(count: float, most: float) -> Text:
    """One character whose height shows the count, and which any count above zero makes visible."""
    return Text("▁▂▃▄▅▆▇█"[round(7 * count / most)] if count else " ", ACCENT)


class Screen:
    def __init__(self, console: Console | None = None, spell: Callable[[str], str] = str) -> None:
        """`spell` rewrites the options that sentences name in backticks, for example as flags."""
        self.console = console or Console(file=io.StringIO(), force_jupyter=False)
        self.width = min(WIDTH, self.console.width) if console and console.is_terminal else WIDTH
        self.spell = spell
        self.lines: list[Text] = []

    @classmethod
    def on(cls, file: IO[str], spell: Callable[[str], str]) -> "Screen":
        return cls(Console(file=file, highlight=False), spell)

    def title(self, *parts: str) -> None:
        """Empty parts are left out."""
        first, *rest = filter(None, parts)
        line = styled(first, "bold")
        for part in rest:
            if len(line) + len(part) + 3 > self.width:
                self.lines.append(line)
                line = styled(_INDENT + part)
            else:
                line.append(styled(f" · {part}"))
        self.lines.append(line)

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())

    def line(self, *parts: Cell) -> None:
        line = Text.assemble(_INDENT, *map(styled, parts))
        line.rstrip()
        self.lines.append(line)

    def paragraph(self, text: str, lead: Cell = "", style: str = "") -> None:
        """Wrapped between words, with later lines under the first one's text."""
        lead = styled(lead)
        room = max(20, self.width - len(_INDENT) - len(lead))
        wrapped = textwrap.wrap(
            printable(self.spell(text)), room, break_long_words=False, break_on_hyphens=False
        )
        for number, part in enumerate(wrapped):
            self.line(" " * len(lead) if number else lead, styled(part, style))

    def findings(self, findings: Sequence["Finding"]) -> None:
        self.gap()
        for finding in findings:
            self.paragraph(finding.message, styled("! ", NOTICE))
        self.gap()

    def _laid_out(
        self, header: Sequence[Cell], rows: Sequence[Sequence[Cell]], align: str
    ) -> list[Text]:
        table = Table(box=None, pad_edge=False, show_header=bool(header), header_style=FAINT)
        for number in range(len(header or rows[0])):
            is_left = align[min(number, len(align) - 1)] == "l"
            title = styled(header[number]) if header else ""
            table.add_column(title, justify="left" if is_left else "right", no_wrap=True)
        for row in rows:
            table.add_row(*map(styled, row))
        options = self.console.options.update(width=_UNBOUNDED)
        lines = [
            Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            for segments in self.console.render_lines(table, options, pad=False)
        ]
        for line in lines:
            line.rstrip()
        return lines

    def table(
        self, header: Sequence[Cell], rows: Iterable[Sequence[Cell]], align: str = "lr"
    ) -> None:
        """`align` has l or r for each column; its last letter repeats.

        A long first cell that would make the table too wide takes a line of its own. If that is
        not enough, the other columns are shared between two tables.
        """
        rows = list(rows)
        if not rows:
            return
        lines = self._laid_out(header, rows, align)
        excess = max(map(len, lines)) + len(_INDENT) - self.width
        every = [header, *rows] if header else rows
        # How wide the first column may be.
        room = max(len(row[0]) for row in every) - excess
        longest = max(len(row[0]) for row in rows)
        if room < (longest if longest <= _SHORT_NAME else 0) and len(rows[0]) > 2:
            half = (len(rows[0]) + 1) // 2
            self.table(header[:half], [row[:half] for row in rows], align)
            self.gap()
            rest = align[0] + (align[half:] or align[-1])
            self.table([*header[:1], *header[half:]], [[row[0], *row[half:]] for row in rows], rest)
            return
        if excess > 0:

            def narrowed(row: Sequence[Cell]) -> Sequence[Cell]:
                return ["", *row[1:]] if row and len(row[0]) > room else row

            lines = self._laid_out(narrowed(header), [*map(narrowed, rows)], align)
        if header:
            self.line(lines.pop(0))
        for row, line in zip(rows, lines, strict=True):
            if len(row[0]) > room:
                self.line(row[0])
            self.line(line)

    def columns(self, columns: Sequence[Column], align: str = "lr") -> None:
        """A table that is given column by column, which suits one with optional columns."""
        titles, cells = zip(*columns, strict=True)
        self.table(titles, zip(*cells, strict=True), align)

    def facts(self, rows: Iterable[tuple[str, Cell] | None]) -> None:
        """Labels beside values. Plain values wrap."""
        present = [row for row in rows if row]
        width = max((len(label) for label, _ in present), default=0) + 2
        for label, value in present:
            lead = styled(label.ljust(width), FAINT)
            if isinstance(value, Text):
                self.line(lead, value)
            else:
                self.paragraph(value, lead)

    def text(self) -> Text:
        page = Text("\n").join(self.lines)
        page.rstrip()
        return page

    def show(self) -> None:
        page = self.text()
        if self.console.options.ascii_only:
            page.plain = page.plain.translate(_IN_ASCII)
        self.console.print(page, soft_wrap=True)
