"""trainlet's decoder behind the interface of transformers. An export carries this file beside model.py."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, SequenceClassifierOutput

from model import Model


class TrainletConfig(PretrainedConfig):
    """Its `trainlet` and `derived` hold the fields and the properties of an Architecture."""

    model_type = "trainlet"


class GrowingCache(dict):
    """What one depth remembers, by name. `generate` does not say how long the text will be."""

    seen = 0

    def extend(self, name: str, new: Tensor) -> Tensor:
        self[name] = torch.cat((self[name], new), 2) if name in self else new
        return self[name]


class TrainletCache:
    """The model's own cache, with the methods that `generate` calls."""

    is_compileable = False

    def __init__(self, depth: int) -> None:
        self.layers = [GrowingCache() for _ in range(depth + 1)]  # the last is the embedding's

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[0].seen

    def reorder_cache(self, rows: Tensor) -> None:
        for layer in self.layers:
            layer |= {name: tensor[rows] for name, tensor in layer.items()}


class TrainletModel(PreTrainedModel):
    """What AutoModel loads: the decoder, without a head."""

    config_class = TrainletConfig
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: TrainletConfig) -> None:
        super().__init__(config)
        arch: Any = SimpleNamespace(**config.trainlet, **config.derived, to_be_loaded=("",))
        arch.rope_scaling = arch.rope_scaling and SimpleNamespace(**arch.rope_scaling)
        with torch.device("cpu"):  # not transformers' meta device, on which no `__init__` can compute anything
            self.model: Any = Model(arch).to(torch.get_default_dtype())
        for module in self.model.modules():  # the export holds every buffer, and transformers loads persistent ones
            module._non_persistent_buffers_set.clear()
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
        pixel_values: Tensor | None = None,
        cache: Any = None,
        **unused: Any,
    ) -> Any:
        """As in transformers' own models, `hidden_states` are each block's input and then the last state."""
        if unused.get("position_ids") is not None or unused.get("inputs_embeds") is not None:
            raise ValueError("this model takes no position_ids or inputs_embeds; give input_ids and an attention_mask")
        positions = images = None
        if attention_mask is not None:
            positions = (attention_mask.long().cumsum(1) - 1).where(attention_mask != 0, 0)[:, -input_ids.shape[1] :]
        if pixel_values is not None and (is_image := input_ids.flatten() == self.config.image_token_id).any():
            images = (pixel_values, is_image.nonzero()[:, 0])
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.model.layers if output_hidden_states or self.config.output_hidden_states else ():
                hooks.enter_context(block.register_forward_pre_hook(lambda _, given: seen.append(given[0])))
            last = self.model.features(input_ids, positions, cache and cache.layers, images)[0]
        return BaseModelOutput(last, (*seen, last) if seen else None)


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
        output_hidden_states: bool = False,
        cache: TrainletCache | None = None,  # as newer versions of transformers name `past_key_values`
        **unused: Any,
    ) -> CausalLMOutputWithPast:
        cache = cache or past_key_values or (TrainletCache(len(self.model.order)) if use_cache else None)
        output = super().forward(
            input_ids, attention_mask, output_hidden_states=output_hidden_states, pixel_values=pixel_values, cache=cache
        )
        logits = self.model.logits(output.last_hidden_state)
        loss = None if labels is None else ForCausalLMLoss(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss, logits, cache, output.hidden_states)


class TrainletForSequenceClassification(TrainletModel):
    """A reward model: the score at the last token that is no padding."""

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> SequenceClassifierOutput:
        last = (input_ids != self.config.pad_token_id).cumsum(1).argmax(1)
        hidden = super().forward(input_ids, attention_mask).last_hidden_state[range(len(last)), last]
        return SequenceClassifierOutput(logits=self.model.score(hidden))
