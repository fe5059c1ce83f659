"""How a setting is declared: with its range, and with what a resume may do to it."""

import dataclasses
import enum
from typing import Annotated, Any, TypeVar, get_args

import pydantic
import tyro

T = TypeVar("T")


class OnResume(enum.Enum):
    FIXED = "It decides the result. The run stores it, and refuses another value."
    FREE = "The run stores it, and takes another value."
    PLACED = "The run stores it, takes another value, and chooses again on other devices."
    UNSTORED = "It holds for one launch. No stored run can supply it."


Fixed = Annotated[T, OnResume.FIXED]
Free = Annotated[T, OnResume.FREE]
Placed = Annotated[T, OnResume.PLACED]
Unstored = Annotated[T, OnResume.UNSTORED]

Count = Annotated[int, pydantic.Field(gt=0)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
BelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]

FOLLOWS = tyro.conf.arg(help_behavior_hint="(default: the recipe's)")
"""Marks a default that the preset, the method or the length of the run replaces."""


def on_resume(field: dataclasses.Field[Any]) -> OnResume:
    rules = [mark for mark in get_args(field.type) if isinstance(mark, OnResume)]
    assert rules, f"Declare the setting {field.name} as Fixed, Free, Placed or Unstored."
    return rules[0]


def names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
