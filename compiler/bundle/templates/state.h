/* A context keeps the state of one sequence, which begins as zeros. A run that fails leaves it as it was.

   A run may also be given the state, as so many further inputs, and then returns the new one as further outputs. The
   context goes on from that. Such a run copies the whole state, and may allocate memory. */
enum { @{name}_STATE_COUNT = @{count} };

/* Has the next run begin a new sequence. */
kiln_status @{name}_reset(kiln_context *context);

