"""Adapters and unfinished runs that a released version wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.errors import InputError
from support import DEVICE, model

STORED = Path(__file__).parent / "stored/format1"
SMALL = {"rows": 12, "updates": 8, "batch_size": 2, "held_out": 2, "max_draft_tokens": 6}
CUT_DOWN = {"stages__pacing__updates": 4, "bridge__layers": 2} | {
    f"stages__{stage}__{name}": value
    for stage in ("reconstruction", "follow", "task")
    for name, value in SMALL.items()
}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's gradients are not reproducible")
def test_an_unfinished_run_ends_with_the_recipe_that_it_began_with(train):
    work = shutil.copytree(STORED / "unfinished.work", train.folder / "old.work")
    run = json.loads((work / "run.json").read_text())
    # A local model's fingerprint covers its folder's name and its files' times.
    run |= {"sharer": [model("qwen2").fingerprint], "receiver": [model("qwen3").fingerprint]}
    (work / "run.json").write_text(json.dumps(run))
    with pytest.raises(InputError, match=r"other settings \(stages\)"):
        train("old", "quick", sharers=["qwen2"], **CUT_DOWN | {"stages__task__guard": 0})

    result = train("old", "quick", sharers=["qwen2"], **CUT_DOWN)
    assert "Resuming after update 8" in result.stderr
    resumed, unbroken = load_adapter(str(train.folder / "old")), load_adapter(str(STORED / "paced"))
    assert resumed.paced_layers == unbroken.paced_layers == [2, 3]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-3, rtol=1e-2)
