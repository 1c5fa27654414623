"""`convert`: writes the cast of a tensor or a checkpoint."""

import os
from dataclasses import replace
from typing import Unpack

from bf16cli.commands.convert.options import ConvertKeywords, ConvertSettings
from bf16cli.commands.convert.record import ConversionRecord
from bf16cli.commands.convert.run import run_convert
from bf16cli.commands.convert.screen import show_conversion
from bf16cli.options.keywords import Data, FilePath
from bf16cli.report.base import Report
from bf16cli.report.screen import Screen
from bf16cli.session import open_session


class ConversionReport(Report, ConversionRecord):
    """What a cast did."""

    def draw(self, screen: Screen) -> None:
        show_conversion(screen, self)


def convert(
    source: Data, destination: FilePath, /, **options: Unpack[ConvertKeywords]
) -> ConversionReport:
    """Write the cast of a tensor or a checkpoint, in the form that the destination's ending names.

    Nothing is written if a value would overflow, unless `overflow` says what to do.
    A quantised checkpoint is written as the weights that it stands for. From a folder to a folder,
    the subfolders, configs and tokenizers are carried over.
    """
    with open_session(ConvertSettings.parse(options)) as session:
        session.inputs.options = replace(session.inputs.options, is_converted=True)
        whole = session.source("input", source)
        record = run_convert(whole, os.fspath(destination), session)
        return ConversionReport.of(record, notes=session.reporter.notes)
