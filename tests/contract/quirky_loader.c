// Stands in for the ICD loader, and makes the real drivers behind it look and misbehave as the
// one that is named by a macro: MESA, ROCM, NVIDIA, INTEL_INTEGRATED or INTEL_CARD. With SIGNALS they
// only install signal handlers. Calls that are not defined here go to the real loader.
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void *object;
// The last arguments of every command.
#define EVENTS unsigned count, object *waits, object *event
#define PASS_EVENTS count, waits, event
#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))

enum { OUT_OF_RESOURCES = -5, INVALID_VALUE = -30, INVALID_HOST_PTR = -37 };
enum { DEVICE_TYPE = 0x1000, VENDOR_ID = 0x1001, DRIVER_VERSION = 0x102D };
enum { EXTENSIONS = 0x1030, UNIFIED_MEMORY = 0x1035, PLATFORM_NAME = 0x902 };
enum { USE_HOST_PTR = 8, ALLOC_HOST_PTR = 16, FORCE_HOST_MEMORY = 1 << 20 };

#ifdef SIGNALS
static void handler(int signal) { _Exit(100 + signal); }

static void take_signals(void) {
    signal(SIGTERM, handler);
    signal(SIGHUP, handler);
}

// The test's own handler of this signal installs another, as a second thread might meanwhile.
int clGetPlatformIDs(unsigned room, object *out, unsigned *count) {
    take_signals();
    raise(SIGWINCH);
    return REAL(clGetPlatformIDs)(room, out, count);
}

object clCreateContext(void *with, unsigned count, object *devices, void *notify, void *data, int *status) {
    take_signals();
    return REAL(clCreateContext)(with, count, devices, notify, data, status);
}
#else

static int answer(const void *value, size_t len, size_t room, void *out, size_t *size) {
    if (size) *size = len;
    if (out) memcpy(out, value, len < room ? len : room);
    return 0;
}
#define TEXT(text) answer(text, sizeof text, room, out, size)
#define NUMBER(type, value) answer(&(type){value}, sizeof(type), room, out, size)

int clGetPlatformInfo(object platform, unsigned name, size_t room, void *out, size_t *size) {
#ifdef MESA
    if (name == PLATFORM_NAME) return TEXT("rusticl");
#else
    if (name == PLATFORM_NAME) return TEXT("a vendor's platform");
#endif
    return REAL(clGetPlatformInfo)(platform, name, room, out, size);
}

int clGetDeviceInfo(object device, unsigned name, size_t room, void *out, size_t *size) {
    if (name == DEVICE_TYPE) return NUMBER(uint64_t, 4);
    if (name == DRIVER_VERSION) return TEXT("25.0.7");
#ifdef ROCM
    if (name == VENDOR_ID) return NUMBER(uint32_t, 0x1002);
#endif
    if (name == VENDOR_ID) return NUMBER(uint32_t, 0x8086);
#if defined INTEL_CARD || defined NVIDIA
    if (name == UNIFIED_MEMORY) return NUMBER(uint32_t, 0);
#endif
#ifdef INTEL_CARD
    if (name == EXTENSIONS) return TEXT("cl_intel_unified_shared_memory cl_intel_mem_force_host_memory");
#endif
    return REAL(clGetDeviceInfo)(device, name, room, out, size);
}
#endif

#ifdef MESA
// A rect whose pitches equal its number of rows is taken for one run.
#define REGION(region, a, b) \
    (a == b && a == region[1] ? (size_t[]){region[0], region[0], 1} : region)

#define RECT(name)                                                                               \
    int name(object queue, object buffer, unsigned blocks, size_t *at, size_t *host_at,          \
             size_t *region, size_t pitch, size_t slice, size_t host_pitch, size_t host_slice,   \
             void *host, EVENTS) {                                                               \
        return REAL(name)(queue, buffer, blocks, at, host_at, REGION(region, pitch, host_pitch), \
                          pitch, slice, host_pitch, host_slice, host, PASS_EVENTS);              \
    }
RECT(clEnqueueReadBufferRect)
RECT(clEnqueueWriteBufferRect)

int clEnqueueCopyBufferRect(object queue, object src, object dst, size_t *from, size_t *to,
                            size_t *region, size_t src_pitch, size_t src_slice, size_t dst_pitch,
                            size_t dst_slice, EVENTS) {
    return REAL(clEnqueueCopyBufferRect)(queue, src, dst, from, to, REGION(region, src_pitch, dst_pitch),
                                         src_pitch, src_slice, dst_pitch, dst_slice, PASS_EVENTS);
}

// Older releases wait only for the commands that this call flushes itself.
static _Thread_local object flushed;
int clFlush(object queue) { return REAL(clFlush)(flushed = queue); }
int clFinish(object queue) { return queue == flushed ? 0 : REAL(clFinish)(queue); }
#endif

#ifdef ROCM
// It refuses a map at an offset. This refuses all, since it does not know where allocations start.
int clEnqueueSVMMap(void) { return OUT_OF_RESOURCES; }
#endif

