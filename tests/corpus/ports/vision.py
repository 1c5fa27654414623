"""A convolutional network, and its port that keeps the channels last."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.ports.family import Affine, Family, Standardise, bias, drawn, gain, loaded, matrix

CHANNELS = 16


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = loaded(nn.Conv2d(3, CHANNELS, 3, padding=1), "stem")
        self.bn = loaded(nn.BatchNorm2d(CHANNELS), "bn")
        self.dw = loaded(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS), "dw")
        self.ln = loaded(nn.LayerNorm(CHANNELS), "ln")
        self.pw = loaded(nn.Conv2d(CHANNELS, CHANNELS, 1), "pw")
        self.fc = loaded(nn.Linear(CHANNELS, 10), "fc")

    def forward(self, images):
        x = F.max_pool2d(self.bn(self.stem(images)).relu_(), 2)
        x = x + self.pw(self.ln(self.dw(x).movedim(1, -1)).movedim(-1, 1))
        return self.fc(F.hardswish(x).mean((2, 3)))


class Convolve(nn.Module):
    def __init__(self, name, depth, mode="constant", is_flipped=False):
        super().__init__()
        kernel = matrix(f"{name}.weight", CHANNELS, depth, 3, 3)
        self.kernel = nn.Parameter(kernel.transpose(2, 3).clone() if is_flipped else kernel)
        self.shift, self.mode = nn.Parameter(bias(f"{name}.bias", CHANNELS)), mode

    def forward(self, x):
        x = F.pad(x.movedim(-1, 1), (1, 1, 1, 1), self.mode)
        groups = x.shape[1] // self.kernel.shape[1]
        return F.conv2d(x, self.kernel, groups=groups).movedim(1, -1) + self.shift


class Frozen(nn.Module):
    def __init__(self, eps):
        super().__init__()
        for key, make in zip("gbvm", (gain, bias, gain, bias), strict=True):
            name = {"g": "weight", "b": "bias", "v": "running_var", "m": "running_mean"}[key]
            self.register_parameter(key, nn.Parameter(make(f"bn.{name}", CHANNELS)))
        self.eps = eps

    def forward(self, x):
        return (x - self.m) * (self.g * torch.rsqrt(self.v + self.eps)) + self.b


class Shrink(nn.Module):
    def __init__(self, is_mean):
        super().__init__()
        self.reduce = torch.mean if is_mean else torch.amax

    def forward(self, x):
        return self.reduce(x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)), (2, 4))


class ConvNetPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.enter = Convolve("stem", 3, is_flipped=variant == "kernel-transposed")
        self.frozen = Frozen(1e-3 if variant == "wrong-eps" else 1e-5)
        self.shrink = Shrink(variant == "mean-pool")
        self.local = Convolve("dw", 1, "reflect" if variant == "reflected" else "constant")
        self.norm = Standardise("ln", CHANNELS)
        self.mix = Affine("pw", CHANNELS, CHANNELS)
        self.act = nn.SiLU() if variant == "other-activation" else nn.Hardswish()
        self.classes = Affine("fc", 10, CHANNELS)

    def forward(self, images):
        x = self.shrink(self.frozen(self.enter(images.movedim(1, -1))).clamp(min=0))
        x = x + self.mix(self.norm(self.local(x)))
        return self.classes(self.act(x).flatten(1, 2).mean(1))


CONV_NET = Family(
    "conv-net",
    ConvNet,
    ConvNetPort,
    lambda: (drawn("images", 2, 3, 12, 12),),
    ("plain",),
    {
        "kernel-transposed": "enter",
        "wrong-eps": "frozen",
        "mean-pool": "shrink",
        "reflected": "local",
        "other-activation": "act",
    },
)
