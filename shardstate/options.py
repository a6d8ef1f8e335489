"""Checks of options and settings, so that every call words the same mistake alike."""

from __future__ import annotations

import contextlib
import operator
import os
from typing import Any

from shardstate.errors import InvalidError


def one_of(name: str, value: Any, *allowed: str | None) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        *most, last = map(repr, filter(None, allowed))
        raise InvalidError(f"{name} is {value!r}. Pass {', '.join(most)} or {last}.")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Any kind of int will do, but a bool will not."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise InvalidError(f"{name} is {value!r}. Pass an int from {least} up.")


def setting(name: str, most: int) -> int | None:
    """The number in an environment variable, or None if that is not set."""
    if not (text := os.environ.get(name)):
        return None
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise InvalidError(
            f"{name} is {text!r}. Set it to a whole number from 1 to {most}, or unset it."
        )
    return int(text)
