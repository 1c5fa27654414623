"""Correct and faulty kernels outside the catalogue, each with a reference in plain PyTorch."""

from . import layers, losses, recurrences, updates
from .family import cases_of

FAMILIES = [*layers.FAMILIES, *losses.FAMILIES, *recurrences.FAMILIES, *updates.FAMILIES]


def cases(dtype, seed, latent=False):
    """With `latent`, the correct kernels and the faults that these inputs do not trigger."""
    return [case for family in FAMILIES for case in cases_of(family, dtype, seed, latent)]
