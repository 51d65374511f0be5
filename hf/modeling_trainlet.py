"""trainlet's decoder behind the interface of transformers. An export carries this file beside model.py."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, SequenceClassifierOutput

from model import Model


class TrainletConfig(PretrainedConfig):
    """Its `trainlet` and `derived` hold the fields and the properties of an Architecture."""

    model_type = "trainlet"


class TrainletCache:
    """The model's own cache, with the methods that `generate` calls."""

    is_compileable = False

    def __init__(self, layers: list[dict[str, Tensor]]) -> None:
        self.layers = layers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[0]["k"].shape[2] if self.layers[0] else 0

    def reorder_cache(self, rows: Tensor) -> None:
        self.layers = [{name: tensor[rows] for name, tensor in layer.items()} for layer in self.layers]


def refuse_other_inputs(given: dict[str, Any]) -> None:
    if names := [name for name in ("position_ids", "inputs_embeds") if given.get(name) is not None]:
        raise ValueError(f"this model takes no {names[0]}; give input_ids, and an attention_mask for padding")


class TrainletModel(PreTrainedModel):
    """What AutoModel loads: the decoder, without a head."""

    config_class = TrainletConfig
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: TrainletConfig) -> None:
        super().__init__(config)
        arch: Any = SimpleNamespace(**config.trainlet, **config.derived)
        arch.rope_scaling = arch.rope_scaling and SimpleNamespace(**arch.rope_scaling)
        with torch.device("cpu"):  # not transformers' meta device, on which no `__init__` can compute anything
            self.model = Model(arch, blank=True).to(torch.get_default_dtype())
        for module in self.model.modules():  # the export holds every buffer, and transformers loads only these
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()

    def get_input_embeddings(self) -> torch.nn.Embedding:
        return self.model.embed_tokens

    def hidden(self, ids: Tensor, mask: Tensor | None, cache: Any = None, pixels: Tensor | None = None) -> Tensor:
        positions = None if mask is None else ((mask.long().cumsum(1) - 1) * mask.long())[:, -ids.shape[1] :]
        slots = None if pixels is None else (ids.flatten() == self.config.image_token_id).nonzero()[:, 0]
        images = (pixels, slots) if pixels is not None and slots is not None and len(slots) else None
        return self.model.features(ids, positions, cache and cache.layers, images)[0]

    def states(self, keep_all: bool | None, *inputs: Any) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """The last hidden state and, as transformers' own models give them, each block's input and then that one."""
        if not (self.config.output_hidden_states if keep_all is None else keep_all):
            return self.hidden(*inputs), None
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.model.layers:
                hooks.enter_context(block.register_forward_pre_hook(lambda _, given: seen.append(given[0])))
            last = self.hidden(*inputs)
        return last, (*seen, last)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        pixel_values: Tensor | None = None,
        **unused: Any,
    ) -> Any:
        refuse_other_inputs(unused)
        last, states = self.states(output_hidden_states, input_ids, attention_mask, None, pixel_values)
        return BaseModelOutput(last_hidden_state=last, hidden_states=states)


class TrainletForCausalLM(TrainletModel, GenerationMixin):
    """What AutoModelForCausalLM loads."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # ours also holds the token shifts

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: TrainletCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        pixel_values: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **unused: Any,
    ) -> CausalLMOutputWithPast:
        cache = past_key_values or (TrainletCache(self.model.new_cache()) if use_cache else None)
        last, states = self.states(output_hidden_states, input_ids, attention_mask, cache, pixel_values)
        logits = self.model.logits(last)
        loss = (
            None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        )
        return CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=cache, hidden_states=states)


class TrainletForSequenceClassification(TrainletModel):
    """A reward model: the score at the last token that is no padding."""

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> SequenceClassifierOutput:
        real = (input_ids != self.config.pad_token_id).long()
        last = (real * torch.arange(input_ids.shape[1], device=real.device)).argmax(1)
        hidden = self.hidden(input_ids, attention_mask)[torch.arange(len(last)), last]
        assert self.model.score is not None
        return SequenceClassifierOutput(logits=self.model.score(hidden))
