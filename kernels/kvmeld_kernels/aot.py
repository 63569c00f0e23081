"""Ahead-of-time compilation for the CPU, cached on disk under a digest of the graph.

The result has no guards and fits any size along its varying axes, so nothing can compile later.
"""

import hashlib
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kvmeld_kernels import linear
from kvmeld_kernels.folders import cache_home

Function = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {"assert_indirect_indexing": False, "cpp.dynamic_threads": True}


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


def compile_function(function: Function, inputs: Sequence[Input]) -> Function:
    """`function` must take every tensor that it uses as an input. Calls empty their list."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
            path = _build(function, inputs)
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run
    except Exception as error:
        raise CompileError(str(error).strip().partition("\n")[0]) from error


def _build(function: Function, inputs: Sequence[Input]) -> Path:
    examples = [torch.empty(shape, dtype=dtype) for dtype, shape, _ in inputs]
    dynamic = [dict.fromkeys(each.varies, torch.export.Dim.DYNAMIC) for each in inputs]
    program = torch.export.export(_Module(function), (examples,), dynamic_shapes=(dynamic,))
    processor = sorted(torch.cpu.get_capabilities().items())
    key = repr((program.graph_module.code, inputs, _OPTIONS, torch.__version__, processor))
    root = cache_home()
    path = root / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        linear.teach_inductor()
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            built = torch._inductor.aoti_compile_and_package(
                program, package_path=f"{scratch}/code.pt2", inductor_configs=dict(_OPTIONS)
            )
            Path(built).replace(path)
    return path
