"""The job file's JSON Schema, for editors.

Pydantic's own schema describes a job once it is read, and would refuse `ranks: 2` or `every: 10m`. This one
describes it as it is written. Rules between settings are left to the loader.
"""

import inspect
import re
from collections.abc import Iterable, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, ValidationError
from pydantic.fields import FieldInfo

from orchestrator.spec import guard, job, loggers, periodic, scalars, slurm, space
from orchestrator.spec.enums import StepMarkerLocation
from orchestrator.spec.section import Section

Schema = dict[str, Any]

_NULL = {"type": "null"}
_NUMBER = r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def job_schema() -> Schema:
    """Returns the schema in draft 7 of JSON Schema, which editors support best."""
    definitions: dict[str, Schema] = {}
    lengths = [["recipe", "steps"], ["recipe", "epochs"], ["command"]]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "orchestrator job",
        **_mapping(job.Job, definitions),
        "anyOf": [{"required": keys} for keys in lengths],
        "definitions": definitions,
    }


def _any_case(words: Iterable[str]) -> str:
    """Returns a pattern that matches any of `words` in any case, since a schema's patterns have no flags."""
    spelled = (re.sub("[a-z]", lambda char: f"[{char[0]}{char[0].upper()}]", word.lower()) for word in words)
    return f"({'|'.join(re.sub('[-_]', '[-_ ]?', word) for word in spelled)})"


def _text_or(kind: str, pattern: str) -> Schema:
    return {"type": [kind, "string"], "pattern": rf"^\s*({pattern})\s*$"}


def _choice(labels: Sequence[str]) -> Schema:
    """Returns the schema of a choice. An editor offers the enum, and the pattern accepts other spellings."""
    return {"anyOf": [{"enum": list(labels)}, {"type": "string", "pattern": f"^{_any_case(labels)}$"}]}


def _either(*schemas: Schema) -> Schema:
    forms = [form for each in schemas for form in (each["anyOf"] if list(each) == ["anyOf"] else [each])]
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


_TIME = rf"({_NUMBER}\s*{_any_case(scalars.SECONDS_IN)}\s*)+"
_FLAG = _text_or("boolean", _any_case((*scalars.YES, *scalars.NO)))
_TEXT = {"type": ["string", "number"], "minLength": 1}
_TWO_NUMBERS = {"type": "array", "items": _text_or("number", _NUMBER), "minItems": 2, "maxItems": 2}
_MARKERS = list(StepMarkerLocation)

# The schema of what each `read_*` function accepts, whatever type it returns.
_WRITTEN: dict[object, Schema] = {
    scalars.read_text: _TEXT,
    scalars.read_flag: _FLAG,
    scalars.read_whole: _text_or("integer", _NUMBER),
    scalars.read_number: _text_or("number", _NUMBER),
    scalars.read_seconds: _text_or("number", f"{_NUMBER}|{_TIME}") | {"exclusiveMinimum": 0},
    scalars.read_bytes: _text_or("number", rf"{_NUMBER}\s*{_any_case(scalars.BYTES_IN)}"),
    periodic.read_interval: {"minimum": 1}
    | _text_or(
        "integer",
        rf"{_NUMBER}|({_NUMBER} ?)?{_any_case(['steps?', 'epochs?'])}|{_TIME}|{_any_case(['never'])}",
    ),
    space.read_dimension: _either(
        {"type": "array", "minItems": 1},
        {"type": "object", "minProperties": 1, "maxProperties": 1, "additionalProperties": False}
        | {"properties": dict.fromkeys(space.RANGES, _TWO_NUMBERS)},
    ),
    slurm.read_time: {"type": "string", "pattern": rf"^\s*({_TIME}|(\d+-)?\d+:\d\d:\d\d)\s*$"},
    slurm.read_nodes: _text_or("integer", r"\d+(-\d+)?") | {"minimum": 1},
    slurm.read_option: {"type": "string", "pattern": r"^\s*-"},
    slurm.read_shell_lines: {"type": "string"},
    guard.read_spike: _either(_text_or("number", f"{_NUMBER}|{_any_case(scalars.NO)}"), {"const": False}),
    guard.read_share: _either(
        _text_or("number", f"{_NUMBER}|{_any_case(scalars.NO)}") | {"minimum": 0, "maximum": 1},
        {"const": False},
    ),
    guard.read_step_range: _either(
        _text_or("integer", f"{_NUMBER}({guard.RANGE_SIGN}{_NUMBER})?") | {"minimum": 1}, _TWO_NUMBERS
    ),
    scalars.read_param: {},
    job.read_variable: {"type": ["string", "number", "boolean"]},
    job.read_variable_name: _TEXT | {"pattern": r"^[^=\s]+$"},
    job.read_command: {"type": ["string", "array"], "items": {"type": ["string", "number"]}, "minItems": 1},
    job.read_exact: _either(_choice(["auto"]), _FLAG),
    job.read_step_marker: _either(
        _choice([*map(str, _MARKERS), *(marker.as_str_name() for marker in _MARKERS)]),
        {"enum": [number for marker in _MARKERS for number in (marker.value, str(marker.value))]},
    ),
}


