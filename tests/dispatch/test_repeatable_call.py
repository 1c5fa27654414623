"""Many runs of one call, each from the same state."""

import re

import pytest
from support import ROOT

from bf16cli import InputError

torch = pytest.importorskip("torch")
from bf16cli.dispatch.repeatable_call import RepeatableCall  # noqa: E402
from bf16cli.dispatch.runs import NarrowRun, WideRun  # noqa: E402
from bf16cli.dispatch.switches import shadowing_switches  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def outputs_of(call, *modes):
    with shadowing_switches("cpu"):
        return [call.run(mode).floats["output"] for mode in modes]


@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_a_wide_run_leaves_out_the_codes_own_casts(wide):
    x = torch.linspace(0, 1, 9).bfloat16()
    call = RepeatableCall(lambda x: (x / 3).half(), (x,), {})
    call.widen(wide)
    narrow_output, wide_output = outputs_of(call, NarrowRun(wide), WideRun("cpu", wide))
    assert torch.equal(narrow_output, (x / 3).half().float())
    assert torch.equal(wide_output, x.to(wide) / 3)


def test_every_run_starts_from_the_same_state():
    calls, total = [], torch.zeros(3)

    def stateful(x):
        calls.append(1)
        return total.add_(x.mul_(2) * len(calls)) + torch.rand(3)

    x = torch.ones(3)
    first, second = outputs_of(RepeatableCall(stateful, (x,), {}), NarrowRun(), NarrowRun())
    assert torch.equal(first, second)
    assert torch.equal(first, stateful(x))


def test_state_that_cannot_be_restored_is_noted_once_it_is_used():
    numbers = iter([1.0, 2.0])
    call = RepeatableCall(lambda x: x * next(numbers), (torch.ones(3),), {})
    assert call.snapshot.unrestorable == []
    outputs_of(call, NarrowRun())
    assert len(call.snapshot.unrestorable) == 1


def test_a_tensor_whose_memory_is_hidden_is_refused_by_name():
    with pytest.raises(InputError, match="weights"):
        RepeatableCall(dict, (), {"weights": torch.ones(2, 2).to_mkldnn()})


def test_the_switches_are_restored_after_an_error():
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(ZeroDivisionError), shadowing_switches("cpu"):
            assert torch.get_float32_matmul_precision() == "highest"
            raise ZeroDivisionError
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.is_grad_enabled()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_only_one_file_names_the_private_modules_of_pytorch():
    private_name = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]")
    sources = (ROOT / "bf16cli").rglob("*.py")
    users = [path for path in sources if private_name.search(path.read_text(encoding="utf-8"))]
    assert users == [ROOT / "bf16cli" / "dispatch" / "private.py"]
