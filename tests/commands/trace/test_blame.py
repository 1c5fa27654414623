"""Who is named, why, and whether the printed errors are those of real runs."""

import copy
import math

import pytest

import bf16cli

torch = pytest.importorskip("torch")
from commands.trace import planted, zoo  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
REASONS = {
    "layernorm_variance": "cancellation",
    "layernorm_collapse": "cancellation",
    "rope_positions": "colliding-integers",
    "rope_buffer": "rounded-buffer",
    "running_sum": "stalled-sum",
    "f16_overflow": "overflow",
    "truncating_cast": "one-sided-rounding",
    "decoy": "stalled-sum",
    "instance_norm": "cancellation",
    "integral_image": "cancellation",
    "pool_by_loop": "stalled-sum",
    "coordinates": "colliding-integers",
    "batch_norm_offset": "rounded-weight",
    "pool_overflow": "overflow",
    "hidden_overflow": "overflow",
    "underflow": "underflow",
    "softmax_overflow": "overflow",
    "log_of_saturated": "amplified-rounding",
    "exp_minus_one": "cancellation",
    "distances": "cancellation",
    "moving_average": "stalled-sum",
    "decay_buffer": "rounded-buffer",
    "complex_rotary": "rounded-buffer",
    "in_every_layer": "cancellation",
    "conv_by_taps": "stalled-sum",
    "resampling": "cancellation",
    "power_pool": "overflow",
    "pixel_means": "rounded-buffer",
    "score_offset": "amplified-rounding",
    "stalled_count": "colliding-integers",
    "zero_by_zero": "underflow",
    "dtype_epsilon": "unexplained",
    "fraction": "flipped-decision",
    "used_twice": "cancellation",
    "offset_before_norm": "cancellation",
    "complex_buffer": "complex-cast",
}


def traced(case, **options):
    return bf16cli.trace(case.model, case.inputs, dtype=case.format, **options)


@torch.no_grad()
def real_error(narrow, case):
    inputs = [x.to(case.format) if x.is_floating_point() else x for x in case.inputs]
    got, wanted = narrow(*inputs).double(), case.model(*case.inputs).double()
    return ((got - wanted).norm() / wanted.norm()).nan_to_num(math.inf, math.inf).item()


def assert_true_to_real_runs(report, case):
    narrow = copy.deepcopy(case.model).to(case.format)
    assert report.error.value == pytest.approx(real_error(narrow, case), rel=1e-3)
    if report.remedy:
        fixed = bf16cli.keep_f32(case.model, report.remedy, case.format)
        assert report.remedy.error_after == pytest.approx(real_error(fixed, case), rel=1e-3)
        assert report.remedy.error_after < 0.9 * report.error.value


@pytest.mark.parametrize("seed", [0, 1, 42])
@pytest.mark.parametrize("name", planted.NAMES)
def test_planted_faults(name, seed):
    case = planted.cases(seed)[name]
    report = traced(case)
    assert (report.culprit and report.culprit.module) == case.culprit
    assert [f.id for f in report.findings[:1]] == ([REASONS[name]] if case.culprit else [])
    assert report.explained == pytest.approx(1, abs=0.05)
    assert_true_to_real_runs(report, case)
    assert max(map(len, str(report).splitlines())) <= 80


@pytest.mark.parametrize("name", [name for name in zoo.FAULTY if name in REASONS])
@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:Complex modules")
def test_faults_of_other_kinds(name):
    case = zoo.case(name)
    report = traced(case)
    assert zoo.names_rightly(report, case.culprit)
    assert report.findings[0].id == REASONS[name]
    assert report.remedy
    assert "not explain" not in " ".join(str(report).split())
    assert_true_to_real_runs(report, case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", zoo.CLEAN)
def test_a_clean_model_blames_nobody(name, dtype):
    report = traced(zoo.case(name, 1, dtype))
    assert (report.culprit, report.remedy, report.findings) == (None, None, [])
    assert report.explained == pytest.approx(1, abs=0.05)
    assert 0 < report.error.value < 40 * torch.finfo(dtype).eps
    assert "Ordinary rounding" in str(report)


@pytest.mark.parametrize("name", zoo.CHANCY)
def test_chance_is_nobodys_fault(name):
    reports = [traced(zoo.case(name, seed)) for seed in range(25)]
    assert [report.culprit for report in reports] == [None] * len(reports)
    worst = max(reports, key=lambda report: report.error.value)
    assert worst.error.value > 0.02
    assert any(words in worst.findings[0].message for words in ("random draws", "nearly 0"))


@pytest.mark.parametrize(
    ("dtype", "function", "low", "high"),
    [(torch.bfloat16, torch.sigmoid, 0, 12), (torch.float16, lambda x: x.softmax(-1), -30, 0)],
)
def test_probabilities_that_saturate_are_noticed_in_any_output(dtype, function, low, high):
    x = torch.linspace(low, high, 256).to(dtype).float()
    got, wanted = function(x.to(dtype)), function(x)
    count = int((got.logit().isinf() & wanted.logit().isfinite()).sum())
    report = bf16cli.trace(zoo.Apply(lambda x: (x / 3, function(x))), x, dtype=dtype)
    assert report.culprit is None
    assert [(f.id, f.count) for f in report.findings] == [("saturated-output", count)]
    assert "but the output saturates" in str(report)
    assert "In output[1], " in str(report)


@pytest.mark.parametrize(
    "function", [lambda x: x * 2, lambda x: (x - 0.5).relu(), lambda x: (x > 2).to(x.dtype) + 1]
)
def test_other_zeros_and_ones_are_no_saturation(function):
    report = bf16cli.trace(zoo.Apply(function), torch.linspace(0, 1, 4096))
    assert report.findings == []


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_is_traced_only_inside_a_forward(reduction):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 1), torch.nn.Sigmoid())
    x, loss = torch.randn(256, 16) * 7, torch.nn.BCELoss(reduction=reduction)
    outside = " ".join(str(bf16cli.trace(model, x)).split())
    assert "bf16cli.watch()" in outside
    model.append(zoo.Apply(lambda p: loss(p, torch.zeros_like(p))))
    inside = bf16cli.trace(model, x)
    assert (inside.culprit.op, inside.explained) == ("sigmoid", pytest.approx(1, abs=0.05))


