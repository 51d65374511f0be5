"""YAML with anchors, aliases and `<<`."""

from collections import Counter
from typing import Any

import yaml

from trainer_config import SECTIONS
from utils import TextLoader

MOST = 2**20  # characters and values that a recipe may stand for


class AliasLoader(TextLoader):
    """A few aliases of aliases can stand for more than any memory holds, so they are counted first."""

    yaml_implicit_resolvers = TextLoader.yaml_implicit_resolvers | {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}

    def construct_document(self, root: Any) -> Any:
        nodes, size = [root], 0
        for node in nodes:
            size += len(node.value)
            if size > MOST:
                raise yaml.MarkedYAMLError(problem="its aliases are recursive, or stand for over 1 MB")
            if node.id != "scalar":
                nodes += node.value if node.id == "sequence" else [part for pair in node.value for part in pair]
        if root.id == "mapping" and any(str(key.value) in SECTIONS for key, _ in root.value):
            # Beside the sections there may be values that are there only to be referred to.
            uses = Counter(nodes)
            root.value = [(key, node) for key, node in root.value if str(key.value) in SECTIONS or uses[node] < 2]
        return super().construct_document(root)

    def flatten_mapping(self, node: Any) -> None:
        """A key beside `<<` replaces the one that it brings."""
        merges = any(key.value == "<<" for key, _ in node.value)
        super().flatten_mapping(node)
        if merges:
            node.value = list({str(key.value): (key, value) for key, value in node.value}.values())
