"""Small runs of training and sampling, faulty and clean, which score `trace` on a whole run.

In a faulty one, each line that may rightly be blamed ends in `# blamed`. The labels are
model-labelled. Each function returns numbers that a watched run must leave as they are.
"""

import copy
import linecache
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import bf16cli

BF16, F16 = torch.bfloat16, torch.float16


class Loop(NamedTuple):
    run: Callable[[], object]
    # The ids of the causes that are right, and the phase. A clean loop has none.
    causes: tuple[str, ...] = ()
    phase: str | None = None


LOOPS: dict[str, Loop] = {}
LOST, OVERFLOWS = (("lost-update",), "update"), (("overflow",), "update")
STALE = ("stale-cast",), "forward"


def faulty(phase, *causes):
    return lambda run: LOOPS.setdefault(run.__name__, Loop(run, causes, phase)).run


def clean(run):
    return LOOPS.setdefault(run.__name__, Loop(run)).run


def watched(run, seed=0, **options):
    """The report, and what the loop returned."""
    torch.manual_seed(seed)
    with bf16cli.watch(**options) as watch:
        returned = run()
    return watch.report, returned


def is_on_blamed_line(culprit):
    return linecache.getline(culprit.file or "", culprit.line or 0).rstrip().endswith("# blamed")


def autocast(dtype=BF16):
    return torch.autocast("cpu", dtype)


