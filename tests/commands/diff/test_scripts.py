"""`bf16 diff A B`. Most of the scripts here are functions, which run in this process."""

import json

import pytest
from support import ROOT

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from corpus.ports.decoder import Decoder, DecoderPort  # noqa: E402
from corpus.ports.family import Step, drawn, loaded, tokens  # noqa: E402
from corpus.ports.running import diff_of  # noqa: E402
from corpus.ports.vision import ConvNet, ConvNetPort  # noqa: E402
from torch import nn  # noqa: E402

from bf16cli import InputError  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
IDS = tokens()


def reference(*inputs):
    return lambda: list(map(Decoder().bfloat16(), inputs or [IDS]))


def port(*inputs, variant="plain"):
    return lambda: list(map(DecoderPort(variant).bfloat16(), inputs or [IDS]))


def left_out(report):
    return sum(finding.count for finding in report.findings if finding.id == "not-examined")


def decoding(between=lambda caches: None, mode=torch.no_grad, ids=IDS):
    def script():
        model, caches = DecoderPort().bfloat16(), [{}, {}]
        with mode():
            for part in ids.split([9, 1, 1, 1], 1):
                model(part, caches)
                between(caches)

    return script


def copy_cache(caches):
    for cache in caches:
        cache.update(
            {key: values.float().flip(1).flip(1).to(values) for key, values in cache.items()}
        )


def forget_a_token(caches):
    caches[1]["v"][:, 0] = 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("between", [lambda caches: None, copy_cache])
def test_cached_decoding_is_compared_with_a_full_pass(between, mode):
    report = diff_of(reference(), decoding(between, mode))
    assert (report.verdict, report.findings, report.calls.b) == ("rounding", [], 4)
    assert report.outputs[0].count == 2 * 12 * 50
    assert report.tolerance < 1e-4


def test_a_bug_that_only_later_calls_have_is_found_on_either_side():
    report = diff_of(reference(), decoding(forget_a_token))
    assert (report.verdict, report.call.b) == ("differs", 2)
    assert diff_of(decoding(forget_a_token), reference()).verdict == "differs"


def test_a_right_warm_up_call_does_not_excuse_later_ones():
    def script():
        port()()
        decoding(forget_a_token)()

    assert diff_of(reference(), script).verdict == "differs"


def test_a_loss_that_each_short_call_could_have_by_chance_shows_over_all_of_them():
    def script(offset):
        model = Step(lambda x: (x + offset) - offset)
        return lambda: list(map(model, drawn("x", 8, 1, 64).bfloat16()))

    assert diff_of(script(16), script(64)).verdict == "less-precise"


def test_a_stale_result_is_found():
    class Stale(DecoderPort):
        def forward(self, ids):
            return vars(self).setdefault("kept", super().forward(ids))

    def script():
        list(map(Stale().bfloat16(), [IDS, IDS.flip(1)]))

    report = diff_of(reference(IDS, IDS.flip(1)), script)
    assert (report.verdict, report.call.b) == ("differs", 2)


@pytest.mark.parametrize(
    ("inputs", "is_whole"),
    [
        ([IDS[1:], IDS[:1]], True),
        ([IDS.flip(0)], True),
        ([IDS, IDS], True),
        ([F.pad(IDS, (0, 5))], False),
        ([torch.cat([IDS, IDS.flip(1)])], False),
    ],
)
def test_rows_pair_by_their_tokens_and_the_rest_is_declared(inputs, is_whole):
    report = diff_of(reference(), port(*inputs))
    assert (report.verdict, not left_out(report)) == ("rounding", is_whole)
    report = diff_of(reference(), port(*inputs, variant="other-gelu"))
    assert (report.verdict, report.first_differing.b.module) == ("differs", "blocks.1.feed")


class Encoder(nn.Module):
    """`sequences` has the number of each token's sequence, if they are packed."""

    def __init__(self, garbage=0.0):
        super().__init__()
        self.words, self.garbage = loaded(nn.Embedding(50, 32), "words"), garbage

    def forward(self, ids, attention_mask=None, sequences=None):
        x, mask = self.words(ids) * 4, attention_mask
        allowed = None if mask is None else mask[:, None].bool()
        if sequences is not None:
            allowed = torch.tensor(sequences)[:, None] == torch.tensor(sequences)
        mixed = x + F.scaled_dot_product_attention(x, x, x, allowed)
        return mixed if mask is None else mixed.masked_fill(mask[..., None] == 0, self.garbage)


