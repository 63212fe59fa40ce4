/* The library holds code for @{levels}.
   @{name}_load takes the first level that this CPU can run. This function takes the level that is named. */
kiln_status @{name}_load_level(
    const char *weights_path, const char *level, const kiln_load_options *options, kiln_model **model);

/* Returns the name of the level that the model runs on. */
const char *@{name}_level_name(const kiln_model *model);

