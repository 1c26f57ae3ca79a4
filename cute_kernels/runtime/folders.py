"""Where the user's files are."""

import os
from pathlib import Path


def named_path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expanduser(value)) if value else None


def _own_folder(variable: str, default: str) -> Path:
    return Path(named_path(variable) or os.path.expanduser(default), "cute_kernels")


def cache_dir() -> Path:
    return named_path("CUTE_KERNELS_CACHE_DIR") or _own_folder("XDG_CACHE_HOME", "~/.cache")


def user_tables_dir() -> Path:
    return named_path("CUTE_KERNELS_TUNING_DIR") or _own_folder("XDG_CONFIG_HOME", "~/.config") / "tuning"
