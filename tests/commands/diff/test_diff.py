"""`bf16cli.diff`, on two callables."""

import copy
import json

import numpy as np
import pytest
from support import ids_of

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from corpus.ports import FAMILIES  # noqa: E402
from corpus.ports.decoder import DECODER, MIXTURE, Decoder, DecoderPort  # noqa: E402
from corpus.ports.encoders import SORTED_EXPERTS  # noqa: E402
from corpus.ports.family import Step, drawn, loaded, tokens  # noqa: E402
from torch import nn  # noqa: E402

import bf16cli  # noqa: E402
from bf16cli import InputError  # noqa: E402
from bf16cli.commands.trace.measurement import memory  # noqa: E402
from bf16cli.reporter import Reporter  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
X = drawn("x", 8, 32).bfloat16()


def net(middle=F.silu, first=lambda x: x, dtype=torch.bfloat16):
    layers = [loaded(nn.Linear(32, 32), name) for name in "abc"]
    return nn.Sequential(layers[0], Step(first), layers[1], Step(middle), layers[2]).to(dtype)


@pytest.mark.parametrize(
    ("family", "variant"),
    [(family, variant) for family in FAMILIES for variant in family.clean],
    ids=lambda each: getattr(each, "name", each),
)
def test_no_clean_port_is_accused(family, variant):
    assert bf16cli.diff(*family.pair(variant)).verdict == "rounding"


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_bug_is_noticed_and_all_but_two_are_placed(family):
    reports = {bug: bf16cli.diff(*family.pair(bug)) for bug in family.bugs}
    assert [bug for bug, report in reports.items() if report.passed] == []
    misplaced = {bug for bug, report in reports.items() if not family.is_placed(bug, report)}
    known = {"mixture": {"other-activation"}, "mixer": {"columns-first"}}
    assert misplaced == known.get(family.name, set())


def test_the_figures_are_those_of_plain_runs():
    a, b, (ids,) = DECODER.pair("other-gelu")
    report = bf16cli.diff(a, b, ids)
    with torch.no_grad():
        narrow = a(ids).float(), b(ids).float()
        wide = a.float()(ids), b.float()(ids)

    def apart(values, reference):
        return pytest.approx(float((values - reference).norm() / reference.norm()), rel=0.01)

    assert (report.gap.narrow, report.gap.f32) == (apart(*narrow[::-1]), apart(*wide[::-1]))
    assert (report.error.a, report.error.b) == tuple(map(apart, narrow, wide))


def test_the_json_names_both_places_on_both_sides():
    found = json.loads(json.dumps(bf16cli.diff(*DECODER.pair("other-gelu")).to_dict()))
    places = [found[key][side] for key in ("last_agreeing", "first_differing") for side in "ab"]
    assert found["verdict"] == "differs"
    assert [place["module"] for place in places] == [
        *("layers.1.up", "blocks.1.feed.wide", "layers.1", "blocks.1.feed")
    ]
    for place in places:
        with open(place["file"], encoding="utf-8") as source:
            assert source.readlines()[place["line"] - 1].strip() == place["text"]
    assert places[3]["op"] == "gelu"


@pytest.mark.parametrize("variant", ["plain", "other-gelu", "not-loaded"])
def test_the_screen_fits_80_columns(variant):
    assert max(map(len, str(bf16cli.diff(*DECODER.pair(variant))).splitlines())) <= 80


@pytest.mark.parametrize(
    ("bug", "names"),
    [
        ("not-loaded", ("layers.1.ln2.weight", "blocks.1.second.g")),
        ("transposed", ("layers.1.o.weight", "blocks.1.attend.out.w")),
        ("other-layer", ("layers.1.down.weight", "blocks.1.feed.back.w")),
        ("bias-missing", ("layers.1.o.bias", None)),
        *((bug, None) for bug in ("heads-not-merged", "wrong-eps", "q-k-swapped")),
    ],
)
def test_a_weight_is_named_only_if_it_is_the_cause(bug, names):
    a, b, inputs = DECODER.pair(bug)
    if bug == "bias-missing":
        del b.blocks[1].attend.out.b
    weight = bf16cli.diff(a, b, inputs).weight
    assert (weight and (weight.a, weight.b)) == names


