/* Works as @{name}_run does, in the order of the caller's `stream`, which is a CUstream or a cudaStream_t on the card of
   device @{number}. The tensors may lie in the host's memory or, as far as manifest.json lists them under `card`, in the
   card's. The work begins after all that is in the stream, and whatever the caller adds to the stream begins after it.

   The call returns without waiting for the card, unless it has results for the host, a tensor is not listed under
   `card`, or a kernel checks its data. An input in pageable memory may be read as soon as the call begins. The stream
   must not be capturing a graph. */
kiln_status @{name}_run_on_stream(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                                  kiln_tensor *outputs, size_t output_count, void *stream);

/* Waits until the card has done the context's runs. */
kiln_status @{name}_wait(kiln_context *context);

/* These serve a caller that has no CUDA of its own. Either end of a copy may be on the host. It begins after all that is
   in the default stream, and has ended when the call returns. Free the memory before the model. */
kiln_status @{name}_device_allocate(const kiln_model *model, size_t bytes, void **memory);
kiln_status @{name}_device_copy(const kiln_model *model, void *to, const void *from, size_t bytes);
void @{name}_device_free(const kiln_model *model, void *memory);

