"""The functions that formulas are made of, on f32 or f64 arrays."""

from collections.abc import Callable

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, has_nan, select

# Past every format's range, yet its cube is still a finite double.
_HUGE = 1e100


@fast_dataclass
class Primitive:
    run: Callable[..., Array]
    # The result is one of the operands, perhaps negated, or a truth value: nothing to round.
    is_exact: bool = False
    # Rough time per element, where one table lookup is 4.
    cost: int = 1
    needs_f64: bool = False
    # Replaces the way through f64, where that would change a result.
    in_f32: Callable[..., Array] | None = None


def through_f64(function: Callable[..., Array]) -> Callable[..., Array]:
    """NumPy's own f32 functions vary with the CPU, and cancellation magnifies that."""

    def run(*args: Array) -> Array:
        return function(*(arg.astype(np.float64) for arg in args)).astype(np.float32)

    return run


def _transcendental(function: Callable[..., Array]) -> Primitive:
    return Primitive(function, cost=8, needs_f64=True)


def _special(name: str) -> Primitive:
    def run(values: Array) -> Array:
        from scipy import special

        result: Array = getattr(special, name)(values)
        return result

    return _transcendental(run)


def _test(function: Callable[..., Array]) -> Primitive:
    return Primitive(lambda *args: function(*args).astype(args[0].dtype), is_exact=True)


def _is_plain_bound(bound: Array) -> bool:
    """Clipping is quicker than choosing, but differs on a NaN or a signed zero."""
    return bound.size == 1 and abs(bound.item()) > 0


def _max(first: Array, second: Array) -> Array:
    if _is_plain_bound(second):
        return first.clip(second.item(), np.inf)
    return select(first < second, second, first)


def _min(first: Array, second: Array) -> Array:
    if _is_plain_bound(second):
        return first.clip(-np.inf, second.item())
    return select(second < first, second, first)


def _finite(values: Array) -> Array:
    """Replaces infinity by a huge number, so that its product with 0 is 0, as in the limit."""
    bound = min(_HUGE, float(np.finfo(values.dtype).max))
    return values.clip(-bound, bound)


def _power_in_f32(base: Array, exponent: Array) -> Array:
    """As C's powf, in which a signalling NaN gives NaN even to the power 0. Widening quiets it."""
    result = through_f64(np.power)(base, exponent)
    for operand in filter(has_nan, (base, exponent)):
        is_signalling = np.isnan(operand) & (operand.view(np.uint32) & 1 << 22 == 0)
        result = np.where(is_signalling, np.float32(np.nan), result)
    return result


PRIMITIVES = {
    "add": Primitive(np.add),
    "sub": Primitive(np.subtract),
    "mul": Primitive(np.multiply),
    "div": Primitive(np.divide),
    "sqrt": Primitive(np.sqrt, cost=2),
    "round": Primitive(np.rint),
    "floor": Primitive(np.floor),
    "ceil": Primitive(np.ceil),
    "finite": Primitive(_finite),
    "neg": Primitive(np.negative, is_exact=True),
    "abs": Primitive(np.abs, is_exact=True),
    "max": Primitive(_max, is_exact=True, cost=3),
    "min": Primitive(_min, is_exact=True, cost=3),
    "where": Primitive(lambda test, a, b: select(test != 0, a, b), is_exact=True, cost=4),
    "pow": Primitive(np.power, cost=8, needs_f64=True, in_f32=_power_in_f32),
    **{
        name: _transcendental(getattr(np, name))
        for name in ("exp", "expm1", "log", "log1p", "log10", "sin", "cos", "tan", "tanh")
    },
    **{name: _special(name) for name in ("erf", "erfc", "ndtr")},
    **{name: _test(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    "and": _test(np.logical_and),
    "lt": _test(np.less),
    "le": _test(np.less_equal),
    "gt": _test(np.greater),
    "ge": _test(np.greater_equal),
    "eq": _test(np.equal),
    "ne": _test(np.not_equal),
}
