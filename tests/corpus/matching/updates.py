"""Kernels that work in place, or that quantise."""

import torch

from .family import Family, loaded, without_last


class RmsProp(Family):
    faults = (("eps", "1e-5"), ("decay", "0.99"), ("tail", ""), ("stale", ""))

    def inputs(self):
        wide = {"dtype": torch.float32, "grad": False}
        squares = self.normal(30, 50, scale=1e-3, **wide).square() + 1e-7
        return (
            self.normal(30, 50, scale=0.02, **wide),
            self.normal(30, 50, scale=1e-3, grad=False),
            squares,
        )

    @staticmethod
    def reference(weight, gradient, squares):
        squares.lerp_(gradient.float().square(), 1 - 0.99)
        weight.addcdiv_(gradient.float(), squares.sqrt() + 1e-5, value=-3e-3)

    @staticmethod
    def kernel(style, fault, weight, gradient, squares):
        decay = 0.98 if fault == "decay" else 0.99
        new = decay * squares + (1 - decay) * gradient.float() * gradient
        root = (squares if fault == "stale" else new).sqrt() + (1e-4 if fault == "eps" else 1e-5)
        update = gradient / root * 3e-3 if style == "eager" else 3e-3 / root * gradient
        weight -= without_last(update.flatten(), 4 * (fault == "tail")).view(weight.shape)
        squares.copy_(new)


class Fp8Blocks(Family):
    faults = (("limit", "448"), ("tail", "amax"), ("signed maximum", "abs"))
    latent = ("zero block",)

    def inputs(self):
        return (self.normal(24, 128, grad=False),)

    @staticmethod
    def reference(x):
        blocks = x.float().unflatten(-1, (-1, 32))
        sizes = blocks.abs()
        top = sizes.amax(-1, keepdim=True)
        scale = top.clamp(min=1e-6) / 448.0
        return (blocks / scale).to(torch.float8_e4m3fn).flatten(1), scale[..., 0]

    @staticmethod
    def kernel(style, fault, x):
        blocks = loaded(style, x)[0].unflatten(-1, (-1, 32))
        sizes = blocks if fault == "signed maximum" else blocks.abs()
        top = without_last(sizes, 2 * (fault == "tail")).amax(-1, keepdim=True).float()
        top = top.clamp(min=0 if fault == "zero block" else 1e-6)
        scale = top * (1 / (440 if fault == "limit" else 448))
        scaled = (blocks * scale.reciprocal()).to(blocks.dtype).clamp(-448, 448)
        return scaled.to(torch.float8_e4m3fn).flatten(1), scale[..., 0]


class ClipByNorm(Family):
    faults = (("limit", "0.5"), ("last row", "square"), ("each alone", ""))
    latent = ("always scales",)

    def inputs(self):
        return ([self.normal(*shape, scale=0.1, grad=False) for shape in ((12, 30), (9, 40))],)

    @staticmethod
    def reference(gradients):
        norm = sum(each.float().square().sum() for each in gradients).sqrt()
        for each in gradients:
            each.mul_((0.5 / (norm + 1e-6)).clamp(max=1))
        return norm

    @staticmethod
    def kernel(style, fault, gradients):
        seen = [without_last(each, fault == "last row", 0) for each in loaded(style, *gradients)]
        norms = torch.stack([each.float().norm() for each in seen])
        for each, own in zip(gradients, norms, strict=True):
            norm = own if fault == "each alone" else norms.norm()
            factor = (0.51 if fault == "limit" else 0.5) / (norm + 1e-6)
            factor = factor if fault == "always scales" else factor.clamp(max=1)
            each.copy_(each.float() * (factor.to(each.dtype) if style == "eager" else factor))
        return norms.norm()


FAMILIES = [RmsProp, Fp8Blocks, ClipByNorm]
