"""Finds the culprit, the remedy and the findings, once the shares are known."""

import math
from collections.abc import Sequence

import torch

from bf16cli.commands.trace import blame, causes, findings
from bf16cli.commands.trace.blame import Evidence, Suspect, grouped, leading, share_of
from bf16cli.commands.trace.outputs import MANY_VALUES, Target
from bf16cli.commands.trace.record import Culprit, Remedy
from bf16cli.commands.trace.recorder import Recorder
from bf16cli.commands.trace.remedy import RemedySearch
from bf16cli.commands.trace.tape import Site
from bf16cli.commands.trace.traced_call import Subject
from bf16cli.commands.trace.values import NARROW
from bf16cli.report.records import Finding

# Shares that add up to within this of 1 explain the error.
_CLOSE = 0.3
# A module with a share under this offsets so much that the shares mean nothing.
_ERRATIC_SHARE = -0.6
# Flipped decisions and hidden overflows are reported from this share on.
_NOTABLE = 0.02
# Where the suspects hold less than this, a wider remedy would only remove ordinary rounding.
_SHARE_TO_WIDEN = 0.5
# A lone dot product may land near 0 by chance, which makes its relative error this much larger.
_CHANCE_OF_SMALL = 10
_PRODUCTS = ("mm", "addmm", "bmm", "mv", "addmv", "dot", "convolution")
# A sum that enlarges the relative error this many times has landed near 0.
_NEAR_ZERO_GAIN = 2
# A random op that does so has drawn other numbers in f32.
_REDRAW_GAIN = 2


def _last_sums(last: Site | None) -> list[Site]:
    """The sums of many terms from which an output of few values is made."""
    pending, seen = [last] if last else [], dict[Site, None]()
    while pending:
        if (site := pending.pop()) not in seen and site.has_few_values:
            seen[site] = None
            pending += site.sources
    return [site for site in seen if site.op in (*_PRODUCTS, "sum", "mean")]


