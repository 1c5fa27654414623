from dataclasses import fields

import pytest

from bf16cli.commands.check.options import CheckSettings
from bf16cli.commands.compare.options import CompareSettings
from bf16cli.commands.convert.options import ConvertSettings
from bf16cli.commands.op.options import EvalSettings, OpSettings
from bf16cli.commands.scalar.options import DecodeSettings, EncodeSettings
from bf16cli.commands.scan.options import CastSettings, ScanSettings
from bf16cli.commands.trace.options import ScriptSettings, TraceSettings


@pytest.mark.parametrize(
    "settings",
    [
        *(CheckSettings, CompareSettings, ConvertSettings, EvalSettings, OpSettings),
        *(
            DecodeSettings,
            EncodeSettings,
            CastSettings,
            ScanSettings,
            ScriptSettings,
            TraceSettings,
        ),
    ],
)
def test_every_keyword_has_a_field(settings):
    assert settings.keywords.__annotations__.keys() <= {field.name for field in fields(settings)}


def test_what_is_off_or_none_is_not_given():
    settings = OpSettings.parse({"backward": False, "alpha": "0", "eps": None, "axis": 0})
    assert (settings.given, settings.parameters) == (("alpha", "axis"), {"alpha": 0.0})
