"""Chooses the layers to keep wide: those with the most of the error, within a budget."""

from collections.abc import Iterable, Mapping

# A large layer may not fit once its turn comes, so each of this many is also tried first.
_TRIED_FIRST = 8


def layers_to_keep(
    shares: Mapping[str, float], sizes: Mapping[str, int], budget: float
) -> list[str]:
    """Largest share first."""
    harmful = [name for name, share in shares.items() if share > 0 and sizes[name] <= budget]
    by_share = sorted(harmful, key=shares.__getitem__, reverse=True)
    by_density = sorted(harmful, key=lambda name: shares[name] / sizes[name], reverse=True)

    def filled(names: Iterable[str]) -> set[str]:
        kept, left = set[str](), budget
        for name in names:
            if name not in kept and sizes[name] <= left:
                kept.add(name)
                left -= sizes[name]
        return kept

    choices = [filled(by_density), *(filled([n, *by_density]) for n in by_share[:_TRIED_FIRST])]
    in_order = ([name for name in by_share if name in kept] for kept in choices)
    return max(in_order, key=lambda kept: sum(map(shares.__getitem__, kept)))
