"""The options of `diff`."""

from typing import Annotated, TypedDict

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.options.keywords import About, FilePath, Force
from bf16cli.options.settings import Settings
from bf16cli.reporter import Reporter


class DiffKeywords(TypedDict, total=False):
    plot: Annotated[FilePath, About("Draw the gap along the model to a .png or .svg.", "FILE")]
    force: Force
    reporter: Reporter


@fast_dataclass(kw_only=True, eq=False)
class DiffSettings(Settings):
    keywords = DiffKeywords
