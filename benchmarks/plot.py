"""The CPU's ratios at each tool's defaults, as a chart."""

from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure


def plot(groups, path):
    """Each group holds one comparison's cases."""
    figure = Figure((8, 0.42 * len(groups) + 1.2), layout="constrained")
    axes, places = figure.subplots(), range(len(groups))
    for shift, key, label, colour, ink in [
        (-0.2, "ratio", "each at its defaults", "#3b7dd8", "white"),
        (0.2, "same_size", "at the same input size", "#a9c6ee", "black"),
    ]:
        means = [geometric_mean(row[key] or row["ratio"] for row in group) for group in groups]
        axes.barh([n + shift for n in places], means, 0.4, color=colour, label=label)
        for place, mean in enumerate(means):
            axes.text(0.04, place + shift + 0.03, f"{mean:.2f}", va="center", size=8, color=ink)
    targets = [group[0]["target"] or float("nan") for group in groups]
    axes.scatter(targets, places, 500, "#e8833a", "|", label="target", zorder=3)
    axes.axvline(1, color="#888888", linewidth=0.8, zorder=0)
    axes.set_yticks(places, ["{model}, against {peer}".format(**group[0]) for group in groups])
    axes.set_xlabel("Times as fast as the peer, from frame to boxes")
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=3, markerscale=0.5)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