class Inquiry:
    """`conduct` fills in `culprit`, `remedy` and `findings`."""

    def __init__(self, subject: Subject, tape: Recorder, target: Target, error: float) -> None:
        self._subject, self._tape, self._target, self._error = subject, tape, target, error
        self._remedies = RemedySearch(subject, tape, target, error)
        self._rounding = blame.rounding_error(tape.dtype)
        last = tape.maker_of(target.name)
        gains = {site: site.gain(self._rounding) for site in _last_sums(last)}
        self._near_zero = {site: gain for site, gain in gains.items() if gain >= _NEAR_ZERO_GAIN}
        # The error in roundings of the output, less what a small sum at the end adds by chance.
        self._roundings = target.relative(error) / self._rounding
        if self._near_zero or (last and last.op in _PRODUCTS):
            self._roundings /= 1 + _CHANCE_OF_SMALL / target.reference.numel()
            self._roundings /= max(self._near_zero.values(), default=1)
        self.culprit: Culprit | None = None
        self.remedy: Remedy | None = None
        self.findings: list[Finding] = []

    def conduct(self) -> None:
        sites = self._tape.sites
        ranked = blame.suspects(
            sites,
            self._subject.model,
            self._roundings,
            lambda calls: causes.evidence(self._scene(calls)),
        )
        guilty = blame.accused(ranked)
        if redraws := [s for s in sites if s.is_random and s.gain(self._rounding) > _REDRAW_GAIN]:
            self._convict_despite_draws(guilty, redraws)
        elif flaw := self._flaw_of_shares(ranked):
            self._convict_without_shares(guilty[:1], flaw)
        else:
            self._convict(guilty)
        self._add_side_findings()

    def _flaw_of_shares(self, ranked: Sequence[Suspect]) -> str | None:
        if not self._error:
            return None
        # Among many values errors do not cancel by chance, but an erratic op makes shares do so.
        has_many_values = self._target.reference.numel() >= MANY_VALUES
        if has_many_values and any(suspect.share < _ERRATIC_SHARE for suspect in ranked):
            return "cancel each other"
        total = share_of(self._tape.sites)
        return f"add up to {total:z.0%}" if abs(total - 1) > _CLOSE else None

    def _scene(self, calls: Sequence[Site]) -> causes.Scene:
        # A model may use the other narrow format in places.
        dtype = calls[0].dtype if calls[0].dtype in NARROW else self._tape.dtype
        return causes.Scene(calls, self._tape.sites, dtype)

    def _find_remedy(self, modules: Sequence[str], with_amplifiers: bool = False) -> Remedy | None:
        sites = [site for site in self._tape.sites if site.module in modules]
        paths = []
        if with_amplifiers:
            for own in grouped(sites, lambda site: site.module).values():
                if path := causes.path_to_amplifier(self._scene(leading(own))):
                    paths.append(path)
        return self._remedies.find(modules, paths, may_widen=share_of(sites) >= _SHARE_TO_WIDEN)

    def _add(self, finding: Finding | None) -> None:
        if finding and all(finding.id != other.id for other in self.findings):
            self.findings.append(finding)

    def _accuse(self, site: Site, finding: Finding) -> None:
        """The first site that is accused is the culprit."""
        if self.culprit is None:
            op = f"{site.op} cast" if site.tensor else site.op
            self.culprit = Culprit(
                site.module, op, site.file, site.line, finding.message, site.text
            )
        self._add(finding)

    def _convict(self, guilty: Sequence[Suspect], needs_remedy: bool = False) -> None:
        if not guilty:
            return
        first = guilty[0]
        modules = [name for suspect in guilty for name in suspect.modules]
        # A remedy proves guilt only if it holds no other module, which could be what mends it.
        remedy = self._find_remedy(modules, with_amplifiers=not needs_remedy)
        # A plain rounding that does modest harm is a fault only if a remedy halves the error.
        is_slight = not first.evidence and first.harm < blame.GROSS_HARM
        is_halved = remedy and remedy.error_after <= self._error / 2
        if is_slight and not is_halved:
            self._convict([s for s in guilty if s.evidence and s.is_heavy], needs_remedy)
        elif remedy or not needs_remedy:
            self.remedy = remedy
            for suspect in guilty:
                if suspect is first or suspect.evidence:
                    scene = self._scene(leading(suspect.sites))
                    self._accuse(scene.site, causes.cause_of(scene))

    def _convict_despite_draws(self, guilty: Sequence[Suspect], redraws: Sequence[Site]) -> None:
        """To the shares, other random draws look like a rounding that the random op amplifies."""
        drawing = {site.module for site in redraws}

        def is_guilty_anyway(suspect: Suspect) -> bool:
            is_certain = suspect.evidence is Evidence.DEFECT or math.isinf(self._error)
            return is_certain or bool(suspect.evidence and drawing.isdisjoint(suspect.modules))

        self._convict(list(filter(is_guilty_anyway, guilty)))
        if not self.culprit and self._roundings >= blame.HARM:
            self._add(findings.other_draws(redraws[0]))

    def _convict_without_shares(self, guilty: Sequence[Suspect], flaw: str) -> None:
        """The shares cannot be trusted, so only a remedy that works convicts."""
        sites = self._tape.sites
        # After a gap the shadows leave the f32 run through no fault of the model.
        diverging = None if any(site.is_gap for site in sites) else self._tape.returns.diverging
        site = next((site for site in sites if site.module == diverging), None)
        if site and self._roundings >= blame.HARM and (remedy := self._find_remedy([site.module])):
            self.remedy = remedy
            self._accuse(site, findings.unexplained(flaw, diverging, has_culprit=True))
        else:
            self._convict(guilty, needs_remedy=True)
        self._accuse_bit_casts()
        self._add(findings.unexplained(flaw, diverging, has_culprit=self.culprit is not None))

    def _accuse_bit_casts(self) -> None:
        """A biased cast is a fault whatever its share, since a longer run adds its errors up."""
        biased = [s for s in self._tape.sites if s.op == "bit-cast" and causes.bias_of(s)]
        biased.sort(key=lambda site: -site.share)
        if biased and (finding := causes.one_sided(self._scene(biased))):
            if self.culprit is None:
                self.remedy = self._find_remedy([site.module for site in biased])
            self._accuse(biased[0], finding)

    def _add_side_findings(self) -> None:
        sites = sorted(self._tape.sites, key=lambda site: -site.share)
        for site in sites:
            if site.overflows and site.share >= _NOTABLE:
                self._add(causes.overflow(self._scene([site])))
        flipped = [site for site in sites if site in self._tape.flipped or site.is_jump]
        if share_of(flipped) >= _NOTABLE:
            self._add(causes.flipped_decisions(leading(flipped)))
        self._accuse_bit_casts()
        if not self.culprit:
            for site, gain in self._near_zero.items():
                self._add(findings.near_zero(site, gain))
        self.findings += findings.gaps(sites)
        stored, uncounted = self._subject.stored, self._subject.uncounted
        if names := [name for name, tensor in stored.items() if id(tensor) in uncounted]:
            buffers = [name for name in names if not isinstance(stored[name], torch.nn.Parameter)]
            self._add(findings.uncounted_casts(len(names), buffers, NARROW[self._tape.dtype]))
