# This static library is linked with $(LIBRARIES) and -pthread. Its objects are merged into one that shows only the
# API, so that a program can link several models.
lib@{name}.a: $(MODEL) $(RUNTIME)
	$(CC) $(CFLAGS) -r -nostdlib -o whole.o $^
@{hide}	$(AR) rcs $@@ whole.o

