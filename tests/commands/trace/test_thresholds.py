"""Each threshold of `trace`, with a tiny model on either side of it."""

import io
from contextlib import nullcontext
from unittest import mock

import pytest
from threshold_cases import Case, threshold_tests

import bf16cli
from bf16cli.commands.trace import thresholds, whole_script
from bf16cli.reporter import Reporter

torch = pytest.importorskip("torch")
from commands.trace import parts  # noqa: E402
from commands.trace.parts import Branches, Cancellation, chain, normal, rounding  # noqa: E402
from commands.trace.zoo import Apply  # noqa: E402

from bf16cli.commands.trace.measurement import memory  # noqa: E402
from bf16cli.commands.trace.measurement.padding_probe import moves_only  # noqa: E402
from bf16cli.commands.trace.record import Steps, Verification  # noqa: E402
from bf16cli.commands.trace.recording.module_outputs import ModuleOutputs  # noqa: E402
from bf16cli.commands.trace.watching.survey import Survey  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def flips(name, question, no, yes, moved=None):
    """A case in which `question(no)` is false and `question(yes)` is true.

    Unless `moved` has other values, that must change if the threshold is halved or doubled.
    """
    value, kind = getattr(thresholds, name), thresholds.__annotations__[name]
    moved = moved or (kind(value / 2), kind(value * 2))
    return Case(name, lambda: (question(no), question(yes)), (False, True), moved)


def trace(model, x=None, **options):
    torch.manual_seed(0)
    model = model if isinstance(model, torch.nn.Module) else Apply(model)
    return bf16cli.trace(model, normal() if x is None else x, **options)


def blames(model, x=None):
    return trace(model, x).culprit is not None


def finds(finding, model, x=None, **options):
    return finding in [each.id for each in trace(model, x, **options).findings]


def keeps(module, model, x=None):
    remedy = trace(model, x).remedy
    return remedy is not None and module in remedy.keep_f32


def explains_first_output(function):
    return trace(function).output == "output[0]"


def blames_offset_logits(offset, scale=1.0, lowest=0.0):
    x = normal() * scale
    x[0] = lowest
    return blames(lambda x: {"logits": x + offset}, x)


def ignores_float(value_in_run):
    """The model counts its runs in a file, which is not restored."""
    file = io.StringIO()

    def model(x):
        file.write(".")
        return x, value_in_run(file.tell())

    return finds("varying-output", model)


def finds_mask(*masks, largest=2.0, count=128):
    """The other values go up to `largest`."""
    others = torch.linspace(0, largest, count - len(masks))
    return finds("mask", torch.clone, torch.cat([-torch.tensor(masks), others]))


def fits(free_bytes, model, x):
    with mock.patch.object(memory, "free_bytes", return_value=free_bytes):
        try:
            return trace(model, x).passed
        except bf16cli.InputError:
            return False


def finds_bias(x, added=0):
    return finds("one-sided-rounding", chain(parts.bit_cast(added)), x)


def shares_are_exact(offset):
    return abs(trace(chain(Cancellation(offset), torch.sin)).explained - 1) < 2e-5


def first_diverging(*distances):
    """The shadow of each module is that far from its values in the real f32 run."""
    real = torch.ones(8)
    outputs = ModuleOutputs({str(number): [real] for number in range(len(distances))})
    for number, distance in enumerate(distances):
        outputs.add(str(number), [real], [real + distance], follows_flip=False)
    return outputs.first_diverging


def among(count, offset, part):
    """The part, beside branches that have roundings without a cause."""
    return Branches(part, *[rounding(offset) for _ in range(count)])


def beside_exact_ops(count, part):
    return Branches(part, *[torch.neg] * count)


def sum_in_rows(x):
    return x.view(8, -1) @ torch.ones(256, dtype=x.dtype)


def random_relu(x):
    return torch.nn.functional.rrelu(x, training=True)


def keeps_input(offset):
    model = chain(lambda x: Cancellation(offset).forward(x - 48))
    return bool(trace(model, 48 + normal() / 1.1).remedy.f32_inputs)


def explains_last_call(*errors):
    """The calls of a script have errors in these proportions."""
    survey = Survey(None, None, lambda *_: True, lambda: nullcontext(Reporter()))
    for number, error in enumerate(errors, 1):
        model = Apply(lambda x, error=error: ((x + 100) - 100 - x).float() * error + x)
        survey.examine(number, model, (normal(),), {})
    return survey.record(len(errors)).call.number == len(errors)


def watched(function):
    torch.manual_seed(0)
    with bf16cli.watch() as run:
        function()
    return run.report


def examines_last(model, inputs):
    last = watched(lambda: [model(x) for x in inputs]).call_errors[-1]
    return last.call == len(inputs)


def with_weights(count):
    model = Apply(torch.neg)
    model.unused = torch.nn.Parameter(torch.zeros(count))
    return model


