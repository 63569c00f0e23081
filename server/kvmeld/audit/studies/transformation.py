"""The cache-transformation oracle: can a small MLP map one model's KV onto the other's?"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE

from kvmeld.audit.studies.fusion import LastLayers
from kvmeld.audit.summary import Json
from kvmeld_adapters.c2c.fuser import Projector

_HIDDEN, _UPDATES, _BATCH_TOKENS = 512, 300, 256
_POINTS, _PERPLEXITY = 300, 50


def transformation(rows: Sequence[LastLayers], seed: int) -> Json:
    """Trained on three quarters of the rows. Errors and points are from the rest."""
    torch.manual_seed(seed)
    cut = len(rows) - max(len(rows) // 4, 1)
    (x, y), (test_x, test_y) = (
        [torch.cat(side, dim=1) for side in zip(*part, strict=True)]
        for part in (rows[:cut], rows[cut:])
    )
    centre, spread, mean = x.mean(1, True), x.std(1, keepdim=True) + 1e-6, y.mean(1, True)
    mlp = Projector(2, x.shape[2], _HIDDEN, y.shape[2])
    optimizer = torch.optim.AdamW(mlp.parameters(), 1e-3)
    for _ in range(_UPDATES):
        batch = torch.randint(x.shape[1], (_BATCH_TOKENS,))
        F.mse_loss(mlp((x[:, batch] - centre) / spread) + mean, y[:, batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        mapped = mlp((test_x - centre) / spread) + mean

    shown, width = torch.randperm(test_x.shape[1])[:_POINTS], max(x.shape[2], y.shape[2])
    spaces = {"sharer": test_x, "mapped": mapped, "receiver": test_y}
    result = {}
    for half, name in enumerate(("keys", "values")):
        points = torch.cat(
            [F.pad(kv[half, shown], (0, width - kv.shape[2])) for kv in spaces.values()]
        )
        flat = TSNE(perplexity=min(_PERPLEXITY, len(shown)), random_state=seed).fit_transform(
            points.numpy()
        )
        result[name] = {
            "error": float((mapped - test_y)[half].square().mean()),
            "error_of_the_mean": float((mean - test_y)[half].square().mean()),
            "tsne": dict(
                zip(spaces, flat.reshape(len(spaces), -1, 2).round(2).tolist(), strict=True)
            ),
        }
    return result
