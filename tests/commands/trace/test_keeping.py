"""`bf16cli.keep_f32`. The tests of blame check that it gives each remedy's `error_after`."""

import pickle

import pytest

import bf16cli

torch = pytest.importorskip("torch")
from commands.trace import planted  # noqa: E402
from torch import nn  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def test_the_json_of_a_remedy_gives_a_copy_that_can_be_pickled():
    case = planted.cases()["rope_buffer"]
    report = bf16cli.trace(case.model, case.inputs)
    from_json = bf16cli.keep_f32(case.model, report.to_dict()["remedy"], dtype="bf16")
    wanted = bf16cli.keep_f32(case.model, report.remedy)(*case.inputs)
    assert torch.equal(pickle.loads(pickle.dumps(from_json))(*case.inputs), wanted)
    assert {weight.dtype for weight in case.model.parameters()} == {torch.float32}


def test_autocast_is_off_inside_a_kept_module():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    kept = bf16cli.keep_f32(model, {"keep_f32": ["0"], "f32_results": ["0"]})
    with torch.autocast("cpu"):
        got = kept(x)
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(got, model(x))


@pytest.mark.parametrize(
    ("remedy", "dtype", "own", "cause"),
    [
        (None, "bf16", torch.float32, "found no remedy"),
        ({"keep_f32": ["1"]}, "bf16", torch.float32, "no such submodule"),
        ({"keep_f32": [], "kind": "f32-weights"}, "bf16", torch.float32, "keeps no module"),
        ({"keep_f32": ["0"]}, "e4m3", torch.float32, "dtype needs"),
        ({"keep_f32": ["0"]}, "f16", torch.float16, "narrow already"),
    ],
)
def test_bad_input(remedy, dtype, own, cause):
    with pytest.raises(bf16cli.InputError, match=cause):
        bf16cli.keep_f32(nn.Sequential(nn.Linear(2, 2)).to(own), remedy, dtype)


class Timed(nn.Linear):
    def forward(self, x, time):
        return super().forward(x) + (time.float() * torch.logspace(0, -2, 16)).sin().to(x.dtype)


def test_a_remedy_may_only_leave_an_input_whole():
    torch.manual_seed(0)
    remedy = bf16cli.trace(Timed(16, 16), (torch.randn(8, 16), torch.tensor([946.4]))).remedy
    assert (remedy.keep_f32, remedy.f32_inputs) == ([], ["input 1"])


class Residual(nn.Module):
    """As T5's blocks, it takes an f32 result from its last layer."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 16)
        self.down.weight.data *= 2e5

    def forward(self, x):
        h = (x + self.down(self.up(x))).float()
        return self.head(torch.nn.functional.rms_norm(h, (16,)).to(self.head.weight.dtype))


def test_only_the_layer_that_overflows_is_kept():
    torch.manual_seed(0)
    model = nn.Sequential(Residual(), nn.Linear(16, 16))
    remedy = bf16cli.trace(model, torch.randn(64, 16), dtype="f16").remedy
    assert (remedy.keep_f32, remedy.f32_results) == (["0.down"], ["0.down"])
