"""The table and the chart of a run of gpu.py.

python benchmarks/chart.py RESULTS.json CHART.svg
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def main(results, chart):
    times = {}
    for row in json.loads(Path(results).read_text()):
        times.setdefault(row["workload"], {})[row["compiler"]] = row["warm_s"] * 1e6
    ratios = {}
    for name, row in times.items():
        ratios[name] = min(row[key] for key in ("jax", "torch") if key in row) / row["rlx"]
        cells = " | ".join(f"{row[x]:,.0f}" if x in row else "" for x in ("jax", "torch", "rlx"))
        print(f"| {name} | {cells} | {ratios[name]:.2f} |")
    print(f"Geometric mean: {statistics.geometric_mean(ratios.values()):.2f}")

    figure = Figure(figsize=(7, 1 + len(ratios) / 4), layout="constrained")
    axes, names = figure.subplots(), sorted(ratios, key=ratios.get)
    colours = ["tab:blue" if ratios[name] >= 1 else "tab:gray" for name in names]
    axes.bar_label(axes.barh(names, [ratios[name] for name in names], color=colours), fmt=" %.2f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The faster peer's time over rlx's")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
