"""What to cast, and how. The command's process reads this too, so it loads no PyTorch."""

from typing import cast

from bf16cli.commands.trace.options import DEFAULT_KEEP, DEFAULT_SKIP, TraceSettings
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.options.parse import ErrorLimits


def _texts(skip: object) -> tuple[str, ...]:
    texts = tuple(skip) if isinstance(skip, list | tuple | set | frozenset) else (skip,)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"`skip` needs names or patterns, not {type(text).__name__}.")
    return cast(tuple[str, ...], texts)


@fast_dataclass
class Plan:
    formats: tuple[ScaledFormat, ...]
    # Each is the name of a module, or a list of patterns.
    skip: tuple[str, ...]
    activations: AnyFormat | None
    # The share of the cast weights that a remedy may keep wide.
    keep: float
    metric: str | None
    max_error: ErrorLimits | None

    @classmethod
    def of(cls, settings: TraceSettings) -> "Plan":
        skip = DEFAULT_SKIP if settings.skip is None else settings.skip
        return cls(
            cast(tuple[ScaledFormat, ...], settings.formats),
            _texts(skip),
            settings.activations,
            (DEFAULT_KEEP if settings.keep is None else settings.keep) / 100,
            settings.metric,
            settings.max_error,
        )