def test_a_weight_differs_even_where_the_input_does_not_reach_it():
    a, b, inputs = DECODER.pair("plain")
    b.start.table.data[0, 3] += 1
    report = bf16cli.diff(a, b, inputs)
    assert (report.verdict, report.weight.b) == ("differs", "start.table")
    assert report.first_differing.b.module == "start"


@pytest.mark.parametrize("variant", ["plain", "other-gelu"])
@pytest.mark.parametrize(
    "formats", ["f32 bf16", "bf16 f32", "f32 f32", "f32 f16", "f16 f16", "f64 bf16"]
)
def test_the_sides_may_have_other_formats(formats, variant):
    dtypes = {
        "f32": torch.float32,
        "bf16": torch.bfloat16,
        "f16": torch.float16,
        "f64": torch.float64,
    }
    a, b = (dtypes[name] for name in formats.split())
    report = bf16cli.diff(Decoder().to(a), DecoderPort(variant).to(b), tokens())
    assert report.verdict == ("rounding" if variant == "plain" else "differs")
    assert [report.dtype.a, report.dtype.b] == formats.split()
    assert (report.error.a == 0) == (a.itemsize >= 4)


def test_weights_in_two_narrow_formats_get_a_coarse_verdict():
    report = bf16cli.diff(Decoder().half(), DecoderPort().bfloat16(), tokens())
    assert (report.verdict, ids_of(report)[-1]) == ("rounding", "rounded-buffer")
    assert report.tolerance > 0.01


def test_a_port_under_autocast_is_compared_with_f32():
    port = DecoderPort()
    report = bf16cli.diff(Decoder(), torch.autocast("cpu")(lambda ids: port(ids)), tokens())
    assert (report.verdict, report.dtype.b) == ("rounding", "bf16")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_loss_of_precision_goes_to_the_tracer(dtype):
    a, b = net(dtype=dtype), net(lambda x: F.silu((x + 64) - 64))
    report = bf16cli.diff(lambda x: a(x.to(dtype)), b, X)
    assert (report.verdict, report.passed) == ("less-precise", False)
    assert (report.first_differing.b.module, report.first_differing.b.op) == ("3", "add")
    assert report.why
    assert bf16cli.diff(b, lambda x: a(x.to(dtype)), X).verdict == "rounding"


def test_an_overflow_that_only_b_has_is_a_loss_of_precision():
    a, b = net(dtype=torch.half), net(lambda x: F.silu(x * 1e5 / 1e5), dtype=torch.half)
    assert bf16cli.diff(a, b, X.half()).verdict == "less-precise"


def test_near_ties_fall_as_in_f32():
    report = bf16cli.diff(*MIXTURE.pair("plain"))
    assert report.verdict == "rounding"
    assert "flipped-decision" in ids_of(report)


def test_a_number_that_python_reads_is_the_f32_one():
    a, b = net(lambda x: x / x.std()), net(lambda x: x / x.std().item())
    assert bf16cli.diff(a, b, X).verdict == "rounding"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda y: y.flip(0), "differs"),
        (lambda y: y.roll(1, 1), "differs"),
        (lambda y: y.flip(2), "differs"),
        (lambda y: y[:, :-1], "differs"),
        (lambda y: y[:, 1:], "differs"),
        (lambda y: y[:1], "differs"),
        (lambda y: y[..., :-1], "differs"),
        (lambda y: y[:, 0], "differs"),
        (lambda y: y.index_fill(1, torch.tensor([11]), torch.nan), "differs"),
        (lambda y: y[:, -1], "rounding"),
        (lambda y: y.flatten(0, 1), "rounding"),
        (lambda y: y.transpose(0, 1), "rounding"),
        (lambda y: F.pad(y, (0, 14)), "rounding"),
        (lambda y: {"logits": y, "mean": y.mean()}, "differs"),
        (lambda y: {"logits": y, "past_key_values": y.mean()}, "rounding"),
        (lambda y: F.pad(y, (0, 14), value=-torch.inf), "rounding"),
        (lambda y: F.pad(y, (0, 14), value=100), "differs"),
        *((lambda y, axis=axis: torch.cat([y, y], axis), "differs") for axis in range(3)),
        (lambda y: {"logits": y, "representation": y.mean()}, "differs"),
    ],
)
def test_outputs_must_have_their_rows_in_the_same_order(change, verdict):
    a, b, inputs = DECODER.pair("plain")
    report = bf16cli.diff(a, lambda ids: change(b(ids)), inputs)
    assert report.verdict == verdict
    if verdict == "rounding":
        changed = change(torch.zeros(2, 12, 50))
        is_whole = torch.is_tensor(changed) and changed.numel() == 1200
        assert ("not-examined" in ids_of(report)) != is_whole


