/* These types are the same for every Tensorkiln library, so one program can include several headers. */
#ifndef KILN_ABI_VERSION
#define KILN_ABI_VERSION 1
/* A header of release 0.1.0 that is included after this one would repeat some of the types without these two macros. */
#define KILN_HAS_PROFILE 1
#define KILN_HAS_DEVICES 1

#include <stddef.h>
#include <stdint.h>

/* Most functions return one of these statuses. Later versions may add failures. */
typedef int32_t kiln_status;
enum {
    KILN_OK = 0,
    KILN_BAD_ARGUMENT = 1,   /* A null pointer, a bad option, or a handle of another library. */
    KILN_BAD_TENSOR = 2,     /* The wrong number of tensors, or a wrong dtype, shape, capacity or address. */
    KILN_BAD_DATA = 3,       /* Values that the model cannot take, such as an index out of bounds. */
    KILN_BAD_WEIGHTS = 4,    /* The weights file is unreadable, damaged, or from another build. */
    KILN_BAD_CPU = 5,        /* This CPU lacks a feature that the library was built for. */
    KILN_NO_RESOURCES = 6,   /* Memory or threads were refused. */
    KILN_BUSY = 7,           /* The context is in another call. */
    KILN_BACKEND_FAILED = 8, /* A backend's own library reported a failure. */
    KILN_NO_DEVICE = 9,      /* This process has no driver or device that can run the library. */
    KILN_DEVICE_FAILED = 10, /* A device or its driver reported a failure. */
    KILN_STOPPED = 11        /* The function given to `stop_when` ended the run. */
};

/* Element types, as ONNX numbers them. A bool is one byte that holds 0 or 1, and 4 bits are the low half of one. */
enum {
    KILN_FLOAT32 = 1,
    KILN_UINT8 = 2,
    KILN_INT8 = 3,
    KILN_UINT16 = 4,
    KILN_INT16 = 5,
    KILN_INT32 = 6,
    KILN_INT64 = 7,
    KILN_BOOL = 9,
    KILN_FLOAT16 = 10,
    KILN_FLOAT64 = 11,
    KILN_UINT32 = 12,
    KILN_UINT64 = 13,
    KILN_BFLOAT16 = 16,
    KILN_FLOAT8_E4M3FN = 17,
    KILN_FLOAT8_E4M3FNUZ = 18,
    KILN_FLOAT8_E5M2 = 19,
    KILN_FLOAT8_E5M2FNUZ = 20,
    KILN_UINT4 = 21,
    KILN_INT4 = 22,
    KILN_FLOAT8_E8M0FNU = 24
};

#define KILN_MAX_RANK 16

/* A dense, row-major tensor in the caller's memory. */
typedef struct kiln_tensor {
    void *data; /* The data is aligned to the size of an element. It may be NULL if there are no elements. */
    int32_t dtype;
    int32_t rank;
    int64_t shape[KILN_MAX_RANK];
    size_t capacity; /* How many bytes there are at `data`. */
} kiln_tensor;

/* Zero a struct of options and set `size` to its sizeof. Zero is the default of every other field. */
typedef struct kiln_load_options {
    size_t size;
    size_t skip_checksum; /* If it is not 0, loading does not read the weights, and so does not notice damage. */
} kiln_load_options;

typedef struct kiln_context_options {
    size_t size;
    size_t threads; /* This counts the caller's thread. The default is one for each CPU that the process may use. */
} kiln_context_options;

typedef struct kiln_model kiln_model;     /* The weights. Any number of threads and contexts may share them. */
typedef struct kiln_context kiln_context; /* Working memory and threads. It serves one call at a time. */

/* This is the total time of one kernel within one region. placement.json has both under the same names. */
typedef struct kiln_timing {
    const char *kernel;
    int32_t region;
    uint64_t launches;
    double seconds;
} kiln_timing;

/* The timings are totals over `runs` runs. */
typedef struct kiln_profile {
    uint64_t runs;
    size_t count;
    const kiln_timing *timings;
} kiln_profile;

#endif
