"""Finds the culprit, the remedy and the findings, once the shares are known."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bf16cli.commands.trace import findings, thresholds
from bf16cli.commands.trace.attribution import causes, reliability
from bf16cli.commands.trace.attribution.blame import ModuleGroup, groups_to_blame, module_groups
from bf16cli.commands.trace.attribution.causes import BlamedCalls, CauseStrength
from bf16cli.commands.trace.attribution.remedy import RemedySearch
from bf16cli.commands.trace.findings import SharesFlaw
from bf16cli.commands.trace.measurement.outputs import MeasuredOutput
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import Culprit, Remedy
from bf16cli.commands.trace.recording.tape import Tape
from bf16cli.commands.trace.sites import Site, calls_of_worst_op, grouped, rounding_error, share_of
from bf16cli.dispatch.shadow_run import BIT_CAST
from bf16cli.dispatch.values import NARROW
from bf16cli.report.records import Finding


class Attribution:
    """`find_culprit` and then `add_other_findings` fill in `culprit`, `remedy` and `findings`."""

    def __init__(
        self, traced: TracedCall, tape: Tape, target: MeasuredOutput, error: float
    ) -> None:
        self._traced, self._tape, self._target, self._error = traced, tape, target, error
        self._remedies = RemedySearch(traced, tape, target, error)
        self._rounding = rounding_error(tape.dtype)
        last = tape.producer_of(target.name)
        self._near_zero = reliability.sums_near_zero(last, self._rounding)
        # The error that needs explaining, in roundings of the output.
        self._roundings = reliability.without_chance(
            target.relative(error) / self._rounding, last, self._near_zero, target.reference.numel()
        )
        self.culprit: Culprit | None = None
        self.remedy: Remedy | None = None
        self.findings: list[Finding] = []

    def find_culprit(self) -> None:
        sites, output_size = self._tape.sites, self._target.reference.numel()
        groups = module_groups(
            sites,
            self._traced.model,
            self._roundings,
            lambda calls: causes.strength_of(self._in_context(calls)),
        )
        at_fault = groups_to_blame(groups)
        if redrawing := reliability.redrawing_sites(sites, self._rounding):
            self._blame_despite_redraws(at_fault, redrawing)
        elif self._error and (flaw := reliability.flaw_of_shares(sites, groups, output_size)):
            self._blame_without_shares(at_fault[:1], flaw)
        else:
            # Shares that were estimated across a gap only say where to try a remedy.
            is_defect = bool(at_fault) and at_fault[0].strength is CauseStrength.DEFECT
            self._blame(at_fault, needs_remedy=self._tape.has_bridged_gap and not is_defect)

    def add_other_findings(self, values: Tensor) -> None:
        """`values` is the narrow run's output."""
        tape, least_share = self._tape, thresholds.MIN_REPORTED_SHARE
        sites = sorted(tape.sites, key=lambda site: -site.share)
        for site in sites:
            if site.overflows and site.share >= least_share:
                self._add(causes.overflow(self._in_context([site])))
        flipped = [site for site in sites if site in tape.flipped or site.is_jump]
        if share_of(flipped) >= least_share:
            self._add(causes.flipped_decisions(calls_of_worst_op(flipped)))
        self._blame_biased_bit_casts()
        if not self.culprit:
            for site, gain in self._near_zero.items():
                self._add(findings.near_zero(site, gain))
        self.findings += findings.gaps(sites)
        stored, without_original = self._traced.stored, self._traced.without_original
        if names := [name for name, tensor in stored.items() if id(tensor) in without_original]:
            buffers = [name for name in names if not isinstance(stored[name], torch.nn.Parameter)]
            self._add(findings.cast_not_counted(len(names), buffers, NARROW[tape.dtype]))
        if math.isinf(self._error) and (origin := tape.not_finite_origin(self._target.name)):
            self._add(findings.not_finite(origin, int(self._target.new_not_finite(values).sum())))

    def _blame(self, groups: Sequence[ModuleGroup], needs_remedy: bool = False) -> None:
        """Names the first group as the culprit. With `needs_remedy`, only if a remedy works."""
        if not groups:
            return
        first = groups[0]
        modules = [name for group in groups for name in group.modules]
        # A remedy that serves as proof may keep no other module, since that might be what helps.
        remedy = self._find_remedy(modules, with_amplifiers=not needs_remedy)
        is_modest_rounding = not first.has_cause and first.roundings < thresholds.GROSS_ROUNDINGS
        most_left = self._error * thresholds.MAX_ERROR_LEFT_BY_PLAIN_ROUNDING
        if is_modest_rounding and not (remedy and remedy.error_left <= most_left):
            self._blame([g for g in groups if g.has_cause and g.has_large_error], needs_remedy)
        elif remedy or not needs_remedy:
            self.remedy = remedy
            for group in groups:
                if group is first or group.has_cause:
                    blamed = self._in_context(calls_of_worst_op(group.sites))
                    self._report(blamed.site, causes.cause_of(blamed))

    def _blame_despite_redraws(
        self, groups: Sequence[ModuleGroup], redrawing: Sequence[Site]
    ) -> None:
        """In the shares, other random draws look like a rounding that the random op amplifies."""
        random_modules = {site.module for site in redrawing}

        def is_at_fault_anyway(group: ModuleGroup) -> bool:
            is_certain = group.strength is CauseStrength.DEFECT or math.isinf(self._error)
            return is_certain or (group.has_cause and random_modules.isdisjoint(group.modules))

        self._blame(list(filter(is_at_fault_anyway, groups)))
        if not self.culprit and self._roundings >= thresholds.MIN_ROUNDINGS:
            self._add(findings.other_draws(redrawing[0]))

    def _blame_without_shares(self, groups: Sequence[ModuleGroup], flaw: SharesFlaw) -> None:
        """The shares cannot be trusted, so a module is blamed only if keeping it in f32 helps."""
        sites, diverging = self._tape.sites, self._tape.module_outputs.first_diverging
        if any(site.is_gap for site in sites):
            # After a gap the shadows leave the f32 run through no fault of the model.
            diverging = None
        site = next((site for site in sites if site.module == diverging), None)
        is_large = self._roundings >= thresholds.MIN_ROUNDINGS
        if site and is_large and (remedy := self._find_remedy([site.module])):
            self.remedy = remedy
            self._report(site, findings.unexplained(flaw, diverging, has_culprit=True))
        else:
            self._blame(groups, needs_remedy=True)
        self._blame_biased_bit_casts()
        self._add(findings.unexplained(flaw, diverging, has_culprit=self.culprit is not None))

    def _blame_biased_bit_casts(self) -> None:
        """A biased cast is a fault whatever its share, since a longer run adds its errors up."""
        biased = [s for s in self._tape.sites if s.op == BIT_CAST and causes.bias_of(s)]
        biased.sort(key=lambda site: -site.share)
        if biased and (finding := causes.one_sided_rounding(self._in_context(biased))):
            if self.culprit is None:
                self.remedy = self._find_remedy([site.module for site in biased])
            self._report(biased[0], finding)

    def _in_context(self, calls: Sequence[Site]) -> BlamedCalls:
        # A model may use the other narrow format in places.
        dtype = calls[0].dtype if calls[0].dtype in NARROW else self._tape.dtype
        return BlamedCalls(calls, self._tape.sites, dtype)

    def _find_remedy(self, modules: Sequence[str], with_amplifiers: bool = False) -> Remedy | None:
        sites = [site for site in self._tape.sites if site.module in modules]
        paths = []
        if with_amplifiers:
            for own in grouped(sites, lambda site: site.module).values():
                if path := causes.path_to_amplifier(self._in_context(calls_of_worst_op(own))):
                    paths.append(path)
        return self._remedies.find(modules, paths, share_of(sites))

    def _add(self, finding: Finding | None) -> None:
        """Only the first finding with each id is kept."""
        if finding and all(finding.id != other.id for other in self.findings):
            self.findings.append(finding)

    def _report(self, site: Site, cause: Finding) -> None:
        """The first site that is reported becomes the culprit."""
        if self.culprit is None:
            self.culprit = site.as_culprit(cause)
        self._add(cause)
