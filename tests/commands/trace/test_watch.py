"""`bf16cli.watch()`, which follows a whole run as `bf16 trace` does, without a second process."""

import gc
import io
import math
import threading
import weakref
from dataclasses import replace

import pytest
from support import ids_of

import bf16cli

torch = pytest.importorskip("torch")
from commands.trace import loops  # noqa: E402
from commands.trace.loops import BF16, F16, LOOPS, adam, batches, descend, mlp, watched  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parameters_to_vector, vector_to_parameters  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from bf16cli.commands.trace import run_screen  # noqa: E402
from bf16cli.commands.trace.measurement import memory  # noqa: E402
from bf16cli.commands.trace.record import Verification  # noqa: E402
from bf16cli.commands.trace.script.channel import Channel  # noqa: E402
from bf16cli.commands.trace.watching.outcome import RerunRequest  # noqa: E402
from bf16cli.commands.trace.watching.rerun import rerun_script  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


@pytest.mark.parametrize("name", LOOPS)
def test_each_loop_is_judged_rightly_and_computes_what_it_would_have(name):
    loop = LOOPS[name]
    report, returned = watched(loop.run)
    state = torch.get_rng_state()
    torch.manual_seed(0)
    # As text, in which one NaN equals another.
    assert repr(returned) == repr(loop.run())
    assert torch.equal(state, torch.get_rng_state())
    assert "not-examined" not in ids_of(report)
    assert max(map(len, str(report).splitlines())) <= 80
    if not loop.causes:
        assert (report.culprit, report.not_finite, report.passed) == (None, None, True)
        return
    assert report.culprit.cause in loop.causes
    assert report.culprit.phase == loop.phase
    assert loops.is_on_blamed_line(report.culprit)


@pytest.mark.parametrize(
    ("name", "step", "in_f32_too"),
    [
        ("exponential_in_the_loss", 11, False),
        ("scores_overflow_in_one_batch", 77, False),
        ("root_of_zero_under_a_scaler", 1, True),
        ("norm_with_a_tiny_epsilon", 10, False),
        ("rmsprop_in_f16", 1, False),
        ("adam_in_hooks_in_f16", 1, False),
        ("overflow_in_clipping", 1, False),
        ("hidden_overflow_with_steps_in_hooks", 3, False),
        ("scale_by_hand_that_stays", 1, False),
        ("overflow_before_an_own_update", 1, False),
    ],
)
def test_the_step_of_the_first_nan(name, step, in_f32_too):
    report, _ = watched(LOOPS[name].run)
    assert report.to_dict()["not_finite"] == {"step": step, "call": step, "in_f32_too": in_f32_too}
    assert report.passed == in_f32_too


def test_the_errors_are_those_of_two_plain_runs():
    torch.manual_seed(0)
    model, ((x, y),) = mlp().to(BF16), batches(1, dtype=BF16)
    wide = mlp()
    wide.load_state_dict(model.state_dict())
    functional.cross_entropy(wide(x.float()), y).backward()
    before = [weight.detach().float() for weight in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    report, _ = watched(lambda: descend(optimizer, functional.cross_entropy(model(x).float(), y)))
    found = {each.name: each for each in report.parameters}
    for (name, weight), right, old in zip(
        model.named_parameters(), wide.parameters(), before, strict=True
    ):
        error = (weight.grad - right.grad).norm() / right.grad.norm()
        wanted = -0.02 * weight.grad.float()
        kept = ((weight.detach() - old) * wanted).sum() / wanted.square().sum()
        assert found[name].gradient_error == pytest.approx(float(error), rel=1e-2)
        assert found[name].update_kept == pytest.approx(float(kept), abs=1e-3)
    losses = [max(each.gradient_error, 1 - each.update_kept) for each in report.parameters]
    assert losses == sorted(losses, reverse=True)


def test_skipped_steps_are_counted_as_the_scaler_counts_them():
    report, (_, scale) = watched(loops.scaler_that_skips)
    assert (report.steps.count, report.steps.skipped) == (10, 23 - math.log2(scale))
    assert report.steps.skipped > 0


def test_a_hidden_overflow_in_the_forward_pass_of_a_skipped_step():
    def train():
        model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**30)
        optimizer = adam(model)
        for step, (x, y) in enumerate(batches(3), 1):
            with loops.autocast(F16):
                scores = model(x)
            squashed = (scores * (1e6 if step == 3 else 1)).tanh()  # blamed
            loops.scaled_descend(
                optimizer, scaler, functional.cross_entropy((squashed + scores).float(), y)
            )

    report, _ = watched(train)
    assert (report.not_finite.step, report.culprit.cause, report.passed) == (3, "overflow", False)
    assert loops.is_on_blamed_line(report.culprit)


