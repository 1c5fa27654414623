"""Shadows of any callable, against real runs of the same code in the wide format."""

import copy

import pytest

torch = pytest.importorskip("torch")
from bf16cli.dispatch.listener import ShadowListener  # noqa: E402
from bf16cli.dispatch.shadow_run import run_with_shadows  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def normal(*shape, dtype=BF16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def writes_through_views(x):
    y = x * 3
    y[::2] += 0.1
    y.mT[1].mul_(1.7)
    return y.flatten()[3:]


def gradient(x):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        (x @ x).softmax(-1).square().sum().backward()
    return x.grad


def optimizer_steps(x):
    weight = torch.nn.Parameter(x.clone())
    optimizer = torch.optim.SGD([weight], lr=1e-3, momentum=0.9)
    for _ in range(3):
        weight.grad = weight.detach().sin()
        optimizer.step()
    return weight


FUNCTIONS = [
    lambda x: (x + 100) - 100,
    lambda x: torch.nn.functional.layer_norm(x @ x, (8,)).tanh(),
    lambda x: torch.linspace(0.1, 1, 8, dtype=x.dtype) * x,
    lambda x: torch.add(x, x / 3, out=torch.empty_like(x)),
    lambda x: torch.cat(x.div(7).chunk(2)[::-1]).cumsum(0),
    writes_through_views,
    gradient,
    optimizer_steps,
]


@pytest.mark.parametrize(("narrow", "wide"), [(BF16, F32), (F16, F32), (BF16, F64), (F32, F64)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_outputs_are_the_real_runs_and_shadows_are_a_wide_runs(function, narrow, wide):
    x = normal(8, 8, dtype=narrow)
    result = run_with_shadows(function, (x,), dtype=wide)
    output, shadow = result.outputs.floats["output"], result.shadows["output"]
    assert torch.equal(output, function(x).float())
    tolerance = 16 * torch.finfo(wide).eps
    torch.testing.assert_close(shadow, function(x.to(wide)), rtol=tolerance, atol=tolerance)
    assert not torch.equal(shadow, output.to(wide))
    assert result.gaps == []


def test_a_module_under_autocast_has_the_shadow_of_a_run_without():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 8), normal(4, 8, dtype=F32)
    with torch.autocast("cpu", BF16):
        result, real = run_with_shadows(model, (x,)), model(x)
    assert torch.equal(result.outputs.floats["output"], real.float())
    torch.testing.assert_close(result.shadows["output"], model(x))


def test_outputs_are_named_and_one_that_no_op_made_is_its_own_shadow():
    x = normal(4)
    result = run_with_shadows(lambda x, by: {"same": x, "more": (x * by, x > 0)}, (x,), {"by": 3})
    assert list(result.shadows) == ["same", "more[0]"]
    assert list(result.outputs.discrete) == ["more[1]"]
    assert torch.equal(result.shadows["same"], x.float())


def test_shadows_follow_the_decisions_of_the_real_run():
    # In bf16 both sums are 256, so the first is the largest. In f32 the second is.
    x = torch.tensor([0.25, 0.5], dtype=BF16)
    result = run_with_shadows(lambda x: (x + 256).gather(0, (x + 256).argmax()), (x,))
    assert result.shadows["output"].item() == 256.25


def test_the_shadow_has_the_same_random_numbers():
    result = run_with_shadows(lambda x: x + torch.randn_like(x), (normal(999),))
    torch.testing.assert_close(
        result.outputs.floats["output"], result.shadows["output"], rtol=2**-7, atol=2**-6
    )


class Ops(ShadowListener):
    def __init__(self):
        self.locations, self.modules = [], []

    def on_op(self, op):
        self.locations.append(op.location)

    def on_module_return(self, module, outputs, shadows):
        self.modules.append(module)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return x.mT * 2


def test_a_listener_hears_of_each_op_with_its_module_and_line():
    listener, model = Ops(), torch.nn.Sequential(Doubled(), torch.nn.Tanh())
    run_with_shadows(model, (normal(2, 2),), listener=listener)
    first, second = listener.locations
    assert first == ("mul", "0", __file__, Doubled.forward.__code__.co_firstlineno + 1)
    assert (second.op, second.module) == ("tanh", "1")
    assert listener.modules == ["0", "1", ""]


def test_shadows_start_again_after_an_op_that_has_no_wide_form():
    def only_bf16(x):
        if x.dtype != BF16:
            raise TypeError(x.dtype)
        return x / 3

    with torch.library._scoped_library("shadow_test", "DEF") as library:
        library.define("only_bf16(Tensor x) -> Tensor")
        library.impl("only_bf16", only_bf16, "CPU")
        x = normal(16)
        result = run_with_shadows(lambda x: torch.ops.shadow_test.only_bf16(x * 7) * 5, (x,))
    assert [gap.op for gap in result.gaps] == ["only_bf16"]
    assert torch.equal(result.shadows["output"], (x * 7 / 3).float() * 5)


@pytest.mark.parametrize("fails", [False, True])
def test_a_training_step_leaves_the_model_the_input_and_the_random_state_as_they_were(fails):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(BF16)
    x, log = normal(8, 4), []
    model[1].weight.grad = torch.ones(4, dtype=BF16)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def step(x):
        log.append(model(x.add_(torch.rand_like(x))).square().mean())
        log[-1].backward()
        with torch.no_grad():
            model[0].weight -= model[0].weight.grad
        if fails:
            raise ZeroDivisionError
        return model[0].weight

    if fails:
        with pytest.raises(ZeroDivisionError):
            run_with_shadows(step, (x,))
    else:
        updated = run_with_shadows(step, (x,)).outputs.floats["output"]
        assert not torch.equal(updated, before["0.weight"].float())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is None
    assert model[1].weight.grad.tolist() == [1] * 4
    assert torch.equal(x, normal(8, 4))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert log == []
