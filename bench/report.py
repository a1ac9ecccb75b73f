"""The results, as a Markdown table."""

from statistics import geometric_mean, median, quantiles

_COLUMNS = (
    "Workload",
    "corral",
    "llama-server",
    "Ratio (range)",
    "First token or reply, median ms",
    "Between tokens, median ms",
    "Between tokens, p99 ms",
)


def table(results, flags):
    """`results` maps each workload to its rounds, each a pair: corral's and the peer's."""
    rows, medians = [_COLUMNS, ["---"] * len(_COLUMNS)], ratios(results)
    for workload, rounds in results.items():
        sides = list(zip(*rounds, strict=True))
        by_round = _by_round(rounds)
        waits = [[wait for each in side for wait in each.waits] for side in sides]
        gaps = [[gap for each in side for gap in each.gaps] for side in sides]
        rows.append(
            [
                workload.title
                + (f" (`{' '.join(found)}`)" if (found := flags.get(workload)) else ""),
                *(f"{median(m.rate for m in side):.1f} {workload.unit}/s" for side in sides),
                f"**{median(by_round):.2f}x** ({min(by_round):.2f} to {max(by_round):.2f})",
                _both(median, waits),
                _both(median, gaps),
                _both(lambda values: quantiles(values, n=100)[-1], gaps),
            ]
        )
    lines = [f"| {' | '.join(row)} |" for row in rows]
    mean, lowest = geometric_mean(medians.values()), min(medians.values())
    summary = f"Geometric mean {mean:.2f}x, lowest {lowest:.2f}x."
    if generating := [medians[each.title] for each in results if each.model == "chat"]:
        summary += f" Over those that generate, {geometric_mean(generating):.2f}x."
    return "\n".join([*lines, "", f"{summary} Times are corral / llama-server."])


def ratios(results):
    return {workload.title: median(_by_round(rounds)) for workload, rounds in results.items()}


def _by_round(rounds):
    return [ours.rate / theirs.rate for ours, theirs in rounds]


def _both(statistic, sides):
    return " / ".join(f"{1e3 * statistic(side):.0f}" for side in sides) if all(sides) else ""
