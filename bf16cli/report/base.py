"""What every function returns: a record that can also show itself."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from bf16cli.random_state import imported_quietly
from bf16cli.report.json import plain

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class Report:
    """Its attributes are the keys of the command's JSON, and `str` gives the command's screen."""

    #: What the command says on stderr about how the inputs were read.
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, record: object, **extras: object) -> Self:
        report = cls.__new__(cls)
        vars(report).update(vars(record), **extras)
        return report

    @property
    def passed(self) -> bool:
        """False where the command would exit with status 1."""
        return True

    def to_dict(self) -> Any:
        """The command's JSON, in which NaN and infinity are strings."""
        return plain(self)

    def draw(self, screen: "Screen") -> None:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        """By what they report, in which one NaN equals another."""
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()

    def __bool__(self) -> bool:
        # Or `assert check(...)` would always hold.
        return self.passed

    def __repr__(self) -> str:
        screen = imported_quietly("bf16cli.report.screen").Screen()
        self.draw(screen)
        return str(screen.text().plain)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))
