/* Tests a bundle where it is deployed. The program runs the inputs recorded in selftest.bin through the library beside
   it, compares the outputs with the recorded ones, and prints the latency. On request it also writes a profile of the
   kernels in the first case.

   selftest.bin is a sequence of little-endian 8-byte fields. Text and data are padded to a multiple of 8 bytes.

       file    = "KILNTEST" format name:text inputs outputs cases case...
       case    = name:text, a tensor for each input, then for each output: name:text compared [answer]
       answer  = rtol:double slack:double tensor
       tensor  = dtype rank dimension... data
       text    = data, which ends with a zero byte
       data    = length byte...

   A value is right if |got - want| <= rtol * |want| + slack. NaN and infinities must coincide.

   The compiler uses `--serve FOLDER` to verify a library that it cannot load itself. The standard input then has the
   fields of a file up to `outputs`, and for each run any one byte and the inputs. Loading and each run are answered by

       reply   = status, and then the error as text, or the outputs as tensors  */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln_types.h"
#include "systems/selftest.h"

#define FORMAT 2
#define MOST_TIMINGS 101
#define TIMING_SECONDS 0.5

typedef kiln_status tensor_call(kiln_context *, const kiln_tensor *, size_t, kiln_tensor *, size_t);

static struct {
    kiln_status (*check_cpu)(void);
    kiln_status (*load)(const char *, const kiln_load_options *, kiln_model **);
    kiln_status (*context_create)(const kiln_model *, const kiln_context_options *, kiln_context **);
    tensor_call *output_shapes, *run;
    kiln_status (*profile_start)(kiln_context *), (*profile_stop)(kiln_context *, kiln_profile *);
    const char *(*last_error)(void);
    void (*context_free)(kiln_context *);
    void (*free)(kiln_model *);
    /* These are NULL if the library uses no device. */
    const char *(*device_name)(const kiln_model *, size_t), *(*device_type)(const kiln_model *, size_t);
    /* These are NULL unless the library has several levels. */
    kiln_status (*load_level)(const char *, const char *, const kiln_load_options *, kiln_model **);
    const char *(*level_name)(const kiln_model *);
} api;

static struct {
    size_t threads;
    const char *profile, *level, *serve;
    bool only_checks_cpu;
} flags;

static FILE *recording;
static size_t input_count, output_count;

