"""Draws speed-ups as an SVG: a row for each workload, and a panel of bars for each suite."""

import math
import statistics
from collections.abc import Iterator, Mapping

LABEL_WIDTH, PANEL_WIDTH, VALUE_WIDTH = 120, 180, 50
TOP, ROW_HEIGHT, BAR_HEIGHT, BOTTOM = 66, 24, 15, 30
MEAN = "geometric mean"
STYLE = (
    "text { font: 13px sans-serif; fill: #24292f } .bold { font-weight: bold } "
    ".note { fill: #57606a } .end { text-anchor: end } .middle { text-anchor: middle }"
)


def draw(title: str, panels: Mapping[str, Mapping[str, float]]) -> str:
    """All panels have the same workloads, and share one scale."""
    panels = {
        name: {**ratios, MEAN: statistics.geometric_mean(ratios.values())}
        for name, ratios in panels.items()
    }
    labels = list(next(iter(panels.values())))
    longest = max(ratio for ratios in panels.values() for ratio in ratios.values())
    scale = (PANEL_WIDTH - VALUE_WIDTH) / math.ceil(longest)
    width = LABEL_WIDTH + PANEL_WIDTH * len(panels) + 10
    height = TOP + ROW_HEIGHT * len(labels) + BOTTOM
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        _text(12, 24, title, "bold"),
    ]
    for position, label in enumerate(labels):
        style = "end bold" if label == MEAN else "end"
        parts.append(_text(LABEL_WIDTH + 2, TOP + ROW_HEIGHT * position + 12, label, style))
    for position, (name, ratios) in enumerate(panels.items()):
        parts += _panel(LABEL_WIDTH + 10 + PANEL_WIDTH * position, name, ratios, scale)
    return "\n".join([*parts, "</svg>\n"])


def _panel(left: int, name: str, ratios: Mapping[str, float], scale: float) -> Iterator[str]:
    yield _text(left, TOP - 12, name, "note")
    for position, (label, ratio) in enumerate(ratios.items()):
        top = TOP + ROW_HEIGHT * position
        colour, style = ("#1f5fa8", "bold") if label == MEAN else ("#79aee3", "")
        size = f'width="{ratio * scale:.1f}" height="{BAR_HEIGHT}"'
        yield f'<rect x="{left}" y="{top}" {size} fill="{colour}"/>'
        yield _text(left + max(ratio, 1) * scale + 5, top + 12, f"{ratio:.1f}x", style)
    even, bottom = left + scale, TOP + ROW_HEIGHT * len(ratios)
    yield f'<path d="M{even:.1f} {TOP - 4}V{bottom}" stroke="#24292f" stroke-dasharray="3 3"/>'
    yield _text(even, bottom + 15, "peer", "note middle")


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" class="{style}">{text}</text>'
