# Builds @{library} with gcc or clang. It goes with the bundle's @{name}.h and weights.bin.
#
#     make CC=clang        another compiler
#     make THREADS=0       without threads
#     make CFLAGS='-O2 -g' with symbols, for a profiler or a debugger
#     make lib@{name}.a      a static library, to be linked with $(LIBRARIES) and -pthread

CFLAGS = -O2
THREADS = @{threads}
OBJCOPY = objcopy

# Only the model's code is built for the target, so that the runtime can refuse a CPU that would not run it.
TARGET_FLAGS = @{target_flags}
# Never add -ffast-math: the code relies on NaN and infinities.
KILN_FLAGS = @{flags} -iquote . -iquote runtime
KILN_FLAGS += $(if $(filter 0,$(THREADS)),-DKILN_NO_THREADS,-pthread)

MODEL = @{model_objects}
RUNTIME = @{runtime_objects}
LIBRARIES = @{libraries}

@{library}: $(MODEL) $(RUNTIME)
	$(CC) $(KILN_FLAGS) $(CFLAGS) $(LDFLAGS) @{link_flags} -o $@@ $^ $(LIBRARIES)

# The objects are merged into one that shows only the API, so that a program can link several models.
lib@{name}.a: $(MODEL) $(RUNTIME)
	$(CC) $(CFLAGS) -r -nostdlib -o whole.o $^
	$(OBJCOPY) --localize-hidden whole.o
	$(AR) rcs $@@ whole.o

$(MODEL): KILN_FLAGS += $(TARGET_FLAGS)
@{rules}
%.o: %.c $(wildcard *.h runtime/*.h)
	$(CC) $(KILN_FLAGS) $(CFLAGS) -c -o $@@ $<

.PHONY: clean
clean:
	rm -f @{library} lib@{name}.a whole.o $(MODEL) $(RUNTIME)