__attribute__((noreturn, format(printf, 1, 2))) static void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fflush(stdout);
    fputs("selftest: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

static void *allocate(uint64_t count, size_t each) {
    void *memory = count < SIZE_MAX ? calloc((size_t)count + 1, each) : NULL;
    if (!memory) die("There is no memory for %" PRIu64 " elements.", count);
    return memory;
}

/* The bundle's files */

/* Returns the path of a file in the bundle's folder. The text is valid until the next call. */
static const char *bundle_path(const char *prefix, const char *name, const char *suffix) {
    static char path[PATH_BYTES + 128];
    if (flags.serve) snprintf(path, PATH_BYTES, "%.*s/", PATH_BYTES - 2, flags.serve);
    else if (!find_own_path(path)) die("This program cannot find its own folder: %s.", strerror(errno));
    char *file = strrchr(path, '/') + 1;
    snprintf(file, sizeof path - (size_t)(file - path), "%s%s%s", prefix, name, suffix);
    return path;
}

static void *look_up(void *library, const char *name, const char *function) {
    char symbol[128];
    snprintf(symbol, sizeof symbol, "%s_%s", name, function);
    return find_function(library, symbol);
}

#define FIND(function) (api.function = look_up(library, name, #function))

static void find_api(const char *name) {
    void *library = open_library(bundle_path(LIBRARY_PREFIX, name, LIBRARY_SUFFIX));
    bool is_whole = library && FIND(check_cpu) && FIND(load) && FIND(context_create) && FIND(output_shapes) &&
                    FIND(run) && FIND(profile_start) && FIND(profile_stop) && FIND(last_error) && FIND(context_free) &&
                    FIND(free);
    if (!is_whole) die("%s.", library_error());
    if (FIND(device_name)) FIND(device_type);
    if (FIND(load_level)) FIND(level_name);
}

static kiln_status new_context(kiln_model *model, kiln_context **context) {
    kiln_context_options options = {sizeof options, flags.threads};
    return api.context_create(model, &options, context);
}

static kiln_status start(kiln_model **model, kiln_context **context) {
    if (flags.level && !api.load_level) die("--level is for a library of several levels, and this has one.");
    const char *weights = bundle_path("", "weights", ".bin");
    kiln_status status = flags.level ? api.load_level(weights, flags.level, NULL, model) : api.load(weights, NULL, model);
    return status == KILN_OK ? new_context(*model, context) : status;
}

/* The recording */

static size_t element_bytes(int32_t dtype) {
    switch (dtype) {
    case KILN_FLOAT16: case KILN_BFLOAT16: case KILN_INT16: case KILN_UINT16: return 2;
    case KILN_FLOAT32: case KILN_INT32: case KILN_UINT32: return 4;
    case KILN_FLOAT64: case KILN_INT64: case KILN_UINT64: return 8;
    default: return 1;
    }
}

static size_t element_count(const kiln_tensor *tensor) {
    size_t count = 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

static void read_bytes(void *into, size_t bytes) {
    if (fread(into, 1, bytes, recording) != bytes) die("selftest.bin is truncated.");
}

static uint64_t read_number(void) {
    uint64_t number;
    read_bytes(&number, sizeof number);
    return number;
}

static void *read_data(size_t *bytes) {
    uint64_t length = read_number(), padding;
    void *data = allocate(length, 1);
    read_bytes(data, (size_t)length);
    read_bytes(&padding, -length % 8);
    if (bytes) *bytes = (size_t)length;
    return data;
}

static kiln_tensor read_tensor(void) {
    kiln_tensor tensor = {.dtype = (int32_t)read_number()};
    uint64_t rank = read_number();
    if (rank > KILN_MAX_RANK) die("selftest.bin is damaged.");
    tensor.rank = (int32_t)rank;
    read_bytes(tensor.shape, (size_t)rank * sizeof *tensor.shape);
    tensor.data = read_data(&tensor.capacity);
    if (tensor.capacity != element_count(&tensor) * element_bytes(tensor.dtype)) die("selftest.bin is damaged.");
    return tensor;
}

/* Comparing */

/* Describes a narrow float: its sign bit, the bits in its fraction, its exponent's bias, and its largest finite value.
   The pattern after `largest` is infinity if the fraction is 0 there. In an `fnuz` type, minus zero means NaN. */
typedef struct float_format {
    int sign, fraction_bits, bias, largest;
} float_format;

static double decoded(int bits, float_format format) {
    const int magnitude = bits & (format.sign - 1), one = 1 << format.fraction_bits;
    const int exponent = magnitude / one, fraction = magnitude % one;
    if (bits == format.sign && format.largest == format.sign - 1) return NAN;
    double size = magnitude > format.largest ? (fraction ? NAN : INFINITY)
                  : exponent                 ? ldexp(one + fraction, exponent - format.bias - format.fraction_bits)
                                             : ldexp(fraction, 1 - format.bias - format.fraction_bits);
    return bits & format.sign ? -size : size;
}

static double value_at(const kiln_tensor *tensor, size_t i) {
    const void *data = tensor->data;
    const uint8_t *bytes = data;
    switch (tensor->dtype) {
    case KILN_FLOAT8_E4M3FN: return decoded(bytes[i], (float_format){0x80, 3, 7, 0x7e});
    case KILN_FLOAT8_E4M3FNUZ: return decoded(bytes[i], (float_format){0x80, 3, 8, 0x7f});
    case KILN_FLOAT8_E5M2: return decoded(bytes[i], (float_format){0x80, 2, 15, 0x7b});
    case KILN_FLOAT8_E5M2FNUZ: return decoded(bytes[i], (float_format){0x80, 2, 16, 0x7f});
    case KILN_FLOAT8_E8M0FNU: return bytes[i] == 0xff ? NAN : ldexp(1, bytes[i] - 127);
    case KILN_FLOAT16: return decoded(((const uint16_t *)data)[i], (float_format){0x8000, 10, 15, 0x7bff});
    case KILN_BFLOAT16: return decoded(((const uint16_t *)data)[i], (float_format){0x8000, 7, 127, 0x7f7f});
    case KILN_FLOAT32: return ((const float *)data)[i];
    case KILN_FLOAT64: return ((const double *)data)[i];
    case KILN_INT4: return (bytes[i] ^ 8) - 8;
    case KILN_INT8: return ((const int8_t *)data)[i];
    case KILN_INT16: return ((const int16_t *)data)[i];
    case KILN_INT32: return ((const int32_t *)data)[i];
    case KILN_INT64: return (double)((const int64_t *)data)[i];
    case KILN_UINT16: return ((const uint16_t *)data)[i];
    case KILN_UINT32: return ((const uint32_t *)data)[i];
    case KILN_UINT64: return (double)((const uint64_t *)data)[i];
    default: return bytes[i];
    }
}

typedef struct answer {
    double rtol, slack;
    kiln_tensor values;
} answer;

static bool is_right(const kiln_tensor *got, const answer *want, size_t i) {
    const double g = value_at(got, i), w = value_at(&want->values, i);
    if (!__builtin_isfinite(g) || !__builtin_isfinite(w)) return g == w || (g != g && w != w);
    if (want->rtol > 0 || want->slack >= 1) return fabs(g - w) <= want->rtol * fabs(w) + want->slack;
    const size_t each = element_bytes(got->dtype); /* Integers are compared as bytes, since doubles would round them. */
    return memcmp((const char *)got->data + i * each, (const char *)want->values.data + i * each, each) == 0;
}

static bool matches(const char *name, const kiln_tensor *got, const answer *want) {
    if (got->dtype != want->values.dtype || got->rank != want->values.rank ||
        memcmp(got->shape, want->values.shape, (size_t)got->rank * sizeof *got->shape) != 0) {
        printf("  output '%s' has the wrong type or shape\n", name);
        return false;
    }
    size_t count = element_count(got), wrong = 0;
    for (size_t i = 0; i < count; i++) wrong += !is_right(got, want, i);
    if (wrong) printf("  output '%s' has %zu wrong values among %zu\n", name, wrong, count);
    return !wrong;
}

/* The profile */

static void write_text(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        fprintf(file, *at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    fputc('"', file);
}

/* Two compiles of a model often have the same kernels, so a profile has the CRC-32 of the placement.json that it goes
   with. Each lower level of a library has its own placement file. */
static void write_placement_crc(const kiln_model *model, FILE *file) {
    const char *level = api.level_name ? api.level_name(model) : NULL;
    FILE *placement = level ? open_file(bundle_path("placement.", level, ".json"), "rb") : NULL;
    if (!placement && !(placement = open_file(bundle_path("", "placement", ".json"), "rb"))) return;
    uint32_t crc = UINT32_MAX;
    for (int byte; (byte = fgetc(placement)) != EOF;) {
        crc ^= (uint32_t)byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
    fclose(placement);
    fprintf(file, ", \"placement_crc32\": %" PRIu32, ~crc);
}

static void write_devices(const kiln_model *model, const char *key, const char *(*ask)(const kiln_model *, size_t),
                          FILE *file) {
    fprintf(file, ", \"%s\": [", key);
    for (size_t i = 0; ask && ask(model, i); i++) {
        fputs(i ? ", " : "", file);
        write_text(file, ask(model, i));
    }
    fputc(']', file);
}

static void write_profile(const kiln_model *model, const char *case_name, const kiln_profile *profile) {
    FILE *file = open_file(flags.profile, "w");
    if (!file) die("'%s' cannot be written: %s.", flags.profile, strerror(errno));
    fputs("{\"case\": ", file);
    write_text(file, case_name);
    write_placement_crc(model, file);
    write_devices(model, "devices", api.device_name, file);
    write_devices(model, "device_types", api.device_type, file);
    fprintf(file, ", \"threads\": %zu, \"runs\": %" PRIu64 ", \"kernels\": [", flags.threads, profile->runs);
    for (size_t i = 0; i < profile->count; i++) {
        const kiln_timing *timing = &profile->timings[i];
        fprintf(file, "%s\n  {\"name\": ", i ? "," : "");
        write_text(file, timing->kernel);
        fprintf(file, ", \"region\": %" PRId32 ", \"launches\": %.9g, \"seconds\": %.9g}", timing->region,
                (double)timing->launches / (double)profile->runs, timing->seconds / (double)profile->runs);
    }
    fputs("\n]}\n", file);
    if (ferror(file) || fclose(file) != 0) die("'%s' cannot be written: %s.", flags.profile, strerror(errno));
}

/* Running */

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void require(kiln_status status) {
    if (status != KILN_OK) die("%s", api.last_error());
}

/* Reads the inputs of a case into a new array. It has room for the outputs, and then for a copy of those that keeps
   the memory which is ours, since the library lends its own to an output of open size. */
static kiln_tensor *read_inputs(void) {
    kiln_tensor *tensors = allocate(input_count + 2 * output_count, sizeof *tensors);
    for (size_t i = 0; i < input_count; i++) tensors[i] = read_tensor();
    return tensors;
}

static kiln_status call(tensor_call *function, kiln_context *context, kiln_tensor *tensors) {
    return function(context, tensors, input_count, tensors + input_count, output_count);
}

static kiln_status compute(kiln_context *context, kiln_tensor *tensors) {
    kiln_status status = call(api.output_shapes, context, tensors);
    if (status != KILN_OK) return status;
    kiln_tensor *outputs = tensors + input_count;
    for (size_t i = 0; i < output_count; i++)
        if (outputs[i].capacity) outputs[output_count + i].data = outputs[i].data = allocate(outputs[i].capacity, 1);
    return call(api.run, context, tensors);
}

static void release(kiln_tensor *tensors) {
    for (size_t i = 0; i < input_count; i++) free(tensors[i].data);
    for (size_t i = 0; i < output_count; i++) free(tensors[input_count + output_count + i].data);
    free(tensors);
}

/* Prints the median latency of a case, and returns how many runs were timed. */
static size_t print_latency(kiln_context *context, kiln_tensor *tensors) {
    double timings[MOST_TIMINGS];
    size_t runs = 0;
    for (double spent = 0; runs < MOST_TIMINGS && spent < TIMING_SECONDS; spent += timings[runs++]) {
        double began = seconds();
        require(call(api.run, context, tensors));
        timings[runs] = seconds() - began;
    }
    qsort(timings, runs, sizeof *timings, by_value);
    printf("  latency %.3f ms (median of %zu)\n", timings[runs / 2] * 1e3, runs);
    return runs;
}

typedef struct tally {
    size_t cases, compared, wrong;
} tally;

static void run_case(kiln_model *model, kiln_context *context, tally *total) {
    char *case_name = read_data(NULL);
    printf("%s\n", case_name);
    fflush(stdout); /* If the library crashes, the output still shows in which case. */
    kiln_tensor *tensors = read_inputs();
    require(compute(context, tensors));

    for (size_t i = 0; i < output_count; i++) {
        char *name = read_data(NULL);
        if (read_number()) {
            answer want;
            read_bytes(&want.rtol, sizeof want.rtol);
            read_bytes(&want.slack, sizeof want.slack);
            want.values = read_tensor();
            total->compared++;
            total->wrong += !matches(name, &tensors[input_count + i], &want);
            free(want.values.data);
        } else {
            printf("  output '%s' is not compared\n", name);
        }
        free(name);
    }

    size_t runs = is_emulated() ? 0 : print_latency(context, tensors);
    if (total->cases++ == 0 && flags.profile) { /* The profile has its own runs, since timing adds to the latency. */
        kiln_profile profile;
        require(api.profile_start(context));
        while (runs--) require(call(api.run, context, tensors));
        require(api.profile_stop(context, &profile));
        write_profile(model, case_name, &profile);
    }
    release(tensors);
    free(case_name);
}

static int run_recording(void) {
    kiln_model *model;
    kiln_context *context;
    require(start(&model, &context));
    if (api.level_name) printf("level %s\n", api.level_name(model));
    for (size_t i = 0; api.device_name && api.device_name(model, i); i++) {
        printf("device %zu is %s\n", i, api.device_name(model, i));
        if (strcmp(api.device_type(model, i), "cpu") == 0) printf("  it is a CPU, and not a GPU or an accelerator\n");
    }
    if (is_emulated()) printf("under emulation, so nothing is timed\n");
    tally total = {0};
    for (uint64_t cases = read_number(); cases > 0; cases--) {
        if (total.cases) { /* The answers were recorded with the random numbers of a context's first run. */
            api.context_free(context);
            require(new_context(model, &context));
        }
        run_case(model, context, &total);
    }
    api.context_free(context);
    api.free(model);
    fclose(recording);

    if (total.wrong) printf("FAILED: %zu of %zu outputs are wrong\n", total.wrong, total.compared);
    else if (total.compared) printf("passed: %zu of %zu outputs match\n", total.compared, total.compared);
    else printf("ran, but compared nothing: verification.json says why no answers were recorded\n");
    return total.wrong ? 1 : 0;
}

/* Serving */

static void write_number(uint64_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void write_data(const void *data, size_t bytes) {
    write_number(bytes);
    fwrite(data, 1, bytes, stdout);
    fwrite(&(uint64_t){0}, 1, -bytes % 8, stdout);
}

static void reply(kiln_status status, const kiln_tensor *outputs, size_t count) {
    write_number((uint64_t)status);
    if (status != KILN_OK) write_data(api.last_error(), strlen(api.last_error()) + 1);
    for (const kiln_tensor *output = outputs; status == KILN_OK && count--; output++) {
        write_number((uint64_t)output->dtype);
        write_number((uint64_t)output->rank);
        fwrite(output->shape, sizeof *output->shape, (size_t)output->rank, stdout);
        write_data(output->data, element_count(output) * element_bytes(output->dtype));
    }
    fflush(stdout);
}

static int serve(void) {
    kiln_model *model;
    kiln_context *context;
    kiln_status status = start(&model, &context);
    reply(status, NULL, 0);
    while (status == KILN_OK && fgetc(recording) != EOF) {
        kiln_tensor *tensors = read_inputs();
        reply(compute(context, tensors), tensors + input_count, output_count);
        release(tensors);
    }
    return 0;
}

static bool parse_flag(const char *flag, const char *value) {
    if (strcmp(flag, "--profile") == 0) return *(flags.profile = value) != '\0';
    if (strcmp(flag, "--level") == 0) return *(flags.level = value) != '\0';
    if (strcmp(flag, "--serve") == 0) return *(flags.serve = value) != '\0';
    char *end;
    long threads = strtol(value, &end, 10);
    flags.threads = (size_t)threads;
    return strcmp(flag, "--threads") == 0 && threads >= 1 && !*end;
}

int run_selftest(int argc, char **argv) {
    for (char **word = argv + 1; word < argv + argc; word++) {
        if (strcmp(*word, "--check-cpu") == 0) flags.only_checks_cpu = true;
        else if (word[1] && parse_flag(word[0], word[1])) word++;
        else die("The usage is: selftest [--threads N] [--profile FILE] [--level NAME] [--check-cpu]");
    }
    if (flags.profile && is_emulated()) die("Under emulation there is no profile: its times would mean nothing.");
    const char *path = bundle_path("", "selftest", ".bin");
    if (!(recording = flags.serve ? stdin : open_file(path, "rb")))
        die("'%s' cannot be opened: %s.", path, strerror(errno));
    char magic[8];
    read_bytes(magic, sizeof magic);
    if (memcmp(magic, "KILNTEST", sizeof magic) != 0 || read_number() != FORMAT)
        die("'%s' is not the recording that came with this program.", path);
    char *name = read_data(NULL);
    find_api(name);
    free(name);
    input_count = (size_t)read_number();
    output_count = (size_t)read_number();
    if (flags.serve) return serve();
    if (!flags.only_checks_cpu) return run_recording();
    require(api.check_cpu());
    printf("this CPU can run the library\n");
    return 0;
}
