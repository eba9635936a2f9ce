"""Converts between text and amounts, which are numbers, sizes or cores."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions.facts import Column, Texts
from serviced_sched.model.units import MILLICORES, format_size, parse_cpu, parse_size

_PLAIN = re.compile(r"[+-]?([0-9]++\.?+[0-9]*+|\.[0-9]+)([eE][+-]?[0-9]+)?")
_CPU_NAME = re.compile(r"(.*[_.])?(cpu|cores)", re.IGNORECASE)
_SIZE_NAME = re.compile(r"(.*_)?memory|size|free", re.IGNORECASE)


def parse_amount(text: str | None, name: str = "") -> float:
    """Returns the amount, or NaN. The fact's name decides whether 500m is half a core or a size."""
    text = (text or "").strip()
    if _PLAIN.fullmatch(text):
        return float(text) if math.isfinite(float(text)) else math.nan
    sign, text = (-1.0, text[1:]) if text.startswith("-") else (1.0, text)
    try:
        if text.endswith("m") and _CPU_NAME.fullmatch(name):
            return sign * parse_cpu(text) / MILLICORES
        return sign * parse_size(text)
    except ValueError:
        return math.nan


def column_amounts(column: Column, name: str) -> NDArray[np.float64]:
    if isinstance(column, Texts):
        return np.array([parse_amount(text, name) for text in column.values])[column.codes]
    return column


def format_amount(value: float, name: str) -> str:
    if _SIZE_NAME.fullmatch(name):
        return format_size(int(value))
    return f"{round(value, 3):.12g}"