def mlp(inputs=12, outputs=5):
    return nn.Sequential(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


def batches(count, size=48, dtype=torch.float32):
    teacher = torch.randn(12, 5)
    for _ in range(count):
        x = torch.randn(size, 12)
        yield x.to(dtype), (x @ teacher).argmax(1)


def adam(model, lr=1e-2, **options):
    options = {"betas": (0.9, 0.95), "weight_decay": 0, **options}
    return torch.optim.AdamW(model.parameters(), lr, **options)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # blamed
    return loss.item()


def scaled_descend(optimizer, scaler, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.item()


def classify(model, optimizer, steps=12):
    """With weights in any format."""
    data = batches(steps, dtype=next(model.parameters()).dtype)
    return [descend(optimizer, functional.cross_entropy(model(x).float(), y)) for x, y in data]


class Language(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        self.is_checkpointed = is_checkpointed

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        layer = partial(self.layer, src_mask=mask.to(self.head.weight.dtype))
        x = self.tokens(ids)
        return self.head(
            checkpoint(layer, x, use_reentrant=False) if self.is_checkpointed else layer(x)
        )


def sentences(count=4, length=24):
    return (torch.randint(50, (count, 1)) + torch.randint(1, 3, (count, length)).cumsum(1)) % 50


def language_loss(model, ids):
    return functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())


class Compensated(torch.optim.Optimizer):
    """SGD with a Kahan sum, or else with stochastic rounding."""

    def __init__(self, weights, lr, is_stochastic):
        super().__init__(weights, {"lr": lr})
        self.is_stochastic = is_stochastic

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            change = -self.defaults["lr"] * weight.grad
            if self.is_stochastic:
                bits = (weight.float() + change).view(torch.int32)
                bits = bits + torch.randint_like(bits, 1 << 16) & -(1 << 16)
                weight.copy_(bits.view(torch.float32))
            else:
                rest = self.state[weight].setdefault("rest", torch.zeros_like(weight)).add_(change)
                before = weight.clone()
                rest.add_(before.sub_(weight.add_(rest)))


def stepping_in_hooks(model, lr):
    optimizers = {weight: torch.optim.Adam([weight], lr) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()  # blamed
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)
    losses = []
    for x, y in batches(10, dtype=next(model.parameters()).dtype):
        with torch.autocast("cpu", BF16, x.dtype == torch.float32):
            loss = functional.cross_entropy(model(x).float(), y)
        loss.backward()
        losses.append(loss.item())
    return losses


def under_one_autocast(is_cached):
    model, losses = mlp(), []
    optimizer = adam(model)
    with torch.autocast("cpu", BF16, cache_enabled=is_cached):
        for x, y in batches(10):
            scores = model(x)  # blamed
            losses.append(descend(optimizer, functional.cross_entropy(scores, y)))
    return losses


def clipped(clip, factor, has_optimizer=True):
    model = mlp().half()
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, 0.5)
    for x, y in batches(6, dtype=F16):
        optimizer.zero_grad()
        (functional.cross_entropy(model(x).float(), y) * factor).backward()
        clip(weights)
        if has_optimizer:
            optimizer.step()
        else:
            for weight in weights:
                weight.data -= 0.5 * weight.grad
    return weights[0].tolist()


def clip_by_hand(weights):
    norm = sum(weight.grad.square().sum() for weight in weights).sqrt()  # blamed
    for weight in weights:
        weight.grad *= (1 / norm).clamp(max=1)


def clip_by_a_number(weights):
    norm = sum(weight.grad.square().sum().item() for weight in weights) ** 0.5  # blamed
    for weight in weights:
        weight.grad *= min(1 / norm, 1.0)


def with_master_weights(is_copied_back):
    model = mlp().to(BF16)
    pairs = [(weight.detach().float(), weight) for weight in model.parameters()]
    optimizer = torch.optim.Adam([master for master, _ in pairs], 1e-5)
    for x, y in batches(10, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for master, weight in pairs:
            master.grad = weight.grad.float()
            if is_copied_back:
                master.copy_(weight.data)  # blamed
        optimizer.step()
        for master, weight in pairs:
            weight.data.copy_(master)
    return pairs[0][0].tolist()


def with_a_falling_rate(last_large_step):
    model, losses = mlp().to(BF16), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step, (x, y) in enumerate(batches(32, dtype=BF16), 1):
        optimizer.param_groups[0]["lr"] = 0.5 if step <= last_large_step else 1e-4
        losses.append(descend(optimizer, functional.cross_entropy(model(x).float(), y)))
    return losses


def with_a_logged_nan(lr):
    model, losses = mlp().to(BF16), []
    optimizer = adam(model, lr)
    for x, y in batches(6, dtype=BF16):
        scores = model(x)
        losses.append(descend(optimizer, functional.cross_entropy(scores.float(), y)))
        losses.append(scores[y == 7].mean().item())
    return losses


def with_a_slow_second_moment(steps):
    model = mlp().to(BF16)
    return classify(model, adam(model, betas=(0.9, 0.999), foreach=True), steps)


def with_batch_norm_in_f16(size):
    model = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.Linear(32, 5)).half()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, y in batches(8, dtype=F16):
        descend(optimizer, functional.cross_entropy(model(x * size).float(), y))  # blamed
    return model[1].state_dict()["running_var"].max().item()


def with_a_sum_of_squares(where):
    """Each call adds about 10,000 to an f16 total, which is kept as `where` says."""
    model, kept = mlp().half(), {"total": torch.zeros(12, dtype=F16)}
    model.register_buffer("total", torch.zeros(12, dtype=F16))

    def add_in_place(x):
        kept["total"] += x.square().sum(0)  # blamed

    def replace_buffer(module, args):
        module.total = module.total + args[0].square().sum(0)  # blamed

    if where == "hook":
        model[0].register_forward_pre_hook(lambda module, args: add_in_place(args[0]))
    elif where == "buffer":
        model.register_forward_pre_hook(replace_buffer)
    with torch.no_grad():
        for x, _ in batches(10, dtype=F16):
            model(x := 15 * x)
            if where == "script":
                add_in_place(x)
    return kept["total"].tolist(), model.total.tolist()


def updating_in_hooks(lr):
    model = mlp().to(BF16)

    @torch.no_grad()
    def update(weight):
        weight.sub_(lr * weight.grad)  # blamed
        weight.grad.zero_()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    for x, y in batches(6, dtype=BF16):
        functional.cross_entropy(model(x).float(), y).backward()
    return model[0].weight.tolist()


def updating_after_autograd_grad(lr):
    model = mlp().to(BF16)
    weights = list(model.parameters())
    for x, y in batches(6, dtype=BF16):
        gradients = torch.autograd.grad(functional.cross_entropy(model(x).float(), y), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data = weight.data - lr * gradient  # blamed
    return weights[0].tolist()


def changing_weights_under_autocast(change):
    model = mlp()
    with autocast(), torch.no_grad():
        model(torch.ones(4, 12))
        change(model)
        return model(torch.ones(4, 12)).tolist()  # blamed


def load_other_weights(model):
    model.load_state_dict(mlp().state_dict())


def load_the_same_weights(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()))


def swap_data(model):
    model[0].weight.data = model[0].weight.data / 2


def skipping_by_the_norm(scale, backoff):
    """Loss scaling by hand. The norm of the scaled gradients overflows before they do."""
    model, skipped = mlp().half(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, y in batches(12, dtype=F16):
        optimizer.zero_grad()
        (functional.cross_entropy(model(x).float(), y) * scale).backward()
        norm = sum(weight.grad.square().sum() for weight in model.parameters())  # blamed
        if norm.isfinite():
            for weight in model.parameters():
                weight.grad /= scale
            optimizer.step()
        else:
            scale, skipped = scale * backoff, skipped + 1
    return skipped


def with_a_scaler(scaler):
    model = mlp()
    optimizer = adam(model)
    for x, y in batches(8):
        with autocast(F16):
            loss = functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # blamed
        scaler.update()


def merged(size):
    model = mlp().to(BF16).eval()
    model[0].weight.data += (torch.randn(32, 12) * size).to(BF16)  # blamed
    return model(torch.ones(4, 12).to(BF16)).tolist()


def calibrated(momentum):
    norm = nn.BatchNorm1d(12, momentum=momentum).to(BF16)
    with torch.no_grad():
        for x, _ in batches(20, dtype=BF16):
            norm(x / 2)  # blamed
    return norm.running_var.tolist()


# The same code with a fault and without

for name, run, *fault in [
    ("stale_casts", partial(under_one_autocast, True), *STALE),
    ("one_autocast_without_a_cache", partial(under_one_autocast, False)),
    ("small_steps_in_hooks", lambda: stepping_in_hooks(mlp().to(BF16), 1e-5), *LOST),
    ("steps_in_hooks_under_autocast", lambda: stepping_in_hooks(mlp(), 1e-2)),
    (
        "adam_in_hooks_in_f16",
        lambda: stepping_in_hooks(mlp().half(), 1e-3),
        ("epsilon-underflow",),
        "update",
    ),
    ("overflow_in_clipping", partial(clipped, clip_by_hand, 5000), *OVERFLOWS),
    ("overflow_read_as_a_number", partial(clipped, clip_by_a_number, 5000), *OVERFLOWS),
    ("overflow_before_an_own_update", partial(clipped, clip_by_hand, 5000, False), *OVERFLOWS),
    ("clipping_in_range", partial(clipped, clip_by_hand, 10)),
    ("masters_copied_back", partial(with_master_weights, True), *LOST),
    ("masters_left_alone", partial(with_master_weights, False)),
    ("rate_that_falls_early", partial(with_a_falling_rate, 4), *LOST),
    ("rate_that_falls_at_the_end", partial(with_a_falling_rate, 28)),
    ("logged_nan_and_small_steps", partial(with_a_logged_nan, 1e-5), *LOST),
    ("logged_nan", partial(with_a_logged_nan, 1e-2)),
    ("small_merge", partial(merged, 5e-5), *LOST),
    ("large_merge", partial(merged, 1e-2)),
    ("slow_calibration", partial(calibrated, 0.001), ("stalled-sum",), "update"),
    ("quick_calibration", partial(calibrated, 0.1)),
    ("short_run_without_decay", partial(with_a_slow_second_moment, 12)),
    ("running_variance_overflows", partial(with_batch_norm_in_f16, 700), *OVERFLOWS),
    ("running_variance_in_range", partial(with_batch_norm_in_f16, 100)),
    ("total_overflows_in_the_script", partial(with_a_sum_of_squares, "script"), *OVERFLOWS),
    ("total_overflows_in_a_hook", partial(with_a_sum_of_squares, "hook"), *OVERFLOWS),
    ("total_overflows_in_a_buffer", partial(with_a_sum_of_squares, "buffer"), *OVERFLOWS),
    ("small_updates_in_hooks", partial(updating_in_hooks, 1e-3), *LOST),
    ("large_updates_in_hooks", partial(updating_in_hooks, 1.0)),
    ("small_updates_after_autograd_grad", partial(updating_after_autograd_grad, 1e-3), *LOST),
    ("large_updates_after_autograd_grad", partial(updating_after_autograd_grad, 1.0)),
    ("loaded_under_autocast", partial(changing_weights_under_autocast, load_other_weights), *STALE),
    ("swapped_under_autocast", partial(changing_weights_under_autocast, swap_data), *STALE),
    ("reloaded_under_autocast", partial(changing_weights_under_autocast, load_the_same_weights)),
    ("scale_by_hand_that_falls", partial(skipping_by_the_norm, 4096, 0.5)),
    ("scale_by_hand_that_stays", partial(skipping_by_the_norm, 4096, 1), *OVERFLOWS),
    (
        "scale_that_falls_slowly",
        lambda: with_a_scaler(torch.amp.GradScaler("cpu", 2.0**26, backoff_factor=0.9)),
        ("skipped-steps",),
        "update",
    ),
]:
    LOOPS[name] = Loop(run, *fault)


@faulty("update", "skipped-steps")
def scale_that_is_put_back():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**26)
    optimizer = adam(model)
    for x, y in batches(8):
        with autocast(F16):
            loss = functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # blamed
        scaler.update(2.0**26)


@faulty("update", "lost-update")
def small_steps_with_noise():
    model = mlp().to(BF16)
    for x, y in batches(6, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for weight in model.parameters():
            weight.data -= 1e-4 * (weight.grad + 0.01 * torch.randn_like(weight))  # blamed
    return model[0].weight.tolist()


@faulty("forward", "amplified-rounding", "cancellation")
def regression_with_a_large_offset():
    model, losses = mlp(outputs=1), []
    model[2].bias.data += 1000
    optimizer = adam(model)
    for x, _ in batches(4):
        with autocast():
            guess = model(x)  # blamed
        losses.append(descend(optimizer, functional.mse_loss(guess.float(), x[:, :1] + 1000)))
    return losses


@faulty("forward", "amplified-rounding", "cancellation")
def choice_among_long_answers():
    model, ids = nn.Embedding(50, 50).to(BF16), torch.randint(50, (1, 1000)).repeat(4, 1)
    ids[:, -1] = torch.arange(4)
    with torch.no_grad():
        each = model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None])
        chances = each.sum((1, 2)).softmax(0)  # blamed
    return chances.tolist()


