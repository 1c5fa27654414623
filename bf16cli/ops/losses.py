"""PyTorch's CPU binary cross-entropy. `t` is the target, `q` pos_weight, `g` the gradient."""

from typing import Any

from bf16cli.ops.op import POS_WEIGHT, WEIGHT, Domain, Family, Forms, Input, Op, Role, X
from bf16cli.report.ids import Id


def _doubt_the_targets(value: float) -> str:
    if value == -1:
        return "Map labels of -1 and +1 to 0 and 1."
    return "The predictions come first, then the targets."


_PROBABILITY = Input(
    "p", domain=Domain("a probability", 0, 1, lambda _: "If these are logits, use bce_with_logits.")
)
_TARGET = Input("t", Role.TARGET, domain=Domain("a target", 0, 1, _doubt_the_targets))


def _stepwise(usual: str, accurate: str | None = None, **others: Any) -> Forms:
    return Forms(usual, accurate, pytorch=(usual,), **others)


def _logit_gradient(positive: str) -> str:
    # Near 0 both logistic terms are close to one half, so their difference is taken from tanh.
    return (
        f"a = 1 - t; b = {positive}; g*where(abs(x) < 1,"
        " ((a - b) + (a + b)*tanh(x/2))/2, a*logistic(x) - b*logistic(-x))"
    )


def _logit_loss(positive: str) -> str:
    return (
        f"v = finite(x); s = log1p(exp(-abs(x))); a = 1 - t; b = {positive};"
        " a*(max(v, 0) + s) + b*(max(-v, 0) + s)"
    )


def _through_logistic(positive: str) -> str:
    return f"s = logistic(x); -({positive}*log(s) + (1 - t)*log(1 - s))"


LOSSES = (
    Op(
        "bce",
        Family.LOSS,
        "binary cross-entropy of probabilities",
        _stepwise(
            "(t - 1)*max(log1p(-p), -100) - t*max(log(p), -100)",
            # log is twice as quick as log1p, once it is given back what 1 - p loses of a tiny p.
            quick=(
                "s = 1 - p; (t - 1)*max(log(s) + (1 - s - p), -100) - t*max(log(p), -100)",
                "a = 1 - t; s = a - p; 0 - max(log(abs(s)) + (a - s - p), -100)",
            ),
            textbook=(
                "-(t*log(p) + (1 - t)*log(1 - p))",
                "-(t*max(log(p), -100) + (1 - t)*max(log(1 - p), -100))",
            ),
        ),
        backward=_stepwise(
            "g*(p - t)/max((1 - p)*p, 1e-12)", textbook=("g*((1 - t)/(1 - p) - t/p)",)
        ),
        inputs=(_PROBABILITY, _TARGET),
        optional_inputs=(WEIGHT,),
        system="PyTorch",
        findings=(Id.SATURATED_PROBABILITY, Id.EPSILON_UNDERFLOW),
    ),
    Op(
        "bce_with_logits",
        Family.LOSS,
        "binary cross-entropy of logits",
        _stepwise(
            "(1 - t)*x - log_sigmoid(x)",
            _logit_loss("t"),
            textbook=(
                _through_logistic("t"),
                "(1 - t)*x + log1p(exp(-x))",
                "log1p(exp(x)) - t*x",
                "log(1 + exp(x)) - t*x",
                "max(x, 0) - x*t + log1p(exp(-abs(x)))",
                "max(x, 0) - x*t + log(1 + exp(-abs(x)))",
            ),
        ),
        backward=_stepwise("(logistic(x) - t)*g", _logit_gradient("t")),
        inputs=(X, _TARGET),
        optional_inputs=(WEIGHT, POS_WEIGHT),
        with_pos_weight=(
            _stepwise(
                "(1 - t)*x - log_sigmoid(x)*((q - 1)*t + 1)",
                _logit_loss("q*t"),
                textbook=(_through_logistic("q*t"),),
            ),
            _stepwise("((q*t + 1 - t)*logistic(x) - q*t)*g", _logit_gradient("q*t")),
        ),
        system="PyTorch",
    ),
)
