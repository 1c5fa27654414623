"""The reports of one question, asked of several formats."""

from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar

from bf16cli.report.base import Report

Single = TypeVar("Single", bound=Report)


class SideBySide(Report, Generic[Single]):
    #: A report for each format, by its name and in the order given.
    formats: Mapping[str, Single]

    @classmethod
    def beside(cls, formats: Mapping[str, Single], **extras: object) -> Self:
        report = cls()
        vars(report).update(formats=formats, **extras)
        return report

    def __getitem__(self, name: str) -> Single:
        return self.formats[name]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There is a report for each format, as in formats[NAME].{name}")

    @property
    def passed(self) -> bool:
        return all(report.passed for report in self.formats.values())

    def to_dict(self) -> Any:
        return {"formats": {name: report.to_dict() for name, report in self.formats.items()}}
