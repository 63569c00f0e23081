"""The Cache-to-Cache authors' format: `config.json`, and a file for each layer under `final/`."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, RootModel, ValidationError
from torch import Tensor

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.checkpoints.pickles import read_pickle
from kvmeld_adapters.config import FuserConfig, ModelSpec
from kvmeld_adapters.errors import InputError, explain

LAYER_MAP = "projector_config.json"

_Schema = TypeVar("_Schema", bound=BaseModel)
_Sources = Annotated[list[tuple[NonNegativeInt, NonNegativeInt]], Field(min_length=1)]


class _Models(BaseModel):
    base_model: str | None = None
    teacher_model: str | None = None
    is_do_alignment: bool = False
    alignment_strategy: Literal["first", "longest"] | None = None


class _Recipe(BaseModel):
    model: _Models = _Models()


class _LayerMap(RootModel[dict[int, dict[int, dict[NonNegativeInt, _Sources]]]]):
    """Receiver, sharer, receiver layer -> (sharer layer, projector index) pairs."""


class _Sizes(BaseModel, frozen=True):
    source_dim: PositiveInt
    target_dim: PositiveInt
    source_num_heads: PositiveInt
    target_num_heads: PositiveInt
    hidden_dim: PositiveInt = 1024
    intermediate_dim: PositiveInt = 1024
    num_layers: PositiveInt = 3


class _Projector(BaseModel):
    kind: Literal["C2CProjector"] = Field(alias="class")
    init_args: _Sizes


def read(folder: Path) -> Fuser:
    """`folder` holds the projectors; the recipe, if there is one, lies beside it."""
    recipe = folder.parent / "config.json"
    models = (_read_json(recipe, _Recipe) if recipe.exists() else _Recipe()).model
    listed = _read_json(folder / LAYER_MAP, _LayerMap).root.get(0, {}).get(1)
    if not listed:
        raise InputError(f"{LAYER_MAP} lists no layers under '0', '1'")
    sources = {layer: listed[layer][0] for layer in sorted(listed)}
    files = [folder / f"projector_{index}.pt" for _, index in sources.values()]
    sizes, *others = {_read_json(f.with_suffix(".json"), _Projector).init_args for f in files}
    if others:
        raise InputError("its projectors differ in size from layer to layer")
    fuser = native.empty(
        FuserConfig(
            sharer=_spec(models.teacher_model, sizes.source_num_heads, sizes.source_dim),
            receiver=_spec(models.base_model, sizes.target_num_heads, sizes.target_dim),
            layer_map={layer: source for layer, (source, _) in sources.items()},
            alignment=(models.alignment_strategy or "first") if models.is_do_alignment else "none",
            hidden_dim=sizes.hidden_dim,
            intermediate_dim=sizes.intermediate_dim,
            depth=sizes.num_layers,
        )
    )
    assert isinstance(fuser, Fuser)
    fuser.load_state_dict(_stack(fuser, files), assign=True)
    return fuser


def _read_json(path: Path, schema: type[_Schema]) -> _Schema:
    try:
        return schema.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise InputError(f"{path.name}: {explain(error)}") from error


def _spec(name: str | None, heads: int, head_dim: int) -> ModelSpec:
    return ModelSpec(name=name, kv_heads=heads, kv_width=heads * head_dim)


def _stack(fuser: Fuser, files: list[Path]) -> dict[str, Tensor]:
    shapes = {name: tensor.shape for name, tensor in fuser.state_dict().items()}
    ours = {
        f"{kind}_{_their_name(name)}": (name, half)
        for name in shapes
        for half, kind in enumerate(("key", "value"))
    }
    stacked: dict[str, Tensor] = {}
    for layer, file in enumerate(files):
        tensors = read_pickle(file)
        tensors.pop("gate_temperature", None)
        native.check_tensors(file.name, tensors, {k: shapes[v][1:] for k, (v, _) in ours.items()})
        for theirs, (name, half) in ours.items():
            if name not in stacked:
                stacked[name] = tensors[theirs].new_empty(shapes[name])
            stacked[name][2 * layer + half] = tensors[theirs].detach()
    return stacked


def _their_name(name: str) -> str:
    for ours, theirs in (
        (".norm", ".norm.weight"),
        (".up", ".w1.weight"),
        (".down", ".w2.weight"),
        ("input", "in"),
        ("trunk", "mlp1.blocks.0"),
        ("update_blocks", "proj_mlp2.blocks"),
        ("update_out", "proj_out"),
        ("weight_block", "scalar_mlp2.blocks.0"),
        ("weight_out", "scalar_head"),
    ):
        name = name.replace(ours, theirs)
    return name
