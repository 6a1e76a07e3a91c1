/* Stands in for libcuda.so.1 and libamdhip64.so. As on a GPU, the host cannot follow a device
 * pointer, work on the stream waits until it is synchronised, and a captured graph replays the
 * arguments that it was given. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kOk = 0, kInvalid = 1, kOutOfMemory = 2, kCapturing = 900 };
static const uintptr_t kDeviceBit = (uintptr_t)1 << 62;
static const size_t kDeviceBytes = (size_t)1 << 30;

typedef struct Work {
  int (*function)(void*);
  void* argument;
} Work;

static Work queued;
static Work* captured;
static int stream;

/* NOLINTBEGIN(performance-no-int-to-ptr) */
void* mock_host_pointer(const void* device) {
  if (((uintptr_t)device & kDeviceBit) == 0) abort();
  return (void*)((uintptr_t)device & ~kDeviceBit);
}
/* NOLINTEND(performance-no-int-to-ptr) */

int mock_launch(void* on, int (*function)(void*), void* argument) {
  if (on != &stream || queued.function) return kInvalid;
  *(captured ? captured : &queued) = (Work){function, argument};
  return kOk;
}

int cuInit(unsigned flags) { return flags == 0 && !getenv("MOCK_NO_DEVICE") ? kOk : kInvalid; }

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kOk;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &stream + device;
  return kOk;
}

int cuCtxSetCurrent(void* context) { return context ? kOk : kInvalid; }

int cuStreamCreate(void** created, unsigned flags) {
  *created = &stream;
  return flags <= 1 ? kOk : kInvalid;
}

int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, (size_t)size, "Mock GPU %d", device);
  return kOk;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 7;
  return attribute == 16 && device == 0 ? kOk : kInvalid;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 7;
  return attribute == 63 && device == 0 ? kOk : kInvalid;
}

const char* hipGetErrorString(int status) { return status == 700 ? "illegal access" : "refused"; }

int cuGetErrorString(int status, const char** text) {
  *text = hipGetErrorString(status);
  return kOk;
}

int cuMemAlloc_v2(uintptr_t* device, size_t size) {
  if (size > kDeviceBytes) return kOutOfMemory;
  *device = (uintptr_t)aligned_alloc(256, (size + 255) / 256 * 256) | kDeviceBit;
  return size > 0 && !captured ? kOk : kInvalid;
}

int cuMemFree_v2(void* device) {
  free(mock_host_pointer(device));
  return kOk;
}

int cuMemsetD8_v2(void* device, unsigned char value, size_t size) {
  memset(mock_host_pointer(device), value, size);
  return captured ? kCapturing : kOk;
}

int cuMemcpyHtoD_v2(void* device, const void* host, size_t size) {
  memcpy(mock_host_pointer(device), host, size);
  return captured ? kCapturing : kOk;
}

int cuMemcpyDtoH_v2(void* host, const void* device, size_t size) {
  memcpy(host, mock_host_pointer(device), size);
  return captured ? kCapturing : kOk;
}

int cuCtxSynchronize(void) {
  if (captured) return kCapturing;
  const Work work = queued;
  queued.function = NULL;
  return work.function ? work.function(work.argument) : kOk;
}

int cuStreamBeginCapture_v2(void* on, int mode) {
  captured = calloc(1, sizeof *captured);
  return on == &stream && mode <= 2 ? kOk : kInvalid;
}

int cuStreamEndCapture(void* on, Work** graph) {
  *graph = captured;
  captured = NULL;
  return on == &stream ? kOk : kInvalid;
}

int cuGraphInstantiateWithFlags(Work** instance, const Work* graph, unsigned long long flags) {
  *instance = malloc(sizeof *graph);
  **instance = *graph;
  return flags == 0 ? kOk : kInvalid;
}

int cuGraphDestroy(Work* graph) {
  free(graph);
  return kOk;
}

int cuGraphLaunch(const Work* instance, void* on) {
  puts("graph launched");
  return mock_launch(on, instance->function, instance->argument);
}

#define ALIAS(name, original) extern __typeof__(original)(name) __attribute__((alias(#original)))
ALIAS(cuGraphExecDestroy, cuGraphDestroy);
ALIAS(hipInit, cuInit);
ALIAS(hipDeviceGet, cuDeviceGet);
ALIAS(hipStreamCreateWithFlags, cuStreamCreate);
ALIAS(hipDeviceGetName, cuDeviceGetName);
ALIAS(hipMalloc, cuMemAlloc_v2);
ALIAS(hipFree, cuMemFree_v2);
ALIAS(hipMemsetD8, cuMemsetD8_v2);
ALIAS(hipMemcpyHtoD, cuMemcpyHtoD_v2);
ALIAS(hipMemcpyDtoH, cuMemcpyDtoH_v2);
ALIAS(hipDeviceSynchronize, cuCtxSynchronize);
ALIAS(hipStreamBeginCapture, cuStreamBeginCapture_v2);
ALIAS(hipStreamEndCapture, cuStreamEndCapture);
ALIAS(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags);
ALIAS(hipGraphDestroy, cuGraphDestroy);
ALIAS(hipGraphExecDestroy, cuGraphDestroy);
ALIAS(hipGraphLaunch, cuGraphLaunch);
