"""`match`, `trace` and `diff`, each of which has a target of its own."""

import copy
from functools import partial
from pathlib import Path

import torch
from plain import MILLION, five_percent_off, rms_norm, rows, swiglu
from timing import ONLY_GROWTH, Case, Process, Target, command
from torch import nn, randn

import bf16cli

# A pass of a fused kernel costs at most 25 runs of the reference in f64, with its gradients.
FUSED_PASS = Target(25)
# A trace of one call costs at most 20 forward passes in f32.
ONE_CALL = Target(20)
# A long run takes at most twice its own time.
WHOLE_RUN = Target(2)
# `diff` costs no more than two traces, and a scaled format no more than six passes and its casts.
NO_MORE = Target(1)

WIDTH, TOKENS = 512, 256
TRAINING = """
import sys, torch
from torch import nn
layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True)
model = nn.Sequential(nn.Embedding(256, 128), layer, nn.Linear(128, 256))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for ids in torch.randint(256, (int(sys.argv[1]), 4, 32)):
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids)
    nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def match(reference, dtype, is_fused=True, fault=None):
    def kernel(*inputs):
        output = reference(*(x.float() if is_fused else x for x in inputs))
        return (fault(output) if fault else output).to(getattr(torch, dtype))

    def prepare(n):
        second = randn(1000) if reference is rms_norm else rows(n)
        inputs = [x.to(getattr(torch, dtype)).requires_grad_() for x in (rows(n), second)]

        def peer():
            wide = [x.detach().double().requires_grad_() for x in inputs]
            output = reference(*wide)
            return torch.autograd.grad(output, wide, torch.ones_like(output))

        return partial(bf16cli.match, kernel, reference, *inputs), peer

    kind = "5% off" if fault else "fused" if is_fused else "in eager steps"
    target = FUSED_PASS if kind == "fused" else ONLY_GROWTH
    return Case(f"match {reference.__name__}, {dtype}, {kind}", MILLION, prepare, target)


def model_and_input(layers):
    blocks = [(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)) for _ in range(layers)]
    return nn.Sequential(*(part for block in blocks for part in block)), randn(TOKENS, WIDTH)


def trace(layers):
    model, x = model_and_input(layers)
    return partial(bf16cli.trace, model, x), partial(torch.no_grad()(model), x)


def trace_in_a_scaled_format(layers):
    model, x = model_and_input(layers)

    @torch.no_grad()
    def peer():
        for _ in range(6):
            model(x)
        for linear in model[::3]:
            bf16cli.cast(linear.weight, "int4_g32", threads=1)

    return partial(bf16cli.trace, model, x, dtype="int4_g32"), peer


def trace_of_a_script(steps):
    Path("train.py").write_text(TRAINING)
    return command(f"trace train.py {steps}"), Process(("train.py", str(steps)))


def diff(layers, has_bug):
    model, x = model_and_input(layers)
    port = copy.deepcopy(model)
    if has_bug:
        port[-1].eps = 1e-3
    return (
        partial(bf16cli.diff, model, port, x),
        lambda: [bf16cli.trace(each, x) for each in (model, port)],
    )


CASES = [
    match(rms_norm, "bfloat16"),
    match(swiglu, "bfloat16"),
    match(rms_norm, "float32"),
    match(swiglu, "float32"),
    match(rms_norm, "bfloat16", is_fused=False),
    match(swiglu, "bfloat16", is_fused=False),
    match(rms_norm, "bfloat16", fault=five_percent_off),
    match(swiglu, "float32", fault=five_percent_off),
    Case("trace, n layers", 20, trace, ONE_CALL),
    Case("trace --dtype int4_g32, n layers", 20, trace_in_a_scaled_format, NO_MORE),
    Case("bf16 trace, a script of n steps", 100, trace_of_a_script, WHOLE_RUN),
    Case("diff, a clean port of n layers", 10, partial(diff, has_bug=False), NO_MORE),
    Case("diff, a faulty port of n layers", 10, partial(diff, has_bug=True), NO_MORE),
]