@pytest.mark.parametrize(
    "second",
    [lambda y: y.sum() * 1.01, lambda y: y.sum()[None].repeat(3), lambda y: y.sum().item() + 1],
)
def test_every_output_counts(second):
    model = net()
    report = bf16cli.diff(
        lambda x: (model(x), model(x).sum()), lambda x: (model(x), second(model(x))), X
    )
    assert [(o.name.b, o.agrees) for o in report.outputs] == [
        ("output[1]", False),
        ("output[0]", True),
    ]


def test_a_spare_output_does_not_stand_in_for_the_main_one():
    model = net()
    report = bf16cli.diff(lambda x: {"last": model(x).tanh(), "hidden": model(x)}, model, X)
    assert (report.verdict, report.outputs[0].name.a) == ("differs", "last")


def test_a_cast_to_fp8_is_a_step_of_its_own():
    b = net(lambda x: F.silu(x).to(torch.float8_e4m3fn).to(x.dtype))
    place = bf16cli.diff(net(), b, X).first_differing.b
    assert (place.module, place.op) == ("3", "cast")


@pytest.mark.parametrize(
    "model",
    [net(torch.log), torch.log, lambda x: x.abs() * torch.inf, lambda x: (x + 1, iter(x))],
)
def test_outputs_that_are_invalid_on_both_sides_are_no_pass(model):
    with pytest.raises(InputError):
        bf16cli.diff(model, model, X)


def test_zeros_are_no_filler_where_they_would_win():
    report = bf16cli.diff(lambda x: x.log_softmax(1), lambda x: F.pad(x.log_softmax(1), (0, 8)), X)
    assert (report.verdict, ids_of(report)) == ("differs", ["layout"])


def test_one_large_row_does_not_set_the_scale_for_the_others():
    model, sizes, change = net(), torch.ones(8, 1).bfloat16(), torch.ones(8, 1)
    sizes[0], change[5] = 200, 1.002
    report = bf16cli.diff(lambda x: model(x) * sizes, lambda x: model(x) * sizes * change, X)
    assert report.verdict == "differs"


@pytest.mark.parametrize("banned", [1, 29])
@pytest.mark.parametrize("value", [-1e3, -1e4, 1e7, -1e9])
@pytest.mark.parametrize("is_added", [False, True])
def test_no_outlier_sets_the_scale_for_the_rest(is_added, value, banned):
    def model(middle):
        mask = torch.arange(32) < banned
        ban = Step(lambda y: y + mask * value if is_added else y.masked_fill(mask, value))
        return nn.Sequential(*net(middle), ban)

    assert bf16cli.diff(model(F.silu), model(lambda x: x * x.sigmoid()), X).verdict == "rounding"
    report = bf16cli.diff(model(F.silu), model(lambda x: F.silu(x) * 1.001), X)
    assert (report.verdict, report.first_differing.b.module) == ("differs", "3")
    lossy = model(lambda x: F.silu((x + 64) - 64))
    assert bf16cli.diff(model(F.silu), lossy, X).verdict == "less-precise"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lambda x: (x * 30).softmax(-1), lambda x: (x * 30).float().log_softmax(-1).exp().to(x)),
        (
            lambda x: F.gelu(x * 8),
            lambda x: (4 * x.float() * (1 + (x.float() * 32**0.5).erf())).to(x),
        ),
        (
            lambda x: F.pad(x * 3, (0, 8)),
            lambda x: torch.cat([x * 3, (x / 7 * 7 - x)[:, :8] / 9], 1),
        ),
    ],
)
def test_values_near_zero_are_not_magnified_into_a_difference(a, b, seed):
    assert bf16cli.diff(a, b, drawn(f"x{seed}", 8, 32).bfloat16()).verdict != "differs"


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        *((name, "differs") for name in ("mask", "loss_mask", "global_attention_mask")),
        ("encoder_attention_mask", "differs"),
        *((name, "rounding") for name in ("attention_mask", "padding_mask")),
    ],
)
def test_only_a_mask_of_padding_excuses_rows(name, verdict):
    mask, x = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]]), X.view(2, 4, 32)
    given = {name: 1 - mask if name == "padding_mask" else mask}
    report = bf16cli.diff(
        lambda x, **_: x.tanh(), lambda x, **_: x.tanh() * mask[..., None], x, given
    )
    assert (report.verdict, "mask" in ids_of(report)) == (verdict, verdict == "differs")


