/* Declares the part of OpenCL 1.2 that opencl.c uses, so that it builds without the SDK. Every handle is a `void *`. */
#ifndef KILN_OPENCL_API_H
#define KILN_OPENCL_API_H

#include <stddef.h>
#include <stdint.h>

enum {
    CL_SUCCESS = 0,
    CL_COMPILER_NOT_AVAILABLE = -3,
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_INVALID_BUILD_OPTIONS = -43,

    CL_DEVICE_TYPE_CPU = 1 << 1,
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_DEVICE_TYPE_ACCELERATOR = 1 << 3,
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_MEM_READ_ONLY = 1 << 2,

    CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DEVICE_DOUBLE_FP_CONFIG = 0x1032,
    CL_CONTEXT_PLATFORM = 0x1084,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2
};

#define OPENCL_FUNCTIONS(X)                                                                                            \
    X(int32_t, clGetPlatformIDs, uint32_t room, void **platforms, uint32_t *count)                                     \
    X(int32_t, clGetPlatformInfo, void *platform, uint32_t what, size_t room, void *value, size_t *bytes)              \
    X(int32_t, clGetDeviceIDs, void *platform, uint64_t types, uint32_t room, void **devices, uint32_t *count)         \
    X(int32_t, clGetDeviceInfo, void *device, uint32_t what, size_t room, void *value, size_t *bytes)                  \
    X(void *, clCreateContext, const intptr_t *properties, uint32_t count, void *const *devices, void *callback,       \
      void *data, int32_t *error)                                                                                      \
    X(int32_t, clReleaseContext, void *context)                                                                        \
    X(void *, clCreateProgramWithSource, void *context, uint32_t count, const char *const *texts,                      \
      const size_t *lengths, int32_t *error)                                                                           \
    X(int32_t, clBuildProgram, void *program, uint32_t count, void *const *devices, const char *options,               \
      void *callback, void *data)                                                                                      \
    X(int32_t, clGetProgramBuildInfo, void *program, void *device, uint32_t what, size_t room, void *value,            \
      size_t *bytes)                                                                                                   \
    X(int32_t, clReleaseProgram, void *program)                                                                        \
    X(void *, clCreateKernel, void *program, const char *name, int32_t *error)                                         \
    X(int32_t, clGetKernelWorkGroupInfo, void *kernel, void *device, uint32_t what, size_t room, void *value,          \
      size_t *bytes)                                                                                                   \
    X(int32_t, clSetKernelArg, void *kernel, uint32_t position, size_t bytes, const void *value)                       \
    X(int32_t, clReleaseKernel, void *kernel)                                                                          \
    X(void *, clCreateBuffer, void *context, uint64_t flags, size_t bytes, void *contents, int32_t *error)             \
    X(int32_t, clReleaseMemObject, void *buffer)                                                                       \
    X(void *, clCreateCommandQueue, void *context, void *device, uint64_t properties, int32_t *error)                  \
    X(int32_t, clReleaseCommandQueue, void *queue)                                                                     \
    X(int32_t, clEnqueueWriteBuffer, void *queue, void *buffer, uint32_t blocking, size_t offset, size_t bytes,        \
      const void *from, uint32_t event_count, void *const *events, void **event)                                       \
    X(int32_t, clEnqueueReadBuffer, void *queue, void *buffer, uint32_t blocking, size_t offset, size_t bytes,         \
      void *to, uint32_t event_count, void *const *events, void **event)                                               \
    X(int32_t, clEnqueueNDRangeKernel, void *queue, void *kernel, uint32_t rank, const size_t *offset,                 \
      const size_t *global, const size_t *local, uint32_t event_count, void *const *events, void **event)              \
    X(int32_t, clFlush, void *queue)                                                                                   \
    X(int32_t, clFinish, void *queue)

#endif
