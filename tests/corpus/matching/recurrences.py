"""Kernels that carry a state."""

import torch
from torch.nn import functional

from .family import Family, loaded, through, with_gradient


class SelectiveScan(Family):
    styles = ("fused", "eager", "parallel")
    faults = (("chunk", ""), ("no skip", "skip * x"), ("relu", "softplus"), ("fp8", "state = "))

    def inputs(self):
        x, step = self.normal(2, 12, 10), self.normal(2, 12, 10, mean=-1)
        into, out = self.normal(2, 12, 1, 6), self.normal(2, 12, 1, 6)
        return x, step, self.normal(10, 6, scale=0.3), into, out, self.normal(10, scale=0.1)

    @staticmethod
    def reference(x, step, rate, into, out, skip):
        step = functional.softplus(step)[..., None]
        decay, inflow = torch.exp(-step.float() * rate.float().exp()), step * x[..., None] * into
        state, ys = 0, []
        for t in range(x.shape[1]):
            state = decay[:, t] * state + inflow[:, t]
            ys.append((state * out[:, t]).sum(-1))
        return (torch.stack(ys, 1) + skip * x).to(x.dtype), state

    @staticmethod
    def kernel(style, fault, *inputs):
        x, step, rate, into, out, skip = loaded(style, *inputs)
        step = (step.relu() if fault == "relu" else functional.softplus(step))[..., None]
        logs, inflow = -step.float() * rate.float().exp(), (step * into * x[..., None]).float()
        if style == "parallel":
            sums, length = logs.cumsum(1), x.shape[1]
            is_past = torch.ones(length, length).tril().bool()[:, :, None, None]
            gaps = (sums[:, :, None] - sums[:, None]).masked_fill(~is_past, -torch.inf)
            states = (gaps.exp() * inflow[:, None]).sum(2)
        else:
            kept = [inflow[:, 0]]
            for t in range(1, x.shape[1]):
                last = kept[-1].detach() if fault == "chunk" and t == 8 else kept[-1]
                state = torch.addcmul(inflow[:, t], logs[:, t].exp(), last)
                kept.append(through(state, torch.float8_e4m3fn) if fault == "fp8" else state)
            states = torch.stack(kept, 1)
        y = (states * out).sum(-1) + skip * x * (fault != "no skip")
        return y.to(inputs[0].dtype), states[:, -1]


class LstmCell(Family):
    faults = (("forget bias", "+ 1.0"), ("order", ""), ("hard tanh", ""), ("lost path", "cell = "))
    latent = ("tanh by exp",)

    def inputs(self):
        return self.normal(20, 32), self.normal(20, 24), self.normal(32, 96, scale=0.2)

    @staticmethod
    def reference(x, cell, weight):
        enter, forget, new, leave = (x @ weight).chunk(4, -1)
        forget = torch.sigmoid(forget + 1.0)
        cell = forget * cell + torch.sigmoid(enter) * torch.tanh(new)
        return {"hidden": torch.sigmoid(leave) * torch.tanh(cell), "cell": cell}

    @staticmethod
    def kernel(style, fault, x, cell, weight):
        values, cell, weight = loaded(style, x, cell, weight)
        enter, forget, new, leave = (values @ weight).chunk(4, -1)
        enter, leave = (leave, enter) if fault == "order" else (enter, leave)
        if fault == "tanh by exp":
            new = ((2 * new).exp() - 1) / ((2 * new).exp() + 1)
        else:
            new = new.clamp(-1, 1) if fault == "hard tanh" else new.tanh()
        kept = (forget + (0.9 if fault == "forget bias" else 1)).sigmoid() * cell
        cell = with_gradient(kept, torch.zeros_like, fault == "lost path") + enter.sigmoid() * new
        return {"hidden": (leave.sigmoid() * cell.tanh()).to(x.dtype), "cell": cell.to(x.dtype)}


class Advantages(Family):
    faults = (("discount", "0.95"), ("episode", "* alive"), ("last value", ""))

    def inputs(self):
        rewards, values = self.normal(40, 16, grad=False), self.normal(40, 17, grad=False)
        return rewards, values, self.integers(12, 40, 16) > 0

    @staticmethod
    def reference(rewards, values, alive):
        surprise = rewards + 0.99 * values[:, 1:] * alive - values[:, :-1]
        running, found = torch.zeros_like(rewards[:, 0]), []
        for t in reversed(range(rewards.shape[1])):
            running = surprise[:, t] + 0.95 * running * alive[:, t]
            found.append(running)
        return torch.stack(found[::-1], 1)

    @staticmethod
    def kernel(style, fault, rewards, values, alive):
        found, values = loaded(style, rewards, values)
        following = values[:, 1:] * alive * 0.99
        following[:, -1] *= fault != "last value"
        found = found - values[:, :-1] + following
        for t in range(found.shape[1] - 2, -1, -1):
            carried = found[:, t + 1] * (0.94 if fault == "discount" else 0.95)
            found[:, t] += carried if fault == "episode" else carried * alive[:, t]
        return found.to(rewards.dtype)


FAMILIES = [SelectiveScan, LstmCell, Advantages]
