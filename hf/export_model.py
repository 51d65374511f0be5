"""Filling an export's folder: with a stock class, with model.py alongside, or with the model's own family."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.dynamic_module_utils import get_imports

from data.tokenizer import IMAGE
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.source import BY_TOKEN, TrainedModel
from hf.export_config import save_config
from hf.export_tokenizer import convert_tokenizer, save_tokenizer
from hf.stock import Differs, auto_class, stock_model
from hf.transformers_model import their_config
from hf.transformers_source import explained, quiet_transformers
from model import Model
from sample import SKIPPED_EDIT, forward_does_more, stop_ids
from utils import HOME, UserError, remove, require, say, warn

LONG_CONTEXT = 8192  # comparing more than this takes many minutes on a CPU
SCORER_CODE = '''"""A reward model of a family that transformers has no classifier for."""

from transformers.modeling_layers import GenericForSequenceClassification
from {parent.__module__} import {parent.__name__}


class {name}(GenericForSequenceClassification, {parent.__name__}):
    base_model_prefix = "{model.base_model_prefix}"
'''


def write_export(source: TrainedModel, options: Any, folder: Path) -> str:
    """As the `options` of tools/export.py ask. Returns how to load it."""
    if options.adapter and (options.gguf or not source.adapter):
        raise UserError("adapter=true needs a run that has an adapter, and gguf=false; drop adapter=true")
    quiet_transformers()
    arch, dtype = source.arch, getattr(torch, options.dtype)
    tokenizer = model_tokenizer(source.name, source.folder)
    converted, stop = convert_tokenizer(tokenizer, arch), stop_ids(tokenizer)
    ids = {"bos_token_id": converted.bos_token_id, "pad_token_id": converted.pad_token_id}
    ids["eos_token_id"] = stop[0] if len(stop) == 1 else stop
    model = load_model(source, torch.device("cpu"), "float32")
    if forward_does_more(model):
        raise UserError(SKIPPED_EDIT)
    if options.dtype != "float32":
        round_without_bias(model, dtype)
    if arch.reward_head:
        add_padding_row(model, converted.pad_token_id)
    trained = source.config.block_size if source.config else 0
    length = min(arch.block_size, options.check_tokens or max(trained, LONG_CONTEXT))
    try:
        stock = stock_model(model, tokenizer, ids, length)
    except Differs as difference:
        if options.adapter or options.gguf:  # other programs' own code would run these
            raise UserError(f"{difference}; so drop adapter=true or gguf=true") from None
        warn(f"{difference}; so the export carries model.py with it")
        stock = None

    if options.gguf:
        require("hf.export_gguf:save_gguf")(stock, arch, converted, stop, folder, options.dtype)
    if options.adapter:
        require("hf.export_adapter:save_adapter")(source, folder, dtype)
    elif stock:
        # A CLIP's or SigLIP's weights go under the names that version 4 reads too.
        is_tower = arch.vision and arch.vision["config"]["model_type"].endswith("_vision_model")
        tower = "vision_tower.vision_model." if is_tower else "vision_tower."
        state = {name.replace("vision_tower.", tower): value for name, value in stock.to(dtype).state_dict().items()}
        stock.save_pretrained(folder, state_dict=state)
        save_config(stock.config, folder)
    elif arch.transformers:
        save_family(model, ids, folder, dtype)
    else:
        save_with_code(model, ids | {"image_token_id": tokenizer.added.get(IMAGE)}, folder, dtype)
    if arch.reward_head:
        remove(folder / "generation_config.json")
    else:  # the base's generation config is kept, with the tokens that this model stops on
        generation = ids | tokenizer.spec.get("generation_config", {}) | {"eos_token_id": ids["eos_token_id"]}
        generation.pop("_from_model_config", None)  # with it, transformers may prefer config.json
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    save_tokenizer(converted, tokenizer, arch, folder)
    if options.adapter:
        return "peft.PeftModel.from_pretrained, onto the base that its adapter_config.json names"
    trust = " and trust_remote_code=True" if any(folder.glob("*.py")) else ""
    return f"{auto_class(arch, is_stock=bool(stock))}.from_pretrained{trust}"


def round_without_bias(model: Model, dtype: torch.dtype) -> None:
    """Up or down by chance. Fine-tuning moves most weights by under half a step, which the nearest value would undo."""
    step = int(torch.finfo(dtype).eps * 2**23)  # between neighbours, in a float32's last bits
    generator = torch.Generator()  # whose seed is always the same
    for weight in filter(torch.is_floating_point, model.parameters()):
        bits = weight.view(torch.int32) + torch.randint(step, weight.shape, generator=generator, dtype=torch.int32)
        weight.data = (bits & -step).view(torch.float32)


def add_padding_row(model: Model, token: int) -> None:
    """A reward model's padding token may lie beyond its vocabulary."""
    size = model.arch.vocab_size = max(model.arch.vocab_size, token + 1)
    for name, weight in model.named_parameters():
        if name in BY_TOKEN:
            added = weight.new_zeros(size - len(weight), *weight.shape[1:])
            weight.data = torch.cat((weight.data, added))


