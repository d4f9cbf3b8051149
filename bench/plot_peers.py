"""Draws the figures of bench/peers.py as SVG files. Needs no GPU and no library.

python bench/plot_peers.py docs/plots/peers.json
"""

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from peers_cases import READ_LIMIT
from peers_report import Records, Row, rows_of

WIDTH = 720
COLORS = {
    "Nybble": "#d1410c",
    "Humming": "#1f6feb",
    "cuBLAS BF16": "#6e7781",
    "cuBLAS FP8": "#b1b8c0",
    "FLA": "#1a7f37",
    "FlashInfer": "#8250df",
    "cuDNN": "#6e7781",
    "FlashAttention-2": "#bf8700",
    READ_LIMIT: "#24292f",
}


def text(x: float, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def svg(title: str, subtitle: str, height: int, body: list[str]) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="12" fill="#24292f">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(16, 24, title, more=' font-size="15" font-weight="bold"'),
        text(16, 42, subtitle, more=' fill="#57606a"'),
        *body,
        "</svg>\n",
    ]
    return "\n".join(lines)


def curves(rows: list[Row], title: str, device: str) -> str:
    """Speed over cuBLAS BF16, by token count."""
    left, right, top, bottom = 52, WIDTH - 24, 76, 310
    series = {
        label: [(i, s) for i, row in enumerate(rows) if (s := row.speed(name, "cuBLAS BF16"))]
        for label, name in (
            (READ_LIMIT, READ_LIMIT),
            ("cuBLAS FP8", "cuBLAS FP8"),
            ("Humming", "Humming"),
            ("Nybble", rows[0].ours),
        )
    }
    max_speed = math.ceil(max((speed for line in series.values() for _, speed in line), default=1))

    def x(index: int) -> float:
        return left + (right - left) * (index + 0.5) / len(rows)

    def y(speed: float) -> float:
        return bottom - (bottom - top) * speed / max_speed

    body = [text((left + right) / 2, bottom + 36, "tokens", "middle")]
    for level in range(max_speed + 1):
        color = COLORS["cuBLAS BF16"] if level == 1 else "#eaeef2"
        body.append(f'<path d="M{left} {y(level):.0f}H{right}" stroke="{color}"/>')
        body.append(text(left - 8, y(level) + 4, f"{level}x", "end"))
    body += [text(x(i), bottom + 18, str(row.case.tokens), "middle") for i, row in enumerate(rows)]
    for place, (label, line) in enumerate(item for item in series.items() if item[1]):
        style = f'stroke="{COLORS[label]}" stroke-width="2" fill="none"'
        style += ' stroke-dasharray="4 3"' if label == READ_LIMIT else ""
        points = " ".join(f"{x(i):.0f},{y(speed):.1f}" for i, speed in line)
        body.append(f'<polyline points="{points}" {style}/>')
        body.append(f'<path d="M{right - 110 - 120 * place} 60h20" {style}/>')
        body.append(text(right - 84 - 120 * place, 64, label))
    subtitle = f"Speed over cuBLAS on BF16 weights. Geometric mean of five layers, on an {device}"
    return svg(title, subtitle, bottom + 48, body)


def bars(rows: list[Row], title: str, device: str) -> str:
    """Each row's times, on a scale of its own."""
    left, span, y = 300, WIDTH - 300 - 70, 64
    body = []
    for row in rows:
        names = {row.ours: "Nybble"} | {name: name for name in [*row.peers(), READ_LIMIT]}
        times = {label: time for name, label in names.items() if (time := row.mean(name))}
        body.append(text(16, y + 11, row.case.group))
        for label, time in times.items():
            width, color = span * time / max(times.values()), COLORS[label]
            body += [
                text(left - 8, y + 11, label, "end"),
                f'<rect x="{left}" y="{y}" width="{width:.0f}" height="13" fill="{color}"/>',
                text(left + width + 6, y + 11, f"{time:,.{1 if time < 100 else 0}f}"),
            ]
            y += 17
        y += 12
    return svg(title, f"Microseconds on an {device}. Shorter is faster", y + 4, body)


def plots(records: Records) -> Iterator[tuple[str, str]]:
    rows = rows_of(records)
    for name, starts, draw, title in (
        ("nvfp4", "nvfp4 x", curves, "NVFP4 weights, BF16 activations"),
        ("int4", "int4 x", curves, "Int4 weights in groups of 128, BF16 activations"),
        ("fp8", "fp8 x", bars, "FP8 projections"),
        ("delta-rule", ("delta", "solve"), bars, "The gated delta rule, 16 and 48 heads"),
        ("attention", "attention", bars, "Attention, 24 and 4 heads of 256; decode at 32,768"),
    ):
        chosen = [row for row in rows if row.case.group.startswith(starts)]
        if whole := [row for row in chosen if len(row.cases) == row.wanted]:
            devices = {records[case.name]["run"]["device"] for row in whole for case in row.cases}
            yield name, draw(whole, title, " and ".join(sorted(devices)))


def draw_beside(path: Path) -> None:
    for name, picture in plots(json.loads(path.read_text())):
        path.with_name(f"{name}.svg").write_text(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the plots go beside it")
    draw_beside(parser.parse_args().json)
