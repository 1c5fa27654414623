"""Two tensors of logits as the distributions that they stand for."""

from dataclasses import dataclass

import numpy as np

from bf16cli.commands.check.record import Divergence, Logits, Range
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.stats.mergeable import Stats, merged_by
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import TASK, Workers
from bf16cli.tensors.tensor import CHUNK, Span, Tensor, spans

# A row is held whole. The largest vocabularies have about 260,000 tokens.
MAX_TOKENS = 1 << 22


@dataclass
class _LogitStats(Stats):
    rows: int = 0
    flips: int = 0
    flips_at_ties: int = 0
    ties: int = 0
    kl: float = 0.0
    max_kl: float = merged_by(max, 0.0)
    min_ratio: float = merged_by(min, np.inf)
    max_ratio: float = merged_by(max, 0.0)


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(axis=1, keepdims=True)
    logs: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs


def _is_tied(rows: Array) -> Array:
    tied: Array = (rows == rows.max(axis=1, keepdims=True)).sum(axis=1) > 1
    return tied


def _stats_of(got: Array, wanted: Array) -> _LogitStats:
    # A reference row that holds a NaN, or is all masked, is no distribution.
    is_valid = np.isfinite(wanted.max(axis=1))
    got, wanted = got[is_valid], wanted[is_valid]
    log_p, log_q, top = _log_softmax(wanted), _log_softmax(got), wanted.argmax(axis=1)
    is_broken = ~np.isfinite(got.max(axis=1))
    p = np.exp(log_p)
    terms = np.where(p > 0, p * (log_p - log_q), 0)
    kl = np.where(is_broken, np.inf, terms.sum(axis=1).clip(0))
    ratios = np.where(is_broken, 0, np.exp((log_q - log_p)[np.arange(top.size), top]))
    flips, ties = (got.argmax(axis=1) != top) | is_broken, _is_tied(wanted)
    return _LogitStats(
        rows=top.size,
        flips=how_many(flips),
        flips_at_ties=how_many(flips & ~is_broken & (ties | _is_tied(got))),
        ties=how_many(ties),
        kl=float(kl.sum()),
        max_kl=float(kl.max(initial=0)),
        min_ratio=float(ratios.min(initial=np.inf)),
        max_ratio=float(ratios.max(initial=0)),
    )


def compare_logits(got: Tensor, reference: Tensor, workers: Workers) -> Logits:
    tokens = reference.shape[-1] if reference.shape else 1
    if not 2 <= tokens <= MAX_TOKENS:
        raise InputError(
            f"`logits` needs a last axis of 2 to {MAX_TOKENS:,} tokens, not {tokens:,}."
        )

    def rows(tensor: Tensor, span: Span) -> Array:
        return tensor.values(*span).astype(np.float64).reshape(-1, tokens)

    def work(span: Span) -> _LogitStats:
        stats = _LogitStats()
        for part in spans(*span, max(1, CHUNK // tokens) * tokens):
            stats.merge(_stats_of(rows(got, part), rows(reference, part)))
        return stats

    tasks = spans(0, reference.count, TASK // tokens * tokens)
    total = workers.reading([got, reference]).gather("logits", work, tasks)
    if not total.rows:
        raise InputError("No row of the reference is a distribution: each is NaN, inf or all -inf.")
    kl = Divergence(total.kl / total.rows, total.max_kl)
    ratio = Range(total.min_ratio, total.max_ratio)
    return Logits(total.rows, kl, total.flips, total.flips_at_ties, total.ties, ratio)
