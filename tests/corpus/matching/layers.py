"""Fused layers."""

import math

import torch
from torch.nn import functional

from .family import Family, loaded, through, with_gradient, without_last


class GroupNormSilu(Family):
    faults = (
        ("eps", "1e-5"),
        ("unbiased", ".var("),
        ("constant mean", ".mean("),
        ("gelu", "silu"),
        ("no bias", "+ bias"),
    )

    def inputs(self):
        weight, bias = self.normal(12, 1, mean=1, scale=0.2), self.normal(12, 1, scale=0.05)
        return self.normal(5, 12, 14, scale=0.03), weight, bias

    @staticmethod
    def reference(x, weight, bias):
        groups = x.float().unflatten(1, (4, -1)).flatten(2)
        centred = groups - groups.mean(-1, keepdim=True)
        variance = groups.var(-1, keepdim=True, correction=0)
        normed = centred / torch.sqrt(variance + 1e-5)
        shifted = normed.view(x.shape) * weight + bias
        return functional.silu(shifted).to(x.dtype)

    @staticmethod
    def kernel(style, fault, x, weight, bias):
        values, weight, bias = loaded(style, x, weight, bias)
        groups = values.reshape(len(x), 4, -1)
        mean = groups.mean(-1, keepdim=True)
        centred = groups - (mean.detach() if fault == "constant mean" else mean)
        count = groups.shape[-1] - (fault == "unbiased")
        variance = centred.float().square().sum(-1, keepdim=True) / count
        eps = 3e-5 if fault == "eps" else 1e-5
        y = (centred * (variance + eps).rsqrt()).to(values.dtype).view(x.shape) * weight
        y = y + bias * (fault != "no bias")
        return (functional.gelu(y) if fault == "gelu" else y * y.sigmoid()).to(x.dtype)


class LoraLinear(Family):
    styles = ("fused", "eager", "merged")
    faults = (
        ("scale", "* 2.0"),
        ("last rank", "@ up"),
        ("last input", "@ weight"),
        ("fp8", "@ down"),
        ("half gradient", "@ down"),
    )
    latent = ("whole tiles",)
    free_lengths = (64,)

    def inputs(self):
        weight = self.normal(64, 40, scale=0.12, grad=False)
        down, up = self.normal(64, 8, scale=0.12), self.normal(8, 40, scale=0.1)
        return self.normal(30, 64), weight, down, up

    @staticmethod
    def reference(x, weight, down, up):
        base = x @ weight
        low = x @ down
        update = low @ up
        return base + update * 2.0

    @staticmethod
    def kernel(style, fault, x, weight, down, up):
        values, weight, down, up = loaded(style, x, weight, down, up)
        if style == "merged":
            return (values @ through(weight + 2 * down @ up, x.dtype)).to(x.dtype)
        low = values @ with_gradient(down, lambda g: g / 2, fault == "half gradient")
        low = through(low, torch.float8_e4m3fn) if fault == "fp8" else low
        update = without_last(low, fault == "last rank") @ up
        lost = {"last input": 1, "whole tiles": x.shape[1] % 16}.get(fault, 0)
        scale = 2.06 if fault == "scale" else 2
        return (without_last(values, lost) @ weight + scale * update).to(x.dtype)