def test_a_long_run_has_few_examinations_and_keeps_nothing_of_old_steps():
    model, kept, alive = mlp().to(BF16), [], []
    optimizer = adam(model)

    def train():
        total = 0
        for x, y in batches(300, 8, BF16):
            alive.append(weakref.ref(x.untyped_storage()))
            loss = functional.cross_entropy(model(x), y)
            descend(optimizer, loss)
            total = total + loss.detach().float()
            kept.append(loss.detach())
            kept.append(loss.float())
        gc.collect()
        return sum(each() is not None for each in alive)

    report, batches_alive = watched(train)
    assert (report.steps.count, report.steps.examined) == (300, 13)
    assert report.calls.examined < 80
    assert batches_alive <= 6


def test_two_optimizers_after_one_pass_make_one_step():
    def train():
        model = mlp().to(BF16)
        optimizers = adam(model[0]), adam(model[2], 1e-6)
        for x, y in batches(5, dtype=BF16):
            descend(optimizers[0], functional.cross_entropy(model(x), y))
            optimizers[1].step()
            optimizers[1].zero_grad()

    report, _ = watched(train)
    assert (report.steps.count, report.culprit.cause) == (5, "lost-update")
    assert report.parameters[0].name.startswith("2.")


def test_an_interrupt_leaves_a_report_and_pytorch_as_it_was():
    def settings():
        hooked = nn.Module.__call__, nn.Module._apply, torch.autograd.backward, torch.autograd.grad
        return *hooked, torch.amp.GradScaler.step, torch._C._len_torch_dispatch_stack()

    before = settings()
    with pytest.raises(KeyboardInterrupt), bf16cli.watch() as run:
        loops.small_steps_of_sgd()
        with pytest.raises(bf16cli.InputError):
            run.report  # noqa: B018
        raise KeyboardInterrupt
    assert ids_of(run.report) == ["lost-update", "not-examined"]
    assert settings() == before


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def in_a_thread(loss):
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()


@pytest.mark.parametrize("backward", [lambda loss: Doubled.apply(loss).backward(), in_a_thread])
def test_a_pass_that_cannot_be_replayed_is_named(backward):
    model = mlp().to(BF16)
    report, _ = watched(lambda: backward(model(torch.ones(4, 12).to(BF16)).sum()), max_error=1)
    assert (ids_of(report)[-1], report.passed) == ("not-examined", False)


def test_a_pass_that_would_not_fit_in_memory_is_left_out(monkeypatch):
    monkeypatch.setattr(memory, "_BYTES_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10_000)
    report, _ = watched(loops.large_steps_in_bf16)
    assert "not-examined" in ids_of(report)
    assert {each.gradient_error for each in report.history} == {None}


def test_other_uses_of_pytorch_work_meanwhile():
    def work():
        model, x = mlp().to(BF16), torch.randn(4, 12).to(BF16)
        torch.save(model(x).detach(), file := io.BytesIO())
        file.seek(0)
        with torch.device("meta"):
            mlp().to(BF16)
        with torch.device("cpu"):
            torch.autograd.backward(model(x).sum())
        with FlopCounterMode(display=False) as counter:
            model(x)
        return [
            counter.get_total_flops(),
            torch.load(file).float().numpy().tolist(),
            torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x).tolist(),
            torch.fft.rfft(model(x).float()).abs().tolist(),
            (x.to_sparse() * 2).to_dense().tolist(),
            x.to(torch.float8_e4m3fn).float().tolist(),
            bf16cli.trace(mlp(), x.float()).error.value,
            model[0].weight.grad.tolist(),
        ]

    report, returned = watched(work)
    torch.manual_seed(0)
    assert returned == work()
    assert (report.calls.count, report.culprit, ids_of(report)) == (4, None, [])


@pytest.mark.parametrize("options", [{"call": 2}, {"dtype": "f16"}])
def test_only_calls_are_examined_with(options):
    report, _ = watched(loops.small_steps_of_sgd, **options)
    assert (report.steps.count, report.steps.examined, report.culprit) == (12, 0, None)


def test_max_error_examines_every_call():
    report, _ = watched(loops.regression_that_converges, max_error=0.5)
    assert (report.calls.examined, report.passed) == (100, True)


