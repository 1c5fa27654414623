"""Finds where the failures lie: in a pattern of indexes, or at a class of values."""

from functools import cached_property

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.assess import Assessment
from bf16cli.commands.check.elements import JudgedOutput
from bf16cli.commands.check.index_patterns import IndexPattern, pattern_of
from bf16cli.commands.check.measure import locate_clear_misses
from bf16cli.commands.check.statistics import Failures
from bf16cli.commands.check.value_classes import ValueClass, failing_class, members_of_classes
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.locations import Places
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import Workers


@fast_dataclass
class Location:
    """Where some failures lie. `where.py` puts it into words."""

    places: Places
    # The tail, tile, rows or lanes that they fill, if any.
    pattern: IndexPattern | None
    # The class of values that they fill, if any. It says more than their indexes do.
    value_class: ValueClass | None = None


@fast_dataclass(eq=False)
class Locator:
    """Locates on demand, since that may take another pass, and a correct output needs none."""

    output: JudgedOutput
    assessment: Assessment
    workers: Workers

    @cached_property
    def of_errors(self) -> Location | None:
        """Where the errors lie that a cause must explain."""
        beyond_bound, to_explain = self.assessment.beyond_bound, self.assessment.to_explain
        if beyond_bound:
            places, pattern = beyond_bound.places, pattern_of(beyond_bound.places)
        elif to_explain.any():
            places, pattern = self._from_sample(to_explain)
        else:
            return None
        return Location(places, pattern, self._value_class(pattern))

    def of_verdict(self, failures: Failures | None, predicted: Array | None) -> Location | None:
        """Where an output fails. `predicted` masks the sampled errors that its cause predicts."""
        beyond_bound = self.assessment.beyond_bound
        if failures and failures is not beyond_bound:
            # They fail by a tolerance, or by `strict`.
            return Location(failures.places, pattern_of(failures.places))
        if beyond_bound or predicted is None:
            return self.of_errors
        # The mistake may show in many more elements than lie outside the error bound.
        places, pattern = self._from_sample(self.assessment.to_explain | predicted)
        return Location(places, pattern, self.of_errors.value_class if self.of_errors else None)

    def _from_sample(self, mask: Array) -> tuple[Places, IndexPattern | None]:
        """Locates small errors, of which the first pass kept no places, from the sampled ones."""
        sample, order = self.assessment.sample, self.output.reference.order
        # If nearly all elements are off, it is luck that the error bound covers some of them.
        if sample.differs[sample.is_random].mean() > thresholds.NEARLY_ALL:
            mask = sample.differs
        is_whole = sample.got.size == order.count
        if not is_whole and sample.are_clear_misses(mask) and self._clear_misses:
            return self._clear_misses, pattern_of(self._clear_misses)
        flat = order.flat(sample.reference_sample.positions[mask])
        has_grid = self.output.report_options.is_plotted
        places = Places.of(flat, sample.got[mask], order.shape, has_grid)
        # Errors in the runs that were drawn at random lie everywhere, and the only pattern that
        # they could show is that of the drawing.
        can_show_pattern = is_whole or not (mask & sample.is_random).any()
        return places, pattern_of(places) if can_show_pattern else None

    @cached_property
    def _clear_misses(self) -> Places | None:
        # To compute a matmul once more would double the time.
        if not self.output.reference.sampling.is_cheap_to_repeat:
            return None
        return locate_clear_misses(self.output, self.workers)

    def _value_class(self, pattern: IndexPattern | None) -> ValueClass | None:
        """The class of values that the errors fill, unless the pattern describes them better."""
        assessment, sample = self.assessment, self.assessment.sample
        members = members_of_classes(sample.reference_sample.first_input, sample.exact, sample.fmt)
        if failures := assessment.beyond_bound:
            holds_all = failures.per_value_class == failures.places.count
        else:
            holds_all = members[:, assessment.to_explain].all(axis=1)
        value_class = failing_class(members, assessment.to_explain, sample.far, holds_all)
        if value_class is None or pattern is None:
            return value_class
        # A tile may happen to hold only such values. Then the tile is much the smaller of the two.
        inside = pattern.holds(sample.reference.order.flat(sample.reference_sample.positions))
        is_smaller = how_many(inside) < thresholds.MAX_SHARE_OF_CLASS * how_many(
            members[value_class]
        )
        return None if is_smaller else value_class