#ifdef NVIDIA
// A migration that has nothing to move is complete at once, whatever is ahead of it.
int clGetMemObjectInfo(object buffer, unsigned name, size_t room, void *out, size_t *size);
object clCreateUserEvent(object context, int *status);
int clSetUserEventStatus(object event, int status);

int clEnqueueMigrateMemObjects(object queue, unsigned len, object *buffers, uint64_t flags, EVENTS) {
    enum { MEM_CONTEXT = 0x1106, COMPLETE = 0 };
    object context;
    if (!event) return 0;
    REAL(clGetMemObjectInfo)(buffers[0], MEM_CONTEXT, sizeof context, &context, NULL);
    *event = REAL(clCreateUserEvent)(context, NULL);
    return REAL(clSetUserEventStatus)(*event, COMPLETE);
}
#endif

#ifdef INTEL_INTEGRATED
// It takes its copy of ordinary RAM at the call. The copies are left for the exit to free.
static struct { char *start, *end; } svm[256];
static _Atomic int svm_count;

void *clSVMAlloc(object context, uint64_t flags, size_t len, unsigned alignment) {
    char *start = REAL(clSVMAlloc)(context, flags, len, alignment);
    int index = svm_count++;
    svm[index].start = start;
    svm[index].end = start + len;
    return start;
}

int clEnqueueSVMMemcpy(object queue, unsigned blocks, void *dst, char *src, size_t len, EVENTS) {
    int is_svm = 0;
    for (int i = 0; i < svm_count; i++) is_svm |= svm[i].start <= src && src < svm[i].end;
    if (!is_svm) src = memcpy(malloc(len), src, len);
    return REAL(clEnqueueSVMMemcpy)(queue, blocks, dst, src, len, PASS_EVENTS);
}

// It needs as many items as a card does. The test reads their number from stderr.
int clEnqueueNDRangeKernel(object queue, object kernel, unsigned axes, size_t *offset,
                           size_t *items, size_t *group, EVENTS) {
    fprintf(stderr, "items: %zu\n", items[0]);
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, items, group, PASS_EVENTS);
}
#endif

#if defined INTEL_INTEGRATED || defined INTEL_CARD
object clCreateBuffer(object context, uint64_t flags, size_t len, void *host, int *status) {
    // The integrated GPUs refuse to import memory that they allocated, and the cards put host
    // memory on the card too unless they are told not to. Both are refused here at the source.
    int is_refused = flags & ALLOC_HOST_PTR;
#ifdef INTEL_CARD
    is_refused |= (flags & (USE_HOST_PTR | FORCE_HOST_MEMORY)) == USE_HOST_PTR;
#endif
    if (is_refused) return *status = INVALID_HOST_PTR, NULL;
    return REAL(clCreateBuffer)(context, flags & ~FORCE_HOST_MEMORY, len, host, status);
}
#endif

#ifdef INTEL_CARD
// Shared USM is no host pointer for the calls of core OpenCL.
int clGetCommandQueueInfo(object queue, unsigned name, size_t room, void *out, size_t *size);
void *clGetExtensionFunctionAddressForPlatform(object platform, const char *name);

static int is_shared(object queue, void *pointer) {
    enum { QUEUE_CONTEXT = 0x1090, QUEUE_DEVICE, PLATFORM = 0x1031, TYPE = 0x419A, SHARED = 0x4199 };
    object context, device, platform;
    unsigned type = 0;
    REAL(clGetCommandQueueInfo)(queue, QUEUE_CONTEXT, sizeof context, &context, NULL);
    REAL(clGetCommandQueueInfo)(queue, QUEUE_DEVICE, sizeof device, &device, NULL);
    REAL(clGetDeviceInfo)(device, PLATFORM, sizeof platform, &platform, NULL);
    int (*ask)(object, void *, unsigned, size_t, void *, size_t *) =
        REAL(clGetExtensionFunctionAddressForPlatform)(platform, "clGetMemAllocInfoINTEL");
    return ask && !ask(context, pointer, TYPE, sizeof type, &type, NULL) && type == SHARED;
}

#define TRANSFER(name)                                                                          \
    int name(object queue, object buffer, unsigned blocks, size_t at, size_t len, void *host,   \
             EVENTS) {                                                                          \
        if (is_shared(queue, host)) return INVALID_VALUE;                                       \
        return REAL(name)(queue, buffer, blocks, at, len, host, PASS_EVENTS);                   \
    }
TRANSFER(clEnqueueReadBuffer)
TRANSFER(clEnqueueWriteBuffer)

// A card would make all USM of an allowed kind resident, so this refuses to allow a kind. The CPU
// driver behind it does need the kinds, and gets them with the list of pointers.
int clSetKernelExecInfo(object kernel, unsigned name, size_t size, const void *value) {
    enum { FIRST_KIND = 0x4200, USM_POINTERS = 0x4203 };
    if (name >= FIRST_KIND && name < USM_POINTERS) return INVALID_VALUE;
    for (unsigned kind = FIRST_KIND; name == USM_POINTERS && kind < USM_POINTERS; kind++)
        REAL(clSetKernelExecInfo)(kernel, kind, sizeof(unsigned), &(unsigned){1});
    return REAL(clSetKernelExecInfo)(kernel, name, size, value);
}
#endif