@faulty("forward", "stale-cast")
def stale_casts_between_examined_steps():
    model = mlp()
    optimizer, data = adam(model), list(batches(7))
    for group in [*([batch] for batch in data[:5]), data[5:]]:
        with autocast():
            for x, y in group:
                descend(optimizer, functional.cross_entropy(model(x), y))  # blamed


@faulty("forward", "stale-cast")
def stale_cast_outside_the_model():
    model, head = mlp().requires_grad_(False), torch.zeros(5, 5, requires_grad=True)
    optimizer = torch.optim.Adam([head], 0.1)
    with autocast():
        for x, y in batches(8):
            descend(optimizer, functional.cross_entropy(model(x) @ head, y))  # blamed


@faulty("update", "lost-update")
def masters_rounded_by_a_cast_of_the_model():
    model = mlp()
    optimizer = adam(model, 1e-5)
    for x, y in batches(6, dtype=BF16):
        model.to(BF16).zero_grad()  # blamed
        functional.cross_entropy(model(x).float(), y).backward()
        model.float()
        optimizer.step()


@faulty("update", "lost-update")
def masters_replaced_by_their_copies():
    model = mlp().to(BF16)
    pairs = [(weight.detach().float(), weight) for weight in model.parameters()]
    optimizer = torch.optim.Adam([master for master, _ in pairs], 1e-5)
    for x, y in batches(6, dtype=BF16):
        functional.cross_entropy(model(x).float(), y).backward()
        for master, weight in pairs:
            master.data, master.grad = weight.data.float(), weight.grad.float()  # blamed
        optimizer.step()
        for master, weight in pairs:
            weight.data, weight.grad = master.to(BF16), None