def model_files() -> list[Path]:
    """The code that an export carries. Last is the file that transformers starts from, which marks the others."""
    return [Path(inspect.getfile(Model)), *sorted(HOME.glob("layers/[!_]*.py")), HOME / "hf/modeling_trainlet.py"]


def copy_code(folder: Path) -> None:
    """With its imports of model.py and layers/ made relative, as transformers loads them from one folder."""
    ending = "\n\nif False:  # transformers 4 finds only the files that this one names\n"
    for file in model_files():
        code = file.read_text("utf-8")
        code = code.replace("trainer_config import Architecture\n", "types import SimpleNamespace as Architecture\n")
        code = re.sub(r"(?m)^( *)from (?:layers\.(\w+)|(model)) import", r"\1from .\2\3 import", code)
        if file.stem == "modeling_trainlet":
            code += ending
        ending += f"    from .{file.stem} import *\n"
        (folder / file.name).write_text(code, "utf-8")
        for module in get_imports(folder / file.name):
            if (HOME / f"{module}.py").exists() or (HOME / module / "__init__.py").exists():
                raise UserError(
                    f"{file} imports {module}, which an export cannot carry; "
                    "put what it needs in layers/NAME.py, and write `from layers.NAME import ...`"
                )


def save_with_code(model: Model, token_ids: dict, folder: Path, dtype: torch.dtype) -> None:
    """model.py and layers/ travel as they are, so the export follows any edit to them. They need only torch."""
    copy_code(folder)
    arch, auto = model.arch, auto_class(model.arch)
    name = auto.replace("AutoModel", "Trainlet")
    properties = inspect.getmembers(type(arch), inspect.isdatadescriptor)
    config = token_ids | {
        "model_type": "trainlet",
        "architectures": [name],
        "auto_map": {
            "AutoConfig": "modeling_trainlet.TrainletConfig",
            "AutoModel": "modeling_trainlet.TrainletModel",
            auto: f"modeling_trainlet.{name}",
        },
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": arch.vocab_size,
        "hidden_size": arch.n_embd,
        "num_hidden_layers": arch.n_layer,
        "max_position_embeddings": arch.block_size,
        "tie_word_embeddings": False,
        "trainlet": arch.model_dump(),
        "derived": {key: getattr(arch, key) for key, _ in properties if not key.startswith(("model_", "_"))},
    }
    if arch.reward_head:
        config["id2label"] = {0: "score"}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    model.to(dtype)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    weights = {f"model.{key}": tensor.clone().contiguous() for key, tensor in tensors}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def classifier_name(causal_lm: Any, config: Any, folder: Path) -> str:
    """Of the family's class that multiplies the last hidden state by a `score`. If it has none, one is written."""
    own = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    with torch.device("meta"):
        if own and hasattr(own(config), "score"):
            return own.__name__
    parent = next(kind for kind in type(causal_lm).__mro__ if kind.__name__.endswith("PreTrainedModel"))
    name = parent.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    (folder / "modeling_scorer.py").write_text(SCORER_CODE.format(name=name, parent=parent, model=causal_lm))
    config.auto_map = {"AutoModelForSequenceClassification": f"modeling_scorer.{name}"}
    return name


def save_family(model: Any, token_ids: dict, folder: Path, dtype: torch.dtype) -> None:
    """A model that ran on transformers' modules, checked by loading it again."""
    arch, causal_lm = model.arch, model.causal_lm
    config = their_config(arch)  # with the base's own dropout
    text = config.get_text_config()
    if config.model_type != causal_lm.config.model_type:  # the class holds the language model alone
        config = text
    if config is not text:
        say("note: the export has the base's towers for images or sound; take their processor from the base")
    text.eos_token_id = token_ids["eos_token_id"]
    vars(config).pop("auto_map", None)  # the base's own code is not handed on
    for weight in model.parameters():  # buffers, such as rotary frequencies, stay exact
        weight.data = weight.data.to(dtype)
    name, state = type(causal_lm).__name__, causal_lm.state_dict()
    if arch.reward_head:
        text.pad_token_id, config.num_labels = token_ids["pad_token_id"], 1
        name = classifier_name(causal_lm, config, folder)
        state = causal_lm.base_model.state_dict(prefix=f"{causal_lm.base_model_prefix}.")
        state["score.weight"] = model.score.weight
    config.architectures, config.dtype = [name], dtype
    causal_lm.save_pretrained(folder, state_dict=state)
    save_config(config, folder)

    ids = torch.arange(3, 19)[None, : arch.block_size] % (arch.vocab_size - 1)
    ours = model.float()(ids)[0]
    with explained("the export"), torch.no_grad():
        loader = getattr(transformers, auto_class(arch)).from_pretrained
        theirs = loader(folder, dtype=torch.float32, trust_remote_code=arch.reward_head)(ids, use_cache=False).logits
    if not torch.allclose(theirs, ours[:, -1] if arch.reward_head else ours, rtol=1e-3, atol=1e-3):
        raise UserError(f"{name} does not compute what was trained; load the run with trainlet.load")
