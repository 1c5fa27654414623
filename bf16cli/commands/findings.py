"""The list of every finding and cause: what its id means in each command, and the code behind it.

This module is for readers and for the tests. No command imports it, since it imports them all, and
PyTorch too. A new id needs a member of `Id`, an entry here, and a row in the manual.
"""

from collections.abc import Callable
from typing import NamedTuple

from bf16cli.commands.check import findings as check_findings
from bf16cli.commands.check import input_casts, known_behaviours, remarks, rounded_constants
from bf16cli.commands.check.faults.contraction import (
    attention_keys,
    attention_softmax,
    matmul,
    truncation,
)
from bf16cli.commands.check.faults.contraction import scale as contraction_scale
from bf16cli.commands.check.faults.formula import casts as formula_casts
from bf16cli.commands.check.faults.formula import definition, extremes, other_op, precision, rows
from bf16cli.commands.check.faults.generic import casts as generic_casts
from bf16cli.commands.check.faults.generic import layout, positions
from bf16cli.commands.check.faults.generic import scale as generic_scale
from bf16cli.commands.compare.quantised import findings as quantised
from bf16cli.commands.compare.run import settings_differ
from bf16cli.commands.diff import findings as diff_findings
from bf16cli.commands.match import findings as match_findings
from bf16cli.commands.match import sweep
from bf16cli.commands.match.alterations import casts as match_casts
from bf16cli.commands.match.alterations import numbers, other_ops
from bf16cli.commands.match.alterations import sums as match_sums
from bf16cli.commands.op import scaled
from bf16cli.commands.op.findings import digits, formulas, losses, ranges, sums, totals
from bf16cli.commands.scan import findings as scan_findings
from bf16cli.commands.trace import findings as trace_findings
from bf16cli.commands.trace.attribution import causes
from bf16cli.commands.trace.quantising import findings as quantising
from bf16cli.commands.trace.watching import (
    accumulation,
    not_finite,
    outcome,
    outside,
    stale_casts,
    stalls,
)
from bf16cli.reference import tensor
from bf16cli.reference.formula.computation import FormulaComputation
from bf16cli.report.ids import Id
from bf16cli.stats import already_rounded, bad_scales


class Use(NamedTuple):
    """What an id means in some commands."""

    commands: tuple[str, ...]
    meaning: str
    # The functions or detectors that raise it. For a cause, these are its fault models.
    raised_by: list[Callable[..., object]]


CHECK, COMPARE, OP, SCAN, TRACE = ("check",), ("compare",), ("op",), ("scan",), ("trace",)
CHECK_COMPARE, OP_EVAL, SCAN_CONVERT = ("check", "compare"), ("op", "eval"), ("scan", "convert")
# `match` also names the causes that `compare` does.
MATCH = ("match",)
DIFF = ("diff",)
# These follow a formula step by step.
STEPS = ("eval", "op --steps")

