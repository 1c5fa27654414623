"""`compare`. The peer is `torch.testing.assert_close`, unless a case has its own."""

from functools import partial

import torch
from plain import MILLION, assert_close, rows, rows_of_4
from safetensors.torch import load_file, save_file
from timing import EXPLAINS_A_FAILURE, USUAL, Case
from torch import randn, randn_like
from torch.nn import functional

import bf16cli

compare = partial(bf16cli.compare, threads=1)


def rounded(x):
    return x.bfloat16()


def noisy(x):
    return rounded(x * (1 + 0.002 * randn_like(x)))


def garbage(x):
    return rounded(randn_like(x))


def fine_tuned(x):
    return rounded(x + 0.05 * randn_like(x))


def target_for(change):
    return EXPLAINS_A_FAILURE if change in (garbage, fine_tuned) else USUAL


def tensors(title, change, make=rows, size=3 * MILLION):
    def prepare(n):
        reference = make(n)
        got = change(reference)
        return partial(compare, got, reference), partial(assert_close, got, reference)

    return Case(f"compare, {title}", size, prepare, target_for(change))


def checkpoints(title, change):
    def peer():
        got = load_file("got.safetensors")
        for name, reference in load_file("reference.safetensors").items():
            assert_close(got[name], reference)

    def prepare(n):
        weights = {f"layers.{layer}.weight": randn(128, 128) for layer in range(n)}
        save_file(weights, "reference.safetensors")
        save_file({name: change(x) for name, x in weights.items()}, "got.safetensors")
        return partial(compare, "got.safetensors", "reference.safetensors"), peer

    return Case(f"compare, {title} checkpoint of n tensors", 300, prepare, target_for(change))


def logits(n):
    reference = 3 * randn(n, 150_000)
    got = rounded(reference)

    def peer():
        logs = got.float().log_softmax(-1), reference.log_softmax(-1)
        flips = got.argmax(-1) != reference.argmax(-1)
        return functional.kl_div(*logs, log_target=True, reduction="batchmean"), flips.sum()

    return partial(compare, got, reference, logits=True), peer


def baseline(n):
    reference = rows(n)
    got, trusted = rounded(reference + 0.01 * randn(2, *reference.shape))
    return (
        partial(compare, got, reference, baseline=trusted),
        lambda: (got - reference).abs().max() <= 2 * (trusted - reference).abs().max(),
    )


CASES = [
    tensors("exact", rounded),
    tensors("exact, small", rounded, randn, 4000),
    tensors("exact, transposed views", rounded, lambda n: rows(n).T),
    tensors("noisy", noisy),
    tensors("noisy, small", noisy, randn, 4000),
    tensors("noisy, rows of 4", noisy, rows_of_4),
    tensors("noisy, one long row", noisy, randn),
    tensors("noisy, f32", lambda x: x + 1e-6 * torch.randn_like(x)),
    tensors("garbage", garbage),
    tensors("garbage, small", garbage, randn, 4000),
    Case("compare --logits, n x 150,000", 130, logits),
    Case("compare --baseline", 3 * MILLION, baseline),
    checkpoints("an exact", rounded),
    checkpoints("a fine-tuned", fine_tuned),
]