class AlibiDecode(Family):
    styles = ("fused", "eager", "split")
    faults = (
        ("scale", "0.125"),
        ("slopes", "-0.5"),
        ("length", "< lengths"),
        ("no cap", "tanh"),
        ("heads", ""),
    )

    def inputs(self):
        keys, values = (self.normal(3, 2, 50, 64, grad=False) for _ in "kv")
        return (
            self.normal(3, 4, 1, 64, scale=2, grad=False),
            keys,
            values,
            torch.tensor([50, 31, 9]),
        )

    @staticmethod
    def reference(q, k, v, lengths):
        k, v = k.float().repeat_interleave(2, 1), v.float().repeat_interleave(2, 1)
        scores = q.float() @ k.mT * 0.125
        scores = torch.tanh(scores / 12) * 12
        places, lengths = torch.arange(k.shape[2]), lengths[:, None, None, None]
        slopes = torch.exp2(-0.5 * torch.arange(6.0, 10.0))[:, None, None]
        scores = scores + slopes * (places - lengths)
        weights = scores.masked_fill(~(places < lengths), -math.inf).softmax(-1)
        return (weights @ v).to(q.dtype)

    @staticmethod
    def kernel(style, fault, q, k, v, lengths):
        query, k, v = loaded(style, q, k, v)
        heads = [0, 1, 0, 1] if fault == "heads" else [0, 0, 1, 1]
        scores = query @ k[:, heads].mT * (0.128 if fault == "scale" else 0.125)
        scores = scores if fault == "no cap" else (scores / 12).tanh() * 12
        slopes = 2 ** (torch.arange(6.0, 10.0) * (-0.52 if fault == "slopes" else -0.5))
        back = torch.arange(k.shape[2]) - lengths[:, None, None, None]
        scores = scores.float() + slopes[:, None, None] * back
        scores = scores.masked_fill(back >= (fault == "length"), -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        if style == "split":
            pairs = zip(weights.split(16, -1), v[:, heads].split(16, -2), strict=True)
            total = sum(through(part, q.dtype) @ rows for part, rows in pairs)
            return (total / weights.sum(-1, keepdim=True)).to(q.dtype)
        weights = (weights / weights.sum(-1, keepdim=True)).to(v.dtype)
        return (weights @ v[:, heads]).to(q.dtype)


class CausalConv(Family):
    styles = ("fused", "eager", "native")
    faults = (
        ("edge", ""),
        ("no activation", "silu"),
        ("bias gradient", "conv1d"),
        ("last tap", ""),
    )
    latent = ("strides",)

    def inputs(self):
        return self.normal(3, 20, 37), self.normal(20, 4, scale=0.5), self.normal(20, scale=0.3)

    @staticmethod
    def reference(x, weight, bias):
        y = functional.conv1d(x, weight[:, None], bias, padding=3, groups=len(weight))
        return functional.silu(y[..., : x.shape[-1]])

    @staticmethod
    def kernel(style, fault, x, weight, bias):
        if style == "native":
            return CausalConv.reference(x, weight, bias)
        if fault == "strides":
            x = x.as_strided(x.shape, torch.empty(x.shape).stride())
        values, weight, bias = loaded(style, x, weight, bias)
        padded = functional.pad(values, (3, 0), "replicate" if fault == "edge" else "constant")
        y = with_gradient(bias, lambda g: g * 1.03, fault == "bias gradient")[:, None]
        weight = with_gradient(weight, lambda g: without_last(g, 1), fault == "last tap")
        for tap in range(4):
            y = y + padded[..., tap : tap + x.shape[-1]] * weight[:, tap, None]
        return (y if fault == "no activation" else functional.silu(y)).to(x.dtype)


class SigmoidRouter(Family):
    faults = (("bias in weights", ""), ("scale", "2.5"), ("no bias", "+ bias"))

    def inputs(self):
        bias = self.normal(16, scale=0.05, dtype=torch.float32, grad=False)
        return self.normal(60, 48), self.normal(48, 16, scale=0.15), bias

    @staticmethod
    def reference(x, gate, bias):
        scores = torch.sigmoid(x @ gate).float()
        chosen = (scores + bias).topk(3).indices
        weights = scores.gather(1, chosen)
        weights = weights / weights.sum(-1, keepdim=True) * 2.5
        return torch.zeros_like(scores).scatter(1, chosen, weights).to(x.dtype)

    @staticmethod
    def kernel(style, fault, x, gate, bias):
        values, gate = loaded(style, x, gate)
        scores = (values @ gate).sigmoid().float()
        ranked = scores + bias * (fault != "no bias")
        is_chosen = torch.zeros_like(scores).scatter(1, ranked.topk(3).indices, 1.0)
        weights = is_chosen * (ranked if fault == "bias in weights" else scores)
        scale = 2.55 if fault == "scale" else 2.5
        return (weights * (scale / weights.sum(-1, keepdim=True))).to(x.dtype)


FAMILIES = [GroupNormSilu, LoraLinear, AlibiDecode, CausalConv, SigmoidRouter]
