"""One decoder. `gpt2`, `llama` and `fast` are presets of its switches (trainer_config.py lists them).

    gpt2    learned positions, LayerNorm, GELU
    llama   rotary positions, RMSNorm, SwiGLU, grouped key and value heads
    fast    rotary positions, weightless norms, QK-norm, squared ReLU, zero-initialised outputs,
            an untied head, token shift and hashed n-gram embeddings

Shapes: B rows, T positions, C = n_embd, H heads of width D, V = vocab_size.

`positions` (B, T) counts from 0 within each document, and a token sees only its own document. That one
input serves packing, document masks and left padding. Without it, each row is one document.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.attention import attend, document_mask, rotary_angles, rotate
from layers.experts import Experts
from layers.head import head_logprobs, head_loss
from layers.vision import Vision
from trainer_config import Architecture

Cache = dict[str, Tensor]  # what one layer remembers of earlier positions during generation


class Context(NamedTuple):
    """What every block needs to know about the positions."""

    not_first: Tensor  # (B, T, 1): false where a document starts
    mask: Tensor | None  # (B, 1, T, keys); None means plainly causal, which has the fastest kernels
    angles: tuple[Tensor, Tensor] | None  # rotary cosines and sines


def make_norm(arch: Architecture, width: int) -> nn.Module:
    if arch.norm == "rms":
        return nn.RMSNorm(width, arch.norm_eps)
    return nn.LayerNorm(width, arch.norm_eps, elementwise_affine=arch.norm == "layer", bias=arch.bias)


def make_table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)  # see initial_value


def cast_once(x: Tensor) -> Tensor:
    """Cast once what several projections read; autocast would cast it for each."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def previous(x: Tensor, not_first: Tensor, cache: Cache | None, name: str) -> Tensor:
    """`x` (B, T, C) moved one position later, with zeros at the start of each document."""
    before = cache[name] if cache and name in cache else torch.zeros_like(x[:, :1])
    if cache is not None:
        cache[name] = x[:, -1:]
    return torch.cat((before, x[:, :-1]), dim=1) * not_first


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        C, D, bias = arch.n_embd, arch.head_width, arch.bias or arch.qkv_bias
        self.head_width, self.dropout = D, arch.dropout
        self.q_proj = nn.Linear(C, arch.n_head * D, bias)
        self.k_proj = nn.Linear(C, arch.kv_heads * D, bias)
        self.v_proj = nn.Linear(C, arch.kv_heads * D, bias)
        self.o_proj = nn.Linear(arch.n_head * D, C, arch.bias)
        self.q_norm = make_norm(arch, D) if arch.qk_norm else nn.Identity()
        self.k_norm = make_norm(arch, D) if arch.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        q, k, v = (p(x).unflatten(2, (-1, self.head_width)) for p in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.q_norm(q), self.k_norm(k)  # (B, T, H, D)
        if context.angles is not None:
            q, k = rotate(q, *context.angles), rotate(k, *context.angles)
        q, k, v = (t.to(v.dtype).transpose(1, 2) for t in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k = cache["k"] = torch.cat((cache["k"], k), dim=2) if "k" in cache else k
            v = cache["v"] = torch.cat((cache["v"], v), dim=2) if "v" in cache else v
        y = attend(q, k, v, context.mask, self.dropout if self.training else 0.0)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.kind = arch.mlp
        if self.kind == "swiglu":
            self.gate_proj = nn.Linear(arch.n_embd, arch.mlp_width, arch.bias)
        self.up_proj = nn.Linear(arch.n_embd, arch.mlp_width, arch.bias)
        self.down_proj = nn.Linear(arch.mlp_width, arch.n_embd, arch.bias)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up_proj(x)
        if self.kind == "swiglu":
            return self.down_proj(F.silu(self.gate_proj(x)) * h)
        if self.kind == "gelu":
            return self.down_proj(F.gelu(h, approximate="tanh"))
        h = F.relu(h)
        return self.down_proj(h * h)


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.input_layernorm = make_norm(arch, arch.n_embd)
        self.self_attn = Attention(arch)
        self.post_attention_layernorm = make_norm(arch, arch.n_embd)
        self.mlp = Experts(arch, lambda: MLP(arch)) if arch.n_expert else MLP(arch)
        self.attn_shift = nn.Parameter(torch.empty(arch.n_embd)) if arch.token_shift else None
        self.mlp_shift = nn.Parameter(torch.empty(arch.n_embd)) if arch.token_shift else None
        self.dropout = nn.Dropout(arch.dropout)

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        h = self.input_layernorm(x)
        if self.attn_shift is not None:  # a free look at the previous token, which attention is slow to learn
            h = h.addcmul(previous(h, context.not_first, cache, "attn"), self.attn_shift)
        x = x + self.dropout(self.self_attn(cast_once(h), context, cache))
        h = self.post_attention_layernorm(x)
        if self.mlp_shift is not None:
            h = h.addcmul(previous(h, context.not_first, cache, "mlp"), self.mlp_shift)
        h, routing = self.mlp(h) if isinstance(self.mlp, Experts) else (self.mlp(cast_once(h)), None)
        return x + self.dropout(h), routing


class Model(nn.Module):
    """Built without values: engine/build.py fills each weight from `initial_value`, a checkpoint or the Hub."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch, C = arch, arch.n_embd
        self.embed_tokens = make_table(arch.vocab_size, C)
        self.embed_positions = make_table(arch.block_size, C) if arch.positions == "learned" else None
        self.embed_ngrams = make_table(arch.ngram_rows, C) if arch.ngram > 1 else None
        self.vision = Vision(arch) if arch.vision else None
        self.dropout = nn.Dropout(arch.dropout)
        distinct = arch.layer_groups if arch.layer_sharing else arch.n_layer
        self.layers = nn.ModuleList(Block(arch) for _ in range(distinct))
        self.order = [i * distinct // arch.n_layer for i in range(arch.n_layer)]  # the block that runs at each depth
        self.norm = make_norm(arch, C)
        self.score = nn.Linear(C, 1, bias=False) if arch.reward_head else None
        self.lm_head = None if arch.tie_embeddings or arch.reward_head else nn.Linear(C, arch.vocab_size, bias=False)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if name.endswith("bias"):
            return torch.zeros(shape)
        if len(shape) == 1:  # norms and shifts
            return torch.ones(shape)
        writes_residual = "o_proj" in name or "down_proj" in name
        if not self.arch.zero_init:  # GPT-2's scheme: the residual stream's variance does not grow with depth
            std = 0.02 / (2 * self.arch.n_layer) ** 0.5 if writes_residual else 0.02
        elif writes_residual or name.startswith(("lm_head", "embed_ngrams")):
            return torch.zeros(shape)  # every block starts as the identity, and every token as equally likely
        else:
            std = 1.0 if name.startswith("embed") and not self.arch.tie_embeddings else shape[1] ** -0.5
        return torch.randn(shape, generator=generator).mul_(std)

    def new_cache(self) -> list[Cache]:
        return [{} for _ in range(len(self.order) + 1)]  # one for each depth, and the last for the embedding

    def embed(self, ids: Tensor, positions: Tensor, not_first: Tensor, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(ids)
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions)
        if self.embed_ngrams is not None:  # hashes of the last 2, 3, ... tokens, each built from the one before
            token = ids[..., None] + 1
            codes = [token]
            for n in range(2, self.arch.ngram + 1):
                codes.append((previous(codes[-1], not_first, cache, f"ngram{n}") * 1_000_003 + token) % (2**31 - 1))
            x = x + self.embed_ngrams(torch.stack(codes[1:])[..., 0] % self.arch.ngram_rows).sum(0)
        return x

    def features(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        cache: list[Cache] | None = None,
        images: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The last hidden states (B, T, C), and each depth's routing probabilities if there are experts."""
        seen = cache[0]["k"].shape[2] if cache and cache[0] else 0
        index = torch.arange(seen, seen + ids.shape[1], device=ids.device)[None]
        # Without documents to keep apart, a whole row is plainly causal, and one new token sees everything.
        plain = positions is None and (seen == 0 or ids.shape[1] == 1)
        positions = index if positions is None else positions
        context = Context(
            not_first=positions[..., None] > 0,
            mask=None if plain else document_mask(index, positions, seen + ids.shape[1]),
            angles=rotary_angles(self.arch, positions) if self.arch.positions == "rope" else None,
        )
        x = self.embed(ids, positions, context.not_first, cache[-1] if cache else None)
        if self.vision is not None and images is not None:
            x = self.vision(x, *images)
        x, routings = self.dropout(x), []
        for depth, block in enumerate(self.order):
            x, routing = self.layers[block](x, context, cache[depth] if cache else None)
            routings += [] if routing is None else [routing]
        return self.norm(x), routings

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        positions: Tensor | None = None,
        images: tuple[Tensor, Tensor] | None = None,
        select: Tensor | None = None,
        per_token: bool = False,
        weights: Tensor | None = None,
        temperature: float = 1.0,
        teacher: tuple[Tensor, Tensor] | None = None,
        kd_coef: float = 0.0,
    ) -> tuple[Tensor, list[Tensor]]:
        """The summed loss of `targets`, and the routings. `targets[b, t]` is the token that follows `ids[b, t]`.

        Pretraining gives just those two. The other objectives may add:
            select      which of the flattened positions have a target, so that the head can skip the rest
            weights     of each target in the sum
            teacher     its hidden states and head, which get `kd_coef` of the loss
            per_token   for each target's log-probability at `temperature`, in place of the sum
        Without targets the result is the logits, or a reward model's scores.
        """
        x, routings = self.features(ids, positions, images=images)
        if select is not None:
            x = x.flatten(0, 1)[select]
        if targets is None:
            return F.linear(x, self.head_weight if self.score is None else self.score.weight), routings
        x, targets = x.flatten(0, -2), targets.flatten()
        if per_token:
            return head_logprobs(x, self.head_weight, targets, temperature), routings
        return head_loss(x, self.head_weight, targets, weights, teacher, kd_coef), routings
