"""How messages name a module and a site."""

import os
from typing import TYPE_CHECKING

from bf16cli.commands.trace.record import Phase

if TYPE_CHECKING:
    from bf16cli.commands.trace.sites import Site


def module_text(name: str) -> str:
    if not name:
        return "the model's own code"
    return f"module {name}" if name[0].isdigit() else name


def place_text(file: str | None, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}" if file else "?"


def site_text(site: "Site", beside: "Site | None" = None) -> str:
    """`beside` is a site that the sentence has named already. Its module is not repeated."""
    if site.tensor:
        return f"the cast of {site.tensor}"
    op = "cast" if site.op == "to_copy" else site.op
    is_named = beside is not None and beside.module == site.module
    module = "" if is_named or site.is_outside else f" in {module_text(site.module)}"
    if site.phase is Phase.BACKWARD:
        module = " in the backward pass" + module.replace(" in ", " of ", 1)
    line = f" ({place_text(site.file, site.line)})" if site.file else ""
    return f"the {op}{module}{line}"
