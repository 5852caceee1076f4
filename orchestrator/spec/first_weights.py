"""The `init_from` section."""

import os
from collections import Counter
from typing import Any, Self

from pydantic import ValidationInfo, field_validator, model_validator

from orchestrator.spec.scalars import Flag, Index, Text, Whole
from orchestrator.spec.section import Section


class Rule(Section):
    """What to do with the tensors whose names match a glob."""

    match: Text
    omit: Flag = False
    axis: Whole | None = None
    range: tuple[Index, Index] | None = None
    indices: tuple[Index, ...] | None = None
    rename: Text | None = None

    @field_validator("range")
    @classmethod
    def _not_empty(cls, value: tuple[int, int] | None) -> tuple[int, int] | None:
        if value is not None and value[0] >= value[1]:
            raise ValueError("must be [start, stop] with start below stop.")
        return value

    @field_validator("indices")
    @classmethod
    def _distinct(cls, value: tuple[int, ...] | None, info: ValidationInfo) -> tuple[int, ...] | None:
        if value is None:
            return None
        if info.data.get("range"):
            raise ValueError("the rule also has a range. Keep one of them.")
        if not value:
            raise ValueError("must list at least one index.")
        index, times = Counter(value).most_common(1)[0]
        if times > 1:
            raise ValueError(f"must be distinct, and {index} is there {times} times.")
        return value

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        selects = self.range is not None or self.indices is not None
        if selects != (self.axis is not None):
            raise ValueError("a selection needs both an axis and a range or indices.")
        if self.omit and (selects or self.rename is not None):
            raise ValueError("an omitted tensor cannot also be selected or renamed. Keep one action.")
        if not (self.omit or selects or self.rename is not None):
            raise ValueError("does nothing. Add omit: true, rename, or an axis with a range or indices.")
        return self


class InitFrom(Section):
    """Where the first weights come from."""

    shorthands = (Text,)

    source: Text
    rules: tuple[Rule, ...] = ()

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str | os.PathLike) else value
