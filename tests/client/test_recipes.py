"""Every figure in docs/cards.md is what `explain` gives for the command above it."""

import re
import shlex

import pytest
from harness import ROOT, explain

PAGE = (ROOT / "docs/cards.md").read_text()
FIGURES = {
    "Context": lambda memory: f"{memory['max_model_len']:,}",
    "Sequences": lambda memory: str(memory["max_num_seqs"]),
    "Host memory, GiB": lambda memory: f"{memory['host_bytes'] / 2**30:.1f}",
    "Host memory for each, GiB": lambda memory: f"{memory['host_bytes'] / 2**30:.1f}",
    "Planned memory, GiB": lambda memory: f"{memory['planned_bytes'] / 2**30:.1f}",
    "Experts on the card, of 256": lambda memory: str(memory["cached_experts"] or "All"),
}


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def recipes():
    for commands, table in re.findall(r"```sh\n([^`]*)```\n\n((?:\|.*\n)+)", PAGE):
        names, _, *rows = map(cells, table.splitlines())
        for command in commands.splitlines():
            model, *flags = shlex.split(command.removeprefix("nybble serve ").removesuffix("&"))
            for row in rows:
                figures = dict(zip(names, row, strict=True))
                more = figures.pop("Further flags", "").strip("`").split()
                arguments = [*flags, *more, "--device", figures.pop("Card").split("`")[1]]
                yield pytest.param(model, arguments, figures, id=" ".join([model, *arguments]))


@pytest.mark.parametrize(("model", "arguments", "figures"), list(recipes()))
def test_a_recipe_gives_its_figures(published, model, arguments, figures):
    folder = published / "checkpoint-configs" / model.replace("/", "--")
    planned = explain(folder, *arguments)
    assert planned["memory"]["fits"] and planned["images"]
    assert planned["speculation"]["method"] != "none"
    assert figures == {name: FIGURES[name](planned["memory"]) for name in figures}


def test_no_command_and_no_table_is_left_out():
    checked = re.findall(r"```sh\n((?:nybble serve .*\n)+)```\n\n\| Card ", PAGE)
    assert "".join(checked).count("nybble serve") == PAGE.count("nybble serve")
    assert len(checked) == PAGE.count("\n| Card ") >= 7
