"""Usage: install_deps.py PREFIX PIN...

Installs exactly the pinned conda-forge packages. What they depend on is left out, because it would
put a second C++ runtime on the program's library path.
"""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

from rattler import Gateway, Platform, RepoDataRecord, install


async def find_package(gateway: Gateway, pin: str) -> RepoDataRecord:
    platform, _, package = pin.rpartition("::")
    platforms = [Platform(platform) if platform else Platform.current(), Platform("noarch")]
    name, version, build = package.split("=")
    if str(platforms[0]) != "linux-64":
        build = "*"  # Each platform names its builds differently.
    spec = f"{name} =={version} {build}"
    found = await gateway.query(["conda-forge"], platforms, [spec], recursive=False)
    records = [record for records in found for record in records]
    if not records:
        sys.exit(f"conda-forge has no package {pin} for {platforms[0]}")
    return min(records, key=lambda record: record.build_number)


def keep_licences(prefix: Path) -> None:
    for record in (prefix / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        texts = Path(package["extracted_package_dir"], "info/licenses")
        shutil.copytree(texts, prefix / "licences" / package["name"])


async def main(prefix: str, pins: list[str]) -> None:
    gateway = Gateway()
    records = [await find_package(gateway, pin) for pin in pins]
    await install(records, prefix, show_progress=False)
    keep_licences(Path(prefix))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
    os._exit(0)  # rattler's threads are still running, and can crash Python's own shutdown.
