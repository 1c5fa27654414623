"""Scores `match` on the corpus beside two rules in common use, and measures what it costs.

python benchmarks/matching.py [score] [sweep] [cost] [--seed N]
"""

import argparse
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from corpus.matching import cases

import bf16cli
from bf16cli.commands.match.callee import Callee
from bf16cli.commands.match.calling import call
from bf16cli.commands.match.expectation import Expectation

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def by_other_rules(case):
    """Whether assert_close passes it, and whether FlashAttention's rule does.

    Both see what `match` sees: every result and gradient, and the reference in f64.
    """
    inputs = {str(number): value for number, value in enumerate(case.inputs)}
    expectation = Expectation(Callee(case.reference, "reference"), inputs)
    got, baseline = (
        call(Callee(each, "kernel"), inputs, expectation.first)
        for each in (case.kernel, case.baseline)
    )
    is_close = is_within_twice = True
    for key, exact in expectation.exact.items():
        mine, trusted = got.value_of(key).detach(), baseline.value_of(key).detach()
        try:
            torch.testing.assert_close(mine, exact.to(mine.dtype))
        except AssertionError:
            is_close = False
        own, allowed = ((each.double() - exact).abs().max() for each in (mine, trusted))
        is_within_twice &= bool(own <= 2 * allowed)
    return {"torch.testing.assert_close": is_close, "twice the baseline's error": is_within_twice}


def score(seed):
    counts, wrong = Counter(), Counter()
    for dtype in DTYPES:
        for case in cases(dtype, seed):
            report = bf16cli.match(case.kernel, case.reference, *case.inputs)
            kind = "faulty" if case.fault else "correct"
            counts[kind] += 1
            for rule, passes in {"match": report.passed, **by_other_rules(case)}.items():
                wrong[rule, kind] += passes == bool(case.fault)
            if report.passed == bool(case.fault):
                print(f"{dtype} {case.name}: {report.verdict}")
            if case.lines:
                line = report.cause and report.cause.line
                counts["no line" if not line else "right" if line in case.lines else "wrong"] += 1
                if line and line not in case.lines:
                    print(f"{dtype} {case.name}: {report.cause.message}")
    print(f"\nOf {counts['correct']} correct and {counts['faulty']} faulty kernels:")
    for rule in dict.fromkeys(rule for rule, _ in wrong):
        print(f"  {rule}: {wrong[rule, 'correct']} false alarms, {wrong[rule, 'faulty']} misses")
    lines = ", ".join(f"{counts[kind]} {kind}" for kind in ("right", "wrong", "no line"))
    print(f"Causes of the faults that belong to a line: {lines}")


def sweep(seed):
    counts = Counter()
    for case in cases(DTYPES[seed % len(DTYPES)], seed, latent=True):
        options = {"sweep": True, "vary_sizes": case.free_lengths}
        report = bf16cli.match(case.kernel, case.reference, *case.inputs, **options)
        counts[bool(case.fault), report.passed] += 1
        if report.passed == bool(case.fault):
            print(f"{case.name}: {report.verdict}, {report.variation}")
    for is_faulty, kind in ((True, "latent faults"), (False, "correct kernels")):
        failed = counts[is_faulty, False]
        print(f"The sweep fails {failed} of {failed + counts[is_faulty, True]} {kind}.")


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def seconds(function):
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def cost_of(reference, shapes, dtype, is_fused):
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def kernel(*inputs):
        return reference(*(x.float() if is_fused else x for x in inputs)).to(dtype)

    def in_f64():
        wide = [x.detach().double().requires_grad_() for x in inputs]
        result = reference(*wide)
        torch.autograd.grad(result, wide, torch.ones_like(result))

    verdict = bf16cli.match(kernel, reference, *inputs).verdict
    ratio = seconds(lambda: bf16cli.match(kernel, reference, *inputs)) / seconds(in_f64)
    print(f"{reference.__name__}, {dtype}, {verdict}: {ratio:.0f} runs of the reference in f64")


def cost(seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    for dtype, is_fused in ((torch.bfloat16, True), (torch.float32, True), (torch.bfloat16, False)):
        cost_of(rms_norm, [(1024, 1024), (1024,)], dtype, is_fused)
        cost_of(swiglu, [(1024, 1024)] * 2, dtype, is_fused)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, score, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: all")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.seed)
