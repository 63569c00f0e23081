"""Compiles the Triton kernels to sm_90 machine code, through their real launchers, with no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvmeld_kernels import paged_triton
from kvmeld_kernels.paged import Reads

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.long: "*i64"}
CONSUMER_SHARED_MEMORY = 99 * 1024


class Compiling:
    """Stands in for a kernel: a launch compiles it for those arguments."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, num_stages=3, **constants):
        signature, aligned = {}, {}
        for index, (name, value) in enumerate(zip(self.kernel.arg_names, arguments, strict=False)):
            if value is None:
                constants[name] = None
            elif isinstance(value, torch.Tensor):
                signature[name] = POINTERS[value.dtype]
            else:
                signature[name] = "fp32" if isinstance(value, float) else "i32"
            if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0):
                aligned[(index,)] = [["tt.divisibility", 16]]
        signature = {name: signature.get(name, "constexpr") for name in self.kernel.arg_names}
        compiled = triton.compile(
            ASTSource(self.kernel, signature, constants, aligned),
            target=GPUTarget("cuda", 90, 32),
            options={"num_stages": num_stages},
        )
        assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= CONSUMER_SHARED_MEMORY, compiled.metadata.shared
        print(f"{self.kernel.__name__} for sm_90: {compiled.metadata.shared} bytes shared")


paged_triton.write_kernel = Compiling(paged_triton.write_kernel)
paged_triton.attention_kernel = Compiling(paged_triton.attention_kernel)
for dtype, group, dim in [
    (torch.bfloat16, 4, 128),
    (torch.bfloat16, 2, 256),
    (torch.float32, 7, 64),
]:
    q, k = torch.empty(2, 2 * group, dim, dtype=dtype), torch.empty(2, 2, dim, dtype=dtype)
    cache, rope = torch.empty(4, 2, 2, 16, dim, dtype=dtype), (k[None, :, 0], k[None, :, 0])
    vector = torch.zeros(2, dtype=torch.long)
    paged_triton.write_kv(cache, vector, k, k)
    for most_queries in (1, 2):
        reads = Reads(vector[None], vector, vector, vector, 16, most_queries)
        out = paged_triton.paged_attention(q, cache, reads, 0.1)
        paged_triton.add_side_attention(out, q, rope, cache, reads)
