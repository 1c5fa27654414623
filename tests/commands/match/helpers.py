"""What the tests of `match` share."""

import torch


def normal(*shape, dtype=torch.bfloat16, grad=False, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).requires_grad_(grad)


def verdicts(report):
    return {output.name: output.verdict for output in report.outputs}


def failing(report):
    return {output.name: output.reason for output in report.outputs if output.verdict == "fail"}


def ids(report):
    return [finding.id for finding in report.findings]


def fused(function):
    return lambda x, *more: function(x.float(), *(each.float() for each in more)).to(x.dtype)


def swish(x):
    return x * torch.sigmoid(x * 1.5)