@pytest.mark.parametrize(
    "name", ["small_steps_of_sgd", "exponential_in_the_loss", "total_of_an_evaluation"]
)
def test_the_plot(tmp_path, name):
    pytest.importorskip("matplotlib")
    watched(LOOPS[name].run, plot=tmp_path / "errors.svg")
    assert "error against f32" in (tmp_path / "errors.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("small_steps_of_fused_adam", "f32-weights"),
        ("rmsprop_in_f16", "f32-weights"),
        ("probabilities_given_to_the_loss", "f32-lines"),
        ("loss_scale_that_never_falls", "bf16"),
        ("scale_that_is_put_back", "bf16"),
        ("stale_casts", "fresh-casts"),
        ("small_steps_in_hooks", "f32-weights"),
        ("small_updates_in_hooks", "f32-weights"),
        ("small_updates_after_autograd_grad", "f32-weights"),
    ],
)
def test_a_rerun_with_the_remedy_has_the_loss_of_f32(tmp_path, name, kind):
    def last_loss(remedy):
        channel = Channel(tmp_path)
        channel.write("request", RerunRequest(remedy, report.dtype, report.model, 0, own))
        with rerun_script(channel):
            LOOPS[name].run()
        return channel.read("outcome").last

    report, own = watched(LOOPS[name].run)[0], 1 if name.startswith("small_updates") else None
    assert report.remedy.kind == kind
    assert last_loss(report.remedy) == pytest.approx(last_loss(None), rel=0.02)


def test_a_rerun_in_f32_is_the_script_written_for_f32(tmp_path):
    def train(dtype):
        model = mlp().to(dtype)
        return loops.classify(model, adam(model, 1e-4))[-1]

    channel = Channel(tmp_path)
    channel.write("request", RerunRequest(None, "bf16", "Sequential", 7, None))
    with rerun_script(channel):
        train(BF16)
    torch.manual_seed(7)
    assert channel.read("outcome").last == train(torch.float32)


def test_a_rerun_in_f32_has_no_stale_casts(tmp_path):
    channel = Channel(tmp_path)
    channel.write("request", RerunRequest(None, "bf16", "Sequential", 7, None))
    with rerun_script(channel):
        loops.under_one_autocast(is_cached=True)
    torch.manual_seed(7)
    model = mlp()
    right = loops.classify(model, adam(model), 10)[-1]
    assert channel.read("outcome").last == pytest.approx(right, rel=1e-5)


def test_a_limit_cannot_pass_on_stale_casts():
    assert not watched(LOOPS["stale_casts"].run, max_error=0.5)[0].passed


def test_what_ran_on_stale_casts_has_no_errors():
    report, _ = watched(LOOPS["stale_casts"].run)
    assert (report.calls.examined, [each.step for each in report.history]) == (1, [1])


class Shrinking(nn.Linear):
    """Under autocast it goes on using its first cast."""

    def forward(self, x):
        self.weight.data /= 2
        return super().forward(x)


def test_a_call_that_our_run_does_not_repeat_is_not_examined():
    model, x = Shrinking(12, 5), torch.randn(8, 12)
    with loops.autocast():
        report, _ = watched(lambda: [model(x) for _ in range(3)], max_error=1)
    assert (report.calls.examined, report.passed) == (1, False)


def test_a_pass_that_our_replay_does_not_repeat_is_not_examined():
    def train():
        model = mlp().to(BF16)
        loss = model(torch.randn(8, 12).to(BF16)).float().square().mean()
        model[2].weight.data *= 2
        loss.backward()

    report, _ = watched(train)
    assert (report.history[0].loss_error, report.is_complete) == (None, False)


def test_updates_that_cannot_be_seen_get_no_all_clear():
    def train():
        model = mlp().to(BF16)
        for x, y in batches(3, dtype=BF16):
            functional.cross_entropy(model(x), y).backward()
            thread = threading.Thread(target=model[0].weight.data.mul_, args=[0.5])
            thread.start()
            thread.join()

    assert not watched(train)[0].is_complete