def test_a_numbered_module_is_shown_with_its_class():
    report = traced(zoo.case("exp_minus_one"))
    assert (report.culprit.module, report.remedy.keep_f32) == ("3", ["3"])
    assert "Module 3 (Apply) is to blame" in str(report)
    assert "Keep module 3 (Apply) in f32" in str(report)
    assert "  module 3 (Apply)\n" in str(report)


def test_a_fault_is_named_despite_random_draws():
    model, inputs = zoo.case("coordinates")[:2]
    report = bf16cli.trace(model.append(torch.nn.RReLU()), inputs)
    assert report.culprit.module == "3"


@pytest.mark.parametrize(("offset", "is_gross"), [(8, False), (100, True)])
def test_a_plain_rounding_with_no_remedy_is_a_fault_only_if_gross(offset, is_gross):
    torch.manual_seed(0)
    report = bf16cli.trace(zoo.Apply(lambda x: {"logits": x + offset}), torch.randn(64, 64))
    assert (bool(report.culprit), report.remedy) == (is_gross, None)


def test_a_hook_of_pytorchs_is_located_in_its_own_file():
    files = [line.file for line in traced(zoo.case("spectral_norm")).lines]
    assert any(file.endswith("spectral_norm.py") for file in files)
    assert not any(file.endswith("container.py") for file in files)


@pytest.mark.parametrize("other", [lambda x: (x * 4).exp(), lambda x: (x + 100) - 100])
def test_every_output_counts(other):
    model = zoo.Apply(lambda x: {"logits": x * 2, "boxes": other(x)})
    report = bf16cli.trace(model, torch.linspace(0, 3, 99), dtype="f16", max_error=0.005)
    assert (report.output, report.error.metric, report.passed) == ("boxes", "l2", False)
    assert [(out.name, out.metric) for out in report.outputs] == [("logits", "kl"), ("boxes", "l2")]


def test_max_error_names_an_output_that_is_not_the_one_explained():
    model, x = zoo.Apply(lambda x: (x, (x + 2) - 2)), torch.linspace(0, 3, 99)
    first, second = bf16cli.trace(model, x).outputs
    report = bf16cli.trace(model, x, max_error=(first.value + second.value) / 2)
    assert (report.output, report.passed) == ("output[0]", False)
    assert "output[1] has" in str(report)


@pytest.mark.parametrize(
    ("limits", "given", "passed"),
    [
        ("1e-4", 1e-4, False),
        ("kl=1e-4", {"kl": 1e-4}, True),
        ("kl=1e-4, l2=0.01", {"kl": 1e-4, "l2": 0.01}, True),
        ({"kl": 1e-4, "l2": 1e-4}, {"kl": 1e-4, "l2": 1e-4}, False),
        ({"kl": 0}, {"kl": 0}, False),
    ],
)
def test_each_metric_may_have_its_own_limit(limits, given, passed):
    model = zoo.Apply(lambda x: {"logits": x, "hidden": x})
    report = bf16cli.trace(model, torch.linspace(0, 1, 99), max_error=limits)
    assert report.gate.max_error == pytest.approx(given)
    assert report.passed == passed


