/* Returns the driver's own name for a device, or NULL for a wrong number. It is valid until the model is freed. */
@{devices}
const char *@{name}_device_name(const kiln_model *model, size_t device);

/* Returns "gpu", "accelerator" or "cpu". An OpenCL driver may offer the machine's own CPU as a device. */
const char *@{name}_device_type(const kiln_model *model, size_t device);

