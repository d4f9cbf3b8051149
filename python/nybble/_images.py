"""Takes images out of prompts and chats, to pass them beside the other fields.

Pillow is imported only for a caller that has passed one of its images, or an array.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A URL, the bytes of a file, or the width, height and bytes of RGB pixels.
Source = str | bytes | tuple[int, int, bytes]

_IMAGE_KEYS = ("image_pil", "image")


def prompt_image_fields(data: Any) -> dict[str, Any]:
    """From vLLM's multi_modal_data."""
    if not isinstance(data, Mapping):
        raise ValueError(f"multi_modal_data must be a dict, not a {type(data).__name__}")
    for medium, given in data.items():
        if medium != "image" and given is not None and not (isinstance(given, list) and not given):
            raise ValueError(f"multi_modal_data cannot have {medium!r}; it may have image")
    given = data.get("image")
    images = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for image in images:
        if not isinstance(image, str) and not _is_image(image):
            raise ValueError(
                "multi_modal_data's image must be a PIL image, an array, a file's bytes or a URL, "
                f"not a {type(image).__name__}"
            )
    return _image_fields(images)


def message_fields(messages: Any) -> dict[str, Any]:
    """The messages with an index in the place of each image object, and those images."""
    images: list[Any] = []

    def part_without_image(part: Any) -> Any:
        for key in _IMAGE_KEYS:
            if isinstance(part, Mapping) and _is_image(part.get(key)):
                images.append(part[key])
                return {"type": "image", "attached_image": len(images) - 1}
        return part

    def without_images(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            return message
        return {**message, "content": [part_without_image(part) for part in content]}

    if isinstance(messages, Sequence) and not isinstance(messages, str | bytes):
        messages = [without_images(message) for message in messages]
    return {"messages": messages} | _image_fields(images)


def _image_fields(images: Sequence[Any]) -> dict[str, Iterator[Source]]:
    """Each is converted only when its prompt's turn comes."""
    return {"images": map(_source, images)} if images else {}


def _is_image(value: Any) -> bool:
    return isinstance(value, bytes) or hasattr(value, "getbands") or hasattr(value, "__array__")


def _source(image: Any) -> Source:
    if isinstance(image, str | bytes):
        return image
    from PIL import Image, ImageOps

    if not isinstance(image, Image.Image):
        array = image.__array__()
        if array.dtype != "uint8" or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(
                "an image's array must be uint8 [height, width, channels], "
                f"not {array.dtype} {list(array.shape)}"
            )
        image = Image.fromarray(array)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip the levels at 255.
        high = 0 if image.mode == "I;16B" else 1
        image = Image.frombytes("L", image.size, image.tobytes()[high::2])
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image.width, image.height, image.convert("RGB").tobytes()