@pytest.mark.parametrize(
    "limits",
    ["kl=1", "l2=1,kl=1", "l1=1", "l2=", "l2=-1", "l2=nan", "l2=1,l2=2", "l2=1,2", {}, [1]],
)
def test_a_limit_that_is_malformed_or_would_hold_nothing_is_refused(limits):
    with pytest.raises(bf16cli.InputError, match="max_error"):
        bf16cli.trace(torch.nn.Tanh(), torch.ones(3), max_error=limits)


def test_a_deep_residual_stream_is_no_stalled_sum():
    class Stream(torch.nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = x + layer(x).tanh() / 8
            return x

    torch.manual_seed(0)
    report = bf16cli.trace(Stream(torch.nn.Linear(32, 32) for _ in range(24)), torch.randn(64, 32))
    assert "stalled-sum" not in [finding.id for finding in report.findings]
    assert report.culprit is None


def test_a_fault_in_every_layer_is_fixed_in_every_layer():
    report = traced(zoo.case("in_every_layer"))
    assert sorted(report.remedy.keep_f32) == [f"0.{layer}.1" for layer in range(4)]
    assert "Keep modules 0.{0..3}.1 (OnePassGroupNorm) in f32" in str(report)


def test_a_truncating_cast_that_the_f32_run_makes_too_has_no_error_to_remedy():
    def truncate(x):
        return ((x.float() * 1.1).view(torch.int32) & -65536).view(torch.float32).to(x.dtype)

    x = torch.linspace(-4, 4, 999).bfloat16().float()
    report = bf16cli.trace(torch.nn.Sequential(zoo.Apply(truncate)), x)
    assert (report.error.value, report.remedy) == (0, None)
    assert [finding.id for finding in report.findings] == ["one-sided-rounding"]


def test_an_overflow_is_told_in_the_format_that_overflows():
    assert "f16, which ends at 65,504" in traced(zoo.case("hidden_f16_cast")).culprit.message


def test_shares_that_cancel_blame_nobody():
    torch.manual_seed(0)
    report = bf16cli.trace(*zoo.mlp(zoo.Apply(lambda x: (x * 40 + 20) % (x * 0 + 1))))
    assert (report.culprit, report.findings[0].id) == (None, "unexplained")
    assert "cancel each other" in report.findings[0].message


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("floor", lambda x: x * (torch.rand_like(x) + 0.5).floor_()),
        ("round", lambda x: (x * 4).round() / 4),
        ("sign", lambda x: (x + 0.1).sign()),
        ("remainder", lambda x: x * 3 % 1),
        ("div", lambda x: x.div(0.25, rounding_mode="floor")),
        ("threshold", lambda x: torch.threshold(x * 3 + 1, 1.25, 0)),
    ],
)
def test_a_jump_is_a_flipped_decision(op, function, seed):
    torch.manual_seed(seed)
    report = bf16cli.trace(*zoo.mlp(zoo.Apply(function)))
    assert (report.culprit.module, report.culprit.op) == ("3", op)
    assert [finding.id for finding in report.findings] == ["flipped-decision"]
    assert report.explained == pytest.approx(1, abs=0.05)


def test_the_jumps_that_are_counted_are_those_of_a_real_run():
    x = torch.linspace(0, 20, 4000)
    flips = int((x.bfloat16().floor() != x.floor()).sum())
    report = bf16cli.trace(zoo.Apply(torch.floor), x)
    assert (report.findings[0].id, report.findings[0].count) == ("flipped-decision", flips)
    assert report.ops == 1


def test_a_fault_before_a_jump_keeps_the_blame():
    torch.manual_seed(0)
    layers = zoo.Apply(lambda x: (x + 30) - 30), zoo.Apply(torch.sign)
    report = bf16cli.trace(*zoo.mlp(torch.nn.Sequential(*layers)))
    assert (report.culprit.module, report.findings[0].id) == ("3.0", "cancellation")


def test_no_op_after_a_nan_is_named_as_the_amplifier():
    assert "larger by the log" in traced(zoo.case("log_of_saturated")).culprit.message


def test_the_line_is_named_with_its_text():
    report = traced(planted.cases()["rope_positions"])
    assert report.culprit.file == report.lines[0].file == planted.__file__
    assert report.culprit.text == report.lines[0].text == "pos = pos.to(x.dtype)"


def test_casts_are_listed_apart_from_lines():
    report = traced(planted.cases()["rope_buffer"])
    assert (report.casts[0].name, report.casts[0].kind) == ("blocks.1.attn.rope.inv_freq", "buffer")
    parts = sum(row.share for row in (*report.lines, *report.casts))
    assert parts == pytest.approx(report.explained)
    assert sum(row.share for row in report.modules) == pytest.approx(report.explained)


