"""One decoder. `gpt2`, `llama` and `fast` are presets of its switches (trainer_config.py lists them).

    gpt2    learned positions, LayerNorm, GELU
    llama   rotary positions, RMSNorm, SwiGLU, grouped key and value heads
    fast    rotary positions, weightless norms, QK-norm, squared ReLU, zero-initialised outputs,
            an untied head, token shift and hashed n-gram embeddings

Shapes: B sequences, T positions, C = n_embd, H heads of width D, V = vocab_size.

`positions` (B, T) counts from 0 within each document, and a token sees only its own document. That one
input serves packing, document masks and left padding. Without it, each sequence is one document.

Add any parameter, buffer or torch layer: it starts with the value that its `__init__` gives it.
"""

import zlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.blank import Blank, noise
from layers.head import head_logprobs, head_loss
from trainer_config import Architecture

Cache = dict[str, Tensor]  # what one layer remembers of earlier positions during generation
SHORT_ROW = 384  # up to this length, attention in bfloat16 on a CPU is several times faster written out


def initial_std(arch: Architecture, role: str, fan_in: int) -> float:
    """A matrix starts as normal noise of this size. Biases start at 0, and norms and shifts at 1."""
    if not arch.zero_init:  # GPT-2's scheme: the residual stream's variance does not grow with depth
        return arch.initializer_range / (2 * arch.n_layer) ** 0.5 if role == "residual" else arch.initializer_range
    if role in ("residual", "head", "ngrams"):
        return 0.0  # every block starts as the identity, and every token as equally likely
    if role == "embedding" and not arch.tie_embeddings:
        return 1.0
    return fan_in**-0.5


def linear(arch: Architecture, n_in: int, n_out: int, bias: bool = False, role: str = "input") -> nn.Linear:
    """An nn.Linear that starts as `initial_std` says for its role."""
    layer: Any = nn.Linear(n_in, n_out, bias=False, device="meta")
    layer.weight = noise(n_out, n_in, initial_std(arch, role, fan_in=n_in))
    layer.bias = nn.Parameter(torch.zeros(n_out)) if bias else None
    layer.role = role
    return layer


def embedding(arch: Architecture, rows: int, role: str = "embedding") -> nn.Embedding:
    table = nn.Embedding.from_pretrained(torch.empty(rows, arch.n_embd, device="meta"))
    table.weight = noise(rows, arch.n_embd, initial_std(arch, role, fan_in=arch.n_embd))
    return table


def norm(arch: Architecture, width: int) -> nn.Module:
    if arch.norm == "rms":
        return nn.RMSNorm(width, arch.norm_eps)
    return nn.LayerNorm(width, arch.norm_eps, elementwise_affine=arch.norm == "layer", bias=arch.bias)


class Context(NamedTuple):
    """What every block needs to know about the positions."""

    not_first: Tensor  # (B, T, 1): false where a document starts
    mask: Any  # (B, 1, T, keys), or what stands for it in long rows; None is plainly causal, and the fastest
    angles: tuple[Tensor, Tensor] | None  # rotary cosines and sines


def document_mask(index: Tensor, positions: Tensor, n_keys: int) -> Any:
    """(B, 1, T, keys): the token at `index` sees itself and the `positions` tokens before it."""
    from layers.documents import without_mask

    if n_keys == index.shape[1] and (documents := without_mask(positions)):
        return documents
    keys = torch.arange(n_keys, device=index.device)
    first = index - positions
    return ((keys >= first[..., None]) & (keys <= index[..., None]))[:, None]


