"""Describes how the languages of devices differ from C, and from each other."""

from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Dialect:
    """Holds a language's spelling of each construct. The `{}` in `kernel` takes the number of threads in a block,
    and those in `shared_array` the array's declaration and its alignment."""

    name: str
    reserved: frozenset[str]
    long_suffix: str
    inline_qualifiers: str
    kernel: str
    global_space: str
    shared_space: str
    shared_array: str
    restrict: str
    block_index: str
    thread_index: str
    barrier: str


_NUMBERS = "bool char uchar short ushort int uint long ulong longlong ulonglong half float double quad"
_VECTORS = " ".join(map("".join, product(_NUMBERS.split(), ["", "1", "2", "3", "4", "8", "16"])))

# A variable may hide a built-in function, since kernels call only helpers and what a dialect names.
_OPENCL_WORDS = """
    global local constant private generic kernel read_only write_only read_write uniform pipe complex imaginary
    vec_step image1d_t image1d_array_t image1d_buffer_t image2d_t image2d_array_t image2d_depth_t image3d_t sampler_t
    event_t ptrdiff_t intptr_t uintptr_t barrier get_group_id get_local_id
"""
_CUDA_WORDS = """
    alignas alignof and and_eq bitand bitor catch char8_t char16_t char32_t class co_await co_return co_yield compl
    concept const_cast consteval constexpr constinit decltype delete dynamic_cast explicit export friend mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public reinterpret_cast requires
    static_assert static_cast template this thread_local throw try typeid typename using virtual wchar_t xor xor_eq dim3
"""

OPENCL = Dialect(
    name="opencl",
    reserved=frozenset(f"{_OPENCL_WORDS} {_VECTORS}".split()),
    long_suffix="L",
    inline_qualifiers="static inline",
    kernel="__kernel __attribute__((reqd_work_group_size({}, 1, 1))) void",
    global_space="__global ",
    shared_space="__local ",
    shared_array="__local {} __attribute__((aligned({})));",
    restrict="restrict",
    block_index="get_group_id(0)",
    thread_index="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
)

CUDA = Dialect(
    name="cuda",
    reserved=frozenset(f"{_CUDA_WORDS} {_VECTORS}".split()),
    long_suffix="LL",
    inline_qualifiers="static __device__ __forceinline__",
    kernel='extern "C" __global__ void __launch_bounds__({})',
    global_space="",
    shared_space="",
    shared_array="__shared__ {} __attribute__((aligned({})));",
    restrict="__restrict__",
    block_index="blockIdx.x",
    thread_index="threadIdx.x",
    barrier="__syncthreads();",
)

DIALECTS = {dialect.name: dialect for dialect in (OPENCL, CUDA)}
