"""Writing a model as a stock transformers class where one computes the same, and else with its own code alongside."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from hf.stock import auto_class
from model import Model
from utils import HOME, UserError, require


def add_padding_row(model: Model, token: int) -> None:
    """A reward model's padding token may lie beyond its vocabulary."""
    missing = token + 1 - model.arch.vocab_size
    if missing > 0:
        for weight in {model.embed_tokens.weight, model.head_weight}:
            weight.data = F.pad(weight.data, (0, 0, 0, missing))
        model.arch = model.arch.model_copy(update={"vocab_size": token + 1})


def save_stock(stock: Any, folder: Path) -> None:
    """Under names that version 4 reads too."""
    state = stock.state_dict()
    if stock.config.model_type == "llava" and stock.config.vision_config.model_type.endswith("_vision_model"):
        state = {name.replace("vision_tower.", "vision_tower.vision_model."): state[name] for name in state}
    stock.save_pretrained(folder, state_dict=state)


def model_files() -> list[Path]:
    """The code that an export carries, with the file that transformers starts from first."""
    entry = Path(__file__).with_name("modeling_trainlet.py")
    return [entry, Path(inspect.getfile(Model)), *sorted(HOME.glob("layers/[!_]*.py"))]


def copy_code(file: Path, folder: Path, ending: str = "") -> None:
    """With its imports of model.py and layers/ made relative, as transformers loads them from one folder."""
    code = file.read_text("utf-8")
    code = code.replace(
        "from trainer_config import Architecture\n", "from types import SimpleNamespace as Architecture\n"
    )
    code = re.sub(r"^( *)from (?:layers\.(\w+)|(model)) import", r"\1from .\2\3 import", code, flags=re.MULTILINE)
    (folder / file.name).write_text(code + ending, "utf-8")
    for module in require("transformers.dynamic_module_utils").get_imports(folder / file.name):
        if (HOME / f"{module}.py").exists() or (HOME / module / "__init__.py").exists():
            raise UserError(
                f"{file} imports {module}, which an export cannot carry; "
                "put what it needs in layers/NAME.py, and write `from layers.NAME import ...`"
            )


def save_with_code(model: Model, token_ids: dict[str, Any], folder: Path, dtype: torch.dtype) -> None:
    """model.py and layers/ travel as they are, so the export follows any edit to them. They need only torch."""
    arch, auto = model.arch, auto_class(model.arch)
    entry, *others = model_files()
    ending = "\n\nif False:  # transformers 4 finds only the files that this one names\n"
    for file in others:
        copy_code(file, folder)
        ending += f"    from .{file.stem} import *\n"
    copy_code(entry, folder, ending)
    name = auto.replace("AutoModel", "Trainlet")
    properties = [key for key in dir(type(arch)) if isinstance(getattr(type(arch), key, None), property)]
    classes = {"AutoConfig": "TrainletConfig", "AutoModel": "TrainletModel", auto: name}
    config = token_ids | {
        "model_type": "trainlet",
        "architectures": [name],
        "auto_map": {key: f"modeling_trainlet.{kind}" for key, kind in classes.items()},
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": arch.vocab_size,
        "hidden_size": arch.n_embd,
        "num_hidden_layers": arch.n_layer,
        "max_position_embeddings": arch.block_size,
        "tie_word_embeddings": False,
        "trainlet": arch.model_dump(),
        "derived": {key: getattr(arch, key) for key in properties if not key.startswith(("model_", "_"))},
    }
    if arch.reward_head:
        config["id2label"] = {0: "score"}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    model.to(dtype)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    weights = {f"model.{key}": tensor.clone().contiguous() for key, tensor in tensors}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