def test_logits_are_measured_by_kl_and_a_tied_head_is_untied():
    torch.manual_seed(0)
    embed, head = torch.nn.Embedding(512, 64), torch.nn.Linear(64, 512, bias=False)
    head.weight = embed.weight
    embed.weight.data = embed.weight.data / 8 + 1
    model, ids = zoo.Named(torch.nn.Sequential(embed, head)), torch.randint(512, (4, 32))
    report = bf16cli.trace(model, ids)

    def kl(narrow):
        got, wanted = (m(ids)["logits"].double().log_softmax(-1) for m in (narrow, model))
        return (wanted.exp() * (wanted - got)).sum(-1).mean().item()

    assert (report.error.metric, report.output, report.culprit.module) == ("kl", "logits", "body.1")
    assert report.error.value == pytest.approx(kl(copy.deepcopy(model).bfloat16()), rel=1e-3)
    assert (report.remedy.keep_f32, report.remedy.untie) == (["body.1"], ["body.1.weight"])
    fixed = bf16cli.keep_f32(model, report.remedy)
    assert report.remedy.error_after == pytest.approx(kl(fixed), rel=1e-2)
    assert bf16cli.trace(model, ids, metric="l2").error.metric == "l2"


def test_flipped_routing_is_counted_against_a_real_f32_run():
    torch.manual_seed(0)
    model, _ = zoo.mlp(zoo.Experts())
    case = planted.Case(model, (torch.randn(16, 64, 32),), torch.bfloat16, "3")
    report = traced(case)
    assert (report.culprit.module, report.culprit.op) == ("3", "topk")
    assert report.findings[0].id == "flipped-decision"
    assert report.explained == pytest.approx(1, abs=0.05)
    assert_true_to_real_runs(report, case)


def test_an_overflow_that_a_clamp_hides_needs_a_wider_remedy():
    def guarded(x):
        return x.clamp(-64504, 64504) if x.dtype == torch.float16 else x

    torch.manual_seed(0)
    loud = torch.nn.Linear(64, 64)
    loud.weight.data *= 4e5
    block = torch.nn.Sequential(loud, zoo.Apply(guarded), torch.nn.LayerNorm(64))
    case = planted.Case(*zoo.mlp(block), torch.float16, "3.0")
    report = traced(case)
    assert (report.culprit.module, report.findings[0].id) == ("3.0", "overflow")
    assert math.isfinite(report.error.value)
    assert report.remedy.keep_f32 == ["3"]
    assert_true_to_real_runs(report, case)


def test_an_overflow_between_the_models_own_parts_keeps_both():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.LayerNorm(9), torch.nn.Linear(9, 9))
    model[0].weight.data *= 1e5
    case = planted.Case(model, (torch.randn(64, 9),), torch.float16, "0")
    report = traced(case)
    assert (report.remedy.keep_f32, report.remedy.f32_results) == (["0", "1"], ["0"])
    assert_true_to_real_runs(report, case)


def test_an_input_that_needs_its_digits():
    torch.manual_seed(0)
    model = torch.nn.Sequential(zoo.Apply(torch.sin), torch.nn.Linear(8, 8))
    x = torch.rand(64, 8) * 200
    report = bf16cli.trace(model, (), {"input": x})
    assert (report.findings[0].id, report.casts[0].name) == ("rounded-input", "input")
    assert (report.remedy.keep_f32, report.remedy.f32_inputs) == (["0"], ["input"])
    error = (bf16cli.keep_f32(model, report.remedy)(x) - model(x)).norm() / model(x).norm()
    assert report.remedy.error_after == pytest.approx(error.item(), rel=1e-3)
    assert report.remedy.error_after < report.error.value / 20


class Timed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = zoo.Apply(lambda t: torch.sin(100 * t)), torch.nn.Linear(8, 8)

    def forward(self, batch, again):
        return self.out(self.embed(batch["t"]) + self.embed(again))


def test_a_remedy_names_each_place_of_an_input_that_it_keeps():
    torch.manual_seed(0)
    t = torch.rand(256, 8)
    report = bf16cli.trace(Timed(), ({"t": t}, t))
    assert report.remedy.f32_inputs == ["input 0.t", "input 1"]
    assert report.remedy.error_after < report.error.value / 10


def test_a_fault_in_a_later_output_is_not_missed():
    model = zoo.Apply(lambda x: (x * 2, (x + 100) - 100))
    report = bf16cli.trace(model, torch.linspace(0, 1, 99))
    assert (report.output, report.findings[0].id) == ("output[1]", "cancellation")


def test_what_leaves_pytorch_is_not_explained():
    torch.manual_seed(0)
    model, inputs = zoo.mlp(zoo.Apply(lambda x: torch.tensor(x.tolist(), dtype=x.dtype)))
    model[2].bias.data += 50
    report = bf16cli.trace(torch.nn.Sequential(*model[:4], torch.nn.LayerNorm(64)), inputs)
    assert report.explained < 0.5
    assert [finding.id for finding in report.findings] == ["unexplained"]
    assert report.culprit is None
    assert "The error is not explained" in str(report)
