"""How an op describes its problems, configs and kernels to the runtime."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .compiler import KernelSpec
from .device import Device

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

type Record = DataclassInstance


@dataclass(frozen=True, eq=False)
class KernelFamily[ProblemT: Record, ConfigT: Record]:
    """Problems and configs are frozen dataclasses of int, bool and str fields.

    Both raise ValueError when constructed with values that are illegal on their own. A config with a str
    field lists the strings that it may hold in the class attribute `names`.
    """

    name: str
    problem_type: type[ProblemT]
    config_type: type[ConfigT]
    shipped_tables: Path
    # The problem whose table entry serves this one.
    bucket: Callable[[ProblemT], ProblemT]
    # Raises ValueError for a config that can't run the problem on the device.
    check: Callable[[ConfigT, ProblemT, Device], None]
    heuristic: Callable[[ProblemT, Device], ConfigT]
    candidates: Callable[[ProblemT, Device], Sequence[ConfigT]]
    kernels: Callable[[ProblemT, ConfigT], Sequence[KernelSpec]]


def power_of_two_at_least(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def reciprocal(divisor: int) -> tuple[int, int]:
    """(multiplier, shift) such that `n * multiplier >> shift` is `n // divisor` for every n below 2**31."""
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(1 << shift, divisor), shift


def divisor(count: int) -> int:
    """`count` and its reciprocal in one field of a geometry, for the kernels' `split_index`."""
    return count << 32 | reciprocal(count)[0]


def round_up(count: int, size: int) -> int:
    return size * ceil_div(count, size)


def soft_maximum(*times: float) -> float:
    """For estimates: the time of work that has several limits, which overlap well but not perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)


def check_field_types(record: Record) -> None:
    for name, kind in type(record).__annotations__.items():
        value = getattr(record, name)
        if type(value) is not kind:
            raise ValueError(f"{name} must be of type {kind.__name__}, got {value!r}")


def from_fields[RecordT: Record](record_type: type[RecordT], values: Mapping[str, Any]) -> RecordT:
    """A problem or config from stored values. Fields with a default may be left out."""
    fields = dataclasses.fields(record_type)
    names = [field.name for field in fields]
    if unknown := [name for name in values if name not in names]:
        raise ValueError(f"unknown field {unknown[0]!r}; the fields are {', '.join(names)}")
    if missing := [f.name for f in fields if f.name not in values and f.default is dataclasses.MISSING]:
        raise ValueError(f"field {missing[0]!r} is missing")
    return record_type(**values)


def config_to_ints(config: Any) -> list[int]:
    """The form in which a config crosses a torch.library op."""
    values = [getattr(config, name) for name in config.__dataclass_fields__]
    return [config.names.index(value) if isinstance(value, str) else int(value) for value in values]


def config_from_ints[ConfigT: Record](
    config_type: type[ConfigT], values: Sequence[int] | None
) -> ConfigT | None:
    if values is None:
        return None
    names = getattr(config_type, "names", ())
    readers: dict[object, Callable[[int], object]] = {bool: bool, int: int, str: names.__getitem__}
    fields = dataclasses.fields(config_type)
    return config_type(*(readers[field.type](value) for field, value in zip(fields, values, strict=True)))
