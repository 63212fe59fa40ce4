# Builds @{library} with @{compilers}. It goes with the bundle's @{name}.h and weights.bin.
#
#     make CC=clang        another compiler
#     make THREADS=0       without threads
#     make CFLAGS='-O2 -g' with symbols, for a profiler or a debugger

CFLAGS = -O2
THREADS = @{threads}
OBJCOPY = objcopy

# Only the model's code is built for the target, so that the runtime can refuse a CPU that would not run it.
TARGET_FLAGS = @{target_flags}
# Never add -ffast-math: the code relies on NaN and infinities.
KILN_FLAGS = @{flags} -iquote . -iquote runtime
KILN_FLAGS += $(if $(filter 0,$(THREADS)),-DKILN_NO_THREADS,@{thread_flags})

MODEL = @{model_objects}
RUNTIME = @{runtime_objects}
LIBRARIES = @{libraries}

@{library}: $(MODEL) $(RUNTIME)
	$(CC) $(KILN_FLAGS) $(CFLAGS) $(LDFLAGS) @{link_flags} -o $@@ $^ $(LIBRARIES)

@{static}$(MODEL): KILN_FLAGS += $(TARGET_FLAGS)
@{rules}
%.o: %.c $(wildcard *.h runtime/*.h runtime/systems/*.h)
	$(CC) $(KILN_FLAGS) $(CFLAGS) -c -o $@@ $<

.PHONY: clean
clean:
	rm -f @{library} @{products} $(MODEL) $(RUNTIME)
