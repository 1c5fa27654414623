"""One kernel's output on one input, with the truth about it, and how a verdict is scored."""

from collections import Counter
from dataclasses import dataclass, field

import bf16cli


@dataclass(frozen=True)
class Trial:
    name: str
    # The arguments of `check`: an op or a formula, then its inputs. Empty for `compare`.
    call: tuple
    # A NumPy or PyTorch array in the kernel's own dtype.
    got: object
    # The f64 result, computed without bf16cli. The usual tolerances are applied to it.
    reference: object
    is_correct: bool
    # The causes that describe a fault rightly. If there are none, any cause is a wrong one.
    causes: tuple = ()
    options: dict = field(default_factory=dict)

    def report(self):
        if self.call:
            return bf16cli.check(*self.call, got=self.got, **self.options)
        return bf16cli.compare(self.got, self.reference, **self.options)

    def outcome(self):
        report = self.report()
        if self.is_correct:
            return "passed" if report.passed else "false alarm"
        if report.passed:
            return "missed"
        if report.cause.id in self.causes:
            return "named"
        if report.cause.id != "unexplained":
            return "wrong cause"
        return "unnamed" if self.causes else "caught"


def outcomes(trials):
    """The trials' names, by outcome."""
    names = {}
    for trial in trials:
        names.setdefault(trial.outcome(), []).append(trial.name)
    return names


def counts(names):
    return Counter({outcome: len(each) for outcome, each in names.items()})