# NaN and inf


@faulty("backward", "cancellation")
def distance_that_rounds_to_zero():
    model, ((x, _),) = mlp(), batches(1)
    with autocast():
        a, b = model(x), model(x + 1e-5)
    (a - b).float().square().sum(1).sqrt().mean().backward()  # blamed


@faulty("forward", "overflow")
def hidden_overflow_with_steps_in_hooks():
    model = mlp().half()
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    for step, (x, _) in enumerate(batches(4, dtype=F16), 1):
        model.zero_grad()
        powers = (model(x) * (100 if step == 3 else 1)).exp()  # blamed
        powers.float().clamp(max=1e4).mean().backward()


@faulty("forward", "overflow")
def exponential_in_the_loss():
    model = mlp().half()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, y) in enumerate(batches(14, dtype=F16), 1):
        scores = model(x) * (40 if step == 11 else 1)
        total = scores.exp().sum(1)  # blamed
        loss = (total.log() - scores.gather(1, y[:, None])[:, 0]).mean()
        if not loss.isfinite():
            return step
        descend(optimizer, loss)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(12, 32), nn.Linear(32, 5)

    def forward(self, x):
        h = self.project(x)
        scores = h @ h.T  # blamed
        return self.head((scores / 32).softmax(-1) @ h)


@faulty("forward", "overflow")
def scores_overflow_in_one_batch():
    model, scaler = Attention(), torch.amp.GradScaler("cpu", 128.0)
    optimizer, losses = adam(model, 1e-3), []
    for step, (x, y) in enumerate(batches(80, 16), 1):
        with autocast(F16):
            loss = functional.cross_entropy(model(x * (150 if step == 77 else 1)), y)
        losses.append(scaled_descend(optimizer, scaler, loss))
    return losses


@faulty("backward", "not-finite")
def root_of_zero_under_a_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    for x, _ in batches(6):
        with autocast(F16):
            points = model(x).float()
        distances = (points[:, None] - points).square().sum(-1).sqrt()  # blamed
        scaled_descend(optimizer, scaler, (distances - 1).square().mean())
    return scaler.get_scale()


@faulty("backward", "overflow")
def loss_scale_that_never_falls():
    model = mlp()
    optimizer = adam(model)
    for x, y in batches(5):
        with autocast(F16):
            scores = model(x)
            loss = functional.cross_entropy(scores, y)  # blamed
        descend(optimizer, loss * 2.0**24)


@faulty("forward", "epsilon-underflow")
def norm_with_a_tiny_epsilon():
    model = mlp().half()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (x, _) in enumerate(batches(12, dtype=F16), 1):
        h = model(x) * (torch.arange(48) + (step < 10)).clamp(max=1)[:, None]
        unit = h / (h.norm(dim=1, keepdim=True) + 1e-12)  # blamed
        descend(optimizer, (unit.float() @ unit.float().T).square().mean())