@pytest.mark.parametrize("mark", [0, 1])
def test_the_tokens_tell_what_a_padding_mask_marks(mark):
    is_token = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]])
    x, given = X.view(2, 4, 32) * is_token[..., None], {"padding_mask": is_token != mark}

    def verdict(changed):
        return bf16cli.diff(lambda x, **_: -x, lambda x, **_: changed[..., None] - x, x, given)

    assert (verdict(1 - is_token).verdict, verdict(is_token).verdict) == ("rounding", "differs")


def test_a_tuple_keeps_its_places_where_b_returns_none():
    report = bf16cli.diff(lambda x: (x.sin(), x.cos()), lambda x: (None, x.cos()), X)
    assert (report.verdict, ids_of(report)) == ("differs", ["layout"])


@pytest.mark.parametrize("rest", [{"loss": None}, {}, {"losses": X[0]}])
def test_an_output_that_b_lacks_differs(rest):
    report = bf16cli.diff(lambda x: {"y": -x, "loss": x.sum()}, lambda x: {"y": -x, **rest}, X)
    assert (report.verdict, ids_of(report)) == ("differs", ["layout"])


@pytest.mark.parametrize(
    ("factor", "verdict"),
    [(1.006, "rounding"), (1.0, "differs"), (torch.tensor(1.0).bfloat16(), "differs")],
)
def test_a_constant_is_excused_only_as_the_rounding_of_the_other(factor, verdict):
    b = net(lambda x: x * torch.tensor(1.008, dtype=x.dtype))
    assert bf16cli.diff(net(lambda x: x * factor), b, X).verdict == verdict


@pytest.mark.parametrize(("term", "verdict"), [(0.0123, "rounding"), (0.01, "differs")])
def test_a_small_term_is_excused_only_as_the_rounding_of_the_other(term, verdict):
    b = net(lambda x: x + torch.tensor(0.0123, dtype=x.dtype))
    assert bf16cli.diff(net(lambda x: x + term), b, X).verdict == verdict


def test_a_loss_in_one_row_of_many_is_seen():
    x, offset = drawn("x", 1024, 32).bfloat16(), torch.zeros(1024, 1).bfloat16()
    offset[7] = 16
    model = net()
    report = bf16cli.diff(model, lambda x: model(x) + offset - offset, x)
    assert (report.verdict, report.error.b < 3 * report.error.a) == ("less-precise", True)


@pytest.mark.parametrize(
    ("start", "a", "b", "differs"),
    [
        (1, None, 2, True),
        (1, 2, 3, True),
        (1, 2, 2, False),
        (1, 2, None, True),
        (0, 2, None, True),
        (0, 2, 3, True),
        (0, 2, 2, False),
    ],
)
@pytest.mark.parametrize("name", ["state", "positions", "past_values", "kv_cache"])
def test_what_a_call_leaves_in_an_argument_is_compared(name, start, a, b, differs):
    def adding(factor):
        def model(x, **given):
            if factor:
                given[name].add_(x * factor)
            return -x

        return model

    report = bf16cli.diff(adding(a), adding(b), X, {name: torch.full_like(X, start)})
    assert ids_of(report) == (["input-modified"] if differs and name != "kv_cache" else [])
    assert report.passed == (not report.findings)


