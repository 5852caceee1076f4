"""The `loggers` section: the trackers that get a run's metrics."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, field_validator

from orchestrator.spec.scalars import Text, as_list, one_of
from orchestrator.spec.section import Section, by_kind


class TensorBoardLogger(Section):
    kind: Literal["tensorboard"] = "tensorboard"
    directory: Text | None = None

    @field_validator("directory")
    @classmethod
    def _can_be_written(cls, value: str | None) -> str | None:
        if value and "://" in value and not value.startswith("s3://"):
            raise ValueError("must be a folder or s3://bucket/prefix.")
        return value


class MlflowLogger(Section):
    kind: Literal["mlflow"] = "mlflow"
    uri: Text | None = None
    experiment: Text | None = None


class WandbLogger(Section):
    kind: Literal["wandb"] = "wandb"
    project: Text | None = None
    entity: Text | None = None
    mode: Annotated[Literal["online", "offline"], one_of("online", "offline")] | None = None

    @field_validator("project")
    @classmethod
    def _suits_wandb(cls, value: str | None) -> str | None:
        if value and (len(value) > 128 or set(value) & set("/\\#?%:")):
            raise ValueError("W&B takes at most 128 characters, and none of /\\#?%:")
        return value


Logger = TensorBoardLogger | MlflowLogger | WandbLogger


def one_or_more(value: object) -> object:
    return [value] if isinstance(value, Mapping | Section) else as_list(value)


def _each_kind_once(loggers: tuple[Logger, ...]) -> tuple[Logger, ...]:
    kinds = [logger.kind for logger in loggers]
    if twice := next((kind for kind in kinds if kinds.count(kind) > 1), None):
        raise ValueError(f"it names {twice} twice. Remove one.")
    return loggers


Loggers = Annotated[
    tuple[Annotated[Logger, by_kind(Logger)], ...],
    BeforeValidator(one_or_more),
    AfterValidator(_each_kind_once),
]
