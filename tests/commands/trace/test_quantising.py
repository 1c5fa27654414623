"""`trace` in scaled formats, against copies of the model that were quantised by hand."""

import copy
import json
import subprocess
from collections import OrderedDict

import pytest
from support import COMMAND, ROOT, finding_ids
from threshold_cases import on_either_side, threshold_tests

import bf16cli
from bf16cli.commands.trace.quantising import thresholds
from bf16cli.commands.trace.quantising.patterns import matches
from bf16cli.commands.trace.quantising.remedy import layers_to_keep

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("torch")


class Tiny(nn.Module):
    """Layer 3 has an outlier in each row, in a column that gets only zeros."""

    def __init__(self, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lm_head = nn.Embedding(40, 32), nn.Linear(32, 40, bias=False)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))
        self.register_buffer("mask", (torch.arange(32) > 0).float())
        self.layers[3].weight.data[:, 0] = 1.5
        if is_tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + 0.5 * layer(x * self.mask).tanh()
        return {"logits": self.lm_head(x)}


def tokens(count=128, seed=1):
    return torch.randint(40, (1, count), generator=torch.Generator().manual_seed(seed))


def cast(values, fmt):
    return torch.from_numpy(bf16cli.cast(values, fmt)).to(values.dtype)


def by_hand(model, fmt, names, activations=None):
    quantised = copy.deepcopy(model)
    for layer in map(quantised.get_submodule, names):
        layer.weight.data.copy_(cast(layer.weight, fmt))
        if activations:
            layer.register_forward_pre_hook(lambda _, inputs: cast(inputs[0], activations))
    return quantised


@torch.no_grad()
def kl_and_flips(quantised, model, ids):
    got, wanted = (each(ids)["logits"].double().log_softmax(-1) for each in (quantised, model))
    kl = (wanted.exp() * (wanted - got)).sum(-1).mean()
    return pytest.approx(float(kl), rel=1e-4), int((got.argmax(-1) != wanted.argmax(-1)).sum())


LAYERS = [f"layers.{number}" for number in range(12)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("fmt", "activations"), [("int4_g32", None), ("nvfp4", "mxfp4")])
def test_the_error_and_the_remedy_are_those_of_real_runs(dtype, fmt, activations):
    model, ids = Tiny().to(dtype), tokens()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = bf16cli.trace(model, ids, dtype=fmt, activations=activations)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), state) and not model.layers[0]._forward_pre_hooks
    quantised = by_hand(model, fmt, LAYERS, activations)
    assert (report.error.value, report.top1_flips) == kl_and_flips(quantised, model, ids)
    assert (report.modules[0].name, report.remedy.keep_f32) == ("layers.3", ["layers.3"])
    assert report.explained == pytest.approx(1, abs=0.2) and not report.findings
    remedied = by_hand(model, fmt, set(LAYERS) - {"layers.3"}, activations)
    assert (report.remedy.error_after, report.remedy.top1_flips) == kl_and_flips(
        remedied, model, ids
    )


def test_a_share_is_what_the_layer_costs_by_itself():
    model, ids = Tiny(), tokens(512)
    report = bf16cli.trace(model, ids, dtype="int6_g32")
    alone = kl_and_flips(by_hand(model, "int6_g32", ["layers.3"]), model, ids)[0].expected
    assert report.modules[0].share == pytest.approx(alone / report.error.value, abs=0.05)


