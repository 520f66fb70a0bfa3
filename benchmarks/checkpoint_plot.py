"""Draw step peak against step time, for plans and their peers."""

from matplotlib import pyplot

OURS, PEERS, PLAIN = "#0b62a4", "#c2570c", "#444444"
MARKERS = {
    "every block": "s",
    "first half of the blocks": "D",
    "selective": "^",
    "9 segments": "v",
}


def draw(points, file):
    """`points` has, by model and contender, the peak in bytes and the time against plain."""
    figure, panels = pyplot.subplots(1, len(points), figsize=(10.5, 3.7), layout="constrained")
    legend = {}
    for panel, (name, contenders) in zip(panels, points.items(), strict=True):
        at = {title: (peak / 1e6, ratio) for title, (peak, ratio) in contenders.items()}
        budgets = [at[t] for t in at if t == "plain" or "gradcost" in t]
        (legend["gradcost, by budget"],) = panel.plot(
            *zip(*sorted(budgets), strict=True), "o-", color=OURS, markersize=5
        )
        (legend["plain"],) = panel.plot(*at["plain"], "o", color=PLAIN, markersize=8)
        for title in filter(at.__contains__, MARKERS):
            (legend[f"torch: {title}"],) = panel.plot(*at[title], MARKERS[title], color=PEERS)
        panel.set(title=name, xlabel="step peak, MB", xlim=(0, None))
        panel.yaxis.set_major_formatter("{x:.1f}×")
        panel.yaxis.get_major_locator().set_params(steps=[1, 2, 10], nbins=8)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#e6e6e6")
    panels[0].set_ylabel("step time against plain")
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    figure.savefig(file, dpi=130, facecolor="white", metadata={"Software": None})
