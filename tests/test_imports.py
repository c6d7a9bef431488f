"""Imports point down the table in docs/architecture.md."""

import ast
import re

from nets import ROOT


def test_imports_point_down():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    level = {name: number for number, row in enumerate(rows) for name in row}
    imports = set()
    for path in (ROOT / "bnfold").rglob("*.py"):
        part = path.relative_to(ROOT / "bnfold").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bnfold") and not part.startswith("__"):
                names = node.module.split(".")[1:2] or [each.name for each in node.names]
                imports |= {(part, name) for name in names if not name.startswith("__")}
    assert ("fusing", "fold") in imports
    assert {(user, used) for user, used in imports if level[user] > level[used]} == set()
    assert {user for user, used in imports if used == "fold"} == {"fusing", "fold"}
