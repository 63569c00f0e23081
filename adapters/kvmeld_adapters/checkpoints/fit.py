"""Whether an adapter fits a pair of models."""

from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.checkpoints.card import describe_shape
from kvmeld_adapters.draft_kv.bridge import Bridge
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel, can_share_ids


def check_fit(adapter: Bridge | Fuser, sharer: LanguageModel, receiver: LanguageModel) -> None:
    """Refuse models whose KV is not the shape that the adapter was made for."""
    config = adapter.config
    for role, wanted, model, deepest in (
        ("receiver", config.receiver, receiver, max(config.receiver_layers)),
        ("sharer", config.sharer, sharer, max(config.sharer_layers)),
    ):
        actual = model.spec
        if (
            wanted.kv_width != actual.kv_width
            or wanted.kv_heads not in (None, actual.kv_heads)
            or wanted.layers not in (None, actual.layers)
            or deepest >= model.shape.layers
        ):
            raise InputError(
                f"the adapter needs a {role} with {describe_shape(wanted)} and uses its layer "
                f"{deepest}, but {model.name} has {describe_shape(actual)}"
            )
    if isinstance(adapter, Bridge) and adapter.paced_layers and not can_share_ids(sharer, receiver):
        raise InputError(
            f"the bridge's paced layers follow the draft token by token, but {sharer.name} and "
            f"{receiver.name} have different vocabularies"
        )
