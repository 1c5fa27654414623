"""The one table of the mistakes that kernels make.

A suspect is a function that predicts the output under one mistake. It is named after its cause, as
`bias_missing` is after `bias-missing`. A module is loaded only when one of its suspects is tried.
"""

import importlib
from collections.abc import Iterator

from bf16cli.analysis.judging.standard import Excerpt
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction
from bf16cli.frozen import frozen

# A suspect's module says which outputs it is tried on.
_OF_ANY_OUTPUT = ("casts", "layouts", "marks")
_OF_OPS = ("op_casts", "formulas", "lookalikes")
_OF_MATMUL = ("contractions", "matmuls")
_OF_ATTENTION = ("contractions", "attentions")
_IN_PLACE_OF_OPS = {"compare": (), "matmul": _OF_MATMUL, "attention": _OF_ATTENTION}


@frozen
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

    def predict(self, case: Case[Excerpt]) -> Iterator[Prediction]:
        own_modules = _IN_PLACE_OF_OPS.get(case.sample.standard.subject.op, _OF_OPS)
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
    *_cause("truncation", "casts", "op_casts", "contractions", "attentions"),
    *_cause("ties-away", "casts", "op_casts"),
    *_cause("round-down", "casts", "op_casts"),
    *_cause("round-up", "casts", "op_casts"),
    *_cause("flush-to-zero", "casts", "op_casts", convicts=False),
    *_cause("saturation", "casts"),
    *_cause("overflow", "formulas"),
    *_cause("other-op", "lookalikes"),
    *_cause("unbiased-variance", "formulas"),
    *_cause("misplaced-eps", "formulas"),
    *_cause("zero-padding", "formulas"),
    *_cause("wrong-axis", "formulas"),
    *_cause("bias-missing", "formulas", "matmuls"),
    *_cause("bias-twice", "formulas", "matmuls"),
    *_cause("transposed-b", "matmuls"),
    *_cause("dropped-k-tail", "matmuls"),
    *_cause("stale-k-tail", "matmuls"),
    *_cause("tf32-inputs", "matmuls"),
    *_cause("bf16-inputs", "matmuls"),
    *_cause("split-k-rounded", "matmuls"),
    *_cause("gqa-mapping", "attentions"),
    *_cause("causal-off-by-one", "attentions"),
    *_cause("wrong-mask", "attentions"),
    *_cause("dropped-key-block", "attentions"),
    *_cause("missing-rescale", "attentions"),
    *_cause("scores-rounded", "attentions"),
    *_cause("bf16-accumulator", "formulas", "matmuls", "attentions"),
    *_cause("f16-accumulator", "formulas", "matmuls", "attentions"),
    *_cause("short-accumulator", "formulas", "matmuls"),
    *_cause("layout", "layouts"),
    *_cause("wrong-parameter", "formulas", "attentions"),
    *_cause("scale-factor", "casts", "contractions"),
    *_cause("stepwise", "formulas", convicts=False),
    *_cause("special-values", "formulas", "attentions", "marks", convicts=False),
    *_cause("f32-formula", "formulas", convicts=False),
    *_cause("region", "marks", convicts=False),
)