def test_halves_in_the_wrong_order_are_placed_before_their_activation():
    a, b = (
        net(lambda x, f=f: F.silu(torch.cat([g(x[:, :16]) for g in f], 1)))
        for f in ((torch.sin, torch.cos), (torch.cos, torch.sin))
    )
    place = bf16cli.diff(a, b, X).first_differing.b
    assert (place.module, place.op) == ("3", "cat")


class Experts(nn.Module):
    """With an `order`, the experts are stacked and each gets every token."""

    def __init__(self, order=None, act=F.silu):
        super().__init__()
        self.gate, self.act, self.order = loaded(nn.Linear(32, 4), "gate"), Step(act), order
        ups, downs = ([drawn(f"{name}{n}", 32, 32) / 6 for n in range(4)] for name in "ud")
        self.ups = nn.Parameter(torch.stack(ups)) if order else nn.ParameterList(ups)
        self.downs = nn.Parameter(torch.stack(downs)[order]) if order else nn.ParameterList(downs)

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        shares, chosen = scores.topk(2)
        if self.order:
            spread = torch.zeros_like(scores).scatter(1, chosen, shares)
            return (self.act(x @ self.ups) @ self.downs * spread.T[..., None]).sum(0)
        total = torch.zeros_like(x)
        for n in range(4):
            rows, ranks = torch.where(chosen == n)
            active = self.act(x[rows] @ self.ups[n])
            result = active @ self.downs[n]
            total.index_add_(0, rows, result * shares[rows, ranks, None])
        return total


def test_a_bug_in_stacked_experts_is_not_blamed_on_the_router():
    a, x = Experts().bfloat16(), drawn("x", 24, 32).bfloat16()
    assert bf16cli.diff(a, Experts([0, 1, 2, 3]).bfloat16(), x).verdict == "rounding"
    report = bf16cli.diff(a, Experts([0, 1, 2, 3], F.gelu).bfloat16(), x)
    assert (report.first_differing.b.module, report.weight) == ("act", None)
    weight = bf16cli.diff(a, Experts([0, 1, 3, 2]).bfloat16(), x).weight
    assert (weight.a, weight.b) == ("downs.2", "downs")


def test_weights_that_b_has_stacked_are_not_called_missing():
    assert bf16cli.diff(*SORTED_EXPERTS.pair("experts-permuted")).weight is None


def test_a_layer_that_is_switched_off_is_named():
    b = net()
    b[3] = nn.Identity()
    report = bf16cli.diff(net(), b, X)
    assert (report.first_differing.b.module, ids_of(report)) == ("3", ["missing-step"])


def test_a_wrong_scale_is_not_excused_by_the_norm_that_cancels_it():
    def model(factor):
        residual = Step(lambda x: x + F.layer_norm(x, (32,), eps=1e-12).tanh())
        return nn.Sequential(Step(lambda x: x * factor), residual)

    assert bf16cli.diff(model(3), model(5), X).first_differing.b.module == "0"


def test_a_partial_sum_before_the_bug_is_passed_over():
    class Parallel(nn.Module):
        def __init__(self, second, is_early):
            super().__init__()
            self.first, self.second, self.is_early = Step(torch.sin), Step(second), is_early

        def forward(self, x):
            if self.is_early:
                return x + self.first(x) + self.second(x)
            return self.first(x) + self.second(x) + x

    report = bf16cli.diff(Parallel(F.silu, False), Parallel(F.gelu, True), X)
    assert report.first_differing.b.module == "second"


def test_a_residual_connection_that_is_left_out_is_placed_before_the_next_layer():
    a, b = net(lambda x: x + x.tanh()), net(torch.tanh)
    report = bf16cli.diff(a, b, X)
    assert (report.first_differing.b.module, ids_of(report)) == ("3", ["missing-step"])


def test_one_wrong_value_among_many_is_seen():
    x = drawn("x", 4096, 32).bfloat16()
    shift = torch.zeros_like(x).index_put((torch.tensor(9), torch.tensor(9)), x.new_tensor(0.01))
    model = net()
    assert bf16cli.diff(model, lambda x: model(x) + shift, x).verdict == "differs"


