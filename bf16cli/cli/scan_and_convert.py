"""The commands that cast: `scan` and `convert`."""

from typing import Annotated, Unpack

from typer import Argument

import bf16cli
from bf16cli.cli.command import AsJson
from bf16cli.cli.terminal import answer
from bf16cli.commands.convert.options import ConvertKeywords
from bf16cli.commands.scan.options import ScanKeywords


def scan(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Arrays, tables or checkpoints.")
    ],
    as_json: AsJson = False,
    **options: Unpack[ScanKeywords],
) -> None:
    """What would a cast do to this file or checkpoint?

    Examples:
      bf16 scan model.safetensors --dtype f16
      bf16 scan model_folder --dtype bf16,fp8_block,mxfp4,nvfp4
      bf16 scan checkpoint_folder --update 1e-5 --top 20
      bf16 scan base.npy --update lora_delta.npy --dtype bf16,f16
      seq 0 4095 | bf16 scan -
    """
    answer(bf16cli.scan, inputs, options, as_json)


def convert(
    source: Annotated[str, Argument(metavar="INPUT", help="A tensor or a checkpoint.")],
    destination: Annotated[
        str,
        Argument(
            metavar="OUTPUT",
            help=".safetensors, .npy, .npy@bf16, .bin, .hex, .txt, - or a folder/.",
        ),
    ],
    as_json: AsJson = False,
    **options: Unpack[ConvertKeywords],
) -> None:
    """Write the cast of a tensor or a checkpoint.

    Examples:
      bf16 convert model.safetensors model-bf16.safetensors
      bf16 convert fp8_model_folder bf16_model_folder/
      bf16 convert weights.npy weights.hex --rounding truncate
      bf16 convert dump.bin@bf16 values.npy
      bf16 convert all inputs.npy
    """
    answer(bf16cli.convert, [source, destination], options, as_json, destination)
