"""The one table of the mistakes that kernels make.

A suspect is a function that predicts the output under one mistake. It is named after its cause, as
`bias_missing` is after `bias-missing`. A module is loaded only when one of its suspects is tried.
"""

import importlib
from collections.abc import Iterator

from bf16cli.commands.check.faults.prediction import Case, Prediction
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.reference.base import ReferenceSample

# A suspect's module says which outputs it is tried on.
_OF_ANY_OUTPUT = ("casts", "layouts", "unpredicted")
_OF_OPS = ("op_casts", "formula", "other_ops")
_OF_MATMUL = ("contraction", "matmul")
_OF_ATTENTION = ("contraction", "attention")
_IN_PLACE_OF_OPS = {"compare": (), "matmul": _OF_MATMUL, "attention": _OF_ATTENTION}


@fast_dataclass
class Suspect:
    # Of the cause that it names.
    id: str
    module: str
    # Whether a close fit fails an output whose every element is within the allowance.
    convicts: bool

    @property
    def sees_through_noise(self) -> bool:
        """Whether it is tried even where every error could be the noise of f32."""
        return self.module in (*_OF_MATMUL, *_OF_ATTENTION) or self.id == "narrow-output"

    def predict(self, case: Case[ReferenceSample]) -> Iterator[Prediction]:
        own_modules = _IN_PLACE_OF_OPS.get(case.sample.reference.subject.op, _OF_OPS)
        if self.module in (*_OF_ANY_OUTPUT, *own_modules):
            module = importlib.import_module(f"{__name__}.{self.module}")
            yield from getattr(module, self.id.replace("-", "_"))(case)


def _cause(name: str, *modules: str, convicts: bool = True) -> list[Suspect]:
    """`modules` are those that have a suspect for it."""
    return [Suspect(name, module, convicts) for module in modules]


# Simplest first: a later one is named only if it explains clearly more.
SUSPECTS = (
    *_cause("via-f32", "casts", convicts=False),
    *_cause("narrow-output", "casts"),
    *_cause("truncation", "casts", "op_casts", "contraction", "attention"),
    *_cause("ties-away", "casts", "op_casts"),
    *_cause("round-down", "casts", "op_casts"),
    *_cause("round-up", "casts", "op_casts"),
    *_cause("flush-to-zero", "casts", "op_casts", convicts=False),
    *_cause("saturation", "casts"),
    *_cause("overflow", "formula"),
    *_cause("other-op", "other_ops"),
    *_cause("unbiased-variance", "formula"),
    *_cause("misplaced-eps", "formula"),
    *_cause("zero-padding", "formula"),
    *_cause("wrong-axis", "formula"),
    *_cause("bias-missing", "formula", "matmul"),
    *_cause("bias-twice", "formula", "matmul"),
    *_cause("transposed-b", "matmul"),
    *_cause("dropped-k-tail", "matmul"),
    *_cause("stale-k-tail", "matmul"),
    *_cause("tf32-inputs", "matmul"),
    *_cause("bf16-inputs", "matmul"),
    *_cause("split-k-rounded", "matmul"),
    *_cause("gqa-mapping", "attention"),
    *_cause("causal-off-by-one", "attention"),
    *_cause("wrong-mask", "attention"),
    *_cause("dropped-key-block", "attention"),
    *_cause("missing-rescale", "attention"),
    *_cause("scores-rounded", "attention"),
    *_cause("bf16-accumulator", "formula", "matmul", "attention"),
    *_cause("f16-accumulator", "formula", "matmul", "attention"),
    *_cause("short-accumulator", "formula", "matmul"),
    *_cause("layout", "layouts"),
    *_cause("wrong-parameter", "formula", "attention"),
    *_cause("scale-factor", "casts", "contraction"),
    *_cause("stepwise", "formula", convicts=False),
    *_cause("special-values", "formula", "attention", "unpredicted", convicts=False),
    *_cause("f32-formula", "formula", convicts=False),
    *_cause("region", "unpredicted", convicts=False),
)
