"""A U-Net with a time embedding, and a network that mixes patches."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.ports.family import Affine, Family, Standardise, bias, drawn, gain, loaded, matrix

WIDTH, PATCH = 16, 4


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = loaded(nn.Linear(WIDTH, 2 * WIDTH), "time")
        self.conv_in = loaded(nn.Conv2d(3, WIDTH, 3, padding=1), "in")
        self.gn = loaded(nn.GroupNorm(4, WIDTH), "gn")
        self.down = loaded(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), "down")
        self.conv_out = loaded(nn.Conv2d(2 * WIDTH, 3, 1), "out")

    def forward(self, x, steps):
        angles = steps[:, None] * torch.exp(-torch.arange(WIDTH // 2) * 0.9)
        scale, shift = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype)).chunk(2, 1)
        h = F.silu(self.gn(self.conv_in(x)) * (1 + scale[..., None, None]) + shift[..., None, None])
        return self.conv_out(
            torch.cat([h, F.interpolate(self.down(h), scale_factor=2, mode="bilinear")], 1)
        )


class Clock(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.project, self.sign = (
            Affine("time", 2 * WIDTH, WIDTH),
            -1 if variant == "sine-first" else 1,
        )

    def forward(self, steps):
        angles = torch.outer(steps.float(), torch.exp(-torch.arange(WIDTH // 2) * 0.9))
        return self.project(
            torch.cat([angles.cos(), angles.sin()][:: self.sign], 1).to(self.project.w)
        )


class Unfolded(nn.Module):
    def __init__(self, name, depth, stride=1, padding=(1, 1, 1, 1)):
        super().__init__()
        self.w = nn.Parameter(matrix(f"{name}.weight", WIDTH, depth, 3, 3).flatten(1))
        self.b, self.stride, self.padding = (
            nn.Parameter(bias(f"{name}.bias", WIDTH)),
            stride,
            padding,
        )

    def forward(self, x):
        columns = F.unfold(F.pad(x, self.padding), 3, stride=self.stride)
        return (self.w @ columns + self.b[:, None]).unflatten(2, (x.shape[2] // self.stride, -1))


class Groups(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.g, self.b = (
            nn.Parameter(gain("gn.weight", WIDTH)),
            nn.Parameter(bias("gn.bias", WIDTH)),
        )
        self.count = count

    def forward(self, x):
        grouped = x.float().reshape(len(x), self.count, -1)
        normed = F.layer_norm(grouped, grouped.shape[-1:]).view(x.shape)
        return (normed * self.g[:, None, None] + self.b[:, None, None]).to(x.dtype)


class Modulate(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant

    def forward(self, x, time):
        scale, shift = time[..., None, None].chunk(2, 1)[
            :: -1 if self.variant == "shift-first" else 1
        ]
        return F.silu(
            torch.addcmul(shift if self.variant == "one-missing" else shift + x, x, scale)
        )


class Join(nn.Module):
    def __init__(self, is_swapped):
        super().__init__()
        self.mix, self.sign = Affine("out", 3, 2 * WIDTH), -1 if is_swapped else 1

    def forward(self, *parts):
        return self.mix(torch.cat(parts[:: self.sign], 1).movedim(1, -1)).movedim(-1, 1)


class UNetPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.clock, self.enter = Clock(variant), Unfolded("in", 3)
        self.groups, self.modulate = (
            Groups(8 if variant == "other-groups" else 4),
            Modulate(variant),
        )
        self.halve = Unfolded(
            "down", WIDTH, 2, (0, 1, 0, 1) if variant == "one-sided" else (1, 1, 1, 1)
        )
        self.twice = nn.Upsample(None, 2, "bilinear", align_corners=variant == "corners")
        self.join = Join(variant == "skip-last")

    def forward(self, x, steps):
        h = self.modulate(self.groups(self.enter(x)), self.clock(steps))
        return self.join(h, self.twice(self.halve(h)))


U_NET = Family(
    "u-net",
    UNet,
    UNetPort,
    lambda: (drawn("x", 2, 3, 8, 8), torch.tensor([3, 40])),
    ("plain",),
    {
        "sine-first": "clock",
        "other-groups": "groups",
        **dict.fromkeys(("shift-first", "one-missing"), "modulate"),
        "one-sided": "halve",
        "corners": "twice",
        "skip-last": "join",
    },
)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = loaded(nn.Conv2d(3, WIDTH, PATCH, PATCH), "embed")
        self.ln, self.across = loaded(nn.LayerNorm(WIDTH), "ln"), loaded(nn.Linear(9, 9), "across")
        self.scale, self.fc = nn.Parameter(bias("scale", WIDTH)), loaded(nn.Linear(WIDTH, 12), "fc")

    def forward(self, images):
        x = self.embed(images).flatten(2).mT
        x = x + self.scale * F.gelu(self.across(self.ln(x).mT)).mT
        return F.normalize(self.fc(x.mean(1)))


class Cut(nn.Module):
    def __init__(self, variant):
        super().__init__()
        orders = {"channels-last": (0, 2, 4, 3, 5, 1), "columns-first": (0, 4, 2, 1, 3, 5)}
        self.order = orders.get(variant, (0, 2, 4, 1, 3, 5))

    def forward(self, images):
        return (
            images.view(len(images), 3, 3, PATCH, 3, PATCH)
            .permute(self.order)
            .reshape(len(images), 9, -1)
        )


class Across(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.w, self.b = (
            nn.Parameter(matrix("across.weight", 9, 9)),
            nn.Parameter(bias("across.bias", 9)),
        )
        self.scale, self.variant = nn.Parameter(bias("scale", WIDTH)), variant

    def forward(self, x):
        y = self.w @ x + self.b[:, None]
        y = y * (
            torch.sigmoid(1.702 * y)
            if self.variant == "quick-gelu"
            else torch.special.ndtr(y.float()).to(y)
        )
        return y if self.variant == "scale-missing" else y * self.scale


class Summary(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.project, self.variant = Affine("fc", 12, WIDTH), variant

    def forward(self, x):
        y = self.project(x[:, 1:] if self.variant == "first-left-out" else x).mean(1)
        return y / y.norm(1 if self.variant == "other-norm" else 2, 1, keepdim=True)


class MixerPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.cut, self.lift = Cut(variant), Affine("embed", WIDTH, 3 * PATCH**2)
        self.norm, self.mix, self.summary = (
            Standardise("ln", WIDTH),
            Across(variant),
            Summary(variant),
        )

    def forward(self, images):
        x = self.lift(self.cut(images))
        return self.summary(x + self.mix(self.norm(x)))


MIXER = Family(
    "mixer",
    Mixer,
    MixerPort,
    lambda: (drawn("images", 2, 3, 12, 12),),
    ("plain",),
    {
        **dict.fromkeys(("channels-last", "columns-first"), "cut"),
        **dict.fromkeys(("quick-gelu", "scale-missing"), "mix"),
        **dict.fromkeys(("first-left-out", "other-norm"), "summary"),
    },
)