def test_integer_outputs_must_be_equal_in_f32():
    a, b, inputs = DECODER.pair("plain")
    report = bf16cli.diff(lambda x: a(x).argmax(-1), lambda x: b(x).argmax(-1), inputs)
    assert (report.verdict, "weak-test" in ids_of(report)) == ("rounding", True)
    assert not bf16cli.diff(lambda x: a(x).argmax(-1), lambda x: b(x).argmin(-1), inputs)


def test_a_function_has_the_names_of_the_modules_that_it_calls():
    a, b, inputs = DECODER.pair("other-gelu")
    report = bf16cli.diff(a.forward, lambda ids: b(ids), inputs)
    assert report.first_differing.b.module == "blocks.1.feed"


@torch.library.custom_op("diff_tests::silu", mutates_args=())
def only_narrow(x: torch.Tensor, factor: float) -> torch.Tensor:
    assert x.dtype == torch.bfloat16
    return F.silu(x) * factor


@torch.library.custom_op("diff_tests::casting_silu", mutates_args=())
def casting(x: torch.Tensor, factor: float) -> torch.Tensor:
    return (F.silu(x.bfloat16()) * factor).to(x.dtype)


def silu_of_bits(x, factor):
    values = (x.detach().view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
    results = factor * values / (1 + np.exp(-values))
    return ((results.view(np.int32) + 0x8000) >> 16).astype(np.int16)


def into_empty(x, factor):
    result = torch.empty_like(x)
    result.view(torch.int16).numpy()[...] = silu_of_bits(x, factor)
    return result


def in_place(x, factor):
    x.detach().view(torch.int16).numpy()[...] = silu_of_bits(x, factor)
    return x


def from_bits(x, factor):
    return torch.from_numpy(silu_of_bits(x, factor)).view(torch.bfloat16)


def in_numpy(x, factor):
    values = x.detach().float().numpy()
    return torch.from_numpy(factor * values / (1 + np.exp(-values))).to(x.dtype)


def in_sparse(x, factor):
    return (F.silu(x) * factor).to_sparse().to_dense()


KERNELS = [in_sparse, only_narrow, casting, into_empty, in_place, from_bits]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_without_shadows_is_judged_coarsely(kernel):
    clean, buggy = (net(lambda x, factor=factor: kernel(x, factor)) for factor in (1.0, 1.2))
    for report in (bf16cli.diff(net(), clean, X), bf16cli.diff(clean, net(), X)):
        assert (report.verdict, ids_of(report)) == ("rounding", ["gap"])
        assert 0.005 < report.tolerance < 0.03
    report = bf16cli.diff(net(), buggy, X)
    assert (report.verdict, report.first_differing.b.module) == ("differs", "3")


def test_a_kernel_that_takes_f32_is_judged_finely():
    clean, buggy = (net(lambda x, factor=factor: in_numpy(x, factor)) for factor in (1.0, 1.001))
    assert bf16cli.diff(net(), clean, X).verdict == "rounding"
    assert bf16cli.diff(net(), buggy, X).first_differing.b.module == "3"


def test_a_slight_bug_before_a_kernel_is_still_seen():
    report = bf16cli.diff(net(), net(lambda x: only_narrow(x, 1.0), lambda x: x * 1.001), X)
    assert (report.verdict, report.first_differing.b.module) == ("differs", "1")


def test_a_slightly_wrong_weight_after_a_kernel_is_still_named():
    b = net(lambda x: only_narrow(x, 1.0))
    b[4].bias.data[0] *= 1.01
    report = bf16cli.diff(net(), b, X)
    assert (report.verdict, report.weight.b) == ("differs", "4.bias")


def test_a_call_that_cannot_be_followed_is_judged_by_its_output():
    def with_opaque_buffer(factor):
        model = net(lambda x: F.silu(x) * factor)
        model.register_buffer("opaque", torch.nested.nested_tensor([X, X[1:]], layout=torch.jagged))
        return model

    clean = bf16cli.diff(net(), with_opaque_buffer(1), X)
    assert (clean.verdict, ids_of(clean)) == ("rounding", ["gap"])
    assert bf16cli.diff(net(), with_opaque_buffer(1.2), X).verdict == "differs"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.2, "less-precise")])
