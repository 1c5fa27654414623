"""What `diff` lets two sides do otherwise, and the bugs that this must not hide."""

from types import SimpleNamespace

import pytest
from support import ids_of

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from corpus.ports.family import Step, drawn, loaded  # noqa: E402
from torch import nn  # noqa: E402

import bf16cli  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
X = drawn("x", 2, 12, 32).bfloat16()
LINEAR = loaded(nn.Linear(32, 32), "linear").bfloat16()
COLUMNS = torch.arange(32)
MASK = (torch.arange(12) < torch.tensor([[12], [8]])).long()
ONE_ROW = torch.arange(24).view(2, 12, 1) == 17


def exact(x):
    return F.gelu(LINEAR(x))


def approximate(x):
    return F.gelu(LINEAR(x), approximate="tanh")


def distances(x):
    return (x.float()[:, :, None] - x.float()[:, None]).norm(dim=-1)


def distances_by_products(x):
    return torch.cdist(x.float(), x.float(), compute_mode="use_mm_for_euclid_dist")


def waves(frequencies):
    return lambda x: x * (torch.arange(4000, 4012)[:, None] * frequencies()).cos().to(x)


WAVES = waves(lambda: 1 / 1e4 ** (COLUMNS / 32))


@pytest.mark.parametrize(
    "pair",
    [
        (lambda x: x.float() * (COLUMNS > 0), lambda x: x.float().where(COLUMNS > 0, 1e-7)),
        (distances, distances_by_products),
        (lambda x: distances(x) ** 2, lambda x: distances_by_products(x) ** 2),
        (WAVES, waves(lambda: torch.exp(-torch.tensor(1e4).log() * COLUMNS / 32))),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_error_of_f32_itself_is_no_difference(pair, order):
    report = bf16cli.diff(*pair[::order], X)
    assert (report.verdict, report.gap.narrow < 1e-3) == ("rounding", True)


def test_a_slightly_wrong_frequency_is_not_taken_for_the_error_of_f32():
    report = bf16cli.diff(WAVES, waves(lambda: 1 / 10_000.1 ** (COLUMNS / 32)), X)
    assert (report.verdict, report.wide_dtype) == ("differs", "f32")


def test_the_tail_of_a_softmax_counts():
    def tail(least):
        return lambda x: (x * 8).softmax(-1).clamp(min=least)

    assert bf16cli.diff(tail(0), tail(1e-6), X).verdict == "differs"


@pytest.mark.parametrize(
    ("b", "value", "first", "verdict"),
    [
        (exact, -torch.inf, 20, "rounding"),
        (exact, -1e4, 20, "rounding"),
        (exact, -20, 20, "differs"),
        (exact, -torch.inf, 21, "differs"),
        (approximate, -torch.inf, 20, "differs"),
    ],
)
def test_each_side_may_ban_logits_with_its_own_value(b, value, first, verdict):
    def banning(model, value, first):
        return lambda x: model(x).masked_fill(first <= COLUMNS, value)

    report = bf16cli.diff(banning(exact, -1e9, 20), banning(b, value, first), X)
    assert (report.verdict, "mask" in ids_of(report)) == (verdict, verdict == "rounding")


def test_results_that_underflow_are_not_taken_for_bans():
    x = X.where(~ONE_ROW, -3e4 - 1e3 * X.abs())
    report = bf16cli.diff(torch.nn.functional.logsigmoid, lambda x: x.sigmoid().log(), x)
    assert not report.passed


def test_the_screen_says_when_values_are_scaled():
    def banning(x):
        return exact(x).masked_fill(COLUMNS > 20, -1e4)

    assert ["scaled" in str(bf16cli.diff(f, f, X)) for f in (banning, exact)] == [True, False]


@pytest.mark.parametrize(
    "beside",
    [
        lambda y, x: y.where(ONE_ROW, LINEAR(x) * 1e4),
        lambda y, x: y.where(~ONE_ROW, (LINEAR(x) + 512) - 512),
    ],
)
def test_no_large_or_noisy_row_hides_a_bug_in_another(beside):
    def verdict(b):
        return bf16cli.diff(lambda x: beside(exact(x), x), lambda x: beside(b(x), x), X).verdict

    assert (verdict(exact), verdict(approximate)) == ("rounding", "differs")


@pytest.mark.parametrize(
    "change",
    [
        lambda given: given.items.pop(),
        lambda given: setattr(given, "y", given.y * 2),
        lambda given: setattr(given.y, "data", given.y * 2),
    ],
)
def test_an_argument_that_one_side_replaces_differs(change):
    def changing(x, given):
        change(given)
        return -x

    inputs = X, SimpleNamespace(y=X.sin(), items=[X.cos()])
    assert bf16cli.diff(changing, changing, inputs).passed
    for sides in ((changing, lambda x, given: -x), (lambda x, given: -x, changing)):
        assert ids_of(bf16cli.diff(*sides, inputs)) == ["input-modified"]


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (lambda x: (x.mT @ LINEAR.weight[:12, :12]).mT, "differs"),
        (lambda x: F.scaled_dot_product_attention(X.detach() * 2, x, x), "differs"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "rounding"),
        (lambda x: (LINEAR.weight @ x.mT).mT, "rounding"),
        (lambda x: torch.einsum("btd,ed->bte", x, LINEAR.weight), "rounding"),
        (lambda x: F.conv1d(x.mT, LINEAR.weight[..., None]).mT, "rounding"),
    ],
)
def test_padding_is_excused_only_where_the_rows_are_tokens(model, verdict):
    sides = (
        lambda x, attention_mask: model(x),
        lambda x, attention_mask: model(x) * attention_mask[..., None],
    )
    assert bf16cli.diff(*sides, (X.flip(0), MASK)).verdict == verdict


