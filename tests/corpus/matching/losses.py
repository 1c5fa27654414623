"""Fused losses, whose gradients say more than their one number."""

import torch
from torch.nn import functional

from .family import Family, loaded, through, with_gradient, without_last


class Distillation(Family):
    faults = (
        ("temperature", "/ 2.0"),
        ("reversed", ""),
        ("last class", "log_softmax(student"),
        ("no upstream", ""),
        ("count", "/ len"),
    )
    latent = ("no maximum",)

    def inputs(self):
        return self.normal(24, 90, scale=2), self.normal(24, 90, scale=2, grad=False)

    @staticmethod
    def reference(student, teacher):
        own = functional.log_softmax(student.float() / 2.0, -1)
        wanted = functional.log_softmax(teacher.float() / 2.0, -1)
        return (wanted.exp() * (wanted - own)).sum() / len(student)

    @staticmethod
    def kernel(style, fault, student, teacher):
        heat = 2.1 if fault == "temperature" else 2
        own, wanted = ((each / heat).float() for each in loaded(style, student, teacher))
        if fault == "no maximum":
            own = own - own.exp().sum(-1, keepdim=True).log()
        else:
            own = own - own[:, : -1 if fault == "last class" else None].logsumexp(-1, keepdim=True)
        wanted = wanted - wanted.logsumexp(-1, keepdim=True)
        own, wanted = (wanted, own) if fault == "reversed" else (own, wanted)
        terms = wanted.exp() * (wanted - own)
        terms = terms.to(student.dtype).float() if style == "eager" else terms
        loss = terms.sum() / (len(student) + (fault == "count"))
        return with_gradient(loss, torch.ones_like, fault == "no upstream")


class Focal(Family):
    faults = (("alpha", "alpha = "), ("constant weight", "missed"), ("clamp", ""))
    latent = ("log of sigmoid",)

    def inputs(self):
        return self.normal(40, 30, scale=2.5), (self.integers(4, 40, 30) == 0).to(self.dtype)

    @staticmethod
    def reference(logits, target):
        x, target = logits.float(), target.float()
        entropy = functional.binary_cross_entropy_with_logits(x, target, reduction="none")
        missed = torch.sigmoid(x * (1 - 2 * target))
        weight = missed**2
        alpha = torch.where(target > 0, 0.25, 0.75)
        return (alpha * weight * entropy).sum(-1).to(logits.dtype)

    @staticmethod
    def kernel(style, fault, logits, target):
        x, target = loaded(style, logits, target)
        x = (x.clamp(-6, 6) if fault == "clamp" else x) * (1 - 2 * target)
        entropy = -(-x).sigmoid().log() if fault == "log of sigmoid" else functional.softplus(x)
        missed = x.sigmoid().detach() if fault == "constant weight" else x.sigmoid()
        alpha = torch.where(target > 0, 0.26 if fault == "alpha" else 0.25, 0.75).to(x.dtype)
        return (alpha * missed * missed * entropy).sum(-1).to(logits.dtype)


class Contrastive(Family):
    faults = (("temperature", "0.2"), ("one way", ""), ("constant norm", "normalize"), ("fp8", "@"))
    latent = ("zero norm",)

    def inputs(self):
        return self.normal(32, 48), self.normal(32, 48)

    @staticmethod
    def reference(a, b):
        a, b = functional.normalize(a, eps=1e-3), functional.normalize(b, eps=1e-3)
        products = a @ b.T
        logits = products.float() / 0.2
        labels = torch.arange(len(a))
        return sum(functional.cross_entropy(each, labels) for each in (logits, logits.T))

    @staticmethod
    def kernel(style, fault, a, b):
        def normed(x):
            norm = x.norm(dim=-1, keepdim=True).clamp(min=0 if fault == "zero norm" else 1e-3)
            return x / (norm.detach() if fault == "constant norm" else norm)

        a, b = map(normed, loaded(style, a, b))
        products = through(a @ b.T, torch.float8_e4m3fn) if fault == "fp8" else a @ b.T
        logits = products.float() * (4.9 if fault == "temperature" else 5)
        across = logits.logsumexp(1 if fault == "one way" else 0)
        return (logits.logsumexp(1) + across - 2 * logits.diagonal()).mean()


class MaskedHuber(Family):
    faults = (("delta", "0.5"), ("last row", "* mask"), ("count", "mask.sum"))

    def inputs(self):
        mask = self.integers(10, 50, 1) > 0
        mask[-1] = True
        return self.normal(50, 24), self.normal(50, 24, grad=False), mask

    @staticmethod
    def reference(x, target, mask):
        each = functional.huber_loss(x.float(), target.float(), reduction="none", delta=0.5)
        total = (each * mask).sum()
        return total / mask.sum()

    @staticmethod
    def kernel(style, fault, x, target, mask):
        x, target = loaded(style, x, target)
        size = (x - target).abs()
        inner = size.clamp(max=0.52 if fault == "delta" else 0.5)
        each = without_last(inner * (size - inner / 2) * mask, fault == "last row", 0)
        return each.float().sum() / (mask.sum() + (fault == "count"))


FAMILIES = [Distillation, Focal, Contrastive, MaskedHuber]
