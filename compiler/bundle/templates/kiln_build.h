/* These macros are all that sets this library's runtime apart from any other's. Only runtime/exports.c reads them. */
#define KILN_NAMED(function) @{name}_##function
#define KILN_PUBLIC @{export}
#define KILN_LEVELS(LEVEL) @{levels}
#define KILN_HAS_LEVELS @{has_levels}
#define KILN_HAS_STATE @{has_state}
#define KILN_HAS_CARD @{has_card}
#define KILN_WEIGHTS_DIGEST @{digest}
#define KILN_SECTIONS @{sections}
#define KILN_TEAM @{team}
#define KILN_USES_DEVICES @{uses_devices}
#define KILN_MOST_BYTES @{most_bytes}
