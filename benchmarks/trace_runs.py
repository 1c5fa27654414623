"""Scores `trace` on the tests' faulty and clean runs of training, on several seeds.

Name some loops to see their screens. It needs PyTorch.
"""

import sys
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from commands.trace import loops

SEEDS = range(5)


def score():
    counts = Counter()
    for name, loop in loops.LOOPS.items():
        for seed in SEEDS:
            culprit = loops.watched(loop.run, seed)[0].culprit
            answers = {"clean, and nobody blamed": culprit is None}
            if loop.causes:
                has_cause = culprit is not None and culprit.cause in loop.causes
                answers = {
                    "faults noticed": culprit is not None,
                    "with the cause": has_cause,
                    "with the cause and the line": has_cause and loops.is_on_blamed_line(culprit),
                }
            for question, is_right in answers.items():
                counts[question, True] += is_right
                counts[question, None] += 1
            if not all(answers.values()):
                found = culprit and f"{culprit.cause} at line {culprit.line}: {culprit.text}"
                print(f"{name}, seed {seed}: {found}")
    for question in dict.fromkeys(question for question, _ in counts):
        print(f"{question}: {counts[question, True]} of {counts[question, None]}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        print(loops.watched(loops.LOOPS[name].run)[0], end="\n\n")
    if not sys.argv[1:]:
        score()
