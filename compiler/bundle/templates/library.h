/* @{library}: a model compiled by Tensorkiln. The library needs its weights.bin, and @{needs}.

       kiln_model *model;
       kiln_context *context;
       kiln_tensor inputs[@{input_room}] = {0}, outputs[@{output_room}] = {0};
       // Fill in every field of each input, then:
       if (@{name}_load("weights.bin", NULL, &model)) fail(@{name}_last_error());
       if (@{name}_context_create(model, NULL, &context)) fail(@{name}_last_error());
       if (@{name}_output_shapes(context, inputs, @{input_count}, outputs, @{output_count})) fail(@{name}_last_error());
       for (int i = 0; i < @{output_count}; i++)
           if (outputs[i].capacity) outputs[i].data = malloc(outputs[i].capacity);
       if (@{name}_run(context, inputs, @{input_count}, outputs, @{output_count})) fail(@{name}_last_error());
       @{name}_context_free(context);
       @{name}_free(model);

   A function returns KILN_OK, which is 0, or a status whose cause @{name}_last_error() gives. None aborts or prints. */
#ifndef KILN_HEADER_@{name}
#define KILN_HEADER_@{name}

@{types}
#ifdef __cplusplus
extern "C" {
#endif

@{signature}
enum { @{name}_INPUT_COUNT = @{input_count}, @{name}_OUTPUT_COUNT = @{output_count} };

/* Returns the KILN_ABI_VERSION that the library was built with. */
int32_t @{name}_abi_version(void);

/* Checks that this CPU can run the library. Loading checks it too. */
kiln_status @{name}_check_cpu(void);

/* @{loading} `options` may be NULL. */
kiln_status @{name}_load(
    const char *weights_path, const kiln_load_options *options, kiln_model **model);

/* Allocates the memory and starts the threads that runs need. `options` may be NULL. */
kiln_status @{name}_context_create(
    const kiln_model *model, const kiln_context_options *options, kiln_context **context);

/* Sets each output's dtype, rank and shape from those of the inputs, whose data is not read. A size that depends on
   data gets its bound, or -1 if it is open. An output whose `data` is NULL also gets, in `capacity`, the bytes that it
   needs, which are 0 if it has a -1. */
kiln_status @{name}_output_shapes(
    kiln_context *context, const kiln_tensor *inputs, size_t input_count, kiln_tensor *outputs, size_t output_count);

/* Computes the outputs. Each needs `data` that overlaps no other tensor, a `capacity` for the shape that
   @{name}_output_shapes gives, and its dtype or 0. The run sets its dtype, rank and true shape, in which the data is
   dense. After a failure the outputs' data is unspecified, and the context is still usable. Only open sizes and the
   library of an external backend allocate memory in a run.

   An output that has a -1 may be left with NULL `data`. The run then points `data` at the context's own memory, which
   is valid until the context's next run. If it has memory of yours that proves too small, the run fails with
   KILN_BAD_TENSOR and leaves the true shape. */
kiln_status @{name}_run(
    kiln_context *context, const kiln_tensor *inputs, size_t input_count, kiln_tensor *outputs, size_t output_count);

/* Has the context refuse a run with open sizes that needs more working memory than `bytes`. 0 restores the default,
   which is what the spec's `max_memory_bytes` leaves, or else the memory of the machine or of the control group. */
kiln_status @{name}_limit_memory(kiln_context *context, size_t bytes);

/* Has the context's long runs call `should_stop` about ten times a second, on the caller's thread. Unless it returns 0,
   the run ends with KILN_STOPPED. NULL turns that off. */
kiln_status @{name}_stop_when(kiln_context *context, int (*should_stop)(void *argument), void *argument);

/* Times each kernel in the context's runs between the two calls. The timings belong to the context, and are valid
   until the next start. */
kiln_status @{name}_profile_start(kiln_context *context);
kiln_status @{name}_profile_stop(kiln_context *context, kiln_profile *profile);

@{state}@{levels}@{device_name}@{card}/* Returns the message of this thread's last failed call. It is valid until the next failure. */
const char *@{name}_last_error(void);

/* Free a model's contexts before the model. Both functions take NULL. */
void @{name}_context_free(kiln_context *context);
void @{name}_free(kiln_model *model);

#ifdef __cplusplus
}
#endif

#endif
