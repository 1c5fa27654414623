"""Scores the verdicts on the tests' corpus of kernels, beside two usual tolerances.

python benchmarks/verdicts.py [FIRST_SEED [SEEDS]]
"""

import importlib
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from corpus import MODULES


def tensor(array):
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)


def assert_close(got, want):
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        return False
    return True


def allclose(got, want):
    return torch.allclose(got.float(), want.float(), rtol=1e-2, atol=1e-2, equal_nan=True)


PEERS = {"assert_close": assert_close, "allclose(1e-2, 1e-2)": allclose}


def score(trials):
    counts = Counter()
    for trial in trials:
        counts["correct" if trial.is_correct else "faulty"] += 1
        counts["bf16", outcome := trial.outcome()] += 1
        if outcome in ("false alarm", "missed", "wrong cause"):
            print(f"{outcome}: {trial.name}")
        got = tensor(trial.got)
        # The peers get the best reference that there is: the correctly rounded one.
        want = tensor(trial.reference).to(got.dtype).reshape(got.shape)
        for name, passes in PEERS.items():
            if passes(got, want) != trial.is_correct:
                counts[name, "false alarm" if trial.is_correct else "missed"] += 1
    return counts


def show(title, counts):
    print(f"{title}: {counts['correct']:,} correct, {counts['faulty']:,} faulty")
    for name in ("bf16", *PEERS):
        alarms, misses = counts[name, "false alarm"], counts[name, "missed"]
        print(f"  {name:22}{alarms:6} false alarms{misses:6} missed")
    named, unnamed, wrong = (counts["bf16", o] for o in ("named", "unnamed", "wrong cause"))
    print(f"  causes: {named:,} named, {unnamed:,} known but not named, {wrong:,} wrong")


def main(first_seed=300, seeds=1):
    total = Counter()
    for name in MODULES:
        # Recordings are the same under every seed.
        chosen = range(first_seed, first_seed + (1 if name == "recorded" else seeds))
        module = importlib.import_module(f"corpus.{name}")
        counts = score(trial for seed in chosen for trial in module.trials(seed))
        show(name, counts)
        total += counts
    show("all", total)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
