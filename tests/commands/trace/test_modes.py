"""The ways in which a model may be called, and that a trace leaves all as it was."""

import copy
import gc
import random
import threading
import warnings
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from support import ids_of

import bf16cli
from bf16cli.reporter import Reporter

torch = pytest.importorskip("torch")
from commands.trace import planted, zoo  # noqa: E402

from bf16cli.commands.trace.measurement import memory  # noqa: E402
from bf16cli.commands.trace.measurement.traced_call import TracedCall  # noqa: E402
from bf16cli.commands.trace.watching.survey import Survey  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.usefixtures("torch")


def distance(got, wanted):
    return ((got.double() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_gradient_mode_changes_nothing(mode):
    def report():
        case = planted.cases()["rope_buffer"]
        return bf16cli.trace(case.model, case.inputs)

    plain = report()
    with mode():
        assert report().to_dict() == plain.to_dict()


def test_a_forward_that_enters_inference_mode_itself():
    case = planted.cases()["layernorm_variance"]
    case.model.forward = torch.inference_mode()(case.model.forward)
    report = bf16cli.trace(case.model, case.inputs)
    assert (report.culprit.module, ids_of(report)) == (case.culprit, ["cancellation"])
    assert report.explained == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_is_traced_as_it_is(is_inside):
    model, (x,) = zoo.case("batch_norm_offset")[:2]
    wanted, autocast = model(x), torch.autocast("cpu", torch.bfloat16)
    if is_inside:
        model.forward = autocast(model.forward)
    with nullcontext() if is_inside else autocast:
        report, got = bf16cli.trace(model, x), model(x)
    assert (report.mode, report.culprit.module) == ("autocast", "3.0")
    assert report.error.value == pytest.approx(distance(got, wanted), rel=1e-3)
    assert report.explained == pytest.approx(1, abs=0.05)
    assert report.casts[0].name == "3.0.bias"
    assert report.remedy.error_after < report.error.value / 3


def test_a_narrow_model_is_traced_as_it_is():
    case = planted.cases()["rope_positions"]
    report = bf16cli.trace(case.model.bfloat16(), case.inputs)
    assert (report.mode, report.dtype, report.culprit.module) == ("stored", "bf16", case.culprit)
    assert "cast-not-counted" in ids_of(report)
    assert report.casts == []


FORMATS = {"bf16": torch.bfloat16, "f16": torch.float16}


class InFormat(nn.Module):
    """It names its format in every way, and keeps one layer in f32."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.wide, self.dtype = nn.Linear(32, 32), nn.Linear(32, 32), dtype
        # Values that both formats hold exactly.
        self.first.bfloat16().half().to(dtype)

    def forward(self, x):
        y = self.wide(self.first(x.to(self.dtype)).float())
        y = y.half() if self.dtype == torch.float16 else y.bfloat16()
        return self.first(y + torch.ones(32, dtype=self.dtype))


@pytest.mark.parametrize(("own", "asked"), [("bf16", "f16"), ("f16", "bf16")])
@pytest.mark.parametrize("how", ["stored", "autocast", "own autocast"])
def test_a_narrow_model_is_traced_in_the_format_that_is_asked_for(how, own, asked):
    def traced(name, **options):
        model, autocast = InFormat(FORMATS[name]), torch.autocast("cpu", FORMATS[name])
        x = torch.randn(16, 32)
        if how != "stored":
            model = model.wide
        if how == "own autocast":
            model.forward = autocast(model.forward)
        with autocast if how == "autocast" else nullcontext():
            before = model(x)
            report = bf16cli.trace(model, x, **options)
            assert torch.equal(model(x), before)
        return report

    report = traced(own, dtype=asked)
    assert (report.dtype, report.mode) == (asked, "cast" if how == "stored" else "autocast")
    assert report.error.value == pytest.approx(traced(asked).error.value, rel=1e-3)
    assert report.explained == pytest.approx(1, abs=0.05)
    assert ("own-cast" in ids_of(report)) == (how == "stored")


def test_a_bf16_weight_that_f16_cannot_hold_is_found():
    model = nn.Linear(4, 4).bfloat16()
    model.weight.data[0, 0] = 1e5
    report = bf16cli.trace(model, torch.ones(4).bfloat16(), dtype="f16")
    assert (report.passed, report.culprit.op) == (False, "weight cast")


@pytest.mark.parametrize("limit", [None, "inf", "l2=1"])
@pytest.mark.parametrize(
    ("function", "in_f32_too"),
    [
        (lambda x: (x * 1e5).softmax(-1), False),
        (lambda x: x * -1e5, False),
        (lambda x: (x, (x * 1e5).sum()), False),
        (lambda x: (x, torch.distributions.Normal(x * 1e5, 1, validate_args=False)), False),
        (lambda x: (x, (x * 1e5)[: x.itemsize * 8]), False),
        (lambda x: x * 1e5 * (x > 1) + torch.zeros_like(x).masked_fill(x > 0.5, -torch.inf), False),
        (lambda x: (x - 1).sqrt(), True),
        (lambda x: x.masked_fill(x > 1, -torch.inf), "no fault"),
    ],
)
def test_a_nan_or_inf_fails_unless_f32_has_it(function, in_f32_too, limit):
    x = torch.linspace(3, 0, 99)
    report = bf16cli.trace(zoo.Apply(function), x, dtype="f16", max_error=limit)
    found = {"step": None, "call": 1, "in_f32_too": in_f32_too}
    assert report.to_dict()["not_finite"] == (None if in_f32_too == "no fault" else found)
    assert report.passed == bool(in_f32_too)
    assert report.to_dict()["calls"] == {"count": 1, "examined": 1}
    assert max(map(len, str(report).splitlines())) <= 80


def test_an_inf_that_came_in_a_narrow_weight_is_not_excused():
    model = nn.Linear(4, 4)
    model.weight.data[0, 0] = 1e5
    report = bf16cli.trace(model.half(), torch.ones(4).half())
    assert (report.not_finite.in_f32_too, report.passed) == (None, False)


@pytest.mark.parametrize("function", [lambda x: [x] * x.itemsize, lambda x: (x, x.to_sparse())])
def test_an_output_that_cannot_be_compared_fails_max_error(function):
    model = zoo.Apply(function)
    assert not bf16cli.trace(model, torch.ones(3), max_error=1).passed


class Tagged(nn.Parameter):
    pass


class Marked(torch.Tensor):
    """Its results are of its own class."""


@pytest.mark.parametrize("fails", [False, True])
def test_subclasses_and_tied_weights_are_traced_and_left_alone(fails):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32))
    model[2].weight, x = model[0].weight, torch.randn(16, 32)
    wanted = bf16cli.trace(model, x)
    model[0].weight = model[2].weight = Tagged(model[0].weight.data)
    model[1].running_mean = model[1].running_mean.as_subclass(Marked)
    if fails:
        model.append(zoo.Apply(lambda x: x @ torch.ones(32)))

    def state():
        tensors = model.state_dict(keep_vars=True).values()
        return [(id(t), type(t), t.dtype, t.requires_grad, t.data.tolist()) for t in tensors]

    before = state()
    with pytest.raises(bf16cli.InputError) if fails else nullcontext():
        report = bf16cli.trace(model, x.as_subclass(Marked))
        assert (report.error, report.modules) == (wanted.error, wanted.modules)
    assert state() == before


@pytest.fixture
def mesh():
    """A process group of one rank, which opens no socket."""
    from torch.distributed.tensor import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["FSDP", "DTensor", "TwoTensor"])
def test_weights_that_cannot_be_seen_are_refused_and_unchanged(mesh, kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Linear(8, 8)
    if kind == "FSDP":
        # After a call, the weights at the root are plain tensors.
        fully_shard(model, mesh=mesh)(torch.ones(2, 8))
    elif kind == "DTensor":
        parallelize_module(model, mesh, ColwiseParallel())
    else:
        model.register_buffer("pair", TwoTensor(torch.ones(2), torch.ones(2)))
    with pytest.raises(bf16cli.InputError, match=kind):
        bf16cli.trace(model, torch.ones(8))
    assert {t.dtype for t in (*model.parameters(), *model.buffers())} == {torch.float32}


def test_ddp_is_traced_without_its_wrapper(mesh):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    assert bf16cli.trace(nn.parallel.DistributedDataParallel(model), x) == bf16cli.trace(model, x)


def test_f32_is_true_f32_and_no_setting_of_the_process_changes():
    kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv

    def precisions():
        older = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return (*older, *(kernel.fp32_precision for kernel in kernels))

    def settings():
        return precisions(), list(warnings.filters), torch.backends.mha.get_fastpath_enabled()

    def trace(_):
        def check(x):
            assert precisions() == ("highest", False, "ieee", "ieee")
            return x * 1.1

        bf16cli.trace(zoo.Apply(check), torch.ones(3))

    torch.set_float32_matmul_precision("high")
    try:
        before = settings()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(trace, range(16)))
        assert settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("fails", [False, True])
def test_the_copy_of_the_weights_is_freed_without_the_garbage_collector(monkeypatch, fails):
    """Or a long script would hold a copy for each of many calls."""
    copies, cast = [], TracedCall.cast

    def noting(traced, dtype):
        cast(traced, dtype)
        copies.extend(weakref.ref(value.untyped_storage()) for value in traced.narrow.values())

    monkeypatch.setattr(TracedCall, "cast", noting)
    model = nn.Sequential(nn.Linear(8, 8), zoo.Apply(lambda x: x @ torch.ones(8) if fails else x))
    survey = Survey(None, None, lambda *_: True, lambda: nullcontext(Reporter()))
    gc.disable()
    try:
        with suppress(bf16cli.InputError):
            survey.examine(1, model, (torch.ones(8),), {})
        assert {copy() for copy in copies} == {None}
    finally:
        gc.enable()


def test_the_shares_on_the_screen_add_up():
    report = bf16cli.trace(*zoo.case("convnet")[:2], top=2)
    rows = str(report).partition("Shares by module")[2].split("\n\n")[0].splitlines()[1:]
    total = sum(int(row.partition("%")[0]) for row in rows)
    assert total == pytest.approx(100 * report.explained, abs=2)


def test_a_cache_is_used_and_left_alone():
    model, (ids,) = zoo.case("decoder")[:2]
    cache = SimpleNamespace(length=0, values=torch.zeros(2, 2, 2, 32, 8))
    with torch.no_grad():
        model(ids, cache)
        before, values = copy.deepcopy(cache), cache.values
        report = bf16cli.trace(model, (ids[:, :1], cache))
        assert (cache.length, cache.values is values) == (before.length, True)
        assert torch.equal(cache.values, before.values)
        before.values = before.values.bfloat16()
        got = copy.deepcopy(model).bfloat16()(ids[:, :1], before)
        assert report.error.value == pytest.approx(distance(got, model(ids[:, :1], cache)), 1e-3)
    assert report.explained == pytest.approx(1, abs=0.05)


def _into_later_argument(x):
    target = torch.empty_like(x)
    torch.mul(x, 1.1, out=target)
    return target


def _through_views(x):
    left, right = x.chunk(2, -1)
    left.mul_(right).tanh_()
    x.transpose(0, 1)[::2] += 0.3
    return x


def _slice_by_slice(x):
    y = x.new_empty(x.shape)
    for row in range(len(x)):
        y[row] = x[row] * 1.1 + (y[row - 1] if row else 0)
    return y


def _masked(x):
    mask = torch.ones(48, 48, dtype=torch.bool).triu(1)
    scores = (x @ x.mT).masked_fill_(mask, -torch.inf)
    mask.zero_()
    return scores.softmax(-1) @ x


def _biased_attention(x):
    heads = x[:, None]
    return nn.functional.scaled_dot_product_attention(heads, heads, heads, heads @ heads.mT)[:, 0]


@pytest.mark.parametrize(
    "function", [_into_later_argument, _through_views, _slice_by_slice, _masked, _biased_attention]
)
def test_awkward_ops_are_followed(function):
    torch.manual_seed(0)
    report = bf16cli.trace(*zoo.mlp(zoo.Apply(function)))
    assert (report.findings, report.culprit) == ([], None)
    assert report.explained == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda y: (None, y, 3), "output[1]"),
        (lambda y: {"ids": y.argmax(), "parts": [y]}, "parts[0]"),
        (namedtuple("Output", "logits"), "logits"),
        (make_dataclass("Output", ["hidden"]), "hidden"),
    ],
)
def test_outputs_of_any_shape(wrap, name):
    report = bf16cli.trace(nn.Sequential(nn.Linear(8, 8), zoo.Apply(wrap)), torch.randn(9, 8))
    assert (report.output, report.error.metric) == (name, "kl" if name == "logits" else "l2")


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 1.1


@torch.library.custom_op("tests::narrow_only", mutates_args=())
def narrow_only(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.bfloat16
    return x * 1.1


@pytest.mark.parametrize("op", [opaque, lambda x: narrow_only(x) if x.itemsize == 2 else x * 1.1])
def test_an_op_that_cannot_be_replayed_is_a_gap(op):
    torch.manual_seed(0)
    report = bf16cli.trace(*zoo.mlp(zoo.Apply(op)))
    (gap,) = [finding for finding in report.findings if finding.id == "gap"]
    assert " in module 3 " in gap.message
    assert report.culprit is None


@pytest.mark.parametrize(
    ("layer", "is_gap"),
    [
        (zoo.Apply(lambda x, a: torch.sparse.mm(a, x), a=torch.eye(32).to_sparse()), True),
        (zoo.Apply(lambda x: x.to(torch.float8_e4m3fn).to(x.dtype)), True),
        (zoo.Apply(lambda x: x.to(torch.float8_e5m2)), True),
        (zoo.Apply(lambda x, w: x @ w.to(x.dtype), w=torch.eye(64).to(torch.float8_e5m2)), False),
    ],
)
def test_sparse_and_float8_tensors(layer, is_gap):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), layer), torch.randn(32, 64)
    report = bf16cli.trace(model, x)
    got = copy.deepcopy(model).bfloat16()(x.bfloat16())
    assert report.error.value == pytest.approx(distance(got, model(x).float()), rel=1e-3)
    assert ("gap" in ids_of(report), report.culprit) == (is_gap, None)


def test_our_own_failure_is_not_the_models(monkeypatch):
    monkeypatch.setattr("bf16cli.commands.trace.recording.recorder.Recorder.on_module_return", None)
    with pytest.raises(bf16cli.InputError, match="no fault of the model"):
        bf16cli.trace(nn.Linear(3, 3), torch.ones(3))


def test_a_failure_in_the_format_is_located():
    model = nn.Sequential(zoo.Apply(lambda x: x.masked_fill(x < 0, -1e9)))
    with pytest.raises(bf16cli.InputError, match=r"module 0\..*finfo\(x.dtype\).min") as raised:
        bf16cli.trace(model, torch.ones(3), dtype="f16")
    assert raised.value.args[1].startswith(f"{__file__}:")
    assert "masked_fill" in raised.value.args[2]


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_tensor_without_a_dtype_is_suggested(dtype):
    model = nn.Sequential(zoo.Apply(lambda x: x + torch.zeros(3)), nn.Linear(3, 3))
    with pytest.raises(bf16cli.InputError, match="made without a dtype"):
        bf16cli.trace(model, torch.ones(2, 3), dtype=dtype)


def test_a_cast_that_the_f32_run_leaves_out_is_told():
    report = bf16cli.trace(zoo.Apply(lambda x: x.float().bfloat16().float()), torch.rand(99))
    assert ids_of(report) == ["own-cast"]
    assert "test_modes.py:" in report.findings[0].message


class Restless(nn.Module):
    """It changes whatever a forward can change."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 8, max_norm=1), nn.BatchNorm1d(8)
        self.calls, self.seen, self.lock = 0, [], threading.Lock()
        self.totals = np.zeros(2)
        self.generator, self.fails_at = torch.Generator(), None

    def forward(self, ids, x):
        self.calls += 1
        self.totals += 1
        self.seen.append(random.random() + np.random.rand())
        self.last = self.norm(self.embed(ids) + x.mul_(2))
        if x.dtype == self.fails_at:
            raise KeyError("planted")
        noise = torch.rand(8, generator=self.generator).to(x.dtype)
        return nn.functional.dropout(self.last) + noise


@pytest.mark.parametrize("fails_at", [None, torch.float32, torch.bfloat16])
def test_nothing_is_changed_even_by_an_error(fails_at):
    model, ids, x, hooked = Restless(), torch.arange(9), torch.randn(9, 8), []
    model.norm.register_forward_hook(lambda module, args, output: hooked.append(output))
    model(ids, x).sum().backward()
    model.embed.weight.data *= 3
    pending = model.norm(x).square().sum()
    model.fails_at = fails_at

    def state():
        tensors = [*model.state_dict(keep_vars=True).values(), x, model.last]
        tensors += [weight.grad for weight in model.parameters()]
        return (
            [(id(t), t.dtype, t.data_ptr(), t.requires_grad, t.tolist()) for t in tensors],
            [
                (len(m._forward_hooks), len(m._forward_pre_hooks), m.training)
                for m in model.modules()
            ],
            (model.calls, list(model.seen), len(hooked), model.generator.get_state().tolist()),
            model.totals.tolist(),
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
            (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        )

    before = state()
    expected = {torch.float32: KeyError, torch.bfloat16: bf16cli.InputError}.get(fails_at)
    with pytest.raises(expected, match="planted") if expected else nullcontext():
        assert bf16cli.trace(model, (ids, x)).error.value < 0.01
    assert state() == before
    pending.backward()


def test_hooks_keep_their_order():
    model, x = nn.Linear(4, 4), torch.ones(4)
    model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    model.register_forward_pre_hook(lambda module, args: args[0] * 3, prepend=True)
    before = model(x)
    bf16cli.trace(model, x)
    assert torch.equal(model(x), before)


def test_a_compiled_model_is_traced_uncompiled():
    case = planted.cases()["rope_positions"]
    report = bf16cli.trace(torch.compile(case.model, backend="eager"), case.inputs)
    assert report.culprit.module == f"_orig_mod.{case.culprit}"


@pytest.mark.parametrize(
    ("free", "advice"), [(1e3, "fewer layers"), (3e6, r"\(8, 3, 32, 32\)\. Shorten .* to 1/\d+")]
)
def test_it_refuses_before_memory_runs_out(monkeypatch, free, advice):
    assert memory.free_bytes(torch.device("cpu")) > 1e8
    monkeypatch.setattr(memory, "free_bytes", lambda device: free)
    with pytest.raises(bf16cli.InputError, match=advice):
        bf16cli.trace(*zoo.case("convnet")[:2])


def test_progress_goes_to_the_reporter_and_nothing_is_printed(capsys):
    reporter, told = Reporter(), []
    reporter.progress = lambda *update: told.append(update)
    bf16cli.trace(*zoo.case("convnet")[:2], reporter=reporter)
    for task in ("recording in bf16", "sharing out the error"):
        parts = [done / total for name, done, total in told if name == task]
        assert parts == sorted(parts)
        assert parts[0] < 0.1 < 0.8 < parts[-1] <= 1
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "needs a torch.nn.Module"),
        (zoo.Apply(torch.argmax), {}, "no floating-point tensor"),
        (zoo.Apply(lambda x: x * torch.nan), {}, "in f32 too"),
        (zoo.Apply(torch.sum), {"metric": "kl"}, "two classes"),
        (nn.LazyLinear(2), {}, "no values yet"),
        (nn.Identity(), {"dtype": "e4m3"}, "Choose from bf16, f16"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(bf16cli.InputError, match=message):
        bf16cli.trace(model, torch.ones(3), **options)


def test_no_error_at_all():
    report = bf16cli.trace(nn.ReLU(), torch.ones(3), max_error=0)
    assert (report.error.value, report.culprit, report.passed) == (0, None, True)


def test_the_plot(tmp_path):
    pytest.importorskip("matplotlib")
    case = planted.cases()["rope_positions"]
    bf16cli.trace(case.model, case.inputs, plot=tmp_path / "shares.svg")
    assert f"{case.culprit} is to blame" in (tmp_path / "shares.svg").read_text()