USES: dict[Id, list[Use]] = {
    Id.ABSORPTION: [
        Use(OP_EVAL, "The smaller operand of an addition changes nothing.", [digits.Absorption]),
        Use(STEPS, "A step returns one of its operands unchanged.", [formulas._step_findings]),
    ],
    Id.AFTER_THE_MODEL: [
        Use(
            DIFF,
            "The scripts differ in what they do with the outputs.",
            [diff_findings.differs_afterwards],
        )
    ],
    Id.ALREADY_ROUNDED: [
        Use(
            OP_EVAL + SCAN_CONVERT,
            "Wide data was rounded to a narrow format before it was saved.",
            [already_rounded.already_rounded],
        )
    ],
    Id.AMPLIFIED_ROUNDING: [
        Use(TRACE, "A later op makes one rounding many times larger.", [causes.amplified_rounding])
    ],
    Id.APPROXIMATE_FUNCTION: [
        Use(
            CHECK,
            "The kernel uses a GPU's approximate f32 tanh or log. It fails only in an f32 output.",
            [FormulaComputation.behaviours, known_behaviours._Search._with_approximation_named],
        )
    ],
    Id.ASSUMED_ARCHITECTURE: [
        Use(
            COMPARE,
            "The moved scales offset each other only under a stated assumption.",
            [quantised.assumed_architecture],
        )
    ],
    Id.BAD_SCALE: [
        Use(
            SCAN_CONVERT + COMPARE,
            "A quantised checkpoint has a scale that cannot be right.",
            [bad_scales.bad_scales, bad_scales.bad_activation_scales],
        )
    ],
    Id.BASELINE: [
        Use(
            COMPARE,
            "The output has about as much error as the baseline.",
            [check_findings.framework_finding],
        )
    ],
    Id.BEYOND_THE_FORMAT: [
        Use(
            COMPARE,
            "A quantised weight is further off than its format explains.",
            [quantised.beyond_the_format],
        )
    ],
    Id.BF16_ACCUMULATOR: [
        Use(
            CHECK,
            "The kernel rounds its partial sums to bf16.",
            [
                precision.bf16_accumulator,
                matmul.bf16_accumulator,
                attention_softmax.bf16_accumulator,
            ],
        ),
        Use(MATCH, "One sum is kept in bf16.", [match_sums.narrow_accumulators]),
    ],
    Id.BF16_INPUTS: [
        Use(
            CHECK,
            "A matmul or an attention casts its f32 inputs to bf16.",
            [matmul.bf16_inputs, input_casts._other_casts],
        ),
        Use(MATCH, "The operands of one matmul are rounded to bf16.", [match_casts.rounded_steps]),
    ],
    Id.BIAS_MISSING: [
        Use(
            CHECK, "The kernel leaves out the bias.", [definition.bias_missing, matmul.bias_missing]
        )
    ],
    Id.BIAS_TWICE: [
        Use(CHECK, "The kernel adds the bias twice.", [definition.bias_twice, matmul.bias_twice])
    ],
    Id.CANCELLATION: [
        Use(
            OP_EVAL,
            "The arithmetic cancels, or the data magnifies the cast of a matmul's or an"
            " attention's inputs.",
            [digits.Cancellation, totals.findings_from_totals],
        ),
        Use(STEPS, "A step subtracts nearly equal operands.", [formulas._step_findings]),
        Use(
            CHECK,
            "The terms cancel, so the error bound is wide and a pass says little.",
            [remarks._weak_pass],
        ),
        Use(
            TRACE,
            "A later subtraction makes one rounding many times larger, or wrongly gives 0.",
            [causes.amplified_rounding, not_finite.find_origin],
        ),
    ],
    Id.CAST_INPUTS: [
        Use(
            CHECK,
            "The kernel casts a wide input first. It fails if that loses too much.",
            [
                input_casts._cast_finding,
                input_casts.with_cost_of_own_cast,
                input_casts._other_casts,
            ],
        ),
        Use(MATCH, "An f32 input is cast to 16 bits first.", [match_casts._with_cast]),
    ],
    Id.CAST_NOT_COUNTED: [
        Use(
            TRACE,
            "The weights were already narrow, so their rounding cannot be measured.",
            [trace_findings.cast_not_counted],
        )
    ],
    Id.CAUSAL_OFF_BY_ONE: [
        Use(
            CHECK,
            "A query sees the next key, or does not see its own.",
            [attention_keys.causal_off_by_one],
        ),
        Use(MATCH, "The diagonal of a triangular mask is off by one.", [other_ops._off_by_one]),
    ],
    Id.CLIPPED: [
        Use(
            SCAN_CONVERT,
            "Values stop at the end of the format's range, or of their block's.",
            [scan_findings.clipped],
        )
    ],
    Id.CLOSE_DISTRIBUTIONS: [
        Use(
            OP_EVAL,
            "The two distributions nearly agree, so the terms of kl_div cancel.",
            [losses.CloseDistributions],
        )
    ],
    Id.COARSE_ROUNDING: [
        Use(
            TRACE,
            "An op rounds correctly, but the output needs more digits there.",
            [causes.coarse_rounding],
        )
    ],
    Id.COLLIDING_INTEGERS: [
        Use(
            TRACE,
            "Positions or counts pass the last integer that the format holds exactly.",
            [causes.colliding_integers],
        )
    ],
    Id.COMPLEX_CAST: [
        Use(TRACE, "A cast drops the imaginary part of a complex tensor.", [causes.complex_cast])
    ],
    Id.CONVENTION: [
        Use(
            CHECK,
            "The kernel follows another framework at a kink, a NaN or an infinity.",
            [check_findings.framework_finding],
        )
    ],
    Id.DEFAULT_EPS: [
        Use(
            CHECK,
            "No eps was given, and the output fits PyTorch's default.",
            [check_findings.other_default],
        )
    ],
    Id.DROPPED_K_TAIL: [
        Use(CHECK, "A matmul skips the last terms of its sums.", [matmul.dropped_k_tail])
    ],
    Id.DROPPED_KEY_BLOCK: [
        Use(CHECK, "An attention skips the last block of keys.", [attention_keys.dropped_key_block])
    ],
    Id.DROPPED_TERMS: [
        Use(MATCH, "One sum leaves out its last terms.", [match_sums.dropped_terms])
    ],
    Id.EPSILON_UNDERFLOW: [
        Use(
            OP_EVAL,
            "The epsilon in the gradient of bce is 0 in the format.",
            [losses.EpsilonUnderflow],
        ),
        Use(TRACE, "An eps is 0 in the format.", [not_finite.lost_epsilon, not_finite._vanished]),
    ],
    Id.F16_ACCUMULATOR: [
        Use(
            CHECK,
            "The kernel rounds its partial sums to f16.",
            [precision.f16_accumulator, matmul.f16_accumulator, attention_softmax.f16_accumulator],
        ),
        Use(MATCH, "One sum is kept in f16.", [match_sums.narrow_accumulators]),
    ],
    Id.F32_FORMULA: [
        Use(
            CHECK_COMPARE,
            "The errors are those of f32 arithmetic, or of a framework's formula in f32.",
            [check_findings.f32_noise, check_findings.framework_finding],
        ),
        Use(
            CHECK,
            "The kernel uses a formula that cancels or overflows in f32.",
            [extremes.f32_formula],
        ),
    ],
    Id.F64_CANCELLATION: [
        Use(STEPS, "A step cancels even in the f64 reference.", [formulas._step_findings])
    ],
    Id.F64_OVERFLOW: [
        Use(STEPS, "A step overflows even in the f64 reference.", [formulas._step_findings])
    ],
    Id.FAILS_IN_FORMAT: [
        Use(
            TRACE,
            "A call raises an error in the narrow format, and none in f32.",
            [trace_findings.fails_in_format],
        )
    ],
    Id.FEW_ROWS: [
        Use(TRACE, "A quantised model's KL or shares rest on few rows.", [quantising.few_rows])
    ],
    Id.FLATTERED: [
        Use(
            SCAN_CONVERT,
            "Outliers dominate a tensor's norm, so its error looks too good.",
            [scan_findings.flattered],
        )
    ],
    Id.FLIPPED_DECISION: [
        Use(
            TRACE,
            "A comparison, an argmax or a topk goes the other way in f32.",
            [causes.flipped_decisions],
        ),
        Use(
            DIFF,
            "A near tie falls otherwise in f32, which then decides.",
            [diff_findings.flipped_decisions],
        ),
    ],
    Id.FLUSH_TO_ZERO: [
        Use(
            CHECK_COMPARE,
            "The kernel flushes subnormal inputs or results to zero.",
            [
                generic_casts.flush_to_zero,
                formula_casts.flush_to_zero,
                check_findings.framework_finding,
            ],
        )
    ],
    Id.GAP: [
        Use(
            TRACE,
            "An op cannot be run or differentiated in f32, so the shares before it are rough.",
            [trace_findings.gaps, trace_findings.gaps_in_gradients],
        ),
        Use(
            DIFF,
            "Something cannot be run in f32, so a larger bug could be missed.",
            [
                diff_findings.opaque_kernels,
                diff_findings.no_shadows,
                diff_findings.other_code,
                diff_findings.coarse_output,
                diff_findings.differs_before_a_gap,
            ],
        ),
    ],
    Id.GQA_MAPPING: [
        Use(
            CHECK,
            "An attention pairs its query heads with the wrong key heads.",
            [attention_keys.gqa_mapping],
        )
    ],
    Id.HIDDEN_SCALE: [
        Use(
            CHECK,
            "Wide inputs are fp8 values times a scale, and are judged so.",
            [remarks._guessed],
        )
    ],
    Id.INACCURATE_OP: [
        Use(
            TRACE, "An op is off by more than one rounding of its result.", [causes.coarse_rounding]
        )
    ],
    Id.INFINITY: [
        Use(
            STEPS,
            "Rounding takes an operand to a pole, such as a divisor to 0.",
            [formulas._step_findings],
        )
    ],
    Id.INPUT_MODIFIED: [
        Use(
            DIFF, "B leaves other values in an argument than A.", [diff_findings.overwritten_inputs]
        )
    ],
    Id.INPUT_OVERFLOW: [
        Use(OP_EVAL, "A finite input overflows in its cast.", [ranges.InputOverflow])
    ],
    Id.INPUT_ROUNDING: [
        Use(
            OP_EVAL,
            "The cast of the inputs causes most of a large error.",
            [digits.InputRounding, formulas._cast_before_f32],
        )
    ],
    Id.INTEGER_SATURATION: [
        Use(OP_EVAL, "A result lies outside the range of u8 or s8.", [ranges.IntegerSaturation])
    ],
    Id.INTEGERS_COLLIDE: [
        Use(
            SCAN_CONVERT,
            "A tensor holds integers, and the cast changes some.",
            [scan_findings.integers_collide],
        )
    ],
    Id.KNOWN_TRAP: [
        Use(STEPS, "A step is an unstable form that has a rewrite.", [formulas._step_findings])
    ],
    Id.LAYOUT: [
        Use(
            CHECK_COMPARE,
            "The values are right, but in the wrong order or in another format's bits.",
            [layout.layout],
        ),
        Use(
            DIFF,
            "An output is missing, or has another shape or order.",
            [
                diff_findings.other_order,
                diff_findings.other_shapes,
                diff_findings.permuted_axes,
                diff_findings.lone_outputs,
                diff_findings.swapped_outputs,
                diff_findings.other_distributions,
            ],
        ),
    ],
    Id.LOST_UPDATE: [
        Use(
            SCAN,
            "The format is too coarse for the update to change the weights as it should.",
            [scan_findings.lost_update],
        ),
        Use(
            TRACE,
            "A narrow weight loses most of its updates, or its decay.",
            [stalls.lost_updates, stalls.lost_later, stalls.lost_merge, stalls.lost_weight_decay],
        ),
    ],
    Id.MASK: [
        Use(
            TRACE,
            "The error leaves out padding, or values that a mask has made huge.",
            [trace_findings.masks, trace_findings.padding],
        ),
        Use(
            DIFF,
            "Tokens that may be padding are hidden by no mask that is known to mean that.",
            [diff_findings.shifted_tokens, diff_findings.unread_mask],
        ),
        Use(
            DIFF,
            "The sides differ only in masked places.",
            [diff_findings.other_bans, diff_findings.invalid_padding],
        ),
    ],
    Id.MISPLACED_EPS: [
        Use(CHECK, "A norm adds its eps after the square root.", [definition.misplaced_eps])
    ],
    Id.MISSING_RESCALE: [
        Use(
            CHECK,
            "An attention does not rescale its running sums when the maximum rises.",
            [attention_softmax.missing_rescale],
        )
    ],
    Id.MISSING_SCALE: [
        Use(
            SCAN_CONVERT,
            "An fp8 matrix looks as if it had been divided by a scale, but has none.",
            [scan_findings.missing_scale],
        )
    ],
    Id.MISSING_STEP: [
        Use(MATCH, "One op is left out.", [other_ops._left_out]),
        Use(DIFF, "A has a step that B lacks.", [diff_findings.missing_step]),
    ],
    Id.MOVED_SCALES: [
        Use(
            COMPARE,
            "Smoothing moved scales between layers, and they were taken out.",
            [quantised.moved_scales],
        )
    ],
    Id.NARROW_OUTPUT: [
        Use(CHECK_COMPARE, "An f32 output went through bf16 or f16.", [generic_casts.narrow_output])
    ],
    Id.NARROW_REFERENCE: [
        Use(
            COMPARE,
            "The reference is coarser than the output, so the two may be swapped.",
            [tensor.TensorReference.findings],
        )
    ],
    Id.NARROW_TOTAL: [
        Use(OP_EVAL, "PyTorch adds up the rows' losses in the narrow format.", [sums.NarrowTotal])
    ],
    Id.NEAR_ZERO: [
        Use(
            TRACE,
            "A small output is a sum that lands near 0, so its relative error is large.",
            [trace_findings.near_zero],
        )
    ],
    Id.NEW_NAN: [Use(OP_EVAL, "A result is NaN where the reference is not.", [ranges.NewNan])],
    Id.NONFINITE_INPUT: [
        Use(SCAN_CONVERT, "The input already holds NaN or inf.", [scan_findings.nonfinite_input])
    ],
    Id.NOT_CAST: [
        Use(
            TRACE,
            "Some weights, or some layers' inputs, were not quantised.",
            [quantising.uncast_weights, quantising.uncast_inputs, quantising.unused_layers],
        )
    ],
    Id.NOT_EXAMINED: [
        Use(
            TRACE,
            "A call, a backward pass, an output or some state was left out.",
            [
                trace_findings.unreadable_outputs,
                trace_findings.unrestorable_state,
                outcome.not_examined,
                quantising.other_models,
                quantising.parts_called_alone,
            ],
        ),
        Use(
            MATCH,
            "A gradient, or the state in an attribute, was not judged.",
            [match_findings.not_examined],
        ),
        Use(
            DIFF,
            "A call, an output, a weight or some rows were not compared.",
            [
                diff_findings.not_compared,
                diff_findings.code_afterwards,
                diff_findings.unused_caches,
                diff_findings.unmatched_weights,
                diff_findings.missed,
            ],
        ),
    ],
    Id.NOT_FINITE: [
        Use(
            TRACE,
            "An output, a loss, a gradient or a weight has a NaN or an inf.",
            [
                trace_findings.not_finite,
                trace_findings.not_finite_in_both,
                not_finite.Origin.at,
                outside.stray_nan,
                not_finite.find_origin,
                quantising.not_finite,
            ],
        )
    ],
    Id.NOT_LOG_PROBABILITIES: [
        Use(OP_EVAL, "The first input of kl_div is above 0.", [losses.NotLogProbabilities])
    ],
    Id.ONE_SIDED_ROUNDING: [
        Use(
            TRACE,
            "An op's errors all go one way, as in a cast that drops bits.",
            [causes.one_sided_rounding],
        )
    ],
    Id.OTHER_DTYPE: [
        Use(
            MATCH,
            "A result is f64, or not of the dtype that the reference gives.",
            [match_findings.other_dtypes],
        )
    ],
    Id.OTHER_OP: [
        Use(
            CHECK,
            "The kernel computes a similar op, or takes its inputs in another way.",
            [other_op.other_op],
        ),
        Use(
            MATCH,
            "One op is replaced by a similar one.",
            [other_ops._other_functions, other_ops._off_by_one],
        ),
    ],
    Id.OUTLIERS: [
        Use(
            SCAN_CONVERT,
            "Outliers set their blocks' scales, so most other values there become zero.",
            [scan_findings.outliers],
        )
    ],
    Id.OVERFLOW: [
        Use(
            OP_EVAL,
            "A result, or a sum inside it, passes the format's largest value.",
            [ranges.Overflow, sums.SumOverflow, totals.findings_from_totals],
        ),
        Use(STEPS, "A step overflows.", [formulas._step_findings]),
        Use(
            CHECK,
            "As a cause: the kernel keeps a sum or a count in a format that cannot hold it.",
            [extremes.overflow],
        ),
        Use(
            CHECK_COMPARE,
            "As a finding: some references correctly round to infinity.",
            [check_findings.right_overflows],
        ),
        Use(SCAN_CONVERT, "Finite values become inf or NaN.", [scan_findings.overflow]),
        Use(
            TRACE,
            "An op's values pass the format's largest, even if a later op hides that.",
            [causes.overflow, not_finite.in_update],
        ),
    ],
    Id.OVERFLOW_RISK: [
        Use(
            OP_EVAL,
            "A sum would overflow in a kernel that keeps it in the format.",
            [sums.SumOverflow],
        )
    ],
    Id.OWN_CAST: [
        Use(
            TRACE,
            "The model's code casts to a narrow format, and the f32 run leaves that out.",
            [trace_findings.own_casts],
        )
    ],
    Id.PARAMETERS_DIFFER: [
        Use(MATCH, "The two modules hold other values.", [match_findings.differing_parameters])
    ],
    Id.REGION: [
        Use(
            CHECK_COMPARE,
            "The output is right except in a tile, a tail, or some rows or lanes.",
            [positions.region],
        )
    ],
    Id.ROUNDED_STEP: [
        Use(
            MATCH,
            "The result of one op is rounded to a narrow format.",
            [match_casts.rounded_steps],
        )
    ],
    Id.ROUND_DOWN: [
        Use(
            CHECK_COMPARE,
            "The kernel rounds toward minus infinity.",
            [generic_casts.round_down, formula_casts.round_down],
        )
    ],
    Id.ROUND_UP: [
        Use(
            CHECK_COMPARE,
            "The kernel rounds toward plus infinity.",
            [generic_casts.round_up, formula_casts.round_up],
        )
    ],
    Id.ROUNDED_BUFFER: [
        Use(
            TRACE,
            "The cast of a buffer loses digits that the output needs.",
            [causes.rounded_tensor],
        ),
        Use(
            DIFF,
            "Only one side has rounded a buffer or a constant, which counts as a gap.",
            [diff_findings.rounded_table],
        ),
    ],
    Id.ROUNDED_CONSTANT: [
        Use(
            CHECK,
            "The kernel rounds a constant. It fails if that loses too much.",
            [
                check_findings.framework_finding,
                rounded_constants.verdict_if_parameter_is_rounded,
                rounded_constants.verdict_if_constant_is_magnified,
            ],
        ),
        Use(
            MATCH,
            "The kernel rounds constants to 16 bits, which costs little.",
            [match_findings.rounded_constants],
        ),
    ],
    Id.ROUNDED_INPUT: [
        Use(
            TRACE,
            "The cast of an input loses digits that the output needs.",
            [causes.rounded_tensor],
        )
    ],
    Id.ROUNDED_LITERAL: [
        Use(
            STEPS,
            "A literal factor is rounded, where PyTorch would keep it in f32.",
            [formulas._rounded_factors],
        )
    ],
    Id.ROUNDED_NORMALISER: [
        Use(OP_EVAL, "PyTorch rounds the sum of exp(x) and its log.", [sums.RoundedNormaliser])
    ],
    Id.ROUNDED_WEIGHT: [
        Use(
            TRACE,
            "The cast of a weight loses digits that the output needs.",
            [causes.rounded_tensor],
        )
    ],
    Id.ROW_SUM: [Use(OP_EVAL, "The rows of a softmax do not add up to 1.", [sums.RowSum])],
    Id.SATURATED_OUTPUT: [
        Use(
            OP_EVAL,
            "Results of tanh or logistic round to a magnitude of 1.",
            [digits.SaturatedOutput],
        ),
        Use(
            TRACE,
            "Probabilities in the output round to 1 or to 0.",
            [trace_findings.saturated_outputs],
        ),
    ],
    Id.SATURATED_PROBABILITY: [
        Use(
            OP_EVAL,
            "A prediction rounds to 0 or 1, and that damages the loss.",
            [losses.SaturatedProbability],
        ),
        Use(
            TRACE,
            "A probability rounds to 1, and that damages a loss or a gradient.",
            [causes.saturated_probability],
        ),
    ],
    Id.SATURATION: [
        Use(
            CHECK_COMPARE,
            "The kernel stops at the largest finite value where it should overflow.",
            [generic_casts.saturation],
        )
    ],
    Id.SCALE_FACTOR: [
        Use(
            CHECK_COMPARE,
            "The output is off by a constant factor.",
            [
                generic_scale.scale_factor,
                contraction_scale.scaled_output,
                contraction_scale.scaled_product,
            ],
        ),
        Use(MATCH, "The result or the argument of one op has a wrong factor.", [numbers.factors]),
    ],
    Id.SCALED_INPUTS: [
        Use(
            OP, "Only the inputs are in the scaled format. The rest is f32.", [scaled.run_scaled_op]
        )
    ],
    Id.SCORES_ROUNDED: [
        Use(
            CHECK,
            "An attention rounds its scores or its scaled queries.",
            [attention_softmax.scores_rounded],
        )
    ],
    Id.SETTINGS_DIFFER: [
        Use(
            COMPARE,
            "A config contradicts its tensors, or a model's settings are not its original's.",
            [settings_differ],
        )
    ],
    Id.SHORT_ACCUMULATOR: [
        Use(
            CHECK,
            "The kernel keeps its partial sums in 9 to 16 bits. That passes for fp8 tensor cores.",
            [precision.short_accumulator, matmul.short_accumulator],
        )
    ],
    Id.SHORT_BLOCKS: [
        Use(
            SCAN_CONVERT,
            "A tensor's blocks are so short that their scales take many bits.",
            [scan_findings.short_blocks],
        )
    ],
    Id.SKIPPED_STEPS: [
        Use(
            TRACE,
            "A GradScaler skips most steps, and its scale does not settle.",
            [not_finite.skipped_steps],
        )
    ],
    Id.SPECIAL_VALUES: [
        Use(
            CHECK_COMPARE,
            "The output is wrong only at NaN, infinite or masked values.",
            [positions.special_values, extremes.special_values, attention_keys.fully_masked_rows],
        )
    ],
    Id.SPLIT_K_ROUNDED: [
        Use(
            CHECK,
            "A matmul rounds the parts of a split sum before it adds them.",
            [matmul.split_k_rounded],
        )
    ],
    Id.STALE_CAST: [
        Use(
            TRACE,
            "Autocast reuses its casts of weights that have changed since.",
            [stale_casts.fault_of],
        )
    ],
    Id.STALE_K_TAIL: [
        Use(CHECK, "A matmul fills its last tile from the one before it.", [matmul.stale_k_tail])
    ],
    Id.STALLED_SUM: [
        Use(OP_EVAL, "A narrow sum stops growing, and loses its later terms.", [sums.StalledSum]),
        Use(
            TRACE,
            "A running total, an average or a moment is rounded after every addition.",
            [
                causes.stalled_sum,
                causes.stalled_scatter,
                stalls.stalled,
                accumulation.Accumulation.fault,
            ],
        ),
    ],
    Id.STEPWISE: [
        Use(
            CHECK_COMPARE,
            "The kernel rounds its intermediate results.",
            [check_findings.framework_finding, precision.stepwise],
        )
    ],
    Id.SUBNORMAL: [Use(SCAN_CONVERT, "Many values become subnormal.", [scan_findings.subnormal])],
    Id.TABLE_DIFFERS: [
        Use(
            DIFF, "Something that does not depend on the input differs.", [diff_findings.lone_table]
        )
    ],
    Id.TF32_INPUTS: [
        Use(
            CHECK,
            "A matmul or an attention casts its f32 inputs to tf32.",
            [matmul.tf32_inputs, input_casts._other_casts],
        ),
        Use(MATCH, "One matmul runs in TF32.", [match_casts.rounded_steps]),
    ],
    Id.TIES_AWAY: [
        Use(
            CHECK_COMPARE,
            "The kernel rounds ties away from zero.",
            [generic_casts.ties_away, formula_casts.ties_away],
        )
    ],
    Id.TRANSPOSED_B: [
        Use(CHECK, "A matmul reads B with its rows and columns swapped.", [matmul.transposed_b])
    ],
    Id.TRUNCATION: [
        Use(
            CHECK_COMPARE,
            "The kernel rounds toward zero.",
            [
                generic_casts.truncation,
                formula_casts.truncation,
                truncation.in_each_result,
                truncation.in_attention,
            ],
        )
    ],
    Id.UNBIASED_VARIANCE: [
        Use(CHECK, "A norm divides its variance by n - 1.", [definition.unbiased_variance]),
        Use(
            MATCH,
            "One mean or variance has the other divisor, n or n - 1.",
            [other_ops._other_divisors],
        ),
    ],
    Id.UNDERFLOW: [
        Use(
            OP_EVAL,
            "A result is 0, since its reference lies below the format's range.",
            [ranges.Underflow],
        ),
        Use(STEPS, "A step underflows to 0.", [formulas._step_findings]),
        Use(SCAN_CONVERT, "Values become zero.", [scan_findings.underflow]),
        Use(
            TRACE,
            "An op's values fall below the format's normal range, and lose digits.",
            [causes.underflow, not_finite._vanished],
        ),
    ],
    Id.UNEXPLAINED: [
        Use(
            CHECK_COMPARE,
            "No fault model predicts the mismatches.",
            [check_findings.unexplained, check_findings.may_be_rounding, known_behaviours._Search],
        ),
        Use(
            TRACE,
            "The shares do not account for the error, or could not be computed.",
            [
                trace_findings.unexplained,
                trace_findings.not_shared_out,
                trace_findings.other_draws,
                quantising.no_gradient,
                quantising.rough_shares,
            ],
        ),
    ],
    Id.UNQUANTISED_DIFFERS: [
        Use(
            COMPARE,
            "A tensor that is not quantised differs by more than rounding.",
            [quantised.unquantised_differs],
        )
    ],
    Id.VANISHING_GRADIENT: [
        Use(
            OP_EVAL,
            "A gradient is 0 when it is taken from the stored result.",
            [digits.VanishingGradient],
        )
    ],
    Id.VARYING_OUTPUT: [
        Use(
            TRACE,
            "A Python float differs between f32 runs, so it is not measured.",
            [trace_findings.varying_outputs],
        ),
        Use(MATCH, "A second call of the kernel gives other values.", [sweep._with_a_second_run]),
        Use(DIFF, "A side draws random numbers.", [diff_findings.random_draws]),
    ],
    Id.VIA_F32: [
        Use(
            CHECK_COMPARE,
            "The kernel rounds twice, first to f32. That passes.",
            [generic_casts.via_f32],
        )
    ],
    Id.WEAK_TEST: [
        Use(MATCH, "A large error would have passed too.", [match_findings.weak_test]),
        Use(
            DIFF,
            "The outputs are integers or constant, and show little.",
            [diff_findings.only_discrete, diff_findings.constant_outputs],
        ),
    ],
    Id.WEIGHT_DIFFERS: [
        Use(
            DIFF,
            "A weight has other values, or is used transposed or in the wrong place.",
            [
                diff_findings.lone_weight,
                diff_findings.misplaced_weight,
                diff_findings.rearranged_weight,
                diff_findings.turned_weight,
                diff_findings.changed_rows,
            ],
        )
    ],
    Id.WHOLE_NUMBERS: [
        Use(
            SCAN_CONVERT,
            "Whole numbers change, and they may be integers or rounded values.",
            [scan_findings.whole_numbers],
        )
    ],
    Id.WIDE_INPUTS: [
        Use(
            CHECK,
            "The kernel does not cast its wide inputs, so the reference does not either.",
            [check_findings.wide_inputs],
        )
    ],
    Id.WRONG_AXIS: [Use(CHECK, "The kernel reduces along another axis.", [rows.wrong_axis])],
    Id.WRONG_MASK: [
        Use(CHECK, "An attention masks other keys than it should.", [attention_keys.wrong_mask])
    ],
    Id.WRONG_PARAMETER: [
        Use(
            CHECK,
            "The kernel uses another eps, alpha, beta or scale.",
            [definition.wrong_parameter, contraction_scale.scaled_scores],
        ),
        Use(
            MATCH,
            "One constant or flag has another value.",
            [numbers._of_constant, numbers.factors, other_ops._off_by_one, other_ops._other_flags],
        ),
    ],
    Id.ZERO_PADDING: [
        Use(CHECK, "The kernel pads each row with zeros, and counts them.", [rows.zero_padding])
    ],
}
