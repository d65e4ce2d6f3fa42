"""Turns the kernel benchmark's measurements into a table, its geometric means and a chart."""

from itertools import groupby
from operator import itemgetter
from statistics import geometric_mean

_COMPILERS = ("nvfuser", "inductor", "tuned")


def _best_peer(row):
    return min(
        (row["peers"][peer]["device"] for peer in _COMPILERS if "device" in row["peers"].get(peer, ())), default=0
    )


def _cell(found, key, digits):
    if key not in found:
        return "fails" if "error" in found else ""
    return f"{found[key]:.{digits}f}{'*' if key == 'device' and not found['agrees'] else ''}"


def table(rows, peers):
    detailed = [peer for peer in peers if any("host" in row["peers"][peer] for row in rows)]
    head = ["fusion", "launches", "copy", *peers]
    head += [f"{peer}, {what}" for what in ("host", "first call (s)") for peer in detailed]
    lines = [head, ["---"] * len(head)]
    for row in rows:
        cells = [_cell(row["peers"][peer], "device", 1) for peer in peers]
        cells += [_cell(row["peers"][peer], *kind) for kind in (("host", 0), ("first", 2)) for peer in detailed]
        lines.append([row["name"], str(row["launches"]), f"{row['copy']:.1f}", *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def summary(rows):
    """Each ratio is the fuser's time over another's."""
    rows = [row for row in rows if "device" in row["peers"].get("fuser", ())]
    measures = {
        "device time over the best peer's": ("device", _best_peer),
        "device time over the copy's, leaving out the reports": (
            "device",
            lambda row: row["copy"] * (not row["report"]),
        ),
        "host time over nvFuser's": ("host", lambda row: row["peers"].get("nvfuser", {}).get("host")),
        "first call over nvFuser's": ("first", lambda row: row["peers"].get("nvfuser", {}).get("first")),
    }
    lines = []
    for title, (key, other) in measures.items():
        if ratios := {row["name"]: row["peers"]["fuser"][key] / other(row) for row in rows if other(row)}:
            worst = max(ratios, key=ratios.get)
            mean = geometric_mean(ratios.values())
            lines.append(f"- {title}: {mean:.2f} in {len(ratios)} rows; at worst {ratios[worst]:.2f}, on {worst}\n")
    return "".join(lines)


def by_family(rows):
    """The sweep, in a line for each fusion."""
    lines = ["| Fusion | Over the better peer | At worst | Over the copy | At worst |", "|---" * 5 + "|"]
    for family, members in groupby(rows, lambda row: row["name"].split()[0]):
        timed = [row for row in members if "device" in row["peers"].get("fuser", ()) and _best_peer(row)]
        cells = [family]
        for other in (_best_peer, itemgetter("copy")) if timed else ():
            ratios = [row["peers"]["fuser"]["device"] / other(row) for row in timed]
            cells += [f"{geometric_mean(ratios):.2f}", f"{max(ratios):.2f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "".join(f"{line}\n" for line in lines)


def chart(rows, peers, title, path):
    """Each compiler's time as a multiple of the copy's. Needs matplotlib."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, marker in zip(("fuser", *_COMPILERS), "osv^", strict=True):
        timed = [(at, row) for at, row in enumerate(rows) if peer in peers and "device" in row["peers"][peer]]
        if timed:
            ratios = [row["peers"][peer]["device"] / row["copy"] for _, row in timed]
            axes.scatter(ratios, [at for at, _ in timed], marker=marker, label=peer, zorder=3 + (peer == "fuser"))
    axes.axvline(1, color="gray")
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlabel="device time over a plain copy's (less is better)", title=title, ylim=(len(rows), -1))
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