def test_compiled_code_is_run_as_it_is_and_held_to_its_error(factor, verdict):
    def backend(graph, examples):
        return lambda *inputs: [(y.float() * 1.003 * factor).to(y) for y in graph(*inputs)]

    torch.compiler.reset()
    report = bf16cli.diff(net(), torch.compile(net(), backend=backend), X)
    assert (report.verdict, ids_of(report), report.tolerance > 0.005) == (verdict, ["gap"], True)


class Scaled(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("scales", base ** torch.linspace(0, 1, 32))

    def forward(self, x):
        return x * self.scales.to(x.dtype)


def test_a_buffer_that_one_side_has_rounded_is_no_bug():
    report = bf16cli.diff(Scaled(3), Scaled(3).bfloat16(), X)
    assert (report.verdict, ids_of(report)) == ("rounding", ["rounded-buffer"])


@pytest.mark.parametrize(("at", "factor"), [(slice(None), 1.008), (5, 1.03)])
def test_a_rounded_buffer_with_other_values_differs(at, factor):
    b = Scaled(3)
    b.scales[at] *= factor
    report = bf16cli.diff(Scaled(3), b.bfloat16(), X)
    assert (report.verdict, report.weight.b) == ("differs", "scales")


def test_a_buffer_that_both_sides_have_rounded_excuses_nothing():
    a = nn.Sequential(Step(lambda x: x * 1.001), Scaled(3)).bfloat16()
    assert bf16cli.diff(a, Scaled(3).bfloat16(), X).verdict == "differs"


def test_the_plot_marks_the_calls(tmp_path):
    pytest.importorskip("matplotlib")
    from corpus.ports.running import diff_of

    from bf16cli.commands.diff.plot import gap_figure

    def script():
        list(map(net(), [X, X * 2, X * 3]))

    report = diff_of(script, script, plot=tmp_path / "gap.png")
    (top,) = gap_figure(report).axes[0].child_axes
    assert top.get_xticks().tolist() == [-0.5, 3.5, 7.5]


def test_dropout_is_pointed_out():
    report = bf16cli.diff(net(), net(F.dropout), X)
    assert (report.verdict, "varying-output" in ids_of(report)) == ("differs", True)


def test_the_models_the_input_and_the_random_state_are_left_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(32), nn.Dropout()).bfloat16()
    before, x, state = copy.deepcopy(model.state_dict()), X.clone(), torch.get_rng_state()
    assert bf16cli.diff(model, model, x).verdict == "rounding"
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert torch.equal(x, X) and torch.equal(state, torch.get_rng_state())


def test_it_says_what_to_shorten_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1e6)
    with pytest.raises(InputError, match=r"\(4096, 32\)"):
        bf16cli.diff(net(), net(), X[:1].repeat(4096, 1))


def test_it_reports_progress():
    tasks, reporter = [], Reporter()
    reporter.progress = lambda task, done, total: tasks.append(task)
    bf16cli.diff(*DECODER.pair("cached"), reporter=reporter)
    assert len(set(tasks)) > 2


@pytest.mark.parametrize(
    "arguments",
    [
        ("a.py", "b.py"),
        (net(), lambda x: x @ x, X),
        (net(), lambda x: None, X),
        (net(), net(), X, 3),
    ],
)
def test_bad_input_is_refused(arguments):
    with pytest.raises(InputError):
        bf16cli.diff(*arguments)


@pytest.mark.parametrize("variant", ["plain", "other-gelu"])
def test_the_plot_shows_where_the_gap_begins(tmp_path, variant):
    pytest.importorskip("matplotlib")
    report = bf16cli.diff(*DECODER.pair(variant), plot=tmp_path / "gap.svg")
    beyond = [each.module for each in report.along if each.gap > each.tolerance]
    after = ["blocks.1.feed", "blocks.1.feed.back", "blocks.1", "end"]
    assert beyond == ([] if variant == "plain" else after)
    assert (tmp_path / "gap.svg").stat().st_size