def rotary_angles(arch: Architecture, positions: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines (B, T, 1, D) for `rotate`."""
    pair = torch.arange(width // 2, device=positions.device, dtype=torch.float32)
    speed = 1.0 / arch.rope_theta ** (2 * pair / width)  # radians per position
    gain = 1.0
    if arch.rope_scaling is not None:
        from layers.rope_scaling import stretch

        speed, gain = stretch(arch, speed, positions)
    angle = (positions[..., None] * speed)[:, :, None]
    cos, sin = angle.cos() * gain, angle.sin() * gain
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + D/2) by its position's angle."""
    first, second = x.chunk(2, -1)
    partner = torch.cat((second, first), -1)  # x.roll would compile to slower code
    return torch.addcmul(x * cos.to(x.dtype), partner, sin.to(x.dtype))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor:
    """Attention over (B, H, T, D). Without a mask it is causal, and a lone query sees every key."""
    if not (mask is None or isinstance(mask, Tensor)):
        return mask.attend(attend, q, k, v, dropout)
    B, H, T, D = q.shape
    groups = H // k.shape[1]  # query heads that share a key head
    short = q.is_cpu and q.dtype == torch.bfloat16 and 1 < T <= SHORT_ROW
    if short or (q.is_mps and dropout):  # written out: Apple's fused kernel has no dropout
        mask = torch.ones(1, 1, T, T, dtype=torch.bool, device=q.device).tril() if mask is None else mask
        scores = (q.reshape(B, H // groups, -1, D) * D**-0.5) @ k.mT
        scores = scores.unflatten(2, (groups, T)) + torch.where(mask, q.new_zeros(()), -torch.inf)[:, :, None]
        return (F.dropout(scores.softmax(-1).flatten(2, 3), dropout) @ v).view(B, H, T, D)
    flash = q.is_cuda and mask is None and q.dtype == torch.bfloat16
    if groups > 1 and not (q.is_cpu or flash):  # CUDA's other fused kernel wants a key head per query head
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    causal = mask is None and T > 1
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=k.shape[1] < H)


def cast_once(x: Tensor) -> Tensor:
    """Cast once what several projections read; autocast would cast it for each."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def previous(x: Tensor, not_first: Tensor, cache: Cache | None, name: str) -> Tensor:
    """`x` (B, T, C) moved one position later, with zeros at the start of each document."""
    before = cache[name] if cache and name in cache else torch.zeros_like(x[:, :1])
    if cache is not None:
        cache[name] = x[:, -1:]
    return torch.cat((before, x[:, :-1]), dim=1) * not_first


def remember(new: Tensor, cache: Cache, name: str) -> Tensor:
    """All positions so far (B, H, T, D), in a buffer with room to spare, so that a new token copies only itself."""
    seen = cache[name].shape[2] if name in cache else 0
    total = seen + new.shape[2]
    if not seen or total > cache[f"{name} room"].shape[2]:
        cache[f"{name} room"] = F.pad(
            cache[name] if seen else new[:, :, :0], (0, 0, 0, total - seen + max(64, total // 2))
        )
    cache[f"{name} room"][:, :, seen:total] = new
    cache[name] = cache[f"{name} room"][:, :, :total]
    return cache[name]


class Attention(nn.Module):
    """Causal self-attention. Several query heads may share one key and value head."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        C, D = arch.n_embd, arch.head_width
        self.head_width, self.dropout = D, arch.dropout
        self.q_proj = linear(arch, C, arch.n_head * D, arch.bias or arch.qkv_bias)
        self.k_proj = linear(arch, C, arch.kv_heads * D, arch.bias or arch.qkv_bias)
        self.v_proj = linear(arch, C, arch.kv_heads * D, arch.bias or arch.qkv_bias)
        self.o_proj = linear(arch, arch.n_head * D, C, arch.bias, role="residual")
        self.q_norm = norm(arch, D) if arch.qk_norm else nn.Identity()
        self.k_norm = norm(arch, D) if arch.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> Tensor:
        heads = (-1, self.head_width)
        q = self.q_norm(self.q_proj(x).unflatten(2, heads))  # (B, T, H, D)
        k = self.k_norm(self.k_proj(x).unflatten(2, heads))
        v = self.v_proj(x).unflatten(2, heads)
        if context.angles is not None:
            q, k = rotate(q, *context.angles), rotate(k, *context.angles)
        q, k, v = (t.to(v.dtype).transpose(1, 2) for t in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = remember(k, cache, "k"), remember(v, cache, "v")
        y = attend(q, k, v, context.mask, self.dropout if self.training else 0.0)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """Widens each position, applies the activation, and narrows it again."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.kind = arch.mlp
        if self.kind == "swiglu":
            self.gate_proj = linear(arch, arch.n_embd, arch.mlp_width, arch.bias)
        self.up_proj = linear(arch, arch.n_embd, arch.mlp_width, arch.bias)
        self.down_proj = linear(arch, arch.mlp_width, arch.n_embd, arch.bias, role="residual")

    def forward(self, x: Tensor) -> Tensor:
        h = self.up_proj(x)
        if self.kind == "swiglu":
            return self.down_proj(F.silu(self.gate_proj(x)) * h)
        if self.kind in ("gelu", "exact_gelu"):
            return self.down_proj(F.gelu(h, approximate="tanh" if self.kind == "gelu" else "none"))
        h = F.relu(h)
        return self.down_proj(h * h)


class Block(nn.Module):
    """Attention and then an MLP, each adding to the residual stream. With experts it also returns their routing."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.input_layernorm = norm(arch, arch.n_embd)
        self.self_attn = Attention(arch)
        self.post_attention_layernorm = norm(arch, arch.n_embd)
        self.routed = arch.n_expert > 0
        if self.routed:
            from layers.experts import Experts

            router = linear(arch, arch.n_embd, arch.n_expert, role="router")
            self.mlp: nn.Module = Experts(router, [MLP(arch) for _ in range(arch.n_expert)], arch.experts_per_token)
        else:
            self.mlp = MLP(arch)
        self.attn_shift = nn.Parameter(torch.ones(arch.n_embd)) if arch.token_shift else None
        self.mlp_shift = nn.Parameter(torch.ones(arch.n_embd)) if arch.token_shift else None
        self.dropout = nn.Dropout(arch.dropout)

    def forward(self, x: Tensor, context: Context, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        h = self.input_layernorm(x)
        if self.attn_shift is not None:  # a free look at the previous token, which attention is slow to learn
            h = h.addcmul(previous(h, context.not_first, cache, "attn"), self.attn_shift)
        x = x + self.dropout(self.self_attn(cast_once(h), context, cache))
        h = self.post_attention_layernorm(x)
        if self.mlp_shift is not None:
            h = h.addcmul(previous(h, context.not_first, cache, "mlp"), self.mlp_shift)
        h, routing = self.mlp(h) if self.routed else (self.mlp(cast_once(h)), None)
        return x + self.dropout(h), routing


class Model(nn.Module):
    """Embeddings, blocks and a head. With `blank`, the matrices are left for a loader to fill."""

    def __init__(self, arch: Architecture, blank: bool = False) -> None:
        super().__init__()
        C, V = arch.n_embd, arch.vocab_size
        self.arch, self.head_width = arch, arch.head_width
        self.embed_tokens = embedding(arch, V)
        self.embed_positions = embedding(arch, arch.block_size) if arch.positions == "learned" else None
        self.embed_ngrams = embedding(arch, arch.ngram_rows, role="ngrams") if arch.ngram > 1 else None
        self.recall = None
        if arch.recall:
            from layers.recall import Recall

            self.recall = Recall(C, arch.recall)
        self.vision = None
        if arch.vision:
            from layers.vision import Vision

            self.vision = Vision(arch, linear)
        self.dropout = nn.Dropout(arch.dropout)
        distinct = arch.layer_groups if arch.layer_sharing else arch.n_layer
        self.layers = nn.ModuleList(Block(arch) for _ in range(distinct))
        self.order = [i * distinct // arch.n_layer for i in range(arch.n_layer)]  # the block that runs at each depth
        self.norm = norm(arch, C)
        self.score = linear(arch, C, 1) if arch.reward_head else None
        headless = arch.tie_embeddings or (arch.reward_head and not arch.recall)
        self.lm_head = None if headless else linear(arch, C, V, role="head")
        if not blank:
            for name, _ in self.named_parameters():
                self.init_weight(name)

    def init_weight(self, name: str) -> None:
        """Draw a matrix's noise, from a seed of its own: neither FSDP nor a new layer changes the other matrices."""
        weight = self.get_parameter(name)
        if isinstance(weight, Blank):
            weight.draw(seed=zlib.crc32(repr((torch.initial_seed(), name)).encode()))

    def embedding_tables(self) -> list[Tensor]:
        """The weights that learn at `embedding_lr`."""
        return [table.weight for table in self.children() if isinstance(table, nn.Embedding)]

    def hidden_matrices(self) -> list[Tensor]:
        """The weights that Muon may train: those of the blocks' linear layers, but for an expert router's."""
        layers = [layer for layer in self.layers.modules() if isinstance(layer, nn.Linear)]
        return [layer.weight for layer in layers if getattr(layer, "role", None) != "router"]

    def new_cache(self) -> list[Cache]:
        return [{} for _ in range(len(self.order) + 1)]  # one for each depth, and the last for the embedding

    def embed(self, ids: Tensor, positions: Tensor, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(ids)
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions)
        if self.embed_ngrams is not None:  # hashes of the last 2, 3, ... tokens, each built from the one before
            token = ids[..., None] + 1
            codes = [token]
            for n in range(2, self.arch.ngram + 1):
                earlier = previous(codes[-1], positions[..., None] > 0, cache, f"ngram{n}")
                codes.append((earlier * 1_000_003 + token) % (2**31 - 1))
            x = x + self.embed_ngrams(torch.stack(codes[1:])[..., 0] % self.arch.ngram_rows).sum(0)
        if self.recall is not None:
            x = x + self.recall(ids, positions, self.head_weight, cache)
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
        # Without documents to keep apart, a whole sequence is plainly causal, and one new token sees everything.
        plain = positions is None and (seen == 0 or ids.shape[1] == 1)
        positions = index if positions is None else positions.expand_as(ids)
        context = Context(
            not_first=positions[..., None] > 0,
            mask=None if plain else document_mask(index, positions, seen + ids.shape[1]),
            angles=rotary_angles(self.arch, positions, self.head_width) if self.arch.positions == "rope" else None,
        )
        x = self.embed(ids, positions, cache[-1] if cache else None)
        if self.vision is not None and images is not None:
            x = self.vision(x, *images)
        x = self.dropout(x)
        routings = []
        for depth, block in enumerate(self.order):
            x, routing = self.layers[block](x, context, cache[depth] if cache else None)
            if routing is not None:
                routings.append(routing)
        return self.norm(x), routings

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., C) to (..., V). Change the logits here: training, sampling, every objective and export follow."""
        logits = F.linear(hidden, self.embed_tokens.weight) if self.lm_head is None else self.lm_head(hidden)
        return logits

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
        teacher: tuple[Tensor, Any] | None = None,
        kd_coef: float = 0.0,
    ) -> tuple[Tensor, list[Tensor]]:
        """The summed loss of `targets`, and the routings. `targets[b, t]` is the token that follows `ids[b, t]`.

        Pretraining gives just those two. The other objectives may add:
            select      which of the flattened positions have a target, so that the head can skip the rest
            weights     of each target in the sum
            teacher     its hidden states, and its `logits` or head weight; it gets `kd_coef` of the loss
            per_token   for each target's log-probability at `temperature`, in place of the sum
        Without targets the result is the logits, or a reward model's scores. Sampling and exports call `features`
        and `logits` themselves, so a change to the model belongs in one of those.
        """
        x, routings = self.features(ids, positions, images=images)
        if select is not None:
            x = x.flatten(0, 1)[select]
        if targets is None:
            return self.logits(x) if self.score is None else self.score(x), routings
        x, targets = x.flatten(0, -2), targets.flatten()
        if per_token:
            return head_logprobs(self.logits, self.arch.vocab_size, x, targets, temperature), routings
        # F.cross_entropy(self.logits(x), targets, reduction="sum"), without holding all the logits at once
        return head_loss(self.logits, self.arch.vocab_size, x, targets, weights, teacher, kd_coef), routings
