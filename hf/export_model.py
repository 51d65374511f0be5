"""The three ways to write a model: as a stock class, with model.py alongside, or as the family that it came from."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from hf.export_config import add_old_spellings, edited
from hf.stock import auto_class
from hf.transformers_model import TransformersModel, their_config
from hf.transformers_source import explained
from model import Model
from utils import HOME, UserError, require, say

SCORER_FILE = "modeling_scorer"
SCORER_CODE = '''"""A reward model of a family that transformers has no classifier for."""

from transformers.modeling_layers import GenericForSequenceClassification
from {module} import {parent}


class {name}(GenericForSequenceClassification, {parent}):
    base_model_prefix = "{prefix}"
'''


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


def save_with_code(model: Model, token_ids: dict, folder: Path, dtype: torch.dtype) -> None:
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


def own_classifier(config: Any) -> str | None:
    """The name of the family's class that multiplies the last hidden state by a `score`."""
    kind = require("transformers").MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    with torch.device("meta"):
        return kind.__name__ if kind and hasattr(kind(config), "score") else None


def make_scorer(causal_lm: Any, config: Any, folder: Path) -> None:
    """Names the classifier in `config`, and writes one if need be."""
    config.num_labels = 1
    name = own_classifier(config)
    if name is None:
        parent = next(kind for kind in type(causal_lm).__mro__ if kind.__name__.endswith("PreTrainedModel"))
        name = parent.__name__.replace("PreTrainedModel", "ForSequenceClassification")
        parts = {"module": parent.__module__, "parent": parent.__name__, "prefix": causal_lm.base_model_prefix}
        (folder / f"{SCORER_FILE}.py").write_text(SCORER_CODE.format(name=name, **parts))
        config.auto_map = {"AutoModelForSequenceClassification": f"{SCORER_FILE}.{name}"}
    config.architectures = [name]


@torch.no_grad()
def save_family(model: TransformersModel, token_ids: dict, folder: Path, dtype: torch.dtype) -> None:
    """A model that ran on transformers' modules, checked by loading it again."""
    arch, causal_lm = model.arch, model.causal_lm
    for weight in model.parameters():  # so that what is compared is what is saved
        weight.copy_(weight.to(dtype))
    ids = torch.arange(3, 3 + min(16, arch.block_size))[None] % (arch.vocab_size - 1)
    outputs = model(ids)[0]

    config = their_config(arch)  # with the base's own dropout
    if config.model_type != causal_lm.config.model_type:  # the class holds the language model alone
        config = config.get_text_config()
    config.architectures, config.dtype = [type(causal_lm).__name__], dtype
    config.get_text_config().eos_token_id = token_ids["eos_token_id"]
    vars(config).pop("auto_map", None)  # the base's own code is not handed on
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    state = causal_lm.state_dict()
    if model.score is not None:
        outputs = outputs[:, -1]
        config.get_text_config().pad_token_id = token_ids["pad_token_id"]
        make_scorer(causal_lm, config, folder)
        state = {name: value for name, value in state.items() if name.startswith(f"{causal_lm.base_model_prefix}.")}
        state["score.weight"] = model.score.weight.data
    causal_lm.save_pretrained(folder, state_dict=state)
    config.save_pretrained(folder)
    with edited(folder / "config.json") as written:
        add_old_spellings(written)
    if "text_config" in written:
        say("note: the export has the base's towers for images or sound; take their processor from the base")

    has_code = (folder / f"{SCORER_FILE}.py").exists()
    with explained("the export"):
        loader = getattr(require("transformers"), auto_class(arch)).from_pretrained
        theirs = loader(folder, dtype=torch.float32, trust_remote_code=has_code)(ids, use_cache=False).logits
    if not torch.allclose(theirs.float(), outputs, rtol=1e-3, atol=1e-3):
        raise UserError(f"{config.architectures[0]} does not compute what was trained; load the run with trainlet.load")