def test_a_list_gives_a_report_for_each_and_one_screen(tmp_path):
    model, names = Tiny(), ["fp8_row", "mxfp4", "q8_0"]
    reports = bf16cli.trace(model, tokens(), dtype=",".join(names), max_error="kl=1e-3", keep=50)
    formats = json.loads(json.dumps(reports.to_dict()))["formats"]
    assert [
        (n, each["bits_per_weight"], each["gate"]["passed"]) for n, each in formats.items()
    ] == [
        ("fp8_row", 9, True),
        ("mxfp4", 4.25, False),
        ("q8_0", 8.5, True),
    ]
    remedy = reports["mxfp4"].remedy
    assert not reports.passed and (remedy.kept_share, remedy.bits_per_weight) == (0.5, 18.125)
    assert max(map(len, str(reports).splitlines())) <= 80
    # What the screen lists can be given to `skip`.
    listed = str(reports["mxfp4"]).rpartition("\n  keep wide")[2].partition("\n\n")[0]
    again = bf16cli.trace(model, tokens(), dtype="mxfp4", skip=f"lm_head,{listed}")
    assert again.error.value == remedy.error_after
    pytest.importorskip("matplotlib")
    bf16cli.trace(model, tokens(), dtype=names, plot=tmp_path / "p.svg")
    assert (tmp_path / "p.svg").stat().st_size


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_is_cast_only_with_the_layer_that_it_is_tied_to(is_tied):
    model, ids = Tiny(is_tied), tokens()
    for skip, names in ((None, LAYERS), ("none", [*LAYERS, "lm_head"]), (["layers"], ["lm_head"])):
        report = bf16cli.trace(model, ids, dtype="nf4", skip=skip)
        assert report.error.value == kl_and_flips(by_hand(model, "nf4", names), model, ids)[0]
        assert {module.name for module in report.modules} == set(names)
        assert report.explained == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("pattern", "fits"),
    [
        *((pattern, True) for pattern in ("up_proj", "layers.12", "*_proj", "mlp", "model.*proj")),
        *((pattern, True) for pattern in ("layers.{1,12}.mlp", "layers.{0,9..13}")),
        *((pattern, False) for pattern in ("proj", "layers.1", "layers.{0..11}", "layers.mlp")),
    ],
)
def test_a_pattern_fits_whole_parts_of_a_name(pattern, fits):
    assert matches("model.layers.12.mlp.up_proj", pattern) == fits


def test_a_large_layer_is_kept_if_it_beats_the_small_ones_that_would_crowd_it_out():
    shares, sizes = (
        {"large": 0.48, "a": 0.15, "b": 0.1, "c": -0.1},
        {"large": 21, "a": 4, "b": 4, "c": 1},
    )
    assert layers_to_keep(shares, sizes, 25) == ["large", "a"]
    assert layers_to_keep(shares, sizes, 20) == ["a", "b"]
    assert bf16cli.trace(Tiny(), tokens(), dtype="nf4", keep=5).remedy is None


@pytest.mark.parametrize(("kind", "axis"), [(nn.Conv2d, 0), (nn.ConvTranspose2d, 1)])
def test_a_convolution_has_a_row_for_each_output(kind, axis):
    torch.manual_seed(0)
    model, x = kind(8, 6, 3).to(memory_format=torch.channels_last), torch.randn(2, 8, 7, 7)
    quantised, rows = copy.deepcopy(model), model.weight.detach().transpose(0, axis)
    quantised.weight.data = cast(rows.flatten(1), "int4_row").view(rows.shape).transpose(0, axis)
    with torch.no_grad():
        got = quantised(cast(x.movedim(1, -1), "int4_row").movedim(-1, 1))
        error = float((got - model(x)).norm() / model(x).norm())
    report = bf16cli.trace(model, x, dtype="int4_row", activations="int4_row")
    assert report.error.value == pytest.approx(error, rel=1e-4)
    assert report.explained == pytest.approx(1, abs=0.01)


class FusedExperts(nn.Module):
    def __init__(self, is_transposed):
        super().__init__()
        torch.manual_seed(0)
        self.up_proj, self.is_transposed = nn.Parameter(torch.randn(3, 64, 64)), is_transposed

    def forward(self, x):
        return x @ (self.up_proj if self.is_transposed else self.up_proj.mT)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_fused_expert_is_cast_as_a_linear_layer(is_transposed):
    model, x = FusedExperts(is_transposed), torch.randn(5, 64)
    rows = model.up_proj.detach().mT if is_transposed else model.up_proj.detach()
    wanted, got = x @ rows.mT, torch.stack([x @ cast(each, "nvfp4").T for each in rows])
    error = float((got - wanted).norm() / wanted.norm())
    assert bf16cli.trace(model, x, dtype="nvfp4").error.value == pytest.approx(error, rel=1e-4)


