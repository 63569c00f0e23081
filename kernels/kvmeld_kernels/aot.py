"""Ahead-of-time compilation with Inductor: to C++ for a CPU, and to Triton for CUDA.

The result has no guards and fits any size along its varying axes, so nothing can compile later.
It is cached on disk, for a CPU under a digest of the graph, and rebuilt if that file is damaged.
"""

import hashlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from kvmeld_kernels import linear
from kvmeld_kernels.folders import cache_home

Function = Callable[[list[Tensor]], list[Tensor]]

TYPICAL_ROWS = 4

_CPU = torch.device("cpu")
_OPTIONS = {
    "assert_indirect_indexing": False,
    "cpp.dynamic_threads": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}


class Input(NamedTuple):
    """A contiguous input of a typical size."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    varies: tuple[int, ...] = ()


class CompileError(RuntimeError):
    """Usually, there is no C++ compiler."""


class _Module(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.function(inputs)


def compile_function(
    function: Function, inputs: Sequence[Input], device: torch.device = _CPU
) -> Function:
    """`function` must take every tensor that it uses as an input. Calls may empty their list."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
            examples = [torch.empty(shape, dtype=kind, device=device) for kind, shape, _ in inputs]
            dynamic = [dict.fromkeys(each.varies, torch.export.Dim.DYNAMIC) for each in inputs]
            program = torch.export.export(_Module(function), (examples,), dynamic_shapes=(dynamic,))
            return _for_cpu(program, inputs) if device.type == "cpu" else _for_cuda(program, inputs)
    except Exception as error:
        raise CompileError(
            f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        ) from error


def _for_cuda(program: ExportedProgram, inputs: Sequence[Input]) -> Function:
    """Its launches stay in Python, which needs no CUDA toolkit. A CUDA graph hides their cost."""
    graph = program.graph_module
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    compiled = torch._inductor.standalone_compile(graph, fakes, dynamic_shapes="from_graph")
    return lambda tensors: compiled(*tensors)


def _for_cpu(program: ExportedProgram, inputs: Sequence[Input]) -> Function:
    processor = sorted(torch.cpu.get_capabilities().items())
    key = repr((program.graph_module.code, inputs, _OPTIONS, torch.__version__, processor))
    root = cache_home()
    path = root / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"
    if not _is_intact(path):
        root.mkdir(parents=True, exist_ok=True)
        linear.teach_inductor()
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            built = torch._inductor.aoti_compile_and_package(
                program, package_path=f"{scratch}/code.pt2", inductor_configs=dict(_OPTIONS)
            )
            Path(built).replace(path)
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run


def _is_intact(package: Path) -> bool:
    """A package is a zip archive, with a checksum for each member. A damaged one could crash."""
    try:
        with zipfile.ZipFile(package) as archive:
            return bool(archive.namelist()) and archive.testzip() is None
    except Exception:  # it is missing, or damaged in a way that zipfile has no single error for
        return False
