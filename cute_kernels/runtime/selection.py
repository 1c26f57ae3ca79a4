"""Chooses a call's config: the caller's, else a tuning table's, else the heuristic's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from . import runner, tables
from .device import Device
from .family import KernelFamily, Record
from .folders import user_tables_dir


@dataclass(frozen=True)
class Selection[ConfigT]:
    config: ConfigT
    source: Literal["override", "table", "heuristic"]
    # The file that the config came from, if `source` is "table".
    table: Path | None = None


_Table = tuple[Path, dict[Any, Any]]
_read: dict[tuple[KernelFamily[Any, Any], Device], tuple[object, list[_Table]]] = {}


def check_config_type(family: KernelFamily[Any, Any], config: object) -> None:
    if config is not None and not isinstance(config, family.config_type):
        kind = family.config_type
        raise ValueError(f"config must be a {kind.__module__}.{kind.__name__}, got {config!r}")


def select[ProblemT: Record, ConfigT: Record](
    family: KernelFamily[ProblemT, ConfigT],
    problem: ProblemT,
    device: Device,
    override: ConfigT | None = None,
) -> Selection[ConfigT]:
    if override is not None:
        check_config_type(family, override)
        family.check(override, problem, device)
        return Selection(override, "override")
    bucket = family.bucket(problem)
    for path, table in _current_tables(family, device):
        if (config := table.get(bucket)) is not None:
            try:
                family.check(config, problem, device)
            except ValueError as error:
                raise tables.TuningTableError(path, error, tables.key_of(bucket)) from None
            return Selection(config, "table", path)
    return Selection(family.heuristic(problem, device), "heuristic")


def table_paths(family: KernelFamily[Any, Any], device: Device) -> list[Path]:
    """The user's table, then the shipped one."""
    folders = (user_tables_dir(), family.shipped_tables)
    return [tables.table_path(folder, family, device) for folder in folders]


def _current_tables(family: KernelFamily[Any, Any], device: Device) -> list[_Table]:
    paths = table_paths(family, device)
    version = [(path, _file_version(path)) for path in paths]
    known = _read.get((family, device))
    if known is None or known[0] != version:
        found = [(path, tables.read_table(path, family, device)) for path, stamp in version if stamp]
        if known is not None:
            runner.forget_plans()  # Or `explain` would name a config that warm calls don't use.
        known = _read[family, device] = (version, found)
    return known[1]


def _file_version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None  # Also when the home folder is closed to this user.
    return status.st_ino, status.st_size, status.st_mtime_ns
