"""What a correct kernel may give: the reference's exact results, and the noise around them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.callee import Callee
from bf16cli.commands.match.options import MatchSettings
from bf16cli.commands.match.results import ByResult, Results, Role, name_of
from bf16cli.commands.match.runner import Runner
from bf16cli.dispatch.noise_source import NoiseSource
from bf16cli.dispatch.noisy_run import NoisyRun, RoundingModel
from bf16cli.dispatch.op_kinds import ARITHMETIC, PICKING
from bf16cli.dispatch.shadow_only_run import ShadowOnlyRun
from bf16cli.dispatch.surveyed_run import SurveyedRun
from bf16cli.dispatch.unpacking import tensors_within
from bf16cli.dispatch.values import as_real, finite_part
from bf16cli.errors import InputError
from bf16cli.ops.bounds import UNIT
from bf16cli.report.ids import Id

_ROUNDING_ERROR = (
    "The reference's {} is a rounding error, as in Kahan summation: in f64 nothing is left of it."
    " Judge the sum of the parts instead, or require equal bits with `compare` and `rtol=0`."
)
_INDEX_DTYPES = (torch.int64, torch.int32)
# Beside a value, this share of it is only the rounding of f64.
_NOTHING = 2.0**-30
_ACCUMULATORS = {Id.BF16_ACCUMULATOR: torch.bfloat16, Id.F16_ACCUMULATOR: torch.float16}


def _usual_model(settings: MatchSettings, narrow: Any) -> RoundingModel:
    """Under `strict`, what is allowed is all that a kernel may lose."""
    allowed = settings.allow
    return RoundingModel(
        thresholds.USUAL_F32_GAIN,
        rounds_steps=not (settings.strict and allowed),
        format_after_fp8=narrow,
        has_tf32=Id.TF32_INPUTS in allowed,
        accumulator=next((d for cause, d in _ACCUMULATORS.items() if cause in allowed), None),
    )


class Expectation:
    """Noisy runs are made only when they are asked for, and each only once."""

    def __init__(
        self, reference: Callee, inputs: Mapping[str, Any], settings: MatchSettings | None = None
    ) -> None:
        """Makes the exact run. It raises InputError for a reference that cannot be followed."""
        self.reference, self.inputs = reference, inputs
        tensors = [t for _, t in (*tensors_within(dict(inputs), ""), *reference.held())]
        self._runner = Runner(reference, tensors)

        survey = SurveyedRun()
        # The results in the dtypes that the reference gives, and their values in f64 and in f32.
        self.first, self.exact = self._runner.exact(survey, inputs)
        self.exact32 = {key: values.float() for key, values in self.exact.items()}
        self._learn_from(survey, {t.dtype for t in (*tensors, *self.first.tensors.values())})

        self._usual_model = _usual_model(settings or MatchSettings(), self.narrow)
        self._wide_dtype = torch.float32
        # The largest error of f32 arithmetic, and of the loud runs that look for jumps, so far.
        self.f32_error: ByResult = {}
        self.loud_error: ByResult = {}
        self.f32_runs = self.loud_runs = 0
        # The errors of the runs whose steps are rounded. In bf16, 16 take as much memory as 4
        # moments in f64 would, and any statistic can be calibrated on them afterwards.
        self.samples: list[ByResult] = []
        # The errors of the indexes in each run of f32 arithmetic, and in each run of any kind.
        self.f32_picks: list[ByResult] = []
        self.picks: list[ByResult] = []

    def _learn_from(self, survey: SurveyedRun, dtypes: set[Any]) -> None:
        """What the reference's ops, and the dtypes of its inputs and results, say of a kernel."""
        self.ops, self.has_jumps, self.choices = survey.ops, survey.has_jumps, survey.choices
        # Whether there is no op that a kernel would approximate, or reach by another route.
        self.is_plain_arithmetic = all(op.is_exact or op.name in ARITHMETIC for op in self.ops)
        names = {op.name for op in self.ops}
        # The results that hold indexes, and whether some op gives each index only once.
        self.indexes = {
            key
            for key, values in self.exact.items()
            if names & PICKING and values.dtype in _INDEX_DTYPES
        }
        self.has_ranking = bool(names & {"topk", "sort"})
        is_f16 = torch.float16 in dtypes and torch.bfloat16 not in dtypes
        # The 16-bit format that a kernel would use.
        self.narrow = torch.float16 if is_f16 else torch.bfloat16
        # Whether no kernel that stores its matmuls in that format could compute this.
        self.overflows_f16 = is_f16 and survey.largest_product > torch.finfo(torch.float16).max

    def refuse_rounding_errors(self) -> None:
        """Raises InputError for a result that is nothing in f64, but something as written."""
        forward = (key for key in self.exact if key[0] is not Role.GRADIENT)
        sizes = {key: _largest(self.exact32[key]) for key in forward}
        least = _NOTHING * max(sizes.values(), default=0)
        for key in (key for key, size in sizes.items() if size <= least):
            if sizes[key] < _NOTHING * _largest(self.as_written.tensors[key]):
                raise InputError(_ROUNDING_ERROR.format(name_of(key)))

    @cached_property
    def as_written(self) -> Results:
        """The reference's results when it runs in the dtypes that it asks for."""
        return self._runner.as_written(self.inputs, self.first)

    def errors_under(
        self,
        mode: ShadowOnlyRun,
        with_gradients: bool = True,
        inputs: Mapping[str, Any] | None = None,
    ) -> ByResult:
        """Each result's error in a run under that mode, in f32."""
        first = self.first if with_gradients else replace(self.first, upstream={})
        values = self._runner.wide(mode, inputs or self.inputs, first)
        errors = {}
        for key, exact in self.exact.items():
            if key not in values or values[key].shape != exact.shape:
                errors[key] = torch.zeros(exact.shape, dtype=torch.float32, device="cpu")
            elif exact.is_floating_point():
                same_dtype = self.exact32[key] if values[key].dtype is torch.float32 else exact
                errors[key] = difference(values[key], same_dtype)
            else:
                errors[key] = (values[key].long() - exact.long()).float()
        return errors

    def _noise(self, model: RoundingModel, seed: int, gain: float, is_shared: bool) -> ByResult:
        """A result that becomes NaN or inf says nothing of the noise there, so counts as exact."""
        run = NoisyRun(model, NoiseSource(seed, gain, is_shared), self._wide_dtype)
        try:
            errors = self.errors_under(run)
        except Exception:  # The reference may raise anything on values that are a little off.
            return {}
        self.picks.append({key: errors[key].clone() for key in self.indexes})
        if model is not self._usual_model:
            self.f32_picks.append(self.picks[-1])
        if all(math.isfinite(error.sum()) for error in errors.values()):
            return errors
        if self._wide_dtype is torch.float32:
            # The reference may need the range of f64.
            self._wide_dtype = torch.float64
            return self._noise(model, seed, gain, is_shared)
        return {key: finite_part(error) for key, error in errors.items()}

    def add_f32_run(self) -> None:
        # Where there are jumps, runs come in pairs with opposite errors, to break a tie both ways.
        seed, is_second = divmod(self.f32_runs, 2 if self.has_jumps else 1)
        model = RoundingModel(thresholds.CLOSE_F32_GAIN)
        errors = self._noise(model, seed, -1 if is_second else 1, is_shared=False)
        if not self.f32_runs:
            self.f32_error = self._least_f32_errors(errors)
        _keep_largest(self.f32_error, errors)
        self.f32_runs += 1

    def _least_f32_errors(self, errors: ByResult) -> ByResult:
        """A result that has any error gets a bound of one rounding, or more, in every element.

        The runs are in f32, where errors are whole ULPs, so an element may show none in any run.
        """
        share = UNIT / thresholds.TIMES_THE_F32_ERROR
        return {
            key: finite_part(self.exact32[key]).abs_().mul_(share)
            for key, error in errors.items()
            if self.exact[key].is_floating_point() and error.numpy().any()
        }

    def draw_samples(self, count: int) -> None:
        for number in range(len(self.samples), count):
            errors = self._noise(self._usual_model, 1000 + number, 1, is_shared=number % 2 == 1)
            self.samples.append({key: error.bfloat16() for key, error in errors.items()})

    def draw_loud_runs(self, count: int) -> None:
        """Larger errors than any kernel's find the choices that can flip, however rarely."""
        for number in range(self.loud_runs, count):
            gain = thresholds.LOUD_GAIN * (-1 if number % 2 else 1)
            errors = self._noise(self._usual_model, 2000 + number // 2, gain, is_shared=False)
            _keep_largest(self.loud_error, errors)
            self.loud_runs += 1

    @property
    def size(self) -> int:
        """The elements of all results."""
        return sum(values.numel() for values in self.exact.values())


def difference(values: Tensor, exact: Tensor) -> Tensor:
    """In f32. It is 0 where both are the same NaN or inf, and inf where only one is."""
    errors = (values - exact).float()
    if math.isfinite(errors.sum()):
        return errors
    is_same = (values == exact) | (values.isnan() & exact.isnan())
    return errors.nan_to_num_(torch.inf, torch.inf, -torch.inf).masked_fill_(is_same, 0)


def _largest(values: Tensor) -> float:
    if not values.numel():
        return 0
    return max(map(abs, map(float, torch.aminmax(finite_part(as_real(values.detach()).float())))))


def _keep_largest(largest: ByResult, errors: ByResult) -> None:
    for key, error in errors.items():
        size = error.abs_()
        largest[key] = torch.maximum(largest[key], size, out=size) if key in largest else size
