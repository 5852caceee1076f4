"""A schedule's saved position."""

from typing import ClassVar, Literal

from pydantic import Field

from orchestrator.value import Value

RecordKind = Literal["Linear", "Cosine", "Exponential", "Noam"]


class LrSchedulerRecordItem(Value):
    """The kind of a schedule and the number of updates that it has made.

    Everything else about the schedule is in the job. Build one as
    `LrSchedulerRecordItem.Cosine(position=20)`.
    """

    kind: RecordKind
    position: int = Field(ge=0, strict=True)

    Linear: ClassVar[type["Linear"]]
    Cosine: ClassVar[type["Cosine"]]
    Exponential: ClassVar[type["Exponential"]]
    Noam: ClassVar[type["Noam"]]

    def to_json(self) -> str:
        return self.model_dump_json()

    @classmethod
    def from_json(cls, text: str | bytes) -> "LrSchedulerRecordItem":
        record = cls.model_validate_json(text)
        variant: type[LrSchedulerRecordItem] = getattr(cls, record.kind)
        return variant(kind=record.kind, position=record.position)

    # A record inside a manifest is read back as this class, and must equal the variant that was saved.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LrSchedulerRecordItem):
            return NotImplemented
        return (self.kind, self.position) == (other.kind, other.position)

    def __hash__(self) -> int:
        return hash((self.kind, self.position))


class Linear(LrSchedulerRecordItem):
    kind: Literal["Linear"] = "Linear"


class Cosine(LrSchedulerRecordItem):
    kind: Literal["Cosine"] = "Cosine"


class Exponential(LrSchedulerRecordItem):
    kind: Literal["Exponential"] = "Exponential"


class Noam(LrSchedulerRecordItem):
    kind: Literal["Noam"] = "Noam"


LrSchedulerRecordItem.Linear = Linear
LrSchedulerRecordItem.Cosine = Cosine
LrSchedulerRecordItem.Exponential = Exponential
LrSchedulerRecordItem.Noam = Noam
