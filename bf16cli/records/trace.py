"""Who is to blame for the error at a model's output."""

import math
from collections.abc import Mapping

from bf16cli.frozen import frozen
from bf16cli.records.common import Finding
from bf16cli.records.fields import Omissible, Unlisted


@frozen
class OutputError:
    metric: str
    value: float


@frozen
class NamedError:
    name: str
    metric: str
    value: float


@frozen
class ScriptCall:
    number: int
    of: int


@frozen
class ModuleShare:
    name: str
    share: float


@frozen
class LineShare:
    file: str | None
    line: int | None
    # The op on this line that has the largest share.
    op: str
    share: float
    text: str


@frozen
class CastShare:
    name: str
    kind: str
    share: float


@frozen
class Culprit:
    module: str
    op: str
    file: str | None
    line: int | None
    message: str
    text: str


@frozen
class Remedy:
    keep_f32: list[str]
    error_after: float
    # The kept modules whose results are not cast back.
    f32_results: list[str]
    # The kept weights that need a copy of their own, since a narrow module shares them.
    untie: list[str]
    # The model's inputs that must not be cast.
    f32_inputs: list[str]


@frozen
class ErrorGate:
    # One limit for every metric, or one for each that is named.
    max_error: float | dict[str, float]
    passed: bool


@frozen(kw_only=True)
class TraceRecord:
    model: str
    dtype: str
    # How the model came to be narrow: cast, stored or autocast.
    mode: str
    output: str
    ops: int
    error: OutputError
    outputs: list[NamedError]
    explained: float
    culprit: Culprit | None
    remedy: Remedy | None
    findings: list[Finding]
    modules: list[ModuleShare]
    lines: list[LineShare]
    casts: list[CastShare]
    call: Omissible[ScriptCall] = None
    gate: Omissible[ErrorGate] = None
    # The name of each module's class, under the module's name.
    classes: Unlisted[Mapping[str, str]]
    # The modules' names in the order of their first op.
    order: Unlisted[tuple[str, ...]] = ()

    @property
    def is_explained(self) -> bool:
        if math.isinf(self.error.value) and not self.culprit:
            return False
        return all(finding.id != "unexplained" for finding in self.findings)
