/* All that the runtime asks of Windows 10 or later. */
#include "windows_text.h"

#include <malloc.h>

#include "../kiln_runtime.h"

#ifndef __clang__
#error "Build with clang. On Windows, gcc does not align the stack for the vectors that it keeps there."
#endif

/* Files and memory */

static kiln_status map_open_file(HANDLE handle, kiln_file *file) {
    BY_HANDLE_FILE_INFORMATION info;
    if (!GetFileInformationByHandle(handle, &info) || info.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY)
        return kiln_refuse(KILN_BAD_WEIGHTS, KILN_NO_FILE, file->name);
    if (!(file->bytes = (size_t)info.nFileSizeHigh << 32 | info.nFileSizeLow)) return KILN_OK;
    HANDLE mapping = CreateFileMappingW(handle, NULL, PAGE_READONLY, 0, 0, NULL);
    kiln_status status = KILN_OK;
    if (!mapping || !(file->data = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0)))
        status = kiln_refuse(KILN_NO_RESOURCES, "'%s' cannot be mapped: %s.", file->name, last_error_text().text);
    if (mapping) CloseHandle(mapping);
    return status;
}

kiln_status kiln_map_file(const char *path, kiln_file *file) {
    *file = (kiln_file){.name = path};
    wchar_t *wide = wide_path(path);
    if (!wide && GetLastError() == ERROR_NO_UNICODE_TRANSLATION)
        return kiln_refuse(KILN_BAD_ARGUMENT, "The path of the weights is not in UTF-8.");
    /* The last flag lets a folder open too, so that the message can say what is wrong with it. */
    HANDLE handle = wide ? CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                                       FILE_FLAG_BACKUP_SEMANTICS, NULL)
                         : INVALID_HANDLE_VALUE;
    kiln_status status = handle == INVALID_HANDLE_VALUE
                             ? kiln_refuse(KILN_BAD_WEIGHTS, "'%s' cannot be opened: %s.", path, last_error_text().text)
                             : map_open_file(handle, file);
    if (handle != INVALID_HANDLE_VALUE) CloseHandle(handle);
    free(wide);
    return status;
}

void kiln_unmap_file(void *data, size_t bytes) {
    (void)bytes;
    if (data) UnmapViewOfFile(data);
}

/* Unlocking pages that were never locked takes them out of the process's working set. */
void kiln_drop_pages(const char *start, size_t bytes) { VirtualUnlock((void *)start, bytes); }

/* Large pages need a privilege that few accounts have. */
void kiln_ask_for_huge_pages(char *start, size_t bytes) { (void)start, (void)bytes; }

void *kiln_allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, KILN_PART_ALIGNMENT); }

void kiln_release_aligned(void *memory) { _aligned_free(memory); }

/* The machine. A container's limits are those of the process's job object. */

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

size_t kiln_usable_memory(void) {
    MEMORYSTATUSEX machine = {.dwLength = sizeof machine};
    size_t bytes = GlobalMemoryStatusEx(&machine) ? machine.ullTotalPhys : SIZE_MAX;
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION job = {0};
    if (!QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job, NULL)) return bytes;
    const DWORD limits = job.BasicLimitInformation.LimitFlags;
    if (limits & JOB_OBJECT_LIMIT_JOB_MEMORY) bytes = least(bytes, job.JobMemoryLimit);
    return limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY ? least(bytes, job.ProcessMemoryLimit) : bytes;
}

/* Returns how many CPUs the process's affinity allows, or 0 if it allows them all. */
static size_t cpus_of_affinity(void) {
    DWORD_PTR own, all;
    return GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own != all ? __builtin_popcountll(own) : 0;
}

size_t kiln_usable_cpus(void) {
    const size_t all = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), allowed = cpus_of_affinity();
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION job = {0};
    const bool is_capped = QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &job, sizeof job, NULL) &&
                           job.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    const size_t quota = is_capped ? (all * job.CpuRate + 9999) / 10000 : all; /* The whole machine's rate is 10,000. */
    return quota ? least(quota, allowed ? allowed : all) : 1;
}

