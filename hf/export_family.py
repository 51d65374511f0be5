"""Writing a model that ran on transformers' modules as its own class again, and checking it by loading it."""

from pathlib import Path
from typing import Any

import torch

from hf.export_config import add_old_spellings, edited
from hf.stock import auto_class
from hf.transformers_model import TransformersModel, their_config
from hf.transformers_source import explained
from utils import UserError, require, say

SCORER_FILE = "modeling_scorer"
SCORER_CODE = '''"""A reward model of a family that transformers has no classifier for."""

from transformers.modeling_layers import GenericForSequenceClassification
from {module} import {parent}


class {name}(GenericForSequenceClassification, {parent}):
    base_model_prefix = "{prefix}"
'''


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
def save_family(model: TransformersModel, token_ids: dict[str, Any], folder: Path, dtype: torch.dtype) -> None:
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
