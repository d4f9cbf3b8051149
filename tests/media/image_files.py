"""Small image files of every kind, and the C++ decoders behind the program in driver/."""

import base64
import io
import json
import os
import random
import struct
import subprocess
import zlib
from pathlib import Path

from PIL import ExifTags, Image, ImageFilter, ImageOps

ROOT = Path(__file__).resolve().parents[2]
DRIVER = ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build") / "media_driver"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Adam7's passes: the first column and row, and the steps to the next.
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
ADAM7 += [(0, 1, 1, 2)]


class Refusal(Exception):
    pass


def run_driver(file: bytes, settings: dict | None = None) -> tuple[dict, bytes]:
    arguments = [json.dumps(settings)] if settings else []
    done = subprocess.run([DRIVER, *arguments], input=file, capture_output=True, timeout=60)
    if done.returncode == 1:
        raise Refusal(done.stderr.decode())
    assert done.returncode == 0, done.stderr
    head, _, pixels = done.stdout.partition(b"\n")
    return json.loads(head), pixels


def picture(width: int = 45, height: int = 31, mode: str = "RGB", seed: int = 0) -> Image.Image:
    noise = random.Random(seed).randbytes(4 * width * height)
    image = Image.frombytes("RGBA", (width, height), noise).filter(ImageFilter.SMOOTH)
    return image if mode == "RGBA" else image.convert("RGB").convert(mode)


def saved(image: Image.Image, kind: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def turned(orientation: int, byte_order: str = ">") -> bytes:
    exif = Image.Exif()
    exif.endian = byte_order
    exif[ExifTags.Base.Make] = "A camera"
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def as_pillow_shows(file: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # which convert() would clip
        image = Image.frombytes("L", image.size, image.tobytes("raw", "I;16B")[::2])
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image.convert("RGBA"), mask=image.convert("RGBA"))
    return shown


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_around(width: int, height: int, depth: int, colour: int, adam7: bool, rows: bytes) -> bytes:
    head = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, adam7)
    body = chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows))
    return PNG_SIGNATURE + body + chunk(b"IEND", b"")


def noise_png(depth: int, colour: int, adam7: bool) -> bytes:
    """Pillow writes neither 16-bit colour nor interlacing."""
    width, height, noise = 21, 13, random.Random(1)
    pixel_bytes = {0: 1, 2: 3, 4: 2, 6: 4}[colour] * depth // 8
    rows = b"".join(
        b"\0" + noise.randbytes(len(range(left, width, across)) * pixel_bytes)
        for left, top, across, down in (ADAM7 if adam7 else [(0, 0, 1, 1)])
        for _ in range(top, height, down)
    )
    return png_around(width, height, depth, colour, adam7, rows)


def varieties() -> dict[str, bytes]:
    rgb, rgba = picture(), picture(mode="RGBA")
    frames = {"save_all": True, "append_images": [picture(seed=1)]}
    files = {f"png {mode}": saved(picture(mode=mode)) for mode in ("1", "L", "P", "RGB", "RGBA")}
    files |= {
        "png LA": saved(rgba.convert("LA")),
        "png palette of 4": saved(rgb.quantize(4), bits=2),
        "png palette with alpha": saved(rgba.quantize(50)),
        "png colour key": saved(rgb, transparency=rgb.getpixel((3, 3))),
        "png grey key": saved(rgb.convert("L"), transparency=128),
        "png animated": saved(rgb, **frames),
        "png turned": saved(rgb, exif=turned(6)),
        "png without its end": saved(rgb)[:-12],
        "jpeg": saved(rgb, "JPEG"),
        "jpeg 4:4:4": saved(rgb, "JPEG", subsampling=0, quality=95),
        "jpeg in RGB": saved(rgb, "JPEG", keep_rgb=True),
        "jpeg progressive": saved(rgb, "JPEG", progressive=True),
        "jpeg grey": saved(rgb.convert("L"), "JPEG"),
        "jpeg CMYK": saved(Image.frombytes("CMYK", rgba.size, rgba.tobytes()), "JPEG"),
        "jpeg with stray bytes": saved(rgb, "JPEG").replace(b"\xff\xdb", b"ab\xff\xdb", 1),
        "jpeg with a trailer": saved(rgb, "JPEG") + b"a phone's video",
        "jpeg of several pictures": saved(rgb, "MPO", **frames),
        "jpeg turned, little-endian": saved(rgb, "JPEG", exif=turned(8, "<")),
        "webp": saved(rgb, "WEBP"),
        "webp lossless": saved(rgb, "WEBP", lossless=True),
        "webp with alpha": saved(rgba, "WEBP"),
        "webp animated": saved(rgb, "WEBP", **frames),
        "webp turned": saved(rgb, "WEBP", exif=turned(5)),
    }
    files |= {f"jpeg turned {n}": saved(picture(45, 70), "JPEG", exif=turned(n)) for n in range(10)}
    for name, colour in {"grey": 0, "RGB": 2, "grey and alpha": 4, "RGBA": 6}.items():
        files[f"png 16-bit {name}"] = noise_png(16, colour, False)
        files[f"png interlaced {name}"] = noise_png(8, colour, True)
    return files
