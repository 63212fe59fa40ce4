"""The runtime declares what it uses of CUDA's driver itself. A C compiler holds that against NVIDIA's own header."""

from compiler.bundle.toolchain import RUNTIME
from tests.bundle.programs import need, run
from tests.support.emulator import nvidia_headers

CHECKS = """
#define _GNU_SOURCE
#include <cuda.h>
#include <stddef.h>

#include "cuda.c"

#define SAME_TYPE(ours, theirs) _Static_assert(__builtin_types_compatible_p(ours, typeof(theirs)), #ours);
#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours);
#define FIELD(ours, theirs) \\
    SAME(offsetof(cu_launch, ours), offsetof(CUDA_KERNEL_NODE_PARAMS, theirs)) \\
    SAME(sizeof(((cu_launch *)0)->ours), sizeof(((CUDA_KERNEL_NODE_PARAMS *)0)->theirs))

SAME(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY)
SAME(NO_DEVICE, CUDA_ERROR_NO_DEVICE)
SAME(UNSUPPORTED_PTX_VERSION, CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
SAME(CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
SAME(CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
SAME(MOST_SHARED_BYTES, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
SAME(DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
SAME(STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING)
SAME(LEGACY_STREAM, CU_STREAM_LEGACY)
SAME(EVENT_WITHOUT_TIMING, CU_EVENT_DISABLE_TIMING)
SAME(CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED)
SAME(MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
SAME(PINNED, CU_MEMORYTYPE_HOST)
SAME(ON_CARD, CU_MEMORYTYPE_DEVICE)
SAME(PROGRAMMATIC_PORT, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)
SAME(PROGRAMMATIC_EDGE, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)

SAME(sizeof(cu_edge), sizeof(CUgraphEdgeData))
SAME(offsetof(cu_edge, from_port), offsetof(CUgraphEdgeData, from_port))
SAME(offsetof(cu_edge, type), offsetof(CUgraphEdgeData, type))
SAME(sizeof(cu_launch), sizeof(CUDA_KERNEL_NODE_PARAMS))
FIELD(function, func) FIELD(grid[0], gridDimX) FIELD(grid[2], gridDimZ) FIELD(block[0], blockDimX)
FIELD(block[2], blockDimZ) FIELD(shared_bytes, sharedMemBytes) FIELD(parameters, kernelParams) FIELD(extra, extra)
FIELD(kernel, kern) FIELD(context, ctx)

/* The header makes an outdated name a macro for the current one, which is longer. */
#define TEXT(name) #name
#define cu_edge CUgraphEdgeData
#define cu_launch CUDA_KERNEL_NODE_PARAMS
#define FUNCTION(name, ...) SAME_TYPE(cu_result(__VA_ARGS__), name) SAME(sizeof #name, sizeof TEXT(name))
DRIVER_FUNCTIONS(FUNCTION)
LATER_FUNCTIONS(FUNCTION)
"""


def test_types_numbers_and_symbols_are_those_of_cuda_h():
    need("gcc")
    flags = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-I", nvidia_headers(), "-iquote", RUNTIME]
    assert run("gcc", *flags, "-xc", "-", input=CHECKS) == ""
