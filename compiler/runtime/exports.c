/* Exports the C API under this library's name. No other file of the runtime depends on the name or the model. */
#include "kiln_runtime.h"

#include "kiln_build.h"

#define LEVEL(name, program, section, ...) {name, &program, section, (const char *const[]){__VA_ARGS__}},
#define DECLARE(name, program, ...) extern const kiln_program program;

KILN_LEVELS(DECLARE)

const kiln_build kiln_this_build = {
    .levels = (const kiln_level[]){KILN_LEVELS(LEVEL){0}},
    .weights_digest = {KILN_WEIGHTS_DIGEST},
    .sections = (const kiln_section[]){KILN_SECTIONS, {0}},
    .team = KILN_TEAM,
    .most_bytes = KILN_MOST_BYTES,
#if KILN_USES_DEVICES
    .offload = &kiln_device_offload,
#endif
};

KILN_PUBLIC int32_t KILN_NAMED(abi_version)(void) { return KILN_ABI_VERSION; }

KILN_PUBLIC kiln_status KILN_NAMED(check_cpu)(void) {
    const kiln_level *level;
    return kiln_choose_among_levels(NULL, &level);
}

KILN_PUBLIC kiln_status KILN_NAMED(load)(const char *weights_path, const kiln_load_options *options,
                                         kiln_model **model) {
    return kiln_open_model(weights_path, NULL, options, model);
}

#if KILN_HAS_LEVELS
KILN_PUBLIC kiln_status KILN_NAMED(load_level)(const char *weights_path, const char *level,
                                               const kiln_load_options *options, kiln_model **model) {
    return kiln_open_model(weights_path, level, options, model);
}

KILN_PUBLIC const char *KILN_NAMED(level_name)(const kiln_model *model) { return kiln_model_level(model); }
#endif

KILN_PUBLIC kiln_status KILN_NAMED(context_create)(const kiln_model *model, const kiln_context_options *options,
                                                   kiln_context **context) {
    return kiln_open_context(model, options, context);
}

KILN_PUBLIC kiln_status KILN_NAMED(output_shapes)(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                                                  kiln_tensor *outputs, size_t output_count) {
    return kiln_infer_shapes(context, inputs, input_count, outputs, output_count);
}

KILN_PUBLIC kiln_status KILN_NAMED(run)(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                                        kiln_tensor *outputs, size_t output_count) {
    return kiln_compute(context, inputs, input_count, outputs, output_count, NULL);
}

#if KILN_HAS_CARD
KILN_PUBLIC kiln_status KILN_NAMED(run_on_stream)(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                                                  kiln_tensor *outputs, size_t output_count, void *stream) {
    return kiln_compute(context, inputs, input_count, outputs, output_count, &stream);
}

KILN_PUBLIC kiln_status KILN_NAMED(wait)(kiln_context *context) { return kiln_await_card(context); }

KILN_PUBLIC kiln_status KILN_NAMED(device_allocate)(const kiln_model *model, size_t bytes, void **memory) {
    return kiln_allocate_on_card(model, bytes, memory);
}

KILN_PUBLIC kiln_status KILN_NAMED(device_copy)(const kiln_model *model, void *to, const void *from, size_t bytes) {
    return kiln_copy_on_card(model, to, from, bytes);
}

KILN_PUBLIC void KILN_NAMED(device_free)(const kiln_model *model, void *memory) { kiln_release_on_card(model, memory); }
#endif

#if KILN_HAS_STATE
KILN_PUBLIC kiln_status KILN_NAMED(reset)(kiln_context *context) { return kiln_forget_state(context); }
#endif

KILN_PUBLIC kiln_status KILN_NAMED(limit_memory)(kiln_context *context, size_t bytes) {
    return kiln_set_memory_limit(context, bytes);
}

KILN_PUBLIC kiln_status KILN_NAMED(stop_when)(kiln_context *context, int (*should_stop)(void *), void *argument) {
    return kiln_set_poll(context, should_stop, argument);
}

KILN_PUBLIC kiln_status KILN_NAMED(profile_start)(kiln_context *context) { return kiln_start_timing(context); }

KILN_PUBLIC kiln_status KILN_NAMED(profile_stop)(kiln_context *context, kiln_profile *profile) {
    return kiln_stop_timing(context, profile);
}

#if KILN_USES_DEVICES
KILN_PUBLIC const char *KILN_NAMED(device_name)(const kiln_model *model, size_t device) {
    return kiln_identify_hardware(model, device).name;
}

KILN_PUBLIC const char *KILN_NAMED(device_type)(const kiln_model *model, size_t device) {
    return kiln_identify_hardware(model, device).type;
}
#endif

KILN_PUBLIC const char *KILN_NAMED(last_error)(void) { return kiln_message(); }

KILN_PUBLIC void KILN_NAMED(context_free)(kiln_context *context) { kiln_close_context(context); }

KILN_PUBLIC void KILN_NAMED(free)(kiln_model *model) { kiln_close_model(model); }
