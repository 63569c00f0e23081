"""One hook on transformers' own model classes, shared by serving and training.

Sequences are packed along one token axis. The model runs its own forward pass; for that pass,
the caller decides how each layer is run and what attention means. No request state is kept on
a module, so any number of models and callers can share a process.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from kvmeld_kernels.rope import Rope, unrotate

Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""(q, k, v, the model's attention options) -> output. Each is [tokens, heads, head_dim]."""

RunLayer = Callable[[int, Tensor, Rope], Tensor]
"""(layer index, hidden [1, tokens, width], rope) -> hidden. Return the input to skip a layer."""


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def kv_shape(config: Any) -> KVShape:
    return KVShape(
        config.num_hidden_layers,
        getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
    )


def layer_types(config: Any) -> list[str]:
    default = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [default] * config.num_hidden_layers


def sliding_windows(config: Any) -> list[int | None]:
    return [
        config.sliding_window if t == "sliding_attention" else None for t in layer_types(config)
    ]


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, options)[None], None


AttentionInterface.register("kvmeld", _attention)


def call_layer(layer: nn.Module, hidden: Tensor, rope: Rope, attend: Attend) -> Tensor:
    """Run a decoder layer's own code, with `attend` in place of its attention function."""
    return type(layer).forward(
        layer, hidden, attention_mask=None, position_embeddings=rope, attend=attend
    )


def _divert(
    index: int, hidden: Tensor, *_: Any, position_embeddings: Rope, run_layer: RunLayer, **__: Any
) -> Tensor:
    return run_layer(index, hidden, position_embeddings)


class Decoder:
    """A frozen causal language model with the hook installed. See `probe.hook_model`."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.config = config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.layers: list[Any] = list(model.get_decoder().layers)
        self.shape = kv_shape(config)
        self.windows = sliding_windows(config)
        model.set_attn_implementation("kvmeld")
        for index, layer in enumerate(self.layers):
            layer.forward = partial(_divert, index)

    def forward(self, ids: Tensor, positions: Tensor, keep: Tensor, run_layer: RunLayer) -> Tensor:
        """Return logits [len(keep), vocabulary] at the token indices `keep`."""
        output = self.model(
            input_ids=ids[None],
            position_ids=positions[None],
            logits_to_keep=keep,
            use_cache=False,
            run_layer=run_layer,
        )
        return output.logits[0]

    def unrotate_keys(self, kv: Tensor, layers: list[int], positions: Tensor) -> None:
        """Undo RoPE, in place, on the keys of `kv` [len(layers), 2, tokens, heads, head_dim]."""

        def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
            if index in layers:
                keys = kv[layers.index(index), 0]
                keys.copy_(unrotate(keys, rope))
            return hidden

        self.forward(torch.zeros_like(positions), positions, positions[:0], run_layer)

    def norm_keys(self, layer: int, keys: Tensor) -> Tensor:
        """Apply the layer's k-norm, if it has one, to `keys` [..., heads, head_dim]."""
        norm = getattr(self.layers[layer].self_attn, "k_norm", None)
        if norm is None:
            return keys
        return norm(keys.reshape(-1, *norm.weight.shape)).view(keys.shape)
