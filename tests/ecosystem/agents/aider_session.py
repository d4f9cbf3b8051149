"""Has the real aider edit FOLDER/work/a.txt for a scripted model, and prints its output as JSON.

unshare --map-root-user --net python aider_session.py TEMPLATE FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

from connected import KEY, connect, run_client, use_only_loopback
from harness import running_server
from scripted_model import ScriptedModel

EDIT = "It needs one word.\n</think>\n\na.txt\n```\nA better line.\n```\n"


def main(template: Path, home: Path) -> None:
    use_only_loopback()
    (home / "work").mkdir()
    (home / "work/a.txt").write_text("A line.\n")
    model = ScriptedModel(home / "model", [EDIT], template.read_text())
    aider = shutil.which("aider")
    assert aider, "aider is not on PATH"
    command = [aider, "--no-git", "--no-check-update", "--no-analytics", "--yes-always", "a.txt"]
    flags = ["--served-model-name", "org/qwen", "--max-model-len", "120000"]
    with running_server(model.folder, *flags, **KEY) as server:
        setup = connect("aider", f"127.0.0.1:{server.port}")
        messages = {"edit": f"Improve it. {model.cue(EDIT)}", "tokens": "/tokens"}
        said = {
            name: run_client(setup, home, [*command, "-m", text]) for name, text in messages.items()
        }
        json.dump(said, sys.stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
