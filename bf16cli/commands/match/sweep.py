"""Tries a kernel on variations of its inputs, and shrinks the first that fails."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bf16cli.commands.check.record import VERDICTS
from bf16cli.commands.match import rule, thresholds
from bf16cli.commands.match.callee import Callee
from bf16cli.commands.match.calling import call
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.options import MatchSettings
from bf16cli.commands.match.pairing import paired
from bf16cli.commands.match.record import MatchRecord, Sweep
from bf16cli.commands.match.results import Results, name_of
from bf16cli.commands.match.run import judge_results
from bf16cli.commands.match.variations import Variation, tensors_of, variations
from bf16cli.dispatch.values import have_same_bits
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.session import Session
from bf16cli.text import listed


class _Unusable(Exception):
    """The variation cannot test the kernel. The message says why."""


@fast_dataclass
class _Trial:
    variation: Variation
    expectation: Expectation
    got: Results


@fast_dataclass
class _Sweeper:
    kernel: Callee
    given: Expectation
    session: Session[MatchSettings]
    free_lengths: tuple[int, ...]

    def _expectation(self, inputs: Mapping[str, Any]) -> Expectation:
        try:
            expectation = Expectation(self.given.reference, inputs, self.session.settings)
        except Exception:  # The reference's own code may raise anything.
            raise _Unusable("the reference refuses it") from None
        if _count_not_finite(expectation.first) > _count_not_finite(self.given.first):
            raise _Unusable("the exact results are not finite in their dtype")
        return expectation

    def _fails(self, expectation: Expectation, got: Results, is_strict: bool = False) -> bool:
        """Among so many trials some would fail by chance, so only a clear failure counts."""
        pairs = paired(expectation, got)
        results = [pair for pair in pairs if isinstance(pair, Errors)]
        rounded = rule.beyond_f32(expectation, results)
        if len(results) < len(pairs) or (rounded and is_strict):
            return True
        return bool(rounded and rule.beyond_noise(expectation, rounded, thresholds.SWEEP_MARGIN))

    def failing(self, variation: Variation) -> _Trial | None:
        inputs = variation.of(self.given.inputs)
        expectation = self._expectation(inputs)
        first = replace(expectation.first, upstream=variation.upstream(expectation.first.upstream))
        try:
            got = call(self.kernel, inputs, first)
        except Exception as error:
            if variation.is_of_layout:
                raise _Unusable(f"the kernel refuses it with {type(error).__name__}") from None
            error.add_note(f"The sweep's inputs: {variation.words}.")
            raise
        if not self._fails(expectation, got, self.session.settings.fails_usual):
            return None
        if expectation.overflows_f16:
            raise _Unusable("a matmul of the reference is beyond the range of f16")
        if self._fails(expectation, expectation.as_written):
            raise _Unusable("the reference itself fails in its own dtypes")
        return _Trial(variation, expectation, got)

    def _simpler(self, variation: Variation) -> Iterator[Variation]:
        yield from variation.singly()
        for length in self.free_lengths:
            now = variation.lengths.get(length, length)
            # One more than a tile is the shortest length that has a remainder.
            past_tiles = (2**power + 1 for power in range(now.bit_length()))
            for shorter in sorted({1, *past_tiles, now // 2, now // 2 + 1} - {0}):
                if shorter < now:
                    yield replace(variation, lengths={**variation.lengths, length: shorter})

    def shrunk(self, trial: _Trial) -> _Trial:
        for variation in self._simpler(trial.variation):
            try:
                simpler = self.failing(variation)
                # A new NaN, as from the variance of one value, is another failure.
                if simpler and _count_not_finite(simpler.got) <= _count_not_finite(trial.got):
                    return self.shrunk(simpler)
            except Exception:  # Whatever goes wrong with it, it is not the failure that was found.
                continue
        return trial

    def record(self, trial: _Trial) -> MatchRecord:
        return judge_results(self.kernel, trial.got, trial.expectation, self.session)

    def smallest(self, trial: _Trial, record: MatchRecord) -> MatchRecord:
        """If the smallest failure has too few values for a cause, the first one's is kept."""
        small = self.shrunk(trial)
        of_small = record if small is trial else self.record(small)
        if of_small.verdict != "fail":
            small, of_small = trial, record
        cause = of_small.cause
        if small is not trial and record.cause and not (cause and cause.line):
            found_on = f"That was found before shrinking: {trial.variation.words}."
            cause = replace(record.cause, message=f"{record.cause.message} {found_on}")
        return replace(of_small, cause=cause, variation=small.variation.words)


def _count_not_finite(results: Results) -> int:
    """The results that hold a NaN or inf."""
    tensors = (t for t in results.tensors.values() if t.is_floating_point())
    return sum(not tensor.float().isfinite().all() for tensor in tensors)


def sweep(
    kernel: Callee,
    given: Expectation,
    session: Session[MatchSettings],
    free_lengths: tuple[int, ...],
) -> MatchRecord:
    lengths = {length for tensor in tensors_of(given.inputs).values() for length in tensor.shape}
    if unknown := [str(length) for length in free_lengths if length not in lengths]:
        raise InputError(f"`vary_sizes` names {listed(unknown)}, but no input has such an axis.")
    sweeper = _Sweeper(kernel, given, session, free_lengths)

    first = _Trial(Variation(), given, call(kernel, given.inputs, given.first))
    record = sweeper.record(first)
    if record.verdict == "fail":
        return replace(sweeper.smallest(first, record), sweep=Sweep(0, []))
    record = _with_a_second_run(sweeper, first, record)

    tried, skipped = 0, []
    pending = list(variations(given.inputs, given.first.upstream, free_lengths))
    while pending and record.verdict != "fail":
        variation = pending.pop(0)
        try:
            trial = sweeper.failing(variation)
        except _Unusable as reason:
            # What is too much for all inputs at once may do for one at a time.
            pending[:0] = singly = variation.singly()
            skipped += [] if singly else [f"{variation.words}: {reason}"]
            continue
        tried += 1
        if trial and (failed := sweeper.record(trial)).verdict == "fail":
            record = sweeper.smallest(trial, failed)
    return replace(record, sweep=Sweep(tried, skipped))


def _with_a_second_run(sweeper: _Sweeper, first: _Trial, record: MatchRecord) -> MatchRecord:
    """Atomic additions may come in any order, so results that vary fail only if one does."""
    again = call(sweeper.kernel, sweeper.given.inputs, sweeper.given.first)
    varying = [
        name_of(key)
        for key in {**first.got.tensors, **again.tensors}
        if not all(key in run.tensors for run in (first.got, again))
        or not have_same_bits(first.got.tensors[key], again.tensors[key])
    ]
    if not varying:
        return record
    second = sweeper.record(replace(first, got=again))
    worse = max(record, second, key=lambda each: VERDICTS.index(each.verdict))
    message = f"A second run on the same inputs gave other values in {listed(varying)}."
    if worse.verdict == "fail":
        message += (
            " Look for a race, for memory that is read before it is written, and for state that"
            " outlives a call."
        )
        worse = replace(worse, variation="the inputs as given, in a second call")
    else:
        message += " Both runs pass, as they would after atomic additions in another order."
    return replace(
        worse, findings=[*worse.findings, Finding(Id.VARYING_OUTPUT, len(varying), message)]
    )
