"""Rows as Markdown tables and as a chart."""

import matplotlib.figure

HEADER = ["Operation", "Workload", "tfreplay", "Peer", "Its time", "Ratio", "Target", "Floor"]


def cells(row):
    target = "" if row.target is None else f"{row.target:g}"
    return [
        row.operation,
        row.workload,
        _time(row.ours),
        row.peer,
        _time(row.theirs),
        _ratio(row),
        target,
        f"{row.floor_ratio:.2f}: {row.floor}" if row.floor else "",
    ]


def table(rows):
    return _markdown(HEADER, map(cells, rows))


def matrix(rows):
    """One line for each workload, with a ratio under each operation. A miss has its floor."""
    operations = list(dict.fromkeys(row.operation for row in rows))
    ratios = {(row.workload, row.operation): _ratio_and_floor(row) for row in rows}
    workloads = dict.fromkeys(row.workload for row in rows)
    lines = [[name, *(ratios.get((name, op), "") for op in operations)] for name in workloads]
    return _markdown(["Workload", *operations], lines)


def chart(rows, path):
    """Every ratio against another library, grouped by operation and peer."""
    groups = {}
    for row in rows:
        if row.target or row.peer.startswith(("TF-Agents", "Reverb")):
            groups.setdefault(f"{row.operation} / {row.peer.split(',')[0]}", []).append(row.ratio)
    figure = matplotlib.figure.Figure((8.5, 1 + 0.24 * len(groups)), layout="constrained")
    axis = figure.subplots()
    for place, ratios in enumerate(groups.values()):
        colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axis.scatter(ratios, [place] * len(ratios), 22, colors, alpha=0.7, zorder=2)
    axis.set(xscale="log", xlabel="the peer's time over tfreplay's, one dot per workload")
    axis.set_yticks(range(len(groups)), groups, fontsize=8)
    axis.set_ylim(len(groups), -1)
    ticks = [0.25, 0.5, 1, 2, 5, 10, 30, 100]
    axis.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axis.axvline(1, color="black", linewidth=1)
    axis.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def _ratio(row):
    text = f"{row.ratio:.{2 if row.ratio < 10 else 0}f}"
    return f"**{text}**" if row.target and row.ratio < row.target else text


def _ratio_and_floor(row):
    return _ratio(row) + (f" ({row.floor_ratio:.2f})" if row.ratio < row.target else "")


def _time(seconds):
    if seconds >= 0.01:
        return f"{seconds * 1e3:,.0f} ms"
    return f"{seconds * 1e6:,.{1 if seconds < 2e-5 else 0}f} µs"


def _markdown(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])