def test_a_buffer_overflows_at_the_step_at_which_a_plain_run_shows_it():
    def train():
        model, has_inf = nn.BatchNorm1d(12).half(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for x, y in batches(8, dtype=F16):
            descend(optimizer, functional.cross_entropy(model(400 * x).float(), y))
            has_inf.append(math.inf in model.running_var.tolist())
        return has_inf.index(True) + 1

    report, step = watched(train)
    assert (report.not_finite.step, report.passed) == (step, False)


def test_steps_are_counted_as_the_script_counts_them():
    report, skipped = watched(LOOPS["scale_by_hand_that_falls"].run)
    assert (report.steps.count, report.steps.skipped) == (12, skipped)
    assert skipped > 0
    assert watched(loops.sharpness_aware_steps)[0].steps.count == 5


def test_a_lost_decay_is_a_finding_before_it_is_a_fault():
    report, _ = watched(LOOPS["short_run_without_decay"].run)
    assert (report.culprit, ids_of(report)) == (None, ["stalled-sum"])


def test_an_input_that_is_trained_has_its_gradient_measured():
    model, x = mlp().to(BF16).requires_grad_(False), torch.randn(8, 12).to(BF16).requires_grad_()
    report, _ = watched(lambda: model(x).float().square().sum().backward())
    assert 0 < report.history[0].gradient_error < 0.02


def test_an_overflow_in_pytorchs_own_clipping():
    def clip(weights):
        for weight in weights:
            weight.grad.fill_(20_000)
        nn.utils.clip_grad_norm_(weights, 1.0)  # blamed

    report, _ = watched(lambda: loops.clipped(clip, 1))
    assert (report.not_finite.step, report.not_finite.in_f32_too) == (1, False)
    assert (report.culprit.cause, report.culprit.phase) == ("overflow", "update")
    assert loops.is_on_blamed_line(report.culprit)


def test_a_logged_overflow_belongs_to_the_step_that_has_just_ended():
    def train():
        model = mlp().half()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for step, (x, y) in enumerate(batches(4, dtype=F16), 1):
            loss = functional.cross_entropy(model(x), y)
            descend(optimizer, loss)
            (loss.detach() * (20 if step == 3 else 1)).exp().item()

    assert watched(train)[0].not_finite.step == 3


def test_steps_in_hooks_and_steps_that_the_script_skips_are_counted():
    def skip_all():
        model = mlp()
        for x, y in batches(5):
            with loops.autocast(F16):
                loss = functional.cross_entropy(model(x), y)
            model.zero_grad()
            (loss * 2.0**26).backward()

    steps = watched(LOOPS["small_steps_in_hooks"].run)[0].steps
    assert (steps.count, steps.examined) == (10, 4)
    report, _ = watched(skip_all)
    assert (report.steps.count, report.steps.skipped, report.not_finite.step) == (5, 5, 1)


def test_no_loss_scale_is_offered_for_an_underflow_in_the_forward_pass():
    def train():
        model, ((x, _),) = mlp(), batches(1)
        with loops.autocast(F16):
            rows = model(x) * (torch.arange(48) > 0)[:, None]
        functional.normalize(rows).nan_to_num().float().sum().backward()

    report, _ = watched(train)
    assert (report.culprit.phase, report.remedy.kind) == ("backward", "f32-lines")


def by_autograd_grad(lr, **options):
    model = mlp().to(BF16)
    weights, optimizer = list(model.parameters()), adam(model, lr)
    for x, y in batches(3, dtype=BF16):
        gradients = torch.autograd.grad(functional.cross_entropy(model(x), y), weights, **options)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer.step()


def test_weights_have_their_names_without_a_backward_pass():
    report, _ = watched(lambda: by_autograd_grad(1e-5, retain_graph=True))
    assert {each.name for each in report.parameters} == set(mlp().state_dict())


def rounding_stochastically():
    model = mlp().to(BF16)
    loops.classify(model, loops.Compensated(model.parameters(), 1e-3, is_stochastic=True), 3)


def updating_one_vector(has_optimizer):
    model = mlp().to(BF16)
    weights, optimizer = list(model[0].parameters()), adam(model[2])
    for x, y in batches(4, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        with torch.no_grad():
            change = 1e-4 * parameters_to_vector(weight.grad for weight in weights)
            vector_to_parameters(parameters_to_vector(weights) - change, weights)
        if has_optimizer:
            optimizer.step()


@pytest.mark.parametrize(
    ("run", "is_all_clear"),
    [
        (LOOPS["logged_nan"].run, True),
        (LOOPS["rate_that_falls_at_the_end"].run, False),
        (rounding_stochastically, False),
        (lambda: updating_one_vector(has_optimizer=False), False),
        (lambda: updating_one_vector(has_optimizer=True), False),
        (lambda: by_autograd_grad(1e-2), True),
        (lambda: by_autograd_grad(1e-2, retain_graph=True), False),
    ],
)
def test_what_was_lost_or_not_measured_gets_no_all_clear(run, is_all_clear):
    report, _ = watched(run)
    assert (report.culprit, run_screen.reservation(report) is None) == (None, is_all_clear)


def test_a_gap_in_the_verified_loss_gets_no_all_clear():
    report, _ = watched(LOOPS["logged_nan"].run)
    for loss, is_all_clear in ((1.01, True), (20.0, False), (math.inf, False)):
        verified = replace(report, verification=Verification(loss, 1.0, None, True))
        assert (run_screen.reservation(verified) is None) == is_all_clear


def test_a_block_without_a_model_and_a_bad_option():
    with bf16cli.watch() as run:
        torch.ones(3).sum()
    with pytest.raises(bf16cli.InputError, match="no PyTorch model"):
        run.report  # noqa: B018
    with pytest.raises((bf16cli.InputError, TypeError), match="verify"), bf16cli.watch(verify=True):
        pass