class Weights(torch.nn.Module):
    """Returns its weights, which are ones in bf16."""

    def __init__(self, count=1):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(64).bfloat16() for _ in range(count))

    def forward(self):
        return torch.stack(list(self.weights)).float()


def descend(gradients, steps=2, update=lambda weight: weight.sub_(weight.grad)):
    """Each weight starts at 1, and has its row of `gradients` at each step."""
    model = Weights(len(gradients))

    def train():
        for _ in range(steps):
            model.zero_grad()
            (model() * gradients).sum().backward()
            with torch.no_grad():
                for weight in model.weights:
                    update(weight)

    return watched(train)


def examined_steps(steps):
    return [each.step for each in descend(torch.full((1, 1), 2.0**-6), steps).history]


def loses_updates(*args, **options):
    culprit = descend(*args, **options).culprit
    return culprit is not None and culprit.cause == "lost-update"


def loses_some_updates(fraction):
    """That fraction of the elements want a change that is lost, and the others one that is not."""
    return loses_updates(torch.where(torch.arange(64)[None] < 64 * fraction, -0.0036, 0.0039))


def loses_smaller_updates(ratio):
    return loses_updates(torch.tensor([[2.0**-6], [2.0**-6 * ratio]]))


def loses_decay(steps):
    def update(weight):
        weight.mul_(0.999).sub_(weight.grad)

    return loses_updates(torch.full((1, 1), 2.0**-5), steps, update)


def loses_compensated_updates(carried):
    compensation = torch.zeros(64).bfloat16()

    def update(weight):
        before = weight.clone()
        weight.sub_(weight.grad)
        compensation.add_((before - weight - weight.grad) * carried)

    return loses_updates(torch.full((1, 1), 1e-4), update=update)


def blames_embedding(tokens):
    """A sum of ones stalls at 256."""
    model = torch.nn.Embedding(1, 16).bfloat16()
    ids = torch.zeros(tokens, dtype=torch.long)
    return watched(lambda: model(ids).float().sum().backward()).culprit is not None


def measures_small_gradient(size):
    report = descend(torch.tensor([[1.0], [size]]), steps=1)
    return all(each.gradient_error is not None for each in report.parameters)


def blames_later_loss(fraction):
    """The second loss is that fraction of the first, and has a cancellation."""
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def train():
        for offset, size in ((0, 1.0), (200, fraction)):
            error = (model().bfloat16() * normal(64).bfloat16() + offset - offset).float()
            loss = error.square().mean()
            (loss * size / loss.item()).backward()
            optimizer.step()

    return watched(train).culprit is not None


def is_padding(factor):
    return moves_only(torch.tensor([[0.01, 0.01 * factor]]), torch.tensor([[False, True]]))


def blames_growth(factor):
    model = chain(torch.nn.Linear(4, 4), lambda x: x * factor).half()
    x = torch.ones(1000, 4).half()
    return watched(lambda: model(x).float().sum().backward()).culprit.module == "1"


def growing(count):
    return [1.1**number for number in range(count)]