@faulty("update", "epsilon-underflow")
def rmsprop_in_f16():
    model = mlp().half()
    return classify(model, torch.optim.RMSprop(model.parameters(), 1e-3, foreach=True))


@faulty("update", "overflow")
def second_moment_overflows():
    model = mlp().half()
    optimizer = adam(model, 1e-3, eps=1e-4)
    for x, _ in batches(12, dtype=F16):
        descend(optimizer, functional.mse_loss(model(x).float(), torch.full((48, 5), 2e3)))


@faulty("update", "epsilon-underflow")
def adam_by_hand_in_f16():
    model = mlp().half()
    squares = [torch.zeros_like(weight) for weight in model.parameters()]
    for x, y in batches(4, dtype=F16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for weight, square in zip(model.parameters(), squares, strict=True):
            square.lerp_(weight.grad**2, 0.001)
            weight.data -= 1e-3 * weight.grad / (square.sqrt() + 1e-8)  # blamed


@faulty("forward", "cancellation")
def table_of_noise_levels_in_bf16():
    model, x = mlp(12, 12).to(BF16), torch.randn(32, 12).to(BF16)
    levels = (1 - torch.linspace(1e-4, 2e-2, 1000)).cumprod(0).to(BF16)
    with torch.no_grad():
        for time in range(999, -1, -111):
            noise = model(x) / (1 - levels[time]).sqrt()  # blamed
    return noise.tolist()


# Updates and sums


@faulty("update", "stalled-sum")
def statistics_with_a_small_momentum():
    model = nn.Sequential(mlp(12, 32), nn.BatchNorm1d(32, momentum=1e-3), nn.Linear(32, 5)).to(BF16)
    optimizer = adam(model, 3e-2)
    for x, y in batches(8, dtype=BF16):
        descend(optimizer, functional.cross_entropy(model(x), y))  # blamed


@faulty("update", "lost-update")
def small_steps_of_sgd():
    model = mlp().to(BF16)
    return classify(model, torch.optim.SGD(model.parameters(), 5e-4, momentum=0.5))


@faulty("update", "lost-update")
def small_steps_of_fused_adam():
    model = mlp().to(BF16)
    return classify(model, adam(model, 1e-5, fused=True))


@faulty("update", "lost-update")
def small_steps_without_an_optimizer():
    model = mlp().to(BF16)
    for x, y in batches(10, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for weight in model.parameters():
            weight.data = weight.data - 1e-3 * weight.grad  # blamed


@faulty("update", "lost-update")
def norms_that_never_move():
    model = Language().to(BF16)
    optimizer = adam(model, 1e-3)
    return [descend(optimizer, language_loss(model, sentences())) for _ in range(8)]


@faulty("update", "lost-update")
def decay_that_is_rounded_away():
    model = mlp().to(BF16)
    return classify(model, adam(model, 1e-2, weight_decay=0.15), 90)


@faulty("update", "stalled-sum")
def second_moment_never_decays():
    return with_a_slow_second_moment(40)


@faulty("update", "stalled-sum")
def average_at_every_fifth_step():
    model = mlp()
    optimizer, average = adam(model), [w.detach().to(BF16) for w in model.parameters()]
    for step, (x, y) in enumerate(batches(30), 1):
        with autocast():
            descend(optimizer, functional.cross_entropy(model(x), y))
        if step % 5 == 0:
            pairs = zip(average, model.parameters(), strict=True)
            average = [0.9995 * a + 0.0005 * w.detach().to(BF16) for a, w in pairs]  # blamed


@faulty("update", "stalled-sum")
def total_of_an_evaluation():
    model, total = mlp().to(BF16), 0
    with torch.no_grad():
        for x, y in batches(800, 4, BF16):
            total += functional.cross_entropy(model(x), y)  # blamed
    return total.item()


@faulty("backward", "stalled-sum")
def many_micro_batches():
    model = mlp().to(BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, _ in batches(200, 4, BF16):
        ((model(x).float() - 1).square().mean() / 200).backward()  # blamed
    optimizer.step()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(3, 16)), nn.Linear(16, 1)

    def forward(self, kinds):
        return self.head(self.table[kinds])  # blamed


@faulty("backward", "stalled-sum")
def few_rows_for_many_tokens():
    model = Lookup().to(BF16)
    optimizer = adam(model, 5e-2)
    for kinds in torch.randint(3, (4, 6000)):
        descend(optimizer, functional.mse_loss(model(kinds).float()[:, 0], kinds + 3.0))


@faulty("backward", "stalled-sum")
def layer_norm_over_many_tokens():
    model = nn.LayerNorm(16).to(BF16)
    optimizer = adam(model, 5e-2)
    for x in torch.randn(2, 8192, 16).to(BF16):
        descend(optimizer, (model(x).float() + 2).square().mean())  # blamed


@faulty("update", "lost-update")
def one_weight_that_never_moves():
    """The errors of its moments are single numbers too, and must not pass for a compensation."""
    model, scale = mlp().to(BF16), nn.Parameter(torch.tensor(2.66, dtype=BF16))
    optimizer = torch.optim.Adam([*model.parameters(), scale], 3e-3, (0.9, 0.95))
    ((x, y),) = batches(1, dtype=BF16)
    for _ in range(64):
        scores = functional.normalize(model(x)) * scale.exp()
        descend(optimizer, functional.cross_entropy(scores.float(), y))


@faulty("update", "lost-update")
def temperature_in_bf16():
    model, temperature = mlp(), nn.Parameter(torch.tensor(4.0, dtype=BF16))
    optimizer = torch.optim.Adam([*model.parameters(), temperature], 1e-3, (0.9, 0.95))
    for x, y in batches(5):
        descend(optimizer, functional.cross_entropy(model(x) * temperature, y))


# Losses and other code outside the model


@faulty("backward", "underflow")
def mean_over_many_pixels_without_a_scaler():
    model = nn.Conv2d(3, 3, 3, padding=1)
    optimizer = adam(model, 1e-4)
    for x in torch.randn(3, 4, 3, 32, 32):
        with autocast(F16):
            image = model(x)
        descend(optimizer, 1e-4 * functional.mse_loss(image.float(), x))  # blamed


@faulty("forward", "cancellation", "amplified-rounding")
def ratio_of_summed_log_probabilities():
    model = Language().eval()
    old, optimizer = copy.deepcopy(model), adam(model, 1e-4)

    def log_probability(policy, ids):
        with autocast():
            logits = policy(ids[:, :-1])
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))  # blamed

    for _ in range(8):
        ids = sentences(4, 96)
        with torch.no_grad():
            before = log_probability(old, ids)
        ratio = (log_probability(model, ids) - before).exp()
        descend(optimizer, -(ratio * torch.randn(4)).mean())


