"""The decoders, against Pillow."""

import struct

import pytest
from image_files import Refusal, as_pillow_shows, picture, png_around, run_driver, saved, varieties

FILES = varieties()


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows(name):
    expected = as_pillow_shows(FILES[name])
    head, pixels = run_driver(FILES[name])
    assert (head["width"], head["height"]) == expected.size
    assert pixels == expected.tobytes()


@pytest.mark.parametrize("kind", ["GIF", "BMP", "TIFF", "ICO", "PDF", "AVIF", "JPEG2000"])
def test_other_formats_are_refused_by_name(kind):
    name = kind.replace("2000", " 2000")
    with pytest.raises(Refusal, match=f"it is an? {name} file; send PNG, JPEG or WebP"):
        run_driver(saved(picture(), kind))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (b'<?xml version="1.0"?>\n<svg width="1"/>', "an SVG"),
        (b"<!DOCTYPE html><title>Not found</title><svg/>", "an HTML"),
        (b"\0\0\0\x18ftypheic", "a HEIC"),
        (b"Hello", "in no known format"),
        (b"", "empty"),
    ],
)
def test_what_is_no_image_is_named(file, name):
    with pytest.raises(Refusal, match=f"it is {name}"):
        run_driver(file)


@pytest.mark.parametrize("name", ["png RGB", "jpeg", "jpeg progressive", "jpeg turned 6", "webp"])
@pytest.mark.parametrize("share", [0.03, 0.9])
def test_a_file_that_is_cut_short_is_refused(name, share):
    with pytest.raises(Refusal, match="cut short"):
        run_driver(FILES[name][: int(len(FILES[name]) * share)])


def test_sizes_are_refused_from_the_header():
    jpeg = FILES["jpeg"].replace(struct.pack(">HH", 31, 45), struct.pack(">HH", 9000, 15000), 1)
    for file, size in [
        (png_around(15000, 9000, 8, 2, False, b""), "15000 x 9000"),
        (png_around(2_000_000_000, 1, 8, 2, False, b""), "2000000000 x 1"),
        (jpeg, "15000 x 9000"),
    ]:
        with pytest.raises(Refusal, match=f"it has {size} pixels, and the limits are 134217728"):
            run_driver(file)
    with pytest.raises(Refusal, match="larger than the limit of 67108864 bytes"):
        run_driver(FILES["jpeg"] + bytes(64 << 20))


def test_a_jpeg_cannot_repeat_its_scans_for_ever():
    file = FILES["jpeg progressive"]
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(Refusal, match="too many scans"):
        run_driver(file[:-2] + last_scan * 100 + file[-2:])
