"""The results as CSV files and as a Markdown table."""

import csv
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median

from console.markdown_table import markdown_table

from .comparison import Comparison
from .contenders import BASELINE, RULES
from .run import Result, Run

Row = dict[str, object]


def _write_csv(path: Path, rows: list[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _curve(run: Run, result: Result) -> list[Row]:
    which = asdict(run.case) | {"optimizer": run.contender, "seed": run.seed}
    points = zip(result.steps, [None, *result.train_loss], result.held_out_loss, strict=True)
    return [which | {"step": s, "train_loss": t, "held_out_loss": h} for s, t, h in points]


def _summary(comparison: Comparison) -> Row:
    results = comparison.results
    return asdict(comparison.case) | {
        "optimizer": comparison.contender,
        "seeds": len(results),
        "initial_loss": fmean(result.held_out_loss[0] for result in results),
        "loss": fmean(comparison.losses),
        "lowest_32bit_loss": comparison.spread[0],
        "highest_32bit_loss": comparison.spread[1],
        "gap": fmean(comparison.gaps),
        "gap_standard_error": comparison.gap_error,
        "verdict": comparison.verdict,
        "parameters": results[0].parameters,
        "state_bytes": results[0].state_bytes,
        "peak_process_bytes": round(median(result.peak_process_bytes for result in results)),
        "peak_device_bytes": round(median(result.peak_device_bytes for result in results)),
    }


def write_csv_files(results: dict[Run, Result], compared: list[Comparison], folder: Path) -> None:
    _write_csv(folder / "curves.csv", [row for item in results.items() for row in _curve(*item)])
    _write_csv(folder / "summary.csv", [_summary(comparison) for comparison in compared])


def _cells(comparison: Comparison) -> dict[str, str]:
    case, row, first = comparison.case, _summary(comparison), comparison.results[0]
    is_baseline = comparison.contender == BASELINE
    setting = f"{case.workload}, {RULES[case.rule].name}, {case.weights}"
    cells = {
        "Case": setting if is_baseline else "",
        "Optimizer": comparison.contender,
        "Loss": f"{row['loss']:.4f}",
        "Seed spread": "{:.4f} to {:.4f}".format(*comparison.spread) if is_baseline else "",
        "Paired gap": "" if is_baseline else f"{row['gap']:+.4f} ± {comparison.gap_error:.4f}",
        "Verdict": comparison.verdict,
        "State, B/param": f"{first.state_bytes / first.parameters:.2f}",
    }
    for place in ("process", "device") if case.device == "cuda" else ("process",):
        cells[f"Peak {place} MB"] = f"{int(str(row[f'peak_{place}_bytes'])) / 1e6:.0f}"
    return cells


def table(compared: list[Comparison]) -> str:
    rows = [_cells(comparison) for comparison in compared]
    return markdown_table(list(rows[0]), [list(row.values()) for row in rows])