class Around(nn.Module):
    def __init__(self, function, extra=0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(100, 100, bias=False), function
        self.extra = nn.Parameter(torch.ones(extra, 1))

    def forward(self, x):
        return self.function(self.layer, x)


def traced(function, dtype="int4_g32", extra=0, **options):
    x = torch.randn(8, 100, generator=torch.Generator().manual_seed(1))
    return bf16cli.trace(Around(function, extra), x, dtype=dtype, **options)


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("activations", [None, "int4_g32"])
def test_shares_need_no_gradients_from_the_caller_or_the_model(off, activations):
    with off():
        outside = traced(lambda layer, x: layer(x), activations=activations)
    inside = traced(off()(lambda layer, x: layer(x)), activations=activations)
    assert (outside.explained, inside.explained) == pytest.approx((1, 1), rel=0.01)


def test_what_cannot_be_done_is_a_finding():
    cut = traced(lambda layer, x: layer(x).detach())
    assert cut.error.value > 0 and (cut.modules, cut.remedy) == ([], None)
    assert finding_ids(cut.to_dict()) == ["unexplained"] and str(cut)
    uncalled = traced(lambda layer, x: x @ layer.weight.T, activations="fp8_row")
    assert finding_ids(uncalled.to_dict()) == ["not-cast"]
    with pytest.raises(bf16cli.InputError):
        traced(lambda layer, x: x + 1)


def test_a_new_nan_fails_and_an_old_one_does_not():
    model = Around(lambda layer, x: layer(x))
    model.layer.weight.data[0, 0] = 1e8
    report = bf16cli.trace(model, torch.ones(2, 100), dtype="q8_0")
    assert not report.passed and report.not_finite.in_f32_too is False and str(report)
    old = traced(lambda layer, x: torch.cat([layer(x), x * torch.nan]))
    assert old.passed and old.not_finite.in_f32_too


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "bf16,nvfp4"}, "by itself"),
        ({"dtype": "int4"}, "int4_g32"),
        ({"dtype": "e4m3"}, "nvfp4"),
        ({"dtype": "f16", "keep": 5}, "`keep`"),
        ({"dtype": None, "activations": "fp8_row"}, "`activations`"),
        ({"keep": 101}, "`keep`"),
        ({"skip": "layr"}, "layr"),
        ({"skip": "layer"}, "nothing to cast"),
        ({"skip": 3}, "`skip`"),
    ],
)
def test_options_that_cannot_be_met_are_refused(options, named):
    with pytest.raises(bf16cli.InputError, match=named):
        traced(lambda layer, x: layer(x), **options)


def watched(*counts, model=None, **options):
    model = model or Tiny()
    with bf16cli.watch(dtype="int4_g32", **options) as run, torch.no_grad():
        for seed, count in enumerate(counts):
            model(tokens(count, seed))
    return run.report


def test_the_errors_of_like_calls_are_pooled_and_a_warm_up_is_not():
    model, report = Tiny(), watched(2, 30, 20, 40)
    ids = torch.cat([tokens(30, 1), tokens(20, 2), tokens(40, 3)], dim=1)
    quantised = by_hand(model, "int4_g32", LAYERS)
    assert (report.error.value, report.top1_flips) == kl_and_flips(quantised, model, ids)
    assert (report.call.number, report.pooled_calls, report.calls.examined) == (2, 3, 4)
    assert report.worst[0].value > report.error.value and str(report)
    assert watched(2, 30, 20, call=3).rows == 20


def test_weights_that_change_between_calls_are_cast_again():
    model = Tiny()
    with bf16cli.watch(dtype="int4_g32") as run, torch.no_grad():
        model(tokens(8))
        model.layers[3].weight.data[:, 0] = 0
        model(tokens())
    assert run.report.error == bf16cli.trace(model, tokens(), dtype="int4_g32").error


def test_only_the_largest_model_is_quantised_and_a_limit_cannot_pass_on_that():
    small, model = nn.Linear(4, 4), Tiny()
    with bf16cli.watch(dtype="q8_0", max_error=1) as run:
        small(torch.ones(4))
        model(tokens())
        small(torch.ones(4))
    assert (run.report.model, finding_ids(run.report.to_dict())) == ("Tiny", ["not-examined"])
    assert not run.report.passed


def test_the_command_runs_a_script_once(tmp_path):
    script = tmp_path / "infer.py"
    script.write_text(
        f"import sys; sys.path[:0] = [{str(ROOT / 'tests')!r}]\n"
        "from commands.trace.test_quantising import Tiny, tokens\n"
        "print('ran', Tiny()(tokens())['logits'].shape[1])\n"
    )
    flags = ["--dtype", "nvfp4,uint4_g32", "--keep", "20", "--json"]
    flags += ["--skip", "lm_head", "--skip", "layers.0"]
    done = subprocess.run(
        [*COMMAND, "trace", *flags, script], capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, done.stderr) == (0, "ran 128\n")
    expected = bf16cli.trace(Tiny(), tokens(), dtype="nvfp4", skip="lm_head,layers.0", keep=20)
    formats = json.loads(done.stdout)["formats"]
    assert list(formats) == ["nvfp4", "uint4_g32"]
    assert formats["nvfp4"]["error"]["value"] == pytest.approx(expected.error.value, rel=1e-4)
    assert formats["nvfp4"]["remedy"]["keep_f32"] == expected.remedy.keep_f32


