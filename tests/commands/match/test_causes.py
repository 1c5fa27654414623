"""The cause that `match` names for a failure."""

import inspect
import json
from functools import partial

import pytest

from bf16cli import match

torch = pytest.importorskip("torch")
from commands.match.helpers import failing, fused, normal, swish  # noqa: E402

functional = torch.nn.functional
pytestmark = pytest.mark.usefixtures("torch")


def test_the_cause_is_a_line_of_the_reference():
    report = match(fused(lambda x: x * torch.sigmoid(x * 1.7)), swish, normal(16, 32))
    line = inspect.getsourcelines(swish)[1] + 1
    assert (report.cause.id, report.cause.file, report.cause.line) == (
        "wrong-parameter",
        inspect.getfile(swish),
        line,
    )
    record = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert set(record["cause"]) == {"id", "file", "line", "message"}
    assert {"name", "verdict", "reason", "where"} <= set(record["outputs"][0])
    assert max(map(len, str(report).splitlines())) <= 80


def test_the_causes_of_compare_are_named_too():
    def truncating(x):
        return (swish(x.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()

    x = normal(32, 32)
    assert match(truncating, swish, x).cause.id == "truncation"
    assert match(lambda x: fused(swish)(x).T, swish, x).cause.id == "layout"


def test_modules_with_other_values_are_told_so():
    first, second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    assert match(first, second, normal(4, 8, dtype=torch.float32)).cause.id == "parameters-differ"


def test_an_alteration_is_not_named_for_an_infinite_error():
    def masked(value, x):
        return x.masked_fill(x > 0, value)

    assert match(partial(masked, -1e4), partial(masked, -torch.inf), normal(64)).cause.line is None


def cause_of(kernel, reference, x):
    found = match(kernel, reference, x).cause
    return found and found.id


@pytest.mark.parametrize(("meant", "computed"), [("none", "tanh"), ("tanh", "none")])
def test_the_other_gelu_is_found_within_the_noise(meant, computed):
    def gelu(form):
        return lambda x: functional.gelu(x * 1.25, approximate=form)

    assert cause_of(fused(gelu(computed)), gelu(meant), normal(1024) * 2) == "other-op"


@pytest.mark.parametrize(
    "reference",
    [lambda x: functional.layer_norm(x, (4, 16)), lambda x: functional.group_norm(x, 1)],
    ids=["layer", "group"],
)
def test_an_unbiased_variance_is_named_inside_a_norm(reference):
    def kernel(x):
        variance, mean = torch.var_mean(x, (1, 2), keepdim=True)
        return (x - mean) / (variance + 1e-5).sqrt()

    x = normal(8, 4, 16, dtype=torch.float16)
    assert cause_of(fused(kernel), reference, x) == "unbiased-variance"


def test_an_unbiased_variance_is_named_where_only_a_gradient_shows_it():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            variance, mean = torch.var_mean(x.float(), -1, keepdim=True)
            context.scale = (variance + 1e-5).rsqrt()
            context.normed = (x - mean) * context.scale
            return (context.normed + 64).to(x.dtype)

        @staticmethod
        def backward(context, grad):
            along = context.normed * (grad * context.normed).mean(-1, keepdim=True)
            return context.scale * (grad - grad.float().mean(-1, keepdim=True) - along)

    x = normal(64, 32, grad=True)
    report = match(Kernel.apply, lambda x: functional.layer_norm(x, (32,)) + 64, x)
    assert report.outputs[0].verdict != "fail"
    assert report.cause.id == "unbiased-variance"


def test_a_derivative_that_is_left_out_is_named():
    def straight_through(x):
        return x + (x.tanh() - x).detach()

    x = normal(64, grad=True)
    assert cause_of(fused(straight_through), lambda x: x.tanh(), x) == "missing-step"


@pytest.mark.parametrize("is_first", [True, False])
def test_a_path_that_only_one_gradient_lacks_is_never_placed_on_the_other(is_first):
    def reference(x, w):
        first = x * w
        second = x * w.flip(0)
        return first + second

    def kernel(x, w):
        cut, whole = (w, w.flip(0)) if is_first else (w.flip(0), w)
        return x.detach() * cut + x * whole

    x, w = (normal(64, grad=True, seed=n) for n in (0, 1))
    report = match(fused(kernel), reference, x, w)
    assert list(failing(report)) == ["gradient of x"]
    assert report.cause.line in (None, reference.__code__.co_firstlineno + (1 if is_first else 2))


def test_a_constant_is_fitted_to_the_precision_of_f32():
    def layer(scale, x):
        return functional.gelu(x + x.sin().sin() * scale)

    x = normal(800, dtype=torch.float32)
    assert cause_of(partial(layer, 0.26), partial(layer, 0.25), x) == "wrong-parameter"


def test_the_untouched_part_of_a_cache_does_not_favour_a_fitted_factor():
    def reference(cache, k):
        cache[:6] = k * k.square().mean(-1, keepdim=True).rsqrt()

    def kernel(cache, k):
        cache[:6] = k / (k.square().sum(-1, keepdim=True) / 31).sqrt()

    cache, k = (normal(rows, 32, dtype=torch.float32, seed=rows) for rows in (500, 6))
    assert match(kernel, reference, cache, k).cause.id == "unbiased-variance"
