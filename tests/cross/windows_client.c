/* Uses the toy's DLL as a Windows program would, and prints what happens. It starts as the self-test does. */
#include "systems/windows_text.h"

#include "model.h"
#include "systems/selftest.h"

static DWORD WINAPI fail_elsewhere(void *unused) { return model_load(NULL, NULL, NULL); }

/* Loads each path, and prints its status and message. */
static void load_each(char **paths) {
    for (kiln_model *model; *paths; paths++) {
        kiln_status status = model_load(strcmp(*paths, "latin-1") ? *paths : "caf\xe9.bin", NULL, &model);
        WaitForSingleObject(CreateThread(NULL, 0, fail_elsewhere, NULL, 0, NULL), INFINITE);
        printf("%d %s\n", status, status ? model_last_error() : "");
        model_free(model);
    }
}

/* Runs on four threads, with pauses in which they fall asleep. */
static DWORD WINAPI run_often(void *weights) {
    int64_t ids[256] = {0};
    float x[256], y[1024], positive[256];
    for (int i = 0; i < 256; i++) ids[i] = i % 10, x[i] = 2;
    kiln_tensor inputs[] = {{ids, KILN_INT64, 2, {4, 64}, sizeof ids}, {x, KILN_FLOAT32, 2, {4, 64}, sizeof x}};
    kiln_tensor outputs[] = {{.data = y, .capacity = sizeof y}, {.data = positive, .capacity = sizeof positive}};
    kiln_model *model;
    kiln_context *context;
    if (model_load(weights, NULL, &model)) exit(1);
    if (model_context_create(model, &(kiln_context_options){sizeof(kiln_context_options), 4}, &context)) exit(2);
    for (int run = 0; run < 20; run++) {
        Sleep(run % 4 * 2);
        memset(y, 0, sizeof y);
        if (model_run(context, inputs, 2, outputs, 2)) exit(3);
        double sum = 0;
        for (int i = 0; i < 1024; i++) sum += y[i];
        printf("%.3f\n", sum);
    }
    model_context_free(context);
    model_free(model);
    return 0;
}

/* Frees a copy of the library while its threads spin, and again after they have ended. */
static void unload(const char *path, const char *weights, bool is_early) {
    HMODULE library = open_library(path);
    kiln_model *model;
    kiln_context *context;
#define CALL(function, ...) ((__typeof__(&function))find_function(library, #function))(__VA_ARGS__)
    CALL(model_load, weights, NULL, &model);
    CALL(model_context_create, model, &(kiln_context_options){sizeof(kiln_context_options), 4}, &context);
    if (!is_early) CALL(model_context_free, context);
    FreeLibrary(library);
    Sleep(20);
    printf("%s\n", GetModuleHandleA("copy.dll") ? "kept" : "unloaded");
}

int run_selftest(int argc, char **argv) {
    if (strcmp(argv[1], "load") == 0) load_each(argv + 2);
    if (strcmp(argv[1], "run") == 0) run_often(argv[2]);
    if (strcmp(argv[1], "unload") == 0) unload(argv[2], argv[3], false), unload(argv[2], argv[3], true);
    return 0;
}