int64_t kiln_nanoseconds(bool may_be_coarse) {
    if (may_be_coarse) return (int64_t)GetTickCount64() * 1000000;
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    const int64_t ticks = count.QuadPart, each_second = frequency.QuadPart;
    return ticks / each_second * 1000000000 + ticks % each_second * 1000000000 / each_second;
}

/* XCR0 shows all the registers that a process may use, those of AMX included, and they need no permission. */
bool kiln_system_reports(const char *feature) {
    (void)feature;
    return false;
}

const char *kiln_ask_for_amx(void) { return NULL; }

/* Threads */

#ifndef KILN_NO_THREADS

/* Windows deals its CPUs into groups of at most 64, and before Windows 11 a thread stays in the group of its process.
   So the threads of a pool fill the caller's group first, and the further ones are moved to the groups after it. */
static void choose_group(HANDLE handle, size_t number) {
    const WORD groups = GetActiveProcessorGroupCount();
    GROUP_AFFINITY home;
    if (groups < 2 || cpus_of_affinity() || !GetThreadGroupAffinity(GetCurrentThread(), &home)) return;
    WORD group = home.Group;
    size_t cpus;
    for (; (cpus = GetActiveProcessorCount(group)) && number >= cpus; group = (group + 1) % groups) number -= cpus;
    if (cpus && group != home.Group)
        SetThreadGroupAffinity(handle, &(GROUP_AFFINITY){.Mask = UINT64_MAX >> (64 - cpus), .Group = group}, NULL);
}

static HMODULE this_library;

static DWORD WINAPI enter(void *argument) {
    kiln_thread *thread = argument;
    thread->work(thread->argument);
    FreeLibraryAndExitThread(this_library, 0);
}

/* The thread holds a reference to the library, so that a program which frees that too early does not unmap its code. */
const char *kiln_start_thread(kiln_thread *thread) {
    HMODULE held;
    if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (LPCWSTR)&this_library, &held))
        return "the library is being unloaded";
    HANDLE handle = CreateThread(NULL, KILN_STACK_BYTES, enter, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!handle) {
        FreeLibrary(held);
        return "Windows has refused another";
    }
    choose_group(handle, thread->number);
    thread->handle = (uintptr_t)handle;
    return NULL;
}

void kiln_join_thread(kiln_thread *thread) {
    WaitForSingleObject((HANDLE)thread->handle, INFINITE);
    CloseHandle((HANDLE)thread->handle);
}

void kiln_yield(void) { SwitchToThread(); }

uint32_t kiln_process_id(void) { return GetCurrentProcessId(); }

void kiln_clear_sleepers(kiln_sleepers *sleepers) { (void)sleepers; }

void kiln_sleep_on(_Atomic uint32_t *word, uint32_t value, kiln_sleepers *sleepers) {
    (void)sleepers;
    WaitOnAddress((void *)word, &value, sizeof value, INFINITE);
}

void kiln_wake_all(_Atomic uint32_t *word, kiln_sleepers *sleepers) {
    (void)sleepers;
    WakeByAddressAll((void *)word);
}

/* A slot of fibre-local storage is like a thread's, but can free its value when the thread ends. */
static DWORD slot = FLS_OUT_OF_INDEXES;

void *kiln_thread_value(void) { return FlsGetValue(slot); }

bool kiln_set_thread_value(void *value) { return FlsSetValue(slot, value); }

static void WINAPI release_value(void *value) { free(value); }

BOOL WINAPI DllMain(HINSTANCE library, DWORD event, void *is_exiting) {
    if (event == DLL_PROCESS_ATTACH) this_library = library, slot = FlsAlloc(release_value);
    if (event == DLL_PROCESS_DETACH && !is_exiting) FlsFree(slot);
    return TRUE;
}

#endif