def _value(annotation: Any, definitions: dict[str, Schema], marks: Sequence[Any] = ()) -> Schema:
    """Returns the schema of a type. `marks` is the metadata that `Annotated` has added to it so far."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        added = (mark for each in arguments[1:] for mark in getattr(each, "metadata", [each]))
        return _value(arguments[0], definitions, [*added, *marks])
    readers = [mark.func for mark in marks if isinstance(mark, BeforeValidator)]
    if reader := next((reader for reader in readers if reader in _WRITTEN), None):
        return _WRITTEN[reader] | {
            word: getattr(mark, key) for mark in marks for key, word in _BOUNDS.items() if hasattr(mark, key)
        }
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        return _by_kind(members, definitions) if len(members) > 1 else _value(members[0], definitions, marks)
    if origin is dict:
        return {"type": "object", "additionalProperties": _value(arguments[1], definitions)}
    if origin is tuple:
        item = _value(arguments[0], definitions)
        length = {} if arguments[-1] is ... else dict.fromkeys(("minItems", "maxItems"), len(arguments))
        alone = [item] if {scalars.as_list, loggers.one_or_more}.intersection(readers) else []
        return _either({"type": "array", "items": item, **length}, *alone)
    if origin is Literal or issubclass(annotation, Enum):
        return _choice([str(label) for label in arguments or annotation])
    if not issubclass(annotation, Section):
        raise TypeError(f"The schema does not know how a {annotation} is written.")
    short = [_value(form, definitions) for form in annotation.shorthands]
    return _either(_refer(annotation, definitions), *short)


def _by_kind(sections: Sequence[type[Section]], definitions: dict[str, Schema]) -> Schema:
    """Returns the schema of a section with several kinds.

    With `if`, an editor reports errors for the chosen kind only.
    """
    kinds = {str(section.model_fields["kind"].default): section for section in sections}
    has_default = any(section.is_default_kind for section in sections)
    mapping = {
        "type": "object",
        "properties": {"kind": _either(_choice(list(kinds)), *[_NULL] * has_default)},
        "required": [] if has_default else ["kind"],
        "allOf": [
            {"if": _has_kind(kind, section.is_default_kind), "then": _refer(section, definitions)}
            for kind, section in kinds.items()
        ],
    }
    words = [kind for kind, section in kinds.items() if not _required(section)]
    return _either(mapping, _choice(words)) if words else mapping


def _has_kind(kind: str, is_default: bool) -> Schema:
    if is_default:
        return {"properties": {"kind": _either(_choice([kind]), _NULL)}}
    return {"properties": {"kind": _choice([kind])}, "required": ["kind"]}


def _refer(section: type[Section], definitions: dict[str, Schema]) -> Schema:
    if (name := section.__name__) not in definitions:
        # This placeholder ends the recursion, since a composed schedule holds schedules.
        definitions[name] = {}
        definitions[name] = _mapping(section, definitions)
    return {"$ref": f"#/definitions/{name}"}


def _mapping(section: type[Section], definitions: dict[str, Schema]) -> Schema:
    fields, required = section.model_fields, _required(section)
    schema = {
        **({"description": inspect.cleandoc(section.__doc__)} if section.__doc__ else {}),
        "type": "object",
        "properties": {key: _setting(field, key in required, definitions) for key, field in fields.items()},
        "required": required,
        "additionalProperties": False,
    }
    # The optimizer is one model, whose kind decides which of its settings may have a value.
    kinds = get_args(fields["kind"].annotation) if "kind" in fields else ()
    if len(kinds) > 1:
        schema["allOf"] = [
            {
                "if": _has_kind(kind, kind == fields["kind"].default),
                "then": {
                    "properties": {
                        key: _NULL for key in fields if key not in section.settings({"kind": kind})
                    }
                },
            }
            for kind in kinds
        ]
    return schema


def _setting(field: FieldInfo, is_required: bool, definitions: dict[str, Schema]) -> Schema:
    forms = _value(field.annotation, definitions, field.metadata)
    schema = dict(forms if is_required else _either(forms, _NULL))
    if field.description:
        schema["description"] = field.description
    if isinstance(field.default, Enum | periodic.Interval):
        schema["default"] = str(field.default)
    elif isinstance(field.default, str | int | float):
        schema["default"] = field.default
    return schema


def _required(section: type[Section]) -> list[str]:
    """Returns the required keys.

    They are found by validating an empty section, since a model may fill in a setting that has no default.
    """
    try:
        section.model_validate({})
    except ValidationError as error:
        return [str(each["loc"][0]) for each in error.errors() if each["type"] == "missing"]
    return []