@pytest.mark.parametrize("value", [7.0, torch.nan])
def test_a_nan_in_the_padding_of_b_alone_is_pointed_out(value):
    report = bf16cli.diff(
        lambda x, attention_mask: -x,
        lambda x, attention_mask: (-x).masked_fill(attention_mask[..., None] == 0, value),
        (X, MASK),
    )
    assert (report.verdict, "mask" in ids_of(report)) == ("rounding", value != 7)


def test_a_mask_of_any_name_is_pointed_out_and_no_innocent_op_is_shown():
    report = bf16cli.diff(
        lambda x, m: LINEAR(x), lambda x, m: LINEAR(x * m[..., None].to(x)), (X, MASK)
    )
    assert (report.verdict, ids_of(report)) == ("differs", ["mask"])
    assert report.first_differing.b is None or report.first_differing.b.op == "mul"


@pytest.mark.parametrize(("b", "verdict"), [(exact, "rounding"), (approximate, "differs")])
def test_the_last_op_before_a_kernel_is_compared_finely(b, verdict):
    def through_numpy(x):
        return torch.from_numpy(b(x).detach().view(torch.int16).numpy().copy()).view(x.dtype)

    report = bf16cli.diff(exact, through_numpy, X)
    assert report.verdict == verdict
    assert report.passed or report.first_differing.b.op == "gelu"


def test_another_kind_of_distribution_differs():
    normal, laplace = (
        lambda x, kind=kind: kind(x, x.exp())
        for kind in (torch.distributions.Normal, torch.distributions.Laplace)
    )
    assert [bf16cli.diff(normal, b, X).passed for b in (normal, laplace)] == [True, False]


def test_weights_that_underflow_in_f16_are_the_same_weights():
    a, b = (loaded(nn.Embedding(100, 32), "words").bfloat16() for _ in "ab")
    a.weight.data[50, 3] = b.weight.data[50, 3] = 1e-7
    assert bf16cli.diff(a, b.half(), torch.arange(12)).verdict == "rounding"


@pytest.mark.parametrize(("kept", "verdict"), [(torch.sin, "rounding"), (torch.sum, "differs")])
def test_one_side_may_return_its_cache_as_tuples(kept, verdict):
    class KeysCache:
        def __init__(self, keys):
            self.keys = keys

    def with_object(x):
        return {"logits": x.sum(-1), "state": KeysCache(x.sin())}

    assert bf16cli.diff(with_object, lambda x: (x.sum(-1), [(kept(x),)]), X).verdict == verdict


def test_an_overflow_on_both_sides_gets_no_verdict():
    with pytest.raises(bf16cli.InputError):
        bf16cli.diff(*[lambda x: x * 1e5 / 1e5] * 2, X.half())


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lambda x: (exact(x), 0.5), lambda x: (exact(x), 0.25)),
        (lambda x: (exact(x), 12), lambda x: (exact(x), 11)),
        (lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin())),
    ],
)
def test_no_op_is_blamed_if_all_are_right(a, b):
    report = bf16cli.diff(a, b, X)
    assert (report.verdict, report.first_differing.b) == ("differs", None)


def test_a_loss_in_a_single_number_is_placed():
    report = bf16cli.diff(
        lambda x: (exact(x), x.square().sum()), lambda x: (exact(x), sum(x.square().flatten())), X
    )
    assert (report.verdict, report.first_differing.b.op) == ("less-precise", "add")


def test_a_module_that_moves_one_term_of_a_sum_wrongly_is_named():
    class Sum(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.move = Step(lambda x: x.view(2, 12, 2, 4, 4).permute(order).reshape(x.shape))

        def forward(self, x):
            return self.move(x.sin()) + x.cos()

    report = bf16cli.diff(Sum((0, 1, 3, 2, 4)), Sum((0, 1, 4, 2, 3)), X)
    assert report.first_differing.b.module == "move"


def test_many_outputs_pair_in_any_order():
    def by_name(x):
        return {f"row {n}": row for n, row in enumerate(x.sin().flatten(0, 1).flip(0))}

    report = bf16cli.diff(lambda x: list(x.sin().flatten(0, 1)), by_name, X)
    assert (report.verdict, len(report.outputs)) == ("rounding", 24)
