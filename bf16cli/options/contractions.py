"""The options of `matmul` and `attention`."""

from typing import Annotated, TypedDict

from bf16cli.options.keywords import About, Data, data_option


class ContractionKeywords(TypedDict, total=False):
    transpose_b: Annotated[bool, About("B is a linear layer's weight: a row for each output.")]
    scale_a: Annotated[Data, data_option("A's scale: one value, or one for each row or block.")]
    scale_b: Annotated[Data, data_option("B's scale: one value, or one for each column or block.")]
    causal: Annotated[bool, About("A query attends to no later key.")]
    scale: Annotated[float, About("The factor on attention's scores. Default: 1/sqrt(head size).")]
    mask: Annotated[Data, data_option("Attention's mask: true attends, or a value to add.")]
