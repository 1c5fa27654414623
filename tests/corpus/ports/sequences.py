"""A recurrent network, a state-space model, and a decoder that attends to an encoder."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.ports.family import Affine, Family, Standardise, bias, drawn, loaded, matrix

WIDTH, STATE, HEADS = 24, 8, 3


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = loaded(nn.GRU(WIDTH, WIDTH, 2, batch_first=True), "gru")
        self.score, self.fc = (
            loaded(nn.Linear(WIDTH, 1), "score"),
            loaded(nn.Linear(WIDTH, 6), "fc"),
        )

    def forward(self, x):
        states = self.gru(x)[0]
        return self.fc((self.score(states).softmax(1) * states).sum(1)).log_softmax(-1)


class Cell(nn.Module):
    def __init__(self, layer, variant):
        super().__init__()
        for key in ("ih", "hh"):
            setattr(
                self,
                f"w{key}",
                nn.Parameter(matrix(f"gru.weight_{key}_l{layer}", 3 * WIDTH, WIDTH)),
            )
            setattr(self, f"b{key}", nn.Parameter(bias(f"gru.bias_{key}_l{layer}", 3 * WIDTH)))
        self.variant = variant

    def forward(self, x):
        state, states = x.new_full((len(x), WIDTH), 0.1 * (self.variant == "first-state")), []
        for step in x.unbind(1):
            given = F.linear(step, self.wih, self.bih).chunk(3, -1)
            kept = F.linear(state, self.whh, self.bhh).chunk(3, -1)
            reset, keep = (torch.sigmoid(given[n] + kept[n]) for n in (0, 1))
            reset, keep = (keep, reset) if self.variant == "gates-swapped" else (reset, keep)
            keep = 1 - keep if self.variant == "gate-inverted" else keep
            state = keep * state + (1 - keep) * torch.tanh(given[2] + reset * kept[2])
            states.append(state)
        return torch.stack(states, 1)


class Pool(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.rate, self.axis = Affine("score", 1, WIDTH), axis

    def forward(self, x):
        return torch.einsum("bt,btd->bd", self.rate(x)[..., 0].softmax(self.axis), x)


class RecurrentPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.lower, self.upper = Cell(0, "plain"), Cell(1, variant)
        self.pool, self.end = Pool(0 if variant == "wrong-axis" else 1), Affine("fc", 6, WIDTH)
        self.finish = nn.Softmax(-1) if variant == "not-logarithms" else nn.LogSoftmax(-1)

    def forward(self, x):
        return self.finish(self.end(self.pool(self.upper(self.lower(x)))))


RECURRENT = Family(
    "recurrent",
    Recurrent,
    RecurrentPort,
    lambda: (drawn("x", 3, 7, WIDTH),),
    ("plain",),
    {
        **dict.fromkeys(("first-state", "gates-swapped", "gate-inverted"), "upper"),
        "wrong-axis": "pool",
        "not-logarithms": "finish",
    },
)


class StateSpace(nn.Module):
    def __init__(self):
        super().__init__()
        for key, size in {
            "u": WIDTH,
            "z": WIDTH,
            "dt": WIDTH,
            "b": STATE,
            "c": STATE,
            "o": WIDTH,
        }.items():
            self.add_module(key, loaded(nn.Linear(WIDTH, size), key))
        self.conv = loaded(nn.Conv1d(WIDTH, WIDTH, 4, padding=3, groups=WIDTH), "conv")
        self.a, self.d = nn.Parameter(matrix("a", WIDTH, STATE)), nn.Parameter(bias("d", WIDTH))
        self.norm = loaded(nn.RMSNorm(WIDTH, 1e-5), "norm")

    def forward(self, x):
        u = F.silu(self.conv(self.u(x).mT)[..., :-3].mT)
        dt, b, c = F.softplus(self.dt(u)), self.b(u), self.c(u)
        state, results = 0, []
        for t in range(x.shape[1]):
            decay = (-dt[:, t, :, None].float() * self.a.float().exp()).exp()
            state = decay * state + (dt * u)[:, t, :, None] * b[:, t, None]
            results.append((state * c[:, t, None]).sum(-1))
        y = torch.stack(results, 1).to(x.dtype) + self.d * u
        return self.o(self.norm(y * F.silu(self.z(x))))


class Taps(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.taps = nn.Parameter(matrix("conv.weight", WIDTH, 1, 4)[:, 0])
        self.shift, self.variant = nn.Parameter(bias("conv.bias", WIDTH)), variant

    def forward(self, x):
        windows = F.pad(x, (0, 0, *((2, 1) if self.variant == "not-causal" else (3, 0)))).unfold(
            1, 4, 1
        )
        taps = self.taps.flip(1) if self.variant == "taps-reversed" else self.taps
        return F.silu((windows * taps).sum(-1) + self.shift)


class Scan(nn.Module):
    """All steps at once, as a product with a lower triangle."""

    def __init__(self, variant):
        super().__init__()
        self.step, self.bc = Affine("dt", WIDTH, WIDTH), Affine("b c", STATE, WIDTH)
        self.a, self.d = nn.Parameter(matrix("a", WIDTH, STATE)), nn.Parameter(bias("d", WIDTH))
        self.variant = variant

    def forward(self, u):
        dt = (F.relu if self.variant == "relu-step" else F.softplus)(self.step(u)).float()
        b, c = self.bc(u).float().chunk(2, -1)
        elapsed = (dt.cumsum(1)[:, :, None] - dt.cumsum(1)[:, None]).clamp(min=0)
        is_past = torch.ones(u.shape[1], u.shape[1]).tril(-(self.variant == "diagonal-missing"))
        decay = (-elapsed[..., None] * self.a.float().exp()).exp()
        y = torch.einsum("tsk,btsdn,btn,bsn,bsd->btd", is_past[..., None], decay, c, b, dt * u)
        return y.to(u.dtype) + (self.variant != "skip-missing") * self.d * u


class Gate(nn.Module):
    def __init__(self, is_late):
        super().__init__()
        self.g, self.is_late = nn.Parameter(loaded(nn.RMSNorm(WIDTH), "norm").weight.data), is_late

    def forward(self, y, z):
        y = y if self.is_late else y * z * z.sigmoid()
        y = y * (y.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt().to(y.dtype) * self.g
        return y * z * z.sigmoid() if self.is_late else y


class StateSpacePort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.both, self.leave = Affine("u z", WIDTH, WIDTH), Affine("o", WIDTH, WIDTH)
        self.taps, self.scan, self.gate = (
            Taps(variant),
            Scan(variant),
            Gate(variant == "gate-after-norm"),
        )

    def forward(self, x):
        u, z = self.both(x).chunk(2, -1)
        return self.leave(self.gate(self.scan(self.taps(u)), z))


STATE_SPACE = Family(
    "state-space",
    StateSpace,
    StateSpacePort,
    lambda: (drawn("x", 2, 10, WIDTH),),
    ("plain",),
    {
        **dict.fromkeys(("not-causal", "taps-reversed"), "taps"),
        **dict.fromkeys(("relu-step", "diagonal-missing", "skip-missing"), "scan"),
        "gate-after-norm": "gate",
    },
)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = loaded(nn.TransformerDecoderLayer(WIDTH, HEADS, 40, batch_first=True), "l")

    def forward(self, target, memory, padding_mask):
        angles = torch.arange(target.shape[1])[:, None] / 100 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(target.dtype)
        future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1)
        return self.layer(target + waves, memory, future, memory_key_padding_mask=padding_mask)


class Waves(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant

    def forward(self, length):
        rates = (1000 if self.variant == "wrong-base" else 100) ** -(
            torch.arange(WIDTH // 2) * 2 / WIDTH
        )
        angles = torch.outer(torch.arange(length), rates)
        waves = torch.cat([angles.sin(), angles.cos()], 1)
        return (
            waves if self.variant == "not-interleaved" else waves.view(length, 2, -1).mT.flatten(1)
        )


class Look(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.w = nn.Parameter(
            matrix(f"{name}.in_proj_weight", 3 * WIDTH, WIDTH).view(3, HEADS, -1, WIDTH)
        )
        self.b = nn.Parameter(bias(f"{name}.in_proj_bias", 3 * WIDTH).view(3, HEADS, 1, -1))
        self.merge = Affine(f"{name}.out_proj", WIDTH, WIDTH)

    def forward(self, x, source, hidden):
        q, k, v = (
            torch.einsum("btd,hed->bhte", each, self.w[n]) + self.b[n]
            for n, each in enumerate((x, source, source))
        )
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -1e4)
        return self.merge(torch.einsum("bhts,bhse->bthe", scores.softmax(-1), v).flatten(2))


class Cross(Look):
    def __init__(self, variant):
        super().__init__("l.self_attn" if variant == "weights-of-self" else "l.multihead_attn")
        self.variant = variant

    def forward(self, x, memory, is_padding):
        is_padding = {"mask-ignored": is_padding & False, "mask-inverted": ~is_padding}.get(
            self.variant, is_padding
        )
        return super().forward(x, memory, is_padding[:, None, None])


class TranslatorPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.waves, self.own, self.cross = Waves(variant), Look("l.self_attn"), Cross(variant)
        names = (1, 3, 2) if variant == "norms-swapped" else (1, 2, 3)
        self.after = nn.ModuleList(Standardise(f"l.norm{n}", WIDTH) for n in names)
        act = nn.LeakyReLU() if variant == "leaky" else nn.ReLU()
        self.feed = nn.Sequential(
            Affine("l.linear1", 40, WIDTH), act, Affine("l.linear2", WIDTH, 40)
        )

    def forward(self, target, memory, padding_mask):
        x, places = (
            target + self.waves(target.shape[1]).to(target.dtype),
            torch.arange(target.shape[1]),
        )
        x = self.after[0](x + self.own(x, x, places > places[:, None]))
        x = self.after[1](x + self.cross(x, memory, padding_mask))
        return self.after[2](x + self.feed(x))


TRANSLATOR = Family(
    "translator",
    Translator,
    TranslatorPort,
    lambda: (
        drawn("target", 2, 6, WIDTH),
        drawn("memory", 2, 9, WIDTH),
        torch.arange(9) >= torch.tensor([[9], [5]]),
    ),
    ("plain",),
    {
        **dict.fromkeys(("wrong-base", "not-interleaved"), "waves"),
        **dict.fromkeys(("weights-of-self", "mask-ignored", "mask-inverted"), "cross"),
        "norms-swapped": "after.1",
        "leaky": "feed",
    },
)
