"""Adds up the sites' shares by module, by source line and by cast tensor."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from bf16cli.commands.trace.record import CastShare, LineShare, ModuleShare, TraceRecord
from bf16cli.commands.trace.sites import Site, calls_of_worst_op, grouped, share_of


def with_shares(record: TraceRecord, sites: Sequence[Site], model: torch.nn.Module) -> TraceRecord:
    modules = grouped(sites, lambda site: site.module)
    named_modules = model.named_modules(remove_duplicate=False)
    return replace(
        record,
        ops=sum(not (site.tensor or site.is_jump) for site in sites),
        explained=share_of(sites) if record.error.value else 1.0,
        modules=[ModuleShare(name, share_of(group)) for name, group in modules.items()],
        lines=_lines(sites),
        casts=_casts(sites),
        classes={name: type(module).__name__ for name, module in named_modules},
        order=tuple(dict.fromkeys(site.module for site in sites)),
    )


def _lines(sites: Sequence[Site]) -> list[LineShare]:
    lines = grouped((site for site in sites if not site.tensor), lambda s: (s.file, s.line))
    return [
        LineShare(*place, calls_of_worst_op(group)[0].op, share_of(group), group[0].text)
        for place, group in lines.items()
        if share_of(group)
    ]


def _casts(sites: Sequence[Site]) -> list[CastShare]:
    casts = grouped((site for site in sites if site.tensor), lambda site: (site.tensor, site.op))
    return [
        CastShare(str(name), kind, share_of(group))
        for (name, kind), group in casts.items()
        if share_of(group)
    ]
