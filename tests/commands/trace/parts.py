"""Parts for tiny models whose errors can be set to any size."""

import torch
from commands.trace.zoo import Apply
from torch import nn


def normal(count=2048):
    """Normal values that bf16 holds exactly, so that their cast has no share."""
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def chain(*parts):
    """Runs modules or functions one after another."""
    return nn.Sequential(*(p if isinstance(p, nn.Module) else Apply(p) for p in parts))


class Branches(nn.Sequential):
    """Joins the outputs of its parts, so that their errors are independent."""

    def __init__(self, *parts):
        super().__init__(*chain(*parts))

    def forward(self, x):
        return torch.cat([part(x) for part in self])


class Cancellation(nn.Module):
    """A fault with a cause. Its error is proportional to `offset`."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return ((x / self.offset + 1.5) - 1.5) * self.offset


def rounding(offset):
    """The same error without a cause, since another module amplifies the rounding."""
    return chain(lambda x: x / offset + 1.5, lambda x: (x - 1.5) * offset)


def nested(depth, part):
    return nested(depth - 1, chain(part)) if depth else part


def running_sum(length):
    def add_up(x):
        total = x
        for number in range(length):
            total = total + x.roll(number).abs()
        return total

    return add_up


def colliding_integers(scale):
    """A defect, whose error is proportional to `scale`."""
    return lambda x: x + (torch.arange(len(x)).to(x.dtype).float() * scale).sin().to(x.dtype)


def divisions(count):
    """A loop of ordinary roundings."""

    def divide(x):
        for number in range(count):
            x = x / (1.37, 0.71, 1.03)[number % 3]
        return x

    return divide


def outside_pytorch(x):
    """Hides the error so far from the shadows."""
    return torch.tensor(x.tolist(), dtype=x.dtype)


class Offsetting(nn.Module):
    """Two modules make the same error, and `fraction` of one is subtracted from the other."""

    def __init__(self, fraction):
        super().__init__()
        self.first, self.second = Cancellation(40), Apply(Cancellation(40).forward)
        self.fraction = fraction

    def forward(self, x):
        return self.first(x) - self.fraction * self.second(x)


def bit_cast(added=0):
    """A cast to bf16 that truncates if `added` is 0, and rounds to nearest if it is 0.5."""

    def cast(x):
        if x.dtype == torch.float32:
            return x * 1.1
        bits = (x.float() * 1.1).view(torch.int32) + int(added * 2**16)
        return (bits >> 16 << 16).view(torch.float32).to(x.dtype)

    return cast


def underflow(fraction):
    """That fraction of its values underflow in f16."""

    def scale_and_back(x):
        scale = torch.where(torch.arange(len(x)) < fraction * len(x), 2.0**-22, 1.0)
        return ((x.float() * scale).to(x.dtype).float() / scale).to(x.dtype)

    return scale_and_back


def late_cancellation(distance):
    """The subtraction comes that many ops after the rounding."""

    def cancel(x):
        x = x + 100
        for _ in range(distance - 1):
            x = x * 1
        return x - 100

    return cancel
