"""Decides, by running it, whether the hook serves an architecture exactly."""

from typing import Any

import torch
from torch import Tensor

from kvmeld_kernels.hook import Decoder, call_layer, layer_types
from kvmeld_kernels.rope import Rope, unrotate

_KNOWN_OPTIONS = {"scaling", "dropout", "sliding_window", "position_ids", "use_cache"}
_POSITIONS = [0, 37, 11]


class UnsupportedModelError(ValueError):
    """The model does something at or around attention that the hook would get wrong."""


def hook_model(model: Any) -> Decoder:
    """Install the hook on a transformers model, or raise `UnsupportedModelError`."""
    try:
        decoder = Decoder(model)
        _check_config(decoder)
        _check_forward(decoder)
    except (UnsupportedModelError, AttributeError, KeyError, TypeError) as error:
        reason = (
            error
            if isinstance(error, UnsupportedModelError)
            else f"its layers do not follow transformers' attention interface ({error})"
        )
        name = f"{model.name_or_path} ({type(model).__name__})"
        raise UnsupportedModelError(f"{name} cannot be served exactly: {reason}") from error
    return decoder


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedModelError(reason)


def _check_config(decoder: Decoder) -> None:
    others = set(layer_types(decoder.config)) - {"full_attention", "sliding_attention"}
    _require(not others, f"it has layers of type {', '.join(sorted(others))}")
    causal = all(layer.self_attn.is_causal for layer in decoder.layers)
    _require(causal and getattr(decoder.config, "is_causal", True), "its attention is not causal")
    rope = str(getattr(decoder.config, "rope_parameters", ""))
    _require(
        "dynamic" not in rope and "longrope" not in rope,
        "its RoPE frequencies change with the sequence's length",
    )


@torch.inference_mode()
def _check_forward(decoder: Decoder) -> None:
    """Run one token alone at several positions: with RoPE undone, no layer may tell them apart.

    That fails for any other position scheme, and for any path between tokens besides attention.
    """
    attended: list[int] = []
    tolerance = 1e-3 if decoder.dtype == torch.float32 else 0.03

    def same_everywhere(x: Tensor) -> bool:
        x = x.float().flatten(1)
        return bool(((x - x[0]).norm(dim=1) <= tolerance * x[0].norm()).all())

    def run_layer(index: int, hidden: Tensor, rope: Rope) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
            attended.append(index)
            extra = {name for name, value in options.items() if value is not None} - _KNOWN_OPTIONS
            _require(not extra, f"its attention takes {', '.join(sorted(extra))}")
            window = decoder.windows[index]
            _require(options.get("sliding_window", window) == window, "its windows are irregular")
            _require(options["scaling"], "its attention states no scale")
            _require(k.shape[1:] == v.shape[1:] == decoder.shape[1:], "its KV shapes are irregular")
            _require(rope[0].shape[-1] == k.shape[-1], "its RoPE does not span each head")
            _require(
                all(same_everywhere(unrotate(x, rope)) for x in (q, k)),
                f"layer {index} does not use standard RoPE",
            )
            return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

        output = call_layer(decoder.layers[index], hidden, rope, attend)
        _require(same_everywhere(output[0]), f"layer {index} mixes tokens outside attention")
        return output[:, :1].expand_as(output).contiguous()  # rounding must not add up

    positions = torch.tensor(_POSITIONS, device=decoder.device)
    ids = torch.full_like(positions, decoder.config.vocab_size // 2)
    decoder.forward(ids, positions, positions[:1], run_layer)
    _require(attended == list(range(decoder.shape.layers)), "not every layer attends exactly once")