def with_gradient_times(factor):
    report = traced(lambda layer, x: factor * layer(x) + (1 - factor) * layer(x).detach())
    return finding_ids(report.to_dict())


CASES = [
    on_either_side(
        "ENOUGH_ROWS",
        lambda rows: finding_ids(watched(rows).to_dict()),
        {63: ["few-rows"], 64: []},
        (63, 65),
    ),
    on_either_side(
        "MORE_ROWS_FACTOR", lambda rows: watched(10, rows).call.number, {19: 1, 20: 2}, (1.9, 2.1)
    ),
    on_either_side(
        "MAX_SHARES_GAP", with_gradient_times, {0.48: ["unexplained"], 0.52: []}, (0.45, 0.55)
    ),
    on_either_side(
        "MIN_UNCAST_SHARE",
        lambda extra: finding_ids(traced(lambda layer, x: layer(x), extra=extra).to_dict()),
        {95: [], 105: ["not-cast"]},
        (0.009, 0.011),
    ),
]

test_each_threshold, test_none_is_missing = threshold_tests(thresholds, CASES)


class Viewing(nn.Module):
    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)
        if how == "fused":
            both = torch.randn(64, 32)
            self.a.weight.data, self.b.weight.data, self.view = both[:32], both[32:], both.T
        elif how == "parameter":
            self.view = nn.Parameter(self.a.weight.T)
        elif how == "buffer":
            self.register_buffer("view", self.a.weight.detach().T)
        else:
            self.view = self.a.weight.detach().T.clone()

    def forward(self, x):
        return (x @ self.view)[:, :32] + 0.01 * self.b(x)


@pytest.mark.parametrize(
    ("how", "layers"), [("buffer", 2), ("parameter", 2), ("fused", 2), ("copy", 1)]
)
def test_a_view_of_a_weight_is_cast_with_it(how, layers):
    model, x = Viewing(how), torch.randn(80, 32)
    report, wanted = bf16cli.trace(model, x, dtype="int4_g32"), model(x).detach()
    for layer in (model.a, model.b):
        layer.weight.data.copy_(cast(layer.weight, "int4_g32"))
    error = float((model(x).detach() - wanted).norm() / wanted.norm())
    assert report.error.value == pytest.approx(error, rel=1e-3)
    assert report.explained == pytest.approx(1, abs=0.01)
    assert (report.weights.layers, "not-cast" in finding_ids(report.to_dict())) == (
        layers,
        layers == 1,
    )


@pytest.mark.parametrize(
    ("alias", "use"),
    [
        (lambda w: w, lambda x, w: x @ w),
        (lambda w: w.detach().T, lambda x, view: x @ view),
        (lambda w: w.detach().numpy(), lambda x, a: torch.tensor(x.detach().numpy() @ a)),
        (lambda w: w.detach().numpy()[::-1], lambda x, a: x @ torch.tensor(a.copy())),
        (lambda w: torch.from_numpy(w.detach().numpy()[1:]), lambda x, view: x @ view.T),
    ],
)
def test_an_alias_that_cannot_be_cast_is_refused(alias, use):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(8, 32)
    held = alias(model[0].weight)
    model.register_forward_hook(lambda _, inputs, output: use(output, held))
    with pytest.raises(bf16cli.InputError, match="module 0"):
        bf16cli.trace(model, x, dtype="int4_g32")
    assert bf16cli.trace(model, x, dtype="int4_g32", skip="0").weights.layers == 1


def test_an_op_that_takes_only_a_weights_shape_does_not_read_it():
    model, x = nn.Linear(32, 32), torch.randn(8, 32)
    model.idle, held = nn.Linear(32, 32), model.weight
    model.register_forward_hook(
        lambda _, __, y: y + held.new_zeros(1) + torch.zeros_like(model.idle.weight)[0]
    )
    assert bf16cli.trace(model, x, dtype="int4_g32").weights.layers == 1