OUTPUTS = [
    flips("FEW_VALUES", lambda n: explains_first_output(lambda x: (x[:n], x)), 12, 20),
    flips(
        "MANY_VALUES", lambda n: finds("unexplained", parts.Offsetting(0.45), normal(n)), 800, 1200
    ),
    flips(
        "OTHER_OUTPUT_FACTOR",
        lambda k: explains_first_output(
            lambda x: (Cancellation(10).forward(x), Cancellation(k).forward(x))
        ),
        55,
        30,
    ),
    flips("MASKED_LOGIT_DISTANCE", lambda k: blames_offset_logits(40, lowest=k), -704, -1504),
    flips("MIN_LOGIT_DEVIATION", lambda k: blames_offset_logits(k, scale=1 / 8), 10, 20),
    flips(
        "VARYING_FLOAT_TOLERANCE",
        lambda k: ignores_float(lambda run: 1 + k * (run > 1)),
        7e-6,
        14e-6,
    ),
    flips(
        "VARYING_FLOAT_RERUNS", lambda k: ignores_float(lambda run: 1.0 + (run >= k)), 4, 3, (1, 3)
    ),
]
MASKS = [
    flips("MIN_MASK_SIZE", finds_mask, 80.0, 128.0),
    flips("MASK_SIZE_RANGE", lambda k: finds_mask(8192.0, 8192 * k), 6, 3),
    flips("MASK_SEPARATION", lambda k: finds_mask(1024.0, largest=k), 96, 48),
    flips(
        "MIN_VALUES_FOR_MASK_SEPARATION", lambda n: finds_mask(1024.0, largest=48, count=n), 48, 100
    ),
    flips("MASK_SEPARATION_ON_FEW", lambda k: finds_mask(1024.0, largest=k, count=32), 6, 3),
]
MEMORY = [
    flips("BYTES_PER_RESULT_BYTE", lambda free: fits(free, torch.neg, normal(250_000)), 3e6, 6e6),
    flips("BYTES_PER_OP", lambda free: fits(free, parts.divisions(10), normal(4)), 15e4, 3e5),
]
RECORDING = [
    flips("SAMPLE_SIZE", lambda n: finds_bias(normal(4096) * (torch.arange(4096) < n)), 180, 400),
    flips("MAX_ERROR_FOR_DERIVATIVE", shares_are_exact, 15, 25),
    # bf16 rounds both to 302, so floor moves 1.3 and 2.7 times as far as its argument.
    flips(
        "JUMP_FACTOR",
        lambda k: finds("flipped-decision", torch.floor, torch.full((64,), k)),
        301.25,
        301.625,
    ),
    flips("MIN_DIVERGENCE", lambda k: first_diverging(k) == "0", 7e-5, 14e-5),
    flips("DIVERGENCE_ONSET", lambda k: first_diverging(k, 1) == "0", 0.07, 0.14),
]
BLAME = [
    flips("ROUNDING_PER_EPSILON", lambda k: blames(chain(Cancellation(k))), 2, 3, (0.15, 0.3)),
    flips("MIN_ROUNDINGS", lambda k: blames(chain(Cancellation(k))), 2, 3),
    flips(
        "MIN_ROUNDINGS_WITH_DEFECT",
        lambda k: blames(Branches(parts.running_sum(20), lambda x: x * k)),
        32,
        16,
    ),
    flips("GROSS_ROUNDINGS", blames_offset_logits, 10, 20),
    flips("MIN_SHARE", lambda k: blames(among(6, 50, rounding(k))), 90, 130),
    flips("MIN_SHARE_WITH_CAUSE", lambda k: blames(among(6, 50, Cancellation(k))), 50, 80),
    flips(
        "MIN_SHARE_WITH_DEFECT",
        lambda k: blames(among(6, 5, parts.colliding_integers(k))),
        0.005,
        0.008,
    ),
    flips("LOOP_MARGIN", lambda n: blames(chain(parts.divisions(n))), 12, 30, (1, 3)),
    flips(
        "SIMILAR_LAYER_FRACTION",
        lambda offsets: keeps("1", Branches(*map(Cancellation, offsets))),
        (10, 4),
        (5, 3),
    ),
    flips(
        "MIN_CONTRIBUTOR_SHARE",
        lambda k: keeps("1", Branches(Cancellation(100), Cancellation(k).forward)),
        35,
        50,
    ),
    flips(
        "MIN_SAME_CODE_SHARE",
        lambda k: keeps("1", Branches(Cancellation(100), Cancellation(k))),
        8.5,
        12,
    ),
    flips(
        "MAX_ERROR_LEFT_BY_PLAIN_ROUNDING",
        lambda k: blames(among(3, 3, rounding(k))),
        8,
        12,
        (0.35, 0.7),
    ),
]
RELIABILITY = [
    flips(
        "SHARE_SUM_TOLERANCE",
        lambda k: finds(
            "unexplained",
            Branches(Cancellation(100), chain(Cancellation(k), parts.outside_pytorch)),
        ),
        50,
        80,
    ),
    flips("MOST_NEGATIVE_SHARE", lambda k: finds("unexplained", parts.Offsetting(k)), 0.3, 0.45),
    flips("REDRAW_GAIN", lambda k: blames(chain(rounding(k), random_relu)), 40, 100),
    flips(
        "NEAR_ZERO_GAIN",
        lambda k: finds("near-zero", lambda x: (x / 3).sum(), torch.tensor([1, -k])),
        0.375,
        0.4375,
    ),
    flips("PADDING_CHANGE_FACTOR", is_padding, 7, 9),
    flips("SMALL_OUTPUT_FACTOR", lambda k: blames(chain(Cancellation(k), sum_in_rows)), 7, 10.5),
    flips(
        "MIN_REPORTED_SHARE",
        lambda k: finds("flipped-decision", Branches(Cancellation(k), lambda x: (x * 1.1).floor())),
        140,
        100,
    ),
]
CAUSES = [
    flips("MIN_BIAS", lambda k: finds_bias(normal(), added=k), 0.25, 0.15, (0.75, 0.97)),
    flips("MIN_BIAS_SAMPLES", lambda n: finds_bias(normal(n)), 48, 100),
    flips(
        "MIN_UNDERFLOW_FRACTION",
        lambda k: finds("underflow", chain(parts.underflow(k)), dtype="f16"),
        0.2,
        0.4,
    ),
    flips(
        "MIN_RUNNING_SUM_LENGTH",
        lambda n: finds("stalled-sum", chain(parts.running_sum(n))),
        12,
        20,
    ),
    flips(
        "AMPLIFYING_GAIN",
        lambda k: finds("cancellation", chain(Cancellation(k), *[torch.neg] * 4, lambda x: x**5)),
        2,
        3,
    ),
    flips(
        "MAX_OPS_TO_AMPLIFIER",
        lambda n: finds("cancellation", chain(parts.late_cancellation(n))),
        5,
        4,
        (3, 5),
    ),
]
# Where the fault is in a nested module, "0" is its parent.
REMEDIES = [
    flips(
        "MAX_LEFT_BY_REMEDY",
        lambda k: keeps("0", among(6, 50, Cancellation(k))),
        62,
        72,
        (0.7, 0.85),
    ),
    flips(
        "MAX_LEFT_BY_REMEDY_ON_FEW",
        lambda k: keeps("0", among(3, 50, Cancellation(k)), normal(200)),
        70,
        110,
        (0.35, 0.7),
    ),
    flips(
        "GOOD_REMEDY_LEFT",
        lambda k: keeps("0", beside_exact_ops(2, among(1, k, Cancellation(100)))),
        19,
        28,
    ),
    flips(
        "LARGER_REMEDY_FACTOR",
        lambda k: keeps("0", among(1, k, among(1, 30, Cancellation(100)))),
        28,
        15,
    ),
    flips(
        "REMEDY_LEVELS",
        lambda n: keeps("0", beside_exact_ops(2, among(1, 30, parts.nested(n, Cancellation(100))))),
        2,
        1,
        (2, 4),
    ),
    flips(
        "MIN_SHARE_TO_TRY_PARENTS",
        lambda k: keeps("0", beside_exact_ops(6, among(8, 50, Cancellation(k)))),
        120,
        170,
        (0.35, 0.7),
    ),
    flips(
        "MAX_KEPT_FRACTION",
        lambda n: keeps("0", beside_exact_ops(n, among(4, 20, Cancellation(100)))),
        0,
        3,
        (0.8, 0.97),
    ),
    flips("MIN_INPUT_SHARE", keeps_input, 350, 250),
]
SCRIPTS = [
    flips("FREE_EXPLANATIONS", lambda n: explains_last_call(*growing(n)), 9, 8, (7, 9)),
    flips(
        "WORSE_CALL_FACTOR",
        lambda k: explains_last_call(*growing(8), growing(8)[-1] * k),
        1.2,
        1.3,
        (1.15, 1.35),
    ),
]
RUNS = [
    flips("SPREAD_MIDPOINTS_FROM", lambda n: n in examined_steps(n), 12, 24, (8, 32)),
    flips("EARLY_CALLS", lambda n: examines_last(Apply(torch.neg), [normal(4)] * n), 65, 63),
    flips(
        "EARLY_WORK", lambda n: examines_last(chain(*[torch.neg] * n), [normal(4)] * 7), 400, 300
    ),
    flips(
        "WEIGHTS_PER_OP",
        lambda n: examines_last(with_weights(n), [normal(4)] * 63),
        1_000_000,
        600_000,
    ),
    flips(
        "LARGER_INPUT_FACTOR",
        lambda k: examines_last(Apply(torch.neg), [*[normal(4)] * 65, normal(4) * k]),
        1.5,
        3,
    ),
    flips("MIN_GRADIENT_ERROR", blames_embedding, 280, 300),
    flips("CONVERGED_LOSS", blames_later_loss, 0.007, 0.015),
    flips("NEGLIGIBLE_GRADIENT", measures_small_gradient, 5e-5, 1e-4),
    flips("MIN_GRADIENT_GROWTH", blames_growth, 70, 150),
    flips("MIN_UPDATE_KEPT", lambda n: loses_some_updates(n), 0.4, 0.6),
    flips("NEGLIGIBLE_UPDATE", loses_smaller_updates, 0.018, 0.035),
    flips("MIN_LOST_WEIGHT_DECAY", loses_decay, 80, 130),
    flips("MAX_LEFT_BY_COMPENSATION", loses_compensated_updates, 0.8, 0.6),
    flips("MAX_FIRST_LOSS_GAP", lambda k: not whole_script.start_alike(1 + k, 1.0), 0.04, 0.07),
    flips("MAX_LAST_LOSS_GAP", lambda k: Verification(1, 1 - k, None, True).has_gap, 0.07, 0.15),
    flips("MOST_STEPS", lambda n: Steps(10, 0, n).are_mostly_skipped, 4, 6),
]

test_each_threshold_moves_an_answer, test_none_is_missing = threshold_tests(
    thresholds,
    [
        *OUTPUTS,
        *MASKS,
        *MEMORY,
        *RECORDING,
        *BLAME,
        *RELIABILITY,
        *CAUSES,
        *REMEDIES,
        *SCRIPTS,
        *RUNS,
    ],
)
