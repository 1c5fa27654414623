"""Scores `diff` on the corpus of ports beside two rules in common use, and measures its cost.

python benchmarks/diffing.py [score] [cost]
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from corpus.ports import FAMILIES

import bf16cli


def by_other_rules(a, b, inputs):
    """Whether each rule on the first output alone raises an alarm."""
    results = (model(*inputs) for model in (a, b))
    x, y = ((each[0] if isinstance(each, tuple) else each).float() for each in results)
    return {
        "allclose at 1e-2": not torch.allclose(y, x, rtol=1e-2, atol=1e-2),
        "cosine under 0.999": bool(torch.cosine_similarity(x.flatten(), y.flatten(), 0) < 0.999),
    }


def score():
    noticed, accused, placed, margin = Counter(), Counter(), 0, 0.0
    for family in FAMILIES:
        for variant in (*family.clean, *family.bugs):
            pair = family.pair(variant)
            report = bf16cli.diff(*pair)
            alarms = {"diff": not report.passed, **by_other_rules(*pair)}
            (accused if variant in family.clean else noticed).update(alarms)
            if variant in family.clean:
                margin = max(margin, *(each.worst_row / each.tolerance for each in report.outputs))
            elif family.is_placed(variant, report):
                placed += 1
            else:
                print(f"not placed: {family.name}, {variant}")
    bugs, clean = (sum(len(getattr(f, kind)) for f in FAMILIES) for kind in ("bugs", "clean"))
    for rule in noticed:
        print(f"{rule:20}notices {noticed[rule]:d} of {bugs}, accuses {accused[rule]:d} of {clean}")
    print(f"diff places {placed} in the guilty module or a child of it")
    print(f"the clean ports use at most {margin:.1%} of their tolerance")


def cpu_seconds(work):
    """The least of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def cost_ratio(width, depth, length):
    def encoder(activation):
        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(width, 8, 4 * width, 0, activation) for _ in range(depth)
        ]
        layers[:-1] = [nn.TransformerEncoderLayer(width, 8, 4 * width, 0) for _ in layers[1:]]
        return nn.Sequential(*layers).bfloat16().eval()

    a, b, x = encoder("relu"), encoder("gelu"), torch.randn(length, 2, width).bfloat16()
    traces = cpu_seconds(lambda: [bf16cli.trace(model, x) for model in (a, b)])
    return [cpu_seconds(lambda port=port: bf16cli.diff(a, port, x)) / traces for port in (a, b)]


def cost():
    print("CPU time over that of tracing both sides, for a clean port and a bug in the last layer")
    for width, depth, length in ((64, 8, 16), (512, 6, 32), (256, 4, 256)):
        clean, buggy = cost_ratio(width, depth, length)
        print(f"width {width}, {depth} layers, {length} tokens: {clean:.2f} and {buggy:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["score", "cost"])
    with torch.no_grad():
        for part in parser.parse_args().parts:
            {"score": score, "cost": cost}[part]()
