"""Edits copies of checkpoints, and writes safetensors files, with the standard library alone."""

import json
import shutil
import struct

from harness import FIXTURES

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def copy_fixture(name, folder):
    return shutil.copytree(FIXTURES / name, folder / "model")


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def update_json(file, changes, under=None):
    """Sets keys at the top of a JSON file, or in its object `under`."""
    edit_json(file, lambda top: (top.setdefault(under, {}) if under else top).update(changes))


def read_shard(file):
    """Each tensor's data type, shape and bytes, in the order of the data."""
    content = file.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], content[start:][slice(*entry["data_offsets"])])
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    }


def write_shard(file, tensors):
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    data = b"".join(data for _, _, data in tensors.values())
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def edit_shard(folder, change):
    tensors = read_shard(folder / SINGLE)
    write_shard(folder / SINGLE, change(tensors) or tensors)


def scalar(value):
    return "F32", [], struct.pack("<f", value)


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def split(folder, file_of, indexed=True):
    """Moves each tensor of model.safetensors to the file `file_of(name)`."""
    tensors = read_shard(folder / SINGLE)
    (folder / SINGLE).unlink()
    weight_map = {name: file_of(name) for name in tensors}
    for file in set(weight_map.values()):
        write_shard(folder / file, {n: t for n, t in tensors.items() if weight_map[n] == file})
    if indexed:
        write_index(folder, weight_map)


def mtp_apart(name):
    """As compressed-tensors saves a model."""
    return "model_mtp.safetensors" if name.startswith("mtp.") else SINGLE