def encoding(before=0, after=0, has_mask=True, garbage=0.0):
    ids = F.pad(IDS, (before, after))
    return lambda: Encoder(garbage).bfloat16()(ids, (ids > 0).long() if has_mask else None)


@pytest.mark.parametrize("padding", [(0, 0), (3, 0), (0, 3), (1, 5)])
def test_padding_may_differ_and_hold_anything(padding):
    report = diff_of(encoding(3, 0), encoding(*padding, garbage=torch.nan))
    assert (report.verdict, report.outputs[0].count) == ("rounding", 2 * 12 * 32)
    assert left_out(report)


def test_padding_that_leaks_differs():
    assert diff_of(encoding(), encoding(3, 0, has_mask=False)).verdict == "differs"


@pytest.mark.parametrize(("second", "verdict"), [(1, "rounding"), (0, "differs")])
def test_packed_sequences_are_compared_with_a_padded_batch(second, verdict):
    def script():
        Encoder().bfloat16()(IDS.view(1, -1), sequences=[0] * 12 + [second] * 12)

    assert diff_of(encoding(0, 2), script).verdict == verdict


def test_images_may_have_their_channels_last():
    images = drawn("images", 2, 3, 12, 12)

    class Last(ConvNetPort):
        def forward(self, images):
            return super().forward(images.movedim(-1, 1))

    def script():
        Last("plain").bfloat16().eval()(images.movedim(1, -1).bfloat16().contiguous())

    report = diff_of(lambda: ConvNet().eval()(images), script)
    assert (report.verdict, report.tolerance < 1e-4) == ("rounding", True)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "differs")])
def test_a_script_may_call_the_parts_of_a_model(factor, verdict):
    def script():
        model = Decoder().bfloat16()
        x = model.words(IDS) * factor + model.places.weight[:12]
        model.head(model.layers(x))

    report = diff_of(port(), script)
    assert (report.verdict, left_out(report)) == (verdict, 0)


def generating(pick, model=lambda: DecoderPort().bfloat16()):
    def script():
        ids, made = IDS[:1], model()
        for _ in range(3):
            ids = torch.cat([ids, pick(made(ids)[:, -1]).view(1, 1)], 1)

    return script


def sampling(seed):
    source = torch.Generator().manual_seed(seed)
    return generating(lambda scores: torch.multinomial(scores.softmax(-1), 1, generator=source))


def test_sampled_texts_are_compared_until_they_part():
    report = diff_of(sampling(0), sampling(1))
    assert (report.verdict, bool(left_out(report))) == ("rounding", True)


def test_a_near_tie_may_part_two_texts():
    def choosing(order):
        """In f32 the second score is the higher. In bf16 one order of summing loses that."""
        terms = torch.tensor([[0.0, 2**-8], [0.0, 2**-8], [1.0, 1.0]]).bfloat16()[order]
        step = Step(lambda ids: sum(terms, (ids[..., None] * 0).bfloat16()))
        return generating(torch.argmax, lambda: step)

    report = diff_of(choosing([2, 0, 1]), choosing([0, 1, 2]))
    assert (report.verdict, bool(left_out(report))) == ("rounding", True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (generating(torch.argmax), generating(torch.argmin)),
        (generating(torch.argmax), sampling(1)),
        (reference(), decoding(ids=torch.cat([IDS[:, :10], IDS[:, 9:11]], 1))),
    ],
)
def test_texts_that_part_for_no_seen_reason_are_no_pass(a, b):
    with pytest.raises(InputError, match="inputs differ"):
        diff_of(a, b)


@pytest.mark.parametrize(
    "inputs",
    [
        [IDS.index_fill(1, torch.tensor([11]), 0)],
        [IDS[:1].flip(1)],
        [IDS, IDS.roll(1, 1)],
        [torch.stack([IDS[0], IDS[1].flip(0)])],
    ],
)
def test_inputs_that_differ_are_an_error(inputs):
    given = [IDS, IDS.flip(1)][: len(inputs)]
    with pytest.raises(InputError, match="inputs differ"):
        diff_of(reference(*given), port(*inputs))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([IDS, IDS.flip(1)], [IDS]),
        ([IDS], [IDS.flip(1), IDS]),
        ([IDS], [IDS[:, :7]]),
        ([IDS], [IDS[:, :-1]]),
        ([IDS], [IDS[:1]]),
    ],
)
def test_input_that_only_one_side_has_is_no_pass(a, b):
    with pytest.raises(InputError, match="inputs differ"):
        diff_of(reference(*a), port(*b))
    assert diff_of(reference(*a), port(*b, variant="other-gelu")).verdict == "differs"