@faulty("forward", "cancellation")
def divergence_of_close_distributions():
    model = mlp(12, 50)
    teacher, optimizer = copy.deepcopy(model), adam(model, 1e-5)
    teacher[2].weight.data *= 1.05
    for x, _ in batches(4):
        with autocast():
            scores = model(x), teacher(x).detach()
        own, wanted = (each.log_softmax(1) for each in scores)  # blamed
        descend(optimizer, (wanted.exp() * (wanted - own)).sum(1).mean())


@faulty("update", "overflow")
def norm_of_the_gradients_overflows():
    model = mlp().half()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches(3, dtype=F16):
        optimizer.zero_grad()
        (functional.cross_entropy(model(x).float(), y) * 5e3).backward()
        norm = sum(weight.grad.square().sum() for weight in model.parameters()).sqrt()  # blamed
        for weight in model.parameters():
            weight.grad /= norm
        optimizer.step()


@faulty("forward", "saturated-probability")
def probabilities_given_to_the_loss():
    model = mlp(12, 1)
    optimizer = adam(model)
    for x, _ in batches(16, 256):
        with autocast():
            chance = (model(x)[:, 0] * 30).sigmoid()  # blamed
        wanted = (x[:, 0] + 0.3 * torch.randn(256) > 0).float()
        descend(optimizer, functional.binary_cross_entropy(chance.float(), wanted))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(12 + 16, 12)

    def forward(self, x, time):
        waves = (time.float()[:, None] * torch.logspace(0, -3, 16)).sin().to(x.dtype)
        return self.layers(torch.cat([x, waves.expand(len(x), -1)], 1))


@torch.inference_mode()
def sample(dtype_of_time):
    model, x = Denoiser().to(BF16), torch.randn(64, 12).to(BF16)
    for time in torch.linspace(999, 1, 7):
        time = time[None].to(dtype_of_time)  # blamed
        x = x - 0.1 * model(x, time)
    return x.tolist()


@faulty("forward", "rounded-input", "colliding-integers")
def timestep_in_bf16():
    return sample(BF16)


@faulty("forward", "colliding-integers")
def count_of_tokens_in_bf16():
    model = mlp().to(BF16)
    with torch.no_grad():
        scores = model(torch.randn(1000, 12).to(BF16))
        places = torch.arange(1000).to(scores.dtype)  # blamed
        return (scores.float() * places.float().cos()[:, None]).tolist()


# Clean runs


@clean
def timestep_in_f32():
    return sample(torch.float32)


@clean
def kahan_sum():
    model = mlp().to(BF16)
    return classify(model, Compensated(model.parameters(), 5e-4, is_stochastic=False))


