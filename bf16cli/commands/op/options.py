"""The options of `op` and `evaluate`."""

from typing import Annotated

from bf16cli.formats.elements import OP_FORMATS
from bf16cli.formats.scaled import SCALED_FORMATS
from bf16cli.options.call import CallKeywords, CallSettings, ResultKeywords
from bf16cli.options.keywords import Dtype, NarrowDtype, ScaleRule, dtype_option


class OpKeywords(CallKeywords, total=False):
    dtype: Annotated[Dtype, dtype_option((*OP_FORMATS, *SCALED_FORMATS), takes_list=True)]
    scale_rule: ScaleRule


class EvalKeywords(ResultKeywords, total=False):
    dtype: NarrowDtype


class OpSettings(CallSettings):
    keywords = OpKeywords


class EvalSettings(CallSettings):
    keywords = EvalKeywords
