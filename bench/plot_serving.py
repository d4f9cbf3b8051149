"""Draws latency against throughput from the figures of bench/serving.py. Needs no library.

python bench/plot_serving.py docs/plots/serving.svg "An H200" LABEL=FILE...
"""

import argparse
import json
import math
import re
from pathlib import Path

from plot_peers import WIDTH, svg, text

COLORS = ("#d1410c", "#1f6feb", "#1a7f37", "#8250df")
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 40, 76, 310

Point = tuple[int, float, float]  # sequences, tokens a second, and ms for each token


def read_points(path: Path) -> list[Point]:
    return sorted(
        (int(match[1]), figures["tokens/s"], figures["ms a token"])
        for name, figures in json.loads(path.read_text()).items()
        if figures and (match := re.fullmatch(r"decode (\d+)(, sampled)?", name))
    )


def draw(series: dict[str, list[Point]], device: str) -> str:
    points = [point for line in series.values() for point in line]
    max_speed = 2000 * math.ceil(max(point[1] for point in points) / 2000)
    max_ms = 5 * math.ceil(max(point[2] for point in points) / 5)

    def x(speed: float) -> float:
        return LEFT + (RIGHT - LEFT) * speed / max_speed

    def y(ms: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * ms / max_ms

    body = [text((LEFT + RIGHT) / 2, BOTTOM + 36, "tokens a second, of all streams", "middle")]
    for level in range(0, max_ms + 1, 5):
        body.append(f'<path d="M{LEFT} {y(level):.0f}H{RIGHT}" stroke="#eaeef2"/>')
        body.append(text(LEFT - 8, y(level) + 4, f"{level} ms", "end"))
    body += [text(x(n), BOTTOM + 18, f"{n:,}", "middle") for n in range(0, max_speed + 1, 2000)]
    for place, (label, line) in enumerate(series.items()):
        color = COLORS[place % len(COLORS)]
        path = " ".join(f"{x(speed):.0f},{y(ms):.0f}" for _, speed, ms in line)
        body.append(f'<polyline points="{path}" stroke="{color}" stroke-width="2" fill="none"/>')
        for sequences, speed, ms in line:
            body.append(f'<circle cx="{x(speed):.0f}" cy="{y(ms):.0f}" r="3" fill="{color}"/>')
            body.append(text(x(speed), y(ms) - 8, str(sequences), "middle"))
        body.append(text(LEFT + 160 * place, 64, label, more=f' fill="{color}"'))
    subtitle = f"{device}, through HTTP. Each point has its number of streams"
    return svg("Time between a stream's tokens, against throughput", subtitle, BOTTOM + 48, body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("svg", type=Path)
    parser.add_argument("device")
    parser.add_argument("series", nargs="+", metavar="LABEL=FILE")
    options = parser.parse_args()
    pairs = (each.split("=", 1) for each in options.series)
    lines = {label: read_points(Path(file)) for label, file in pairs}
    options.svg.write_text(draw(lines, options.device))
