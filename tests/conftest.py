"""`--engine vllm` runs the tests marked `any_engine` or `vllm` on vLLM, and no others."""

import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["embedded", "vllm"], default="embedded")
    parser.addoption("--long", action="store_true", help="run the soak and the Ray cluster instead")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if config.getoption("long") or "long" in marks:
            return config.getoption("long") and "long" in marks
        on_vllm = config.getoption("engine") == "vllm"
        return "any_engine" in marks or ("vllm" in marks) == on_vllm

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMELD_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def engine_name(request):
    return request.config.getoption("engine")


@pytest.fixture(scope="session")
def engine(engine_name):
    """All five conformance models, with small chunks, and pages for only a few requests."""
    import support
    from kvmeld.engines.embedded.pages import Pages
    from kvmeld.engines.embedded.scheduler import Scheduler

    models = [support.model(case["model"].removeprefix("models/")) for case in support.MODEL_CASES]
    side_layers = {lm: range(lm.shape.layers) for lm in models}
    if engine_name == "vllm":
        scarce = {"block_size": 32, "num_gpu_blocks_override": 11}
        engine = support.start_vllm(side_layers, scarce, max_model_len=256, step_tokens=48)
    else:
        engine = support.start_embedded(side_layers, max_model_len=256, page_size=4)
        for runner in engine.runners.values():
            runner.scheduler = Scheduler(Pages(80), page_size=4, step_tokens=48)
    yield engine
    engine.close()


@pytest.fixture
def uncompiled(monkeypatch):
    from kvmeld.engines.embedded.engine import EmbeddedEngine

    monkeypatch.setattr(EmbeddedEngine, "_compile", lambda self, model: None)


@pytest.fixture
def train(tmp_path, uncompiled):
    from trainer import Trainer

    return Trainer(tmp_path)


@pytest.fixture
def learners(monkeypatch):
    """Each run's learner, with the examples and weights that it ended with."""
    from kvmeld_adapters.training.steps import Steps

    seen, init = [], Steps.__init__

    def record(self, learner, *rest):
        seen.append(learner)
        init(self, learner, *rest)

    monkeypatch.setattr(Steps, "__init__", record)
    return seen


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """One server for every conformance case, which needs a key. Its log is the file `log`."""
    import yaml

    from served import BRIDGED, SMALL, serving
    from support import CASES, entry_for

    folder, entries = tmp_path_factory.mktemp("server"), [*map(entry_for, CASES.values())]
    entries.append(entry_for(BRIDGED) | {"name": "smollm2"})  # which the examples ask for
    (folder / "kvmeld.yaml").write_text(yaml.safe_dump({"models": entries}))
    flags = "--config", folder / "kvmeld.yaml", "--api-key=sesame", "--api-key=other", *SMALL
    with (folder / "log").open("w") as log, serving(*flags, "--log-format=json", log=log) as client:
        client.headers["Authorization"], client.log = "Bearer sesame", folder / "log"
        yield client