@clean
def stochastic_rounding():
    model = mlp().to(BF16)
    return classify(model, Compensated(model.parameters(), 5e-4, is_stochastic=True))


@clean
def compensation_in_f32_by_hand():
    model = mlp().to(BF16)
    rests = [torch.zeros(weight.shape) for weight in model.parameters()]
    for x, y in batches(8, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for weight, rest in zip(model.parameters(), rests, strict=True):
            wanted = weight.data.float() + rest - 1e-4 * weight.grad.float()
            rest.copy_(wanted - weight.data.copy_(wanted))


@clean
def weights_that_follow_their_masters():
    model = mlp().to(BF16)
    masters = [weight.detach().float() for weight in model.parameters()]
    for x, y in batches(8, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.add_(weight.grad, alpha=-1e-3)
            weight.data.add_((master - weight.data).to(BF16))


@clean
def buffers_that_are_meant_to_be_inf():
    model = mlp().half()
    model.register_buffer("least", torch.full((4,), torch.inf, dtype=F16))
    classify(model, torch.optim.SGD(model.parameters(), 0.5), 3)
    return len(model.state_dict())


class TwoHeads(nn.ModuleList):
    def forward(self, x, number):
        return self[number](x)


@clean
def stale_casts_that_no_call_uses():
    model = TwoHeads([mlp(), mlp()])
    optimizers = [adam(head) for head in model]
    for x, y in batches(3):
        with autocast():
            for number, optimizer in enumerate(optimizers):
                descend(optimizer, functional.cross_entropy(model(x, number), y))


@clean
def one_cast_for_many_passes():
    model, head = mlp(), torch.randn(5, 5, requires_grad=True)
    with autocast():
        for x, y in batches(8):
            descend(torch.optim.SGD([head], 0), functional.cross_entropy(model(x) @ head, y))


@clean
def sharpness_aware_steps():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches(5):
        before = [weight.detach().clone() for weight in model.parameters()]
        for is_first in (True, False):
            optimizer.zero_grad()
            with autocast():
                functional.cross_entropy(model(x), y).backward()
            for weight, old in zip(model.parameters(), before, strict=True):
                weight.data.copy_(old + 0.05 * weight.grad if is_first else old)
        optimizer.step()


@clean
def batch_norm_in_bf16():
    model = nn.Sequential(mlp(12, 32), nn.BatchNorm1d(32), nn.Linear(32, 5)).to(BF16)
    return classify(model, adam(model, 3e-2), 70)


@clean
def large_steps_in_bf16():
    model = mlp().to(BF16)
    return classify(model, adam(model, 2e-2))


@clean
def all_in_f32():
    model = mlp()
    return classify(model, adam(model, 1e-6))


@clean
def master_weights():
    model = mlp().to(BF16)
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(masters, 1e-5)
    for x, y in batches(12, dtype=BF16):
        model.zero_grad()
        functional.cross_entropy(model(x).float(), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
    return masters[0].tolist()


@clean
def masks_dropout_checkpoints_and_micro_batches():
    model = Language(is_checkpointed=True)
    optimizer, total = adam(model, 3e-3), torch.zeros(())
    for _ in range(6):
        for _ in range(3):
            with autocast():
                loss = language_loss(model, sentences()) / 3
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return total.item()


@clean
def scaler_that_skips():
    model, scaler = Language(), torch.amp.GradScaler("cpu", 2.0**23)
    optimizer = adam(model, 3e-3, fused=True)
    for _ in range(10):
        with autocast(F16):
            loss = language_loss(model, sentences())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()
    return loss.item(), scaler.get_scale()


@clean
def loss_scale_by_hand():
    model, scale = mlp(), 2.0**24
    optimizer = adam(model)
    for x, y in batches(12):
        optimizer.zero_grad()
        with autocast(F16):
            (functional.cross_entropy(model(x), y) * scale).backward()
        if all(weight.grad.div_(scale).isfinite().all() for weight in model.parameters()):
            optimizer.step()
        else:
            scale /= 4
    return scale


@clean
def adversaries_with_a_gradient_penalty():
    maker, critic = mlp(4, 12), mlp(12, 1)
    of_maker, of_critic, losses = adam(maker, 1e-3), adam(critic, 1e-3), []
    for real, _ in batches(10):
        with autocast():
            fake = maker(torch.randn(48, 4))
            between = real.lerp(fake.detach().float(), torch.rand(48, 1)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            gap = critic(fake.detach()).mean() - critic(real).mean()
        descend(of_critic, gap + (slope.norm(dim=1) - 1).square().mean())
        with autocast():
            loss = -critic(fake).mean()
        losses.append(descend(of_maker, loss))
    return losses


@clean
def convolutions_with_batch_norm_and_an_f32_average():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    average = torch.optim.swa_utils.AveragedModel(model)
    for x in torch.randn(9, 16, 3, 12, 12):
        with autocast():
            loss = functional.cross_entropy(model(x), x[:, 0, 0, :5].argmax(1))
        descend(optimizer, loss)
        average.update_parameters(model)
    return model[1].running_mean.tolist()


@clean
def contrast_with_a_learned_temperature():
    model, temperature = mlp(12, 16), nn.Parameter(torch.tensor(2.0))
    optimizer, losses = torch.optim.Adam([*model.parameters(), temperature], 3e-3), []
    for x, _ in batches(16):
        with autocast():
            a, b = (functional.normalize(model(x + 0.3 * torch.randn_like(x))) for _ in range(2))
            loss = functional.cross_entropy(temperature.exp() * a @ b.T, torch.arange(48))
        losses.append(descend(optimizer, loss))
    return losses


@clean
def cosine_of_two_views():
    model = mlp(12, 16)
    optimizer, losses = adam(model, 1e-3), []
    for x, _ in batches(6):
        with autocast():
            views = model(x).float(), model(x + torch.randn_like(x)).float()
        losses.append(descend(optimizer, 1 - functional.cosine_similarity(*views).mean()))
    return losses


@clean
def distillation_with_a_closure():
    teacher, student = mlp().to(BF16).requires_grad_(False), mlp()
    optimizer = adam(student)

    def closure(x):
        optimizer.zero_grad()
        with autocast():
            wanted, got = teacher(x).float().softmax(1), student(x).float().log_softmax(1)
        loss = torch.zeros(())
        loss += functional.kl_div(got, wanted, reduction="batchmean")
        loss.backward()
        return loss

    return [optimizer.step(partial(closure, x)).item() for x, _ in batches(12, dtype=BF16)]


@clean
def recurrent_cell_with_a_carried_state():
    cell, head, state = nn.GRUCell(12, 16), nn.Linear(16, 12), torch.zeros(8, 16)
    optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], 1e-2)
    for sequence in torch.randn(8, 6, 8, 12):
        state, loss = state.detach(), 0
        with autocast():
            for x in sequence:
                state = cell(x, state)
                loss = loss + functional.mse_loss(head(state), x)
        descend(optimizer, loss)
    return state.tolist()


@clean
def overfitting_to_a_loss_near_zero():
    model, ((x, y),) = mlp(), batches(1)
    optimizer, losses = adam(model, 3e-2), []
    for _ in range(130):
        with autocast():
            loss = functional.cross_entropy(model(x), y)
        losses.append(descend(optimizer, loss))
    return losses


@clean
def regression_that_converges():
    model, teacher = nn.Linear(12, 5), torch.randn(12, 5)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for x, _ in batches(100):
        with autocast():
            loss = functional.mse_loss(model(x), x @ teacher)
        losses.append(descend(optimizer, loss))
    return losses


@clean
def sampling_with_a_mask_and_metrics():
    model, ids, best = Language().to(BF16).eval(), sentences(2, 4), []
    with torch.no_grad():
        for _ in range(12):
            scores = model(ids)[:, -1]
            scores /= 0.8
            scores[scores < scores.topk(5).values[:, -1:]] = -torch.inf
            best.append((scores.min().item(), scores.softmax(-1).max().item()))
            ids = torch.cat([ids, scores.softmax(-1).multinomial(1)], 1)
    return ids.tolist(), best


@clean
def running_extremes():
    model, (largest, least, last) = mlp(), (torch.zeros((), dtype=BF16) for _ in range(3))
    optimizer = adam(model)
    for step, (x, y) in enumerate(batches(60)):
        with autocast():
            loss = functional.cross_entropy(model(x), y)
        descend(optimizer, loss)
        seen = torch.tensor(3 + step * 1e-4)
        largest.copy_(torch.max(largest, seen))
        least = torch.minimum(least, -seen).to(BF16)
        last.copy_(seen)
    return largest.item(), least.item(), last.item()


class Observed(nn.Linear):
    """It keeps the range of its inputs, and the mean of the latest, in narrow buffers."""

    def __init__(self):
        super().__init__(12, 5)
        for name in ("largest", "latest"):
            self.register_buffer(name, torch.zeros((), dtype=BF16))

    def forward(self, x):
        self.largest.copy_(torch.max(self.largest, x.amax()))
        self.largest.copy_(torch.where(x.amax() > self.largest, x.amax(), self.largest))
        self.latest.copy_(x.mean())
        return super().forward(x)


@clean
def observers_in_a_model():
    model, x = Observed(), torch.rand(48, 12)
    optimizer = adam(model)
    for step in range(40):
        with autocast():
            loss = model(x + 3 + step * 1e-4).float().square().mean()
        descend(optimizer, loss)
    return model.largest.item(), model.latest.item()
