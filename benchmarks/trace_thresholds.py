"""Counts the small models of the tests whose answer changes if a threshold is halved or doubled.

It covers the thresholds that are read once the shares are known, so each model is recorded once.
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution.culprit import Attribution
from bf16cli.commands.trace.attribution.remedy import RemedySearch
from bf16cli.commands.trace.attribution.shares import assign_shares
from bf16cli.commands.trace.measurement.comparison import compare_runs
from bf16cli.commands.trace.measurement.runs import run_reference
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.recording.recorder import record_tape
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.values import NARROW
from bf16cli.reporter import Reporter

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from commands.trace import planted, zoo

SEEDS = range(200, 203)


def moves():
    for name, kind in thresholds.__annotations__.items():
        for factor in (0.5, 2):
            yield name, factor, kind(getattr(thresholds, name) * factor)


def changing_moves(case):
    """The moves that change the culprit, the remedy or the findings of one model."""
    traced, measure, remedies = TracedCall(case.model, case.inputs, {}), RemedySearch._measure, {}

    def measure_once(search, *candidate):
        if repr(candidate) not in remedies:
            remedies[repr(candidate)] = measure(search, *candidate)
        return remedies[repr(candidate)]

    with shadowing_switches("cpu"), mock.patch.object(RemedySearch, "_measure", measure_once):
        reference = run_reference(traced, Reporter(), follows_modules=True)
        dtype = traced.choose_format(NARROW[case.format], None)
        tape, narrow = record_tape(traced, reference, dtype, Reporter())
        record, target = compare_runs(traced, reference, narrow, dtype, None)
        values, error = narrow.floats[target.name], record.error.value
        assign_shares(tape, target, values, error, Reporter())

        def answer():
            found = Attribution(traced, tape, target, error)
            found.find_culprit()
            found.add_other_findings(values)
            culprit, remedy = found.culprit, found.remedy
            ids = [finding.id for finding in found.findings]
            return culprit and culprit.module, remedy and remedy.keep_f32, ids

        usual, changing = answer(), []
        for name, factor, value in moves():
            with mock.patch.object(thresholds, name, value):
                if answer() != usual:
                    changing.append((name, factor))
        return changing


def cases():
    for seed in SEEDS:
        yield from ((f"{name}/{seed}", case) for name, case in planted.cases(seed).items())
        for name in zoo.FAULTY | zoo.CLEAN | zoo.CHANCY:
            yield f"{name}/{seed}", zoo.case(name, seed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    changed, count = defaultdict(list), 0
    for label, case in cases():
        torch.manual_seed(0)
        count += 1
        for move in changing_moves(case):
            changed[move].append(label)
    print(f"Of {count} models, these change. Moves that change none are left out.")
    for name, factor, _ in moves():
        if labels := changed[name, factor]:
            print(f"{name} x {factor}: {len(labels)}, such as {', '.join(labels[:5])}")
