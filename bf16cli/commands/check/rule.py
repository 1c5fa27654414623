"""From the tally and the sample to a verdict, with its place and its cause."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from bf16cli.commands.check import findings
from bf16cli.commands.check.bias import Bias, mean_lean
from bf16cli.commands.check.faults.diagnose import Diagnosis, diagnose
from bf16cli.commands.check.faults.model import FaultModel, Observation
from bf16cli.commands.check.faults.table import fault_models_for
from bf16cli.commands.check.locate import IndexPattern, pattern_of
from bf16cli.commands.check.record import Cause, Figures, Judgement, PassesWith, Reason
from bf16cli.commands.check.sample import Sample
from bf16cli.commands.check.statistics import Failures, VerdictStats
from bf16cli.commands.check.trends import (
    excess_spread,
    has_enough_samples,
    lean_of,
    shows_rounding,
)
from bf16cli.commands.check.value_classes import VALUE_CLASSES, classes_of, failing_class
from bf16cli.commands.check.where import where_of
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.report.records import Finding, Where
from bf16cli.stats import thresholds as stats_thresholds
from bf16cli.stats.locations import Places
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many, norm, ratio

# Where noise accounts for this share of the mismatches, the rest would match a mistake by luck.
_MOSTLY = 0.75
# One rounding more than the last makes a quarter of the results differ.
_NOISY = 0.2


@dataclass
class Deliberation:
    """For an output in which some element is not the expected value."""

    stats: VerdictStats
    sample: Sample[ReferenceSample]
    report_options: ReportOptions
    # Takes a pass over the whole output, to place the results that are clearly not the nearest.
    clear_misses: Callable[[], Places | None]

    @cached_property
    def accepted(self) -> ErrorClass:
        """The most that the frameworks' habits excuse in this kernel."""
        needs_rounding = any(
            ErrorClass.FLUSHED < error_class < ErrorClass.ONE_STEP_OUTSIDE
            for error_class in self.stats.far
        )
        return (
            ErrorClass.FLUSHED
            if needs_rounding and not shows_rounding(self.sample)
            else ErrorClass.ROUNDED_STEPS
        )

    def _far(self, is_excused: bool) -> Failures | None:
        far = self.stats.far
        error_classes = [
            g
            for g in sorted(far)
            if (g <= self.accepted or g is ErrorClass.ONE_STEP_OUTSIDE) == is_excused
        ]
        return (
            reduce(Stats.merge, (copy.deepcopy(far[g]) for g in error_classes))
            if error_classes
            else None
        )

    @cached_property
    def outside(self) -> Failures | None:
        return self._far(is_excused=False)

    @cached_property
    def excused(self) -> Failures | None:
        return self._far(is_excused=True)

    @cached_property
    def lean(self) -> Bias | None:
        return lean_of(self.sample, self.accepted) or mean_lean(self.sample)

    @cached_property
    def spread(self) -> float | None:
        return excess_spread(self.sample, self.accepted)

    @property
    def is_faulty(self) -> bool:
        """By its errors alone, before any known mistake is replayed."""
        return bool(self.outside or self.lean or self.spread)

    @cached_property
    def blamed(self) -> Array:
        """What a cause must explain: the faults, or else the most that there is to explain."""
        error_classes = self.sample.error_classes
        if self.lean and self.lean.among is not None and not self.outside:
            return self.lean.among
        is_stray = error_classes == ErrorClass.ONE_STEP_OUTSIDE
        faults = (error_classes > self.accepted) & ~is_stray
        if (self.lean or (self.spread and not self.outside)) and how_many(is_stray) > how_many(
            faults
        ):
            faults |= is_stray
        for blamed in (
            faults,
            error_classes > ErrorClass.FLUSHED,
            error_classes > ErrorClass.NOISE,
        ):
            if blamed.any():
                return blamed
        return self.sample.differs

    def _place(self, off: Array) -> tuple[Places, IndexPattern | None]:
        """Where errors of one step lie that fail together, given those of the sample."""
        sample, order = self.sample, self.sample.reference.order
        # If nearly all are off, it is luck that the allowance covers some.
        off = sample.differs if sample.differs[sample.is_random].mean() > 0.9 else off
        is_whole = sample.got.size == order.count
        if not is_whole and sample.are_clear_misses(off) and (everywhere := self.clear_misses()):
            return everywhere, pattern_of(everywhere)
        flat = order.flat(sample.reference_sample.positions[off])
        places = Places.of(flat, sample.got[off], order.shape, self.report_options.is_plotted)
        # A sample's own stretches must not pass for a structure.
        has_structure = is_whole or not (off & sample.is_random).any()
        return places, pattern_of(places) if has_structure else None

    @cached_property
    def placed(self) -> tuple[Places, IndexPattern | None] | None:
        """Of the elements that fail."""
        if self.outside:
            return self.outside.places, pattern_of(self.outside.places)
        return self._place(self.blamed) if self.blamed.any() else None

    @cached_property
    def value_class(self) -> str | None:
        """The kind of value at which all failures lie, if they fill one."""
        sample, reference = self.sample, self.sample.reference
        members = classes_of(sample.reference_sample.first_input, sample.exact, sample.fmt)
        if self.outside:
            holds_all = self.outside.in_classes == self.outside.places.count
        else:
            holds_all = members[:, self.blamed].all(axis=1)
        number = failing_class(members, self.blamed, sample.far, holds_all)
        structure = self.placed and self.placed[1]
        if number is None:
            return None
        # In a tile that happens to hold only such values, a far larger share fails.
        if structure:
            inside = structure.holds(reference.order.flat(sample.reference_sample.positions))
            if 2 * how_many(inside) < how_many(members[number]):
                return None
        name = reference.axis_name
        return VALUE_CLASSES[number].format(
            values="references" if name == "reference" else f"values of {name}"
        )

    def _where(self, failing: Failures | None) -> Where | None:
        found = self.diagnosis.prediction if self.diagnosis else None
        placed: tuple[Places, IndexPattern | None] | None
        if failing and failing is not self.outside:
            placed = failing.places, pattern_of(failing.places)
        elif found and not self.outside:
            # The mistake may show in many more elements than the allowance refuses.
            placed = self._place(self.blamed | (self.sample.differs & found.affected & found.fits))
        else:
            placed = self.placed
        instead = found.where if found else None
        if not instead and (not failing or failing is self.outside) and self.value_class:
            instead = f"only at {self.value_class}"
        return where_of(*placed, instead) if placed else None

    @cached_property
    def noise_share(self) -> float:
        """Of the mismatches, how many the noise of f32 accounts for."""
        return 1 - ratio(
            how_many(self.sample.error_classes > ErrorClass.NOISE), how_many(self.sample.differs)
        )

    @cached_property
    def _can_testify(self) -> bool:
        return has_enough_samples(self.sample, ErrorClass.FLUSHED)

    def _is_tried(self, suspect: FaultModel[ReferenceSample]) -> bool:
        """Replays take time, so those that could change neither verdict nor cause are left out."""
        if self.is_faulty or suspect.is_tried_within_noise:
            return True
        if suspect.id in findings.HARMLESS:
            return not self.habit
        if not self._can_testify and (self.habit or self.is_mostly_noise):
            return False
        return suspect.can_be_decisive or suspect.id == "stepwise"

    @property
    def is_mostly_noise(self) -> bool:
        return self.noise_share >= _MOSTLY

    @cached_property
    def diagnosis(self) -> Diagnosis | None:
        goes_by_index = self.is_faulty and not self.value_class
        structure = self.placed[1] if goes_by_index and self.placed else None
        case = Observation(self.sample, self.blamed, structure, self.lean is not None)
        return diagnose(
            case, filter(self._is_tried, fault_models_for(self.sample.reference_sample))
        )

    @cached_property
    def habit(self) -> ErrorClass | None:
        """The one that accounts for nearly every error, if one does."""
        error_classes = self.sample.error_classes
        seen = {
            *self.stats.far,
            *map(ErrorClass, np.flatnonzero(np.bincount(error_classes)).tolist()),
        }
        habits = [
            error_class for error_class in seen if ErrorClass.NOISE < error_class <= self.accepted
        ]
        has_strays = how_many(error_classes == ErrorClass.ONE_STEP_OUTSIDE) > 0.05 * how_many(
            error_classes > ErrorClass.NOISE
        )
        far_habits = [error_class for error_class in habits if error_class in self.stats.far]
        return max(far_habits if has_strays and not self.is_usual else habits, default=None)

    @cached_property
    def fault(self) -> Reason | None:
        """Why it fails whatever is usual. A tolerance replaces the tests of distance."""
        gate = self.stats.figures.gate
        if gate.failures if gate else self.outside:
            return Reason.DISTANCE
        if self.lean:
            return Reason.BIAS
        if self.spread and not gate:
            return Reason.SPREAD
        is_proven = not gate and self.diagnosis and self.diagnosis.is_decisive
        return Reason.KNOWN_MISTAKE if is_proven else None

    @cached_property
    def is_usual(self) -> bool:
        """Whether it needs the habits as an excuse."""
        sample = self.sample
        if lean_of(sample, ErrorClass.FLUSHED):
            return True
        return not self.stats.figures.gate and bool(
            self.excused or excess_spread(sample, ErrorClass.FLUSHED)
        )

    def _unexplained(self) -> Cause:
        """Of two bare tensors, the failures may be the tail of a noise that fills their rows."""
        sample, reference_sample = self.sample, self.sample.reference_sample
        if (
            sample.reference.knows_the_op
            or reference_sample.baseline is not None
            or self.value_class
        ):
            return findings.UNEXPLAINED
        in_rows = np.isin(reference_sample.rows, reference_sample.rows[self.blamed]) & np.isfinite(
            sample.exact
        )
        error, size = norm((sample.got - sample.exact)[in_rows]), norm(sample.exact[in_rows])
        is_noisy = how_many(sample.differs & in_rows) >= _NOISY * how_many(in_rows)
        is_slight = error < stats_thresholds.DAMAGED_ERROR * size
        return findings.MAY_BE_ROUNDING if is_noisy and is_slight else findings.UNEXPLAINED

    def _cause(self, is_sound: bool) -> Cause:
        sample, habit, found = self.sample, self.habit, self.diagnosis
        if not is_sound or not habit:
            usual = findings.WIDE_NOISE if self.stats.figures.forgiven else findings.NOISE.message
            message = sample.reference.noise_message or usual
            noise = replace(findings.NOISE, explained=self.noise_share, message=message)
            is_noise = self.is_mostly_noise if is_sound else self.noise_share == 1 and not self.lean
            unexplained = findings.UNEXPLAINED if is_sound else self._unexplained()
            return found.cause if found else noise if is_noise else unexplained
        covered = ratio(
            how_many(sample.differs & (sample.error_classes <= habit)), how_many(sample.differs)
        )
        return findings.habit_cause(
            habit, sample.fmt, covered, sample.reference_sample.usual_in(habit, sample.got)
        )

    def _habit_findings(self, cause: Cause, figures: Figures) -> list[Finding]:
        sample, spots = self.sample, self.excused
        if not self.habit or not (spots or self.habit > ErrorClass.FLUSHED):
            return []
        if spots:
            count = spots.places.count
            regions = spots.regions.regions()
            loss = findings.loss_of_far(
                count, regions, figures.axis, spots.max_absolute, spots.unbounded
            )
        else:
            lean, count = lean_of(sample, ErrorClass.FLUSHED), figures.mismatches
            loss = findings.loss_of_near(count, lean.direction if lean else None)
        return [findings.habit_finding(self.habit, sample.fmt, cause.usual_in, loss, count)]

    def _headline(self) -> str | None:
        if not self.lean or not self.lean.is_in_some_rows:
            return None
        return f"In some rows the errors go {self.lean.direction}, far more than in the others."

    def judgement(self, figures: Figures, general: list[Finding]) -> Judgement:
        fmt, index = self.sample.fmt, self.sample.reference.order.index
        is_sound = not self.is_faulty and self.fault is not Reason.KNOWN_MISTAKE
        reason = self.fault or (
            Reason.STRICT if self.is_usual and self.report_options.is_strict else None
        )
        cause = self._cause(is_sound)
        failing = None
        if reason is Reason.DISTANCE:
            failing = self.stats.beyond_tolerance or self.outside
        elif reason is Reason.STRICT and not figures.gate:
            failing = self.excused
        shown = failing or (self.excused if not reason and self.is_usual else None)
        if shown and shown.worst.examples:
            worst, largest = (
                [example.record(fmt, index) for example in some.examples]
                for some in (shown.worst, shown.largest)
            )
            figures = replace(figures, worst=worst, largest=largest)
        return Judgement(
            **vars(figures),
            verdict="fail" if reason else "usual" if self.is_usual else "close",
            reason=reason,
            headline=self._headline() if reason is Reason.BIAS else None,
            failures=failing.places.count if failing else 0,
            one_sided=self.lean is not None,
            direction_of_bias=self.lean.direction if self.lean else None,
            # A tolerance that a faulty output meets would hide the fault.
            passes_with=self.stats.figures.passes_with() if is_sound else PassesWith(),
            cause=cause if figures.mismatches else None,
            where=self._where(failing) if reason else None,
            regions=shown.regions.regions() if shown else [],
            wrong_sign=shown.wrong_sign.regions() if shown else [],
            findings=[*(self._habit_findings(cause, figures) if is_sound else ()), *general],
        )
