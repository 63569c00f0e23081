"""The paper's two ways to give each receiver layer a sharer layer."""


def terminal(receiver_depth: int, sharer_depth: int) -> dict[int, int]:
    """Pair from the output end. Layers left over read the sharer's first."""
    return {layer: max(0, layer + sharer_depth - receiver_depth) for layer in range(receiver_depth)}


def depth_normalised(receiver_depth: int, sharer_depth: int) -> dict[int, int]:
    """Pair by relative depth. Ties go to the shallower layer."""

    def nearest(layer: int) -> int:
        target = layer * (sharer_depth - 1)
        return min(range(sharer_depth), key=lambda s: abs(s * (receiver_depth - 1) - target))

    return {layer: nearest(layer) for layer in range(receiver_depth)}
