"""What passes between the command's process and the script's. It loads nothing heavy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from bf16cli.fast_dataclass import fast_dataclass

if TYPE_CHECKING:
    from bf16cli.commands.trace.record import TraceRecord

# Beside the outcome lies a file with this suffix, which grows by a byte with each model call.
COUNT_SUFFIX = ".calls"
# Another has a line for each way in which a model ran unseen. Forked children add to it too.
MISSED_SUFFIX = ".missed"


@fast_dataclass
class ScriptRequest:
    """What the command asks for. It is passed as JSON."""

    # The file to which the outcome is written.
    path: str
    call: int | None
    dtype: str | None
    metric: str | None
    max_error: float | dict[str, float]


@fast_dataclass
class ScriptOutcome:
    """What the command reads back. It is saved after each call, as the script may crash."""

    record: "TraceRecord | None"
    # The numbers of the calls that could not be examined, under the lines that say why.
    refusals: Mapping[tuple[str, ...], Sequence[int]]
    # The ways in which the script ran a model unseen.
    missed: Sequence[str] = ()
