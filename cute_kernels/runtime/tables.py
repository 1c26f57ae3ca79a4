"""Tuning tables: one JSON file per op and GPU model. docs/tuning.md describes the format."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from .device import Device
from .family import KernelFamily, Record, from_fields

FORMAT_VERSION = 1


class TuningTableError(ValueError):
    """A table can't be used. The message names the file and, if one entry is at fault, its key."""

    def __init__(self, path: Path, reason: object, key: str | None = None) -> None:
        super().__init__(path, str(reason), key)

    def __str__(self) -> str:
        path, reason, key = self.args
        return f"tuning table {path}{'' if key is None else f', entry {key!r}'}: {reason}"


def table_path(folder: Path, family: KernelFamily[Any, Any], device: Device) -> Path:
    return folder / f"{family.name}.{re.sub(r'[^a-z0-9]+', '-', device.model.lower()).strip('-')}.json"


def key_of(problem: Any) -> str:
    """For example "m=7168,k=2048,batch=4,swizzled=false"."""
    values = dataclasses.asdict(problem)
    return ",".join(f"{name}={v if isinstance(v, str) else json.dumps(v)}" for name, v in values.items())


def read_table[ProblemT: Record, ConfigT: Record](
    path: Path, family: KernelFamily[ProblemT, ConfigT], device: Device | None
) -> dict[ProblemT, ConfigT]:
    """Every entry, checked for the device if there is one. A file that doesn't exist is an empty table."""
    table: dict[ProblemT, ConfigT] = {}
    for key, entry in _read_document(path, family, device)["entries"].items():
        try:
            problem = _parse_key(key, family)
            if problem in table:
                raise ValueError("another entry has the same problem")
            if not isinstance(entry, dict) or not isinstance(entry.get("config"), dict):
                raise ValueError(f'expected an object with a "config" object, got {json.dumps(entry)}')
            table[problem] = from_fields(family.config_type, entry["config"])
            if device is not None:
                family.check(table[problem], problem, device)
        except ValueError as error:
            raise TuningTableError(path, error, key) from None
    return table


def write_entry[ProblemT: Record, ConfigT: Record](
    path: Path,
    family: KernelFamily[ProblemT, ConfigT],
    device: Device,
    problem: ProblemT,
    config: ConfigT,
    microseconds: float,
) -> None:
    """Adds or replaces one entry and keeps the rest, also while other processes write theirs."""
    from filelock import FileLock

    family.check(config, problem, device)
    problem = family.bucket(problem)
    path = path.resolve()  # A table that is a symlink stays one.
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        read_table(path, family, device)
        document = _read_document(path, family, device)
        entries = {k: v for k, v in document["entries"].items() if _parse_key(k, family) != problem}
        entries[key_of(problem)] = {"config": dataclasses.asdict(config), "us": round(microseconds, 2)}
        partial = path.with_suffix(".part")
        with partial.open("w", encoding="utf-8") as file:
            file.write(json.dumps({**document, "entries": entries}, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _read_document(path: Path, family: KernelFamily[Any, Any], device: Device | None) -> dict[str, Any]:
    header = {"format": FORMAT_VERSION, "op": family.name, **({"gpu": device.model} if device else {})}
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except FileNotFoundError:
        return {**header, "entries": {}}
    except OSError as error:
        raise TuningTableError(path, error.strerror) from None
    except ValueError as error:
        raise TuningTableError(path, f"not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise TuningTableError(path, f"expected a JSON object, got a {type(document).__name__}")
    for name, expected in header.items():
        if (found := document.get(name)) != expected:
            raise TuningTableError(path, f'"{name}" must be {json.dumps(expected)}, got {json.dumps(found)}')
    if not isinstance(document.get("entries"), dict):
        raise TuningTableError(path, '"entries" must be an object')
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name!r} appears twice")
        values[name] = value
    return values


def _parse_key[ProblemT: Record](key: str, family: KernelFamily[ProblemT, Any]) -> ProblemT:
    pairs: list[tuple[str, Any]] = []
    for part in key.split(","):
        name, _, text = (piece.strip() for piece in part.partition("="))
        pairs.append(
            (name, int(text) if text.isdecimal() else {"true": True, "false": False}.get(text, text))
        )
    problem = from_fields(family.problem_type, _without_repeats(pairs))
    if (bucket := family.bucket(problem)) != problem:
        raise ValueError(f"no call would use it, since this problem is looked up as {key_of(bucket)!r}")
    return problem
