"""Sets an output that someone else computed against what it should be."""

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.jobs.job import Batch, Stream
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.judging.diagnosis import choose_sample, diagnose, stage
from bf16cli.analysis.judging.records import Cause, Judgement
from bf16cli.analysis.judging.verdict import VerdictTally
from bf16cli.analysis.measures.deviation import NO_POSITIONS, Deviation, nonfinite_inputs
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import axis_name
from bf16cli.analysis.measures.statistics import Sums
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, is_exact, round_array
from bf16cli.formats.elements import INTEGER_FORMATS
from bf16cli.formats.encoding import same_values, steps_between
from bf16cli.formats.printing import brief
from bf16cli.ops.records import Compute
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import index_text


@dataclass(frozen=True)
class Trial:
    """One output against one problem. For `compare`, the problem is the bare reference."""

    problem: Problem
    got: Tensor
    wishes: Wishes
    # An absolute error under this is forgiven, however many steps it is.
    forgiven_below: float = 0.0

    def _deviation(self, batch: Batch) -> Deviation:
        problem, fmt = self.problem, self.problem.fmt
        exact = batch.outputs[0] if problem.call else batch.inputs["x"]
        is_stored = problem.compute is not Compute.IDEAL
        expected = exact if is_stored else round_array(exact, fmt, problem.rounding, batch.start)
        reference = exact.astype(np.float32, copy=False) if problem.call else exact
        # Where the right answer is an infinity, the kernel is not to blame for the overflow.
        if not np.isfinite(expected).all():
            reference = np.where(np.isfinite(expected), reference, expected)
        if problem.call and not np.isfinite(reference).all():
            reference = np.where(np.isfinite(reference), reference, expected)
        if fmt in INTEGER_FORMATS:
            reference = reference.clip(fmt.lowest, fmt.max_value)
        apart = nonfinite_inputs(batch.rounded.values(), exact.size)
        return Deviation(self._outputs(batch.start, exact.size), reference, expected, fmt, apart)

    @cached_property
    def _stream(self) -> Stream:
        problem = self.problem
        recipe = problem.exact if problem.compute is Compute.IDEAL else problem.result
        return problem.job.stream([recipe] if problem.call else [])

    def _outputs(self, start: int, count: int) -> Array:
        fmt, values = self.problem.fmt, self.got.values(start, start + count)
        if self.got.element.fmt is not fmt and not (exact := is_exact(values, fmt)).all():
            at = int(exact.argmin())
            swap = "" if self.problem.call else ", or swap the operands: GOT comes first"
            raise InputError(
                f"{self.got.label} is not {fmt.name} data: at index"
                f" {index_text(self.problem.job.index(start + at))} it holds"
                f" {brief(values[at], 9)}. An output is never rounded before it is judged."
                f" Name its format with --dtype{swap}."
            )
        return values.astype(np.float32, copy=False)

    def _failures(self, d: Deviation, sums: Sums) -> tuple[Array, int]:
        """The positions that fail, and the most steps that any element is off beyond one."""
        # Under this ULP error no element can be two steps from the expected value.
        near = 1.0 if self.problem.rounding.is_nearest else 0.5
        far, most = NO_POSITIONS, 0
        if d.mismatches and d.max_ulp >= near:
            far = np.flatnonzero(d.differs & (d.ulp >= near))
            steps = steps_between(d.result[far], d.expected[far], d.fmt)
            far, most = far[steps > 1], int(steps.max(initial=0))
        if self.wishes.gate:
            return self.wishes.gate.count(d, sums), most
        if not far.size and not d.one_sided.size:
            return far, most
        unforgiven = far[d.absolute[far] >= self.forgiven_below]
        sums.add(failures=unforgiven.size + d.one_sided.size, forgiven=far.size - unforgiven.size)
        return np.sort(np.concatenate([unforgiven, d.one_sided])), most

    def tally(self, workers: Workers) -> VerdictTally:
        problem, job = self.problem, self.problem.job
        workers = workers.reading([self.got, *job.tensors.values()])
        # The stream is compiled here, once, and not again in each worker.
        work = partial(self._tally, self._stream)
        return reduce(VerdictTally.merge, workers.map(problem.name, work, job.tasks()))

    def judge(self, tally: VerdictTally) -> Judgement:
        job = self.problem.job
        judgement = tally.summary(job.index, axis_name(job) if self.problem.call else "reference")
        return replace(judgement, cause=self._cause(tally, judgement.one_sided))

    def _tally(self, stream: Stream, span: Span) -> VerdictTally:
        tally = VerdictTally(self.problem.fmt, self.wishes)
        for batch in stream(span):
            deviation = self._deviation(batch)
            tally.add(batch, deviation, *self._failures(deviation, tally.sums))
        return tally

    def _cause(self, tally: VerdictTally, one_sided: bool) -> Cause | None:
        if not tally.suspicious:
            return None
        sample = choose_sample(tally.suspicious)
        expected, judged, failing = [], [], []
        for part in sample:
            d = self._deviation(part.again(self._stream))
            expected.append(d.given_expected)
            judged.append(np.ones(d.result.size, bool) if d.apart is None else ~d.apart)
            fails = np.zeros(d.result.size, bool)
            fails[self._failures(d, Sums())[0]] = not one_sided
            failing.append(fails & ~same_values(d.given_result, d.given_expected))
        marks = map(np.concatenate, (expected, judged, failing))
        return diagnose(stage(self.problem, self.got, sample, *marks))
