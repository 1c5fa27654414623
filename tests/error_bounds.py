"""Measures an error bound, as the largest error that a reference takes for a correct kernel's."""

from bisect import bisect_left

import numpy as np
import pytest
from support import cast
from threshold_cases import Case

from bf16cli.commands.check.options import CheckSettings
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.bind import bind
from bf16cli.session import open_session


def bound_in_ulp(name, *inputs, dtype="f32", **options):
    """How far above its exact value the first result may lie."""
    with open_session(CheckSettings.parse({"dtype": dtype, **options})) as session:
        sample = bind(name, inputs, session, is_checked=True).reference.at(np.array([0]))
        ulp = session.fmt.spacing(sample.exact.item())

        def is_outside(error):
            got = (sample.exact + error * ulp).astype(np.float32)
            got = got if dtype == "f32" else cast(got, dtype)
            return sample.error_classes(got).item() > ErrorClass.ROUNDED_STEPS

        return bisect_left(range(4096), True, key=is_outside) - 1


def bound_case(name, measure, ulp, moved):
    """`measure` gives about `ulp`. Some bounds are computed in f32, and so may vary a little."""
    return Case(name, measure, pytest.approx(ulp, rel=0.01), moved)
