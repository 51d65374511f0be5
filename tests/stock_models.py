"""Tiny models of transformers' own classes, saved as the Hub has them."""

import json
from pathlib import Path

import torch
import transformers
from PIL import Image

from data.tokenizer import Tokenizer
from hf.export_tokenizer import convert_tokenizer
from trainer_config import Architecture

from helpers import write_rows

WITH_IMAGES = "objective=sft train=set/rows.jsonl val=set/val.jsonl vision_encoder=encoder image_size=28"
SHAPE = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' + turn.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
SMALL = {key: SHAPE[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
# Families that model.py lacks, each for what sets it apart.
FAMILIES = {
    "gemma2": SHAPE | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0},  # and scaled embeddings
    "phi": SHAPE | {"resid_pdrop": 0.2},  # attention beside the MLP, partly rotary, and a bias on the head
    "granite": SHAPE | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "opt": SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 16},  # learned positions, and a narrower head
    "bloom": SMALL | {"n_head": 4},  # ALiBi
    "deepseek_v3": SHAPE | LATENT | EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    "mamba": SMALL | {"state_size": 4},  # no attention at all
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "gpt2": SMALL | {"n_head": 4, "n_positions": 64, "scale_attn_by_inverse_layer_idx": True},  # transposed matrices
}


def save_stock(kind, folder="hub", tokenizer=None, **config):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()
    for p in model.parameters():
        p.data += 0.15 * torch.randn_like(p)
    model.save_pretrained(folder, max_shard_size="40KB")
    tokenizer = tokenizer or convert_tokenizer(Tokenizer({"kind": "byte"}), Architecture(vocab_size=1, block_size=64))
    tokenizer.save_pretrained(folder)
    return model


def save_family(kind, folder="hub", **changes):
    return save_stock(kind, folder, **FAMILIES[kind] | {"bos_token_id": 256, "eos_token_id": 256} | changes)


def save_pictures():
    """An image encoder and rows for it. Returns the settings that train on them."""
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained("encoder")
    Path("encoder/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.3] * 3}))
    Path("set").mkdir()
    rows = [{"prompt": f"say {n}", "completion": str(n)} for n in range(3)]
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 30), colour).save(f"set/{colour}.png")
        rows.append({"prompt": "<image>?", "completion": colour, "images": [f"{colour}.png"]})
    rows.append({"prompt": "<image> <image>", "completion": "two", "images": ["blue.png", "red.png"]})
    write_rows("set/rows.jsonl", rows)
    for row in rows[3:]:  # under another name, the same pictures count as other rows
        row["images"] = [f"./{name}" for name in row["images"]]
    write_rows("set/val.jsonl", rows)
    return WITH_IMAGES
