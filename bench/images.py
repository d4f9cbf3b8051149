"""Times the decoding and resizing of a screenshot beside Pillow, by turns and on one core each.

    cmake --build build --target image_bench && python bench/images.py [SCREENSHOT]

The default is a drawing of an editor, 1920 x 1080. Times are CPU time, and Nybble's include the
file's hash.
"""

import argparse
import io
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import PIL
from PIL import Image, ImageDraw, ImageFilter, ImageFont

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build") / "image_bench"
# A name, and Pillow's mode and format.
FORMS = [
    ("PNG", "RGB", "PNG"),
    ("PNG with alpha", "RGBA", "PNG"),
    ("JPEG", "RGB", "JPEG"),
    ("WebP", "RGB", "WEBP"),
]
CAPS = (1 << 24, 1 << 20)  # Qwen's own, and one that shrinks both sides


def editor() -> Image.Image:
    """Three panes of coloured source code, and a picture."""
    screen = Image.new("RGB", (1920, 1080), "#1e1f29")
    draw, font = ImageDraw.Draw(screen), ImageFont.load_default(14)
    lines = (ROOT / "src/frontend/processor.cpp").read_text().splitlines()
    colours = ("#f8f8f2", "#8be9fd", "#ffb86c", "#50fa7b", "#bd93f9")
    for number, line in enumerate(lines[: 3 * 58]):
        pane, row = divmod(number, 58)
        draw.text((640 * pane + 12, 18 * row + 30), line, colours[number % len(colours)], font)
    bands = [Image.effect_noise((600, 400), 90).filter(ImageFilter.GaussianBlur(2)) for _ in "RGB"]
    screen.paste(Image.merge("RGB", bands), (1300, 660))
    return screen


def pillow_seconds(file: bytes, size: tuple[int, int]) -> float:
    start = time.process_time()
    image: Image.Image = Image.open(io.BytesIO(file))
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.resize(size, Image.Resampling.BICUBIC)
    return time.process_time() - start


def compare(path: Path, max_pixels: int, repeats: int) -> str:
    file, ours, theirs = path.read_bytes(), [], []
    command, pipe = [str(PROGRAM), str(path), str(max_pixels)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as bench:
        assert bench.stdin and bench.stdout
        for _ in range(repeats):
            print(file=bench.stdin, flush=True)
            width, height, seconds = bench.stdout.readline().split()
            ours.append(float(seconds))
            theirs.append(pillow_seconds(file, (int(width), int(height))))
    nybble, pillow = 1000 * statistics.median(ours), 1000 * statistics.median(theirs)
    return f"{width} x {height} | {nybble:.1f} | {pillow:.1f} | {pillow / nybble:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("screenshot", nargs="?", type=Path)
    parser.add_argument("--repeats", type=int, default=31)
    arguments = parser.parse_args()
    screen = Image.open(arguments.screenshot) if arguments.screenshot else editor()
    print(f"| File | KiB | View | Nybble, ms | Pillow {PIL.__version__}, ms | Ratio |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "screenshot")
        for name, mode, kind in FORMS:
            screen.convert(mode).save(path, kind, quality=85)
            for cap in CAPS:
                figures = compare(path, cap, arguments.repeats)
                print(f"| {name} | {path.stat().st_size >> 10} | {figures} |")


if __name__ == "__main__":
    main()