def test_a_weight_that_goes_to_numpy_in_the_call_is_cast():
    report = traced(lambda layer, x: torch.tensor(x.numpy() @ layer.weight.detach().numpy().T))
    assert report.error.value == pytest.approx(traced(lambda layer, x: layer(x)).error.value, 1e-4)


@pytest.mark.parametrize("how", ["never called", "in one storage", "without tokens", "inference"])
def test_a_layer_that_does_not_run_counts_in_no_figure(how):
    with torch.inference_mode(how == "inference"):
        model = Tiny()
        model.idle = nn.Linear(8, 4000)
    if how == "in one storage":
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(model.parameters()), model.parameters()
        )
    elif how == "without tokens":
        model.register_forward_pre_hook(lambda *_: model.idle(torch.ones(0, 8)).sum() or None)
    report, plain = (bf16cli.trace(m, tokens(), dtype="int4_row") for m in (model, Tiny()))
    assert (report.bits_per_weight, report.remedy) == (plain.bits_per_weight, plain.remedy)
    assert finding_ids(report.to_dict()) == ["not-cast"]


@pytest.mark.parametrize(
    "names",
    [
        *(["a*", "ab"], ["w[0]", "w0"], ["a?", "ab"], ["a b", "a", "b"], ["a,b", "a", "b"]),
        *(["{1,2}", "1"], ["fc", "fc1"], ["1", "01"], ["none", "a"], ["a|b", "a"], ["`keep`", "a"]),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_odd_names_of_a_remedy_can_be_given_to_skip(names, is_nested):
    """The first layer is the one to keep. Its name occurs again, further in."""
    torch.manual_seed(0)
    layers, again = (OrderedDict((n, nn.Linear(32, 32)) for n in each) for each in (names, names))
    layers[names[0]].weight.data[:, 0] = 9
    model = nn.Sequential(layers | {"inner": nn.Sequential(again)})
    model, x = nn.Sequential(model) if is_nested else model, torch.randn(80, 32)
    x[:, 0] = 0
    report = bf16cli.trace(model, x, dtype="int4_g32", keep=26)
    assert report.remedy.keep_f32 == ["0." * is_nested + names[0]]
    listed = str(report).rpartition("\n  keep wide")[2].partition("\n\n")[0]
    for skip in (report.remedy.keep_f32, f"lm_head,{listed}"):
        skipped = bf16cli.trace(model, x, dtype="int4_g32", skip=skip, keep=0)
        assert skipped.skipped == report.remedy.keep_f32
        assert skipped.error.value == report.remedy.error_after


def test_skipping_a_remedys_names_gives_its_error():
    torch.manual_seed(0)
    attention = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    attention.self_attn.in_proj_weight.data *= 6
    nested = nn.Sequential(nn.Linear(32, 8), nn.Sequential(nn.Linear(8, 96), nn.Linear(96, 32)))
    x = torch.randn(2, 40, 32)
    for model, keep, name in ((attention, 40, "self_attn"), (nested, 10, "0")):
        remedy = bf16cli.trace(model, x, dtype="int4_g32", keep=keep).remedy
        again = bf16cli.trace(model, x, dtype="int4_g32", skip=remedy.keep_f32, keep=0)
        assert remedy.keep_f32 == again.skipped == [name]
        assert again.error.value == pytest.approx(remedy.error_after)


def test_a_part_that_is_called_alone_is_not_counted_and_fails_a_limit():
    class Parts(Tiny):
        def forward(self, x):
            return {"logits": self.lm_head(self.layers[1](x))}

    model = Parts()
    with bf16cli.watch(dtype="int4_g32", max_error=1) as watched:
        model(model.layers[0](torch.randn(80, 32)))
    report = watched.report
    assert (report.weights.layers, report.passed) == (1, False)
    assert set(finding_ids(report.to_dict())) == {"not-cast", "not-examined"}


def test_llama_4s_experts_are_cast_with_a_row_for_each_output():
    class Llama4TextExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.down_proj = nn.Parameter(torch.randn(2, 64, 8))

        def forward(self, x):
            return x @ self.down_proj

    model, x = Llama4TextExperts(), torch.randn(2, 40, 64)
    report, wanted = bf16cli.trace(model, x, dtype="int4_g32"), model(x).detach()
    got = x @ torch.stack([cast(w.T.contiguous(), "int4_g32").T for w in model.down_proj.detach()])
    assert report.error.value == pytest.approx(float((got - wanted).norm() / wanted.norm()), 1e-4)
