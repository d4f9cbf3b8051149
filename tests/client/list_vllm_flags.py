"""Prints vllm_flags.txt from vLLM's source, which is parsed and never run.

pip download --no-deps vllm==0.36.0 && unzip vllm-*.whl '*.py'
python list_vllm_flags.py vllm > vllm_flags.txt
"""

import ast
import re
import sys
from pathlib import Path


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def is_switch(annotation):
    return "bool" in annotation and "str" not in annotation


def fields_of(definition):
    fields = [each for each in definition.body if isinstance(each, ast.AnnAssign)]
    return {ast.unparse(field.target): ast.unparse(field.annotation) for field in fields}


def main(root):
    frontend = root / "entrypoints/common/cli_args.py"
    types = {}
    for path in sorted(root.glob("config/*.py")):
        for definition in nodes(path, ast.ClassDef):
            types = fields_of(definition) | types
    flags = {}
    for path in (root / "engine/arg_utils.py", root / "entrypoints/cli/serve.py", frontend):
        for call in nodes(path, ast.Call):
            if getattr(call.func, "attr", "") != "add_argument":
                continue
            text = ast.unparse(call)
            field = re.search(r"_kwargs\['(\w+)'\]", text)
            switch = is_switch(types[field[1]]) if field else "action=" in text
            for name in call.args:
                if isinstance(name, ast.Constant) and name.value.startswith("-"):
                    flags[name.value] = switch
    for definition in nodes(frontend, ast.ClassDef):
        if definition.name.endswith("FrontendArgs"):
            for name, annotation in fields_of(definition).items():
                flags["--" + name.replace("_", "-")] = is_switch(annotation)
    for name, switch in sorted(flags.items()):
        print(name, "switch" if switch else "value")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
