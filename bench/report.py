"""Turns the JSON of `pytest bench/ --benchmark-json FILE` into the docs' tables and plots."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

Row = dict[str, Any]


def _grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _columns(row: Row) -> Row:
    columns = {"case": row["case"], "time": row["us"], "floor": row["floor_us"]}
    columns["time / floor"] = row["us"] / row["floor_us"]
    if row.get("bar_us"):
        columns["target"] = f"{row['bar_us']:.2f} {'met' if row['us'] <= row['bar_us'] else 'MISSED'}"
    if "spaced_us" in row:
        columns |= {"spaced": row["spaced_us"], **row.get("peers_us", {})}
    if "algorithm" in row:
        columns["algorithm"] = row["algorithm"]
    if "source" in row:
        columns["config from"] = row["source"]
    return columns


def tables(rows: Sequence[Row], style: str) -> dict[str, str]:
    return {
        group: tabulate([_columns(row) for row in members], "keys", style, floatfmt=".2f")
        for group, members in _grouped(rows, "group").items()
    }


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    series: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        ours = "cute_kernels" + ", handed to cuDNN" * (row.get("algorithm") == "cudnn")
        series.setdefault(ours, []).append((row["floor_us"], row["us"]))
        for peer, time in row.get("peers_us", {}).items():
            series.setdefault(peer, []).append((row["floor_us"], time))
    for (name, points), marker in zip(series.items(), "os^vDP", strict=False):
        axes.scatter([f for f, _ in points], [t / f for f, t in points], 18, marker=marker, label=name)
    axes.axhline(1, color="gray", linewidth=1, label="floor")
    axes.set(xscale="log", yscale="log", xlabel="floor (us)", ylabel="time / floor", title=title)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend()
    figure.savefig(path, dpi=100)


def write_pages(rows: Sequence[Row], folder: Path) -> None:
    """One page and one plot per op. A group is named "<op>: <topic>"."""
    folder.mkdir(parents=True, exist_ok=True)
    for op, members in _grouped(
        [{**row, "op": row["group"].partition(":")[0]} for row in rows], "op"
    ).items():
        gpu = members[0]["gpu"]
        plot([row for row in members if "spaced_us" in row], f"{op} on {gpu}", folder / f"{op}.png")
        sections = [
            f"# {op}: measured times",
            f"Microseconds on {gpu} with torch {members[0]['torch']}. Written by `bench/report.py`; "
            "[Benchmarks](../benchmarks.md) gives the method and explains the columns.",
            f"![Time over floor for each case]({op}.png)",
        ]
        for group, table in tables(members, "github").items():
            sections += [f"## {group.partition(': ')[2].capitalize()}", table]
        (folder / f"{op}.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--dir", type=Path, default=Path(__file__).parents[1] / "docs" / "results")
    arguments = parser.parse_args(argv)
    try:
        rows = [entry["extra_info"] for entry in json.loads(arguments.json.read_bytes())["benchmarks"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.json} holds no results of `pytest bench/ --benchmark-json`: {error!r}")
    write_pages([row for row in rows if "floor_us" in row], arguments.dir)


if __name__ == "__main__":
    main()
