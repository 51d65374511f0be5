"""Make text and preference pairs from the standard library's docstrings: python examples/python_docs.py FOLDER

A pair asks what a function does. Its own summary is chosen, and the same summary cut short is rejected.
"""

import ast
import json
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

folder, library = Path(sys.argv[1]), Path(sysconfig.get_path("stdlib"))
texts, pairs = list(topics.values()), {}
for file in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
    if file.parent.name in ("test", "site-packages"):
        continue
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
            texts.append(f"{node.name}: {text}")
            words = text.split("\n\n")[0].split()
            if 4 <= len(words) <= 25 and not node.name.startswith("_"):
                pairs[node.name] = {"chosen": " ".join(words), "rejected": " ".join(words[: len(words) // 2])}
folder.mkdir(parents=True, exist_ok=True)
(folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in dict.fromkeys(texts)))
rows = ({"prompt": f"What does {name} do?", **answers} for name, answers in pairs.items())
(folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