@pytest.mark.parametrize(
    ("then", "verdict", "finding"),
    [
        (lambda y: y.softmax(1).sum().item(), "differs", "after-the-model"),
        (lambda y: y.float().softmax(2), "rounding", "not-examined"),
        (lambda y: y.abs().max(), "rounding", "not-examined"),
        (lambda y: y.argmax(-1), "rounding", "not-examined"),
        (lambda y: y[:, 0].tolist(), "rounding", "not-examined"),
    ],
)
def test_code_after_the_last_call_is_compared_or_declared(then, verdict, finding):
    report = diff_of(lambda: reference()()[0].softmax(2), lambda: then(port()()[0]))
    assert (report.verdict, [each.id for each in report.findings]) == (verdict, [finding])
    assert report.findings[0].count == (1 if verdict == "differs" else 2)


@pytest.mark.parametrize(("shift", "verdict"), [(1, "rounding"), (0, "differs")])
def test_a_loss_that_the_scripts_compute_is_compared(shift, verdict):
    def scoring(script, shift):
        return lambda: F.cross_entropy(script()[0].mT, IDS.roll(-shift, 1))

    assert diff_of(scoring(reference(), 1), scoring(port(), shift)).verdict == verdict


def test_a_sum_that_cancels_after_the_model_is_no_difference():
    def summing(script):
        return lambda: F.layer_norm(script()[0], (50,)).sum()

    assert diff_of(summing(reference()), summing(port())).verdict == "rounding"


def test_a_loop_that_b_ends_early_is_not_blamed_on_a_weight():
    layers = (loaded(nn.Linear(32, 32), name) for name in "ab")
    model, x = nn.Sequential(*layers).bfloat16(), drawn("x", 8, 32).bfloat16()
    report = diff_of(lambda: model(model(model(x))), lambda: model(model(x)))
    assert (report.verdict, report.weight) == ("differs", None)


def test_a_second_input_that_differs_is_an_error_too():
    model, x = loaded(nn.Bilinear(32, 4, 8), "b").bfloat16(), drawn("x", 6, 32).bfloat16()
    with pytest.raises(InputError, match="inputs differ"):
        diff_of(lambda: model(x, x[:, :4]), lambda: model(x, x[:, 4:8]))


def test_equal_labels_do_not_excuse_inputs_that_differ():
    model, x = Step(lambda x: x.argmax(-1)), drawn("x", 6, 32)
    with pytest.raises(InputError, match="inputs differ"):
        diff_of(lambda: model(x), lambda: model(x + 1))


def test_a_backward_pass_is_declared_as_not_compared():
    def script():
        Decoder().bfloat16()(IDS).sum().backward()

    report = diff_of(script, script)
    assert (report.verdict, left_out(report)) == ("rounding", 4)


def test_a_script_gets_the_results_that_it_would_alone():
    results = []

    def script():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout()).bfloat16()
        x = torch.randn(64, 32, dtype=torch.bfloat16)
        for _ in range(2):
            x = model(x).topk(32).values + torch.rand_like(x)
        results.append(torch.cat([x.flatten(), model[1].running_mean, torch.rand(3)]))

    script()
    assert diff_of(script, script).verdict == "rounding"
    assert [torch.equal(each, results[0]) for each in results] == [True] * 3


def test_the_command_runs_two_scripts_with_their_arguments(bf16):
    script = ROOT / "examples" / "two_mlps.py"
    ran = bf16(["diff", "--json", f"'{script}' reference", f"python '{script}' port"])
    found = json.loads(ran.out)
    assert (ran.status, found["verdict"]) == (1, "differs")
    assert found["first_differing"]["b"]["op"] == "gelu"


@pytest.mark.parametrize("source", ["import sys; sys.exit(3)", "print(1)", "1 / 0", None])
def test_a_script_that_fails_or_calls_no_model_is_an_error(bf16, tmp_path, source):
    script = tmp_path / "a script.py"
    if source:
        script.write_text(source)
    ran = bf16(["diff", str(script), str(script)] if source else ["diff", f"'{script}'", "b.py"])
    assert (ran.status, ran.out) == (2, "")
    assert str(script) in ran.err
