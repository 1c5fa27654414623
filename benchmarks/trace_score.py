"""How often trace names the right module in the small models of the tests, over many seeds."""

import sys
from collections import Counter
from pathlib import Path

import torch

import bf16cli

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from commands.trace import planted, zoo

SEEDS = range(200, 205)
GROUPS = {
    "planted": lambda seed: planted.cases(seed).items(),
    "other faults": lambda seed: [(name, zoo.case(name, seed)) for name in zoo.FAULTY],
    "clean": lambda seed: [
        (name, zoo.case(name, seed, dtype))
        for name in zoo.CLEAN | zoo.CHANCY
        for dtype in (zoo.BF16, zoo.F16)
    ],
}

torch.set_num_threads(1)
for group in sys.argv[1:] or GROUPS:
    count, misses = 0, Counter()
    for seed in SEEDS:
        for name, case in GROUPS[group](seed):
            torch.manual_seed(seed)
            report = bf16cli.trace(case.model, case.inputs, dtype=case.format)
            count += 1
            misses[name] += not zoo.names_rightly(report, case.culprit)
    print(f"{group}: {count - misses.total()} of {count}; missed {dict(+misses)}")
