/* The example kernel with a plan step, on the host or on the mock driver's device. The variable
 * TEST_MEMORY is a LASTBIT_MEMORY constant, and TEST_MISDEED says what goes wrong with 3 heads. */
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "lastbit/kernel.h"

#define lastbit_kernel_capability ExampleCapability
#define lastbit_kernel_workspace_size ExampleWorkspaceSize
#define lastbit_kernel_run ExampleRun
#include "kernels/example/example_kernel.c" /* NOLINT(bugprone-suspicious-include) */
#undef lastbit_kernel_capability
#undef lastbit_kernel_workspace_size
#undef lastbit_kernel_run

/* The workspace starts with the planned lengths, which the run uses instead of `seq_lens`. */
enum { kPlanBytes = 4096, kMostArguments = 16 };

/* A call's arguments as a launch keeps them: by value, with pointers that the device can follow. */
typedef struct Launch {
  LastbitCall call;
  LastbitTensor tensors[kMostArguments];
  LastbitAttribute attributes[2];
} Launch;

static int32_t MemoryKind(void) { return getenv("TEST_MEMORY") ? atoi(getenv("TEST_MEMORY")) : 0; }

static int Is(const char* misdeed) {
  return getenv("TEST_MISDEED") && strcmp(getenv("TEST_MISDEED"), misdeed) == 0;
}

static int Commits(const LastbitCall* call, const char* misdeed) {
  return Is(misdeed) && lastbit_tensor(call, "q")->shape[1] == 3;
}

static void* Driver(const char* name) {
  const char* file = MemoryKind() == LASTBIT_MEMORY_HIP ? "libamdhip64.so.7" : "libcuda.so.1";
  return dlsym(dlopen(file, RTLD_NOW | RTLD_NOLOAD), name);
}

static char* Reachable(void* pointer) {
  if (MemoryKind() == LASTBIT_MEMORY_HOST) return pointer;
  return ((void* (*)(void*))Driver("mock_host_pointer"))(pointer);
}

static int Compute(void* argument) {
  const LastbitCall* call = &((Launch*)argument)->call;
  const LastbitTensor* out = lastbit_tensor(call, "out");
  char* bytes = out->data;
  if (Commits(call, "illegal-access")) return 700;
  if (Commits(call, "write-nothing")) return 0;
  ExampleRun(call);
  if (Commits(call, "overrun")) bytes[out->shape[0] * out->strides[0] * 2] = 0;
  if (Commits(call, "underrun")) bytes[-1] = 0;
  if (Commits(call, "change-input")) ((char*)lastbit_tensor(call, "kv_cache")->data)[6] ^= 1;
  if (Commits(call, "workspace-overrun")) ((char*)call->workspace)[call->workspace_size] = 0;
  return 0;
}

LASTBIT_EXPORT const LastbitCapability* lastbit_kernel_capability(int32_t index) {
  static LastbitCapability capability;
  capability = *ExampleCapability(0);
  capability.memory = MemoryKind();
  capability.features = "strides,graph";
  if (Is("newer-version")) capability.version += 1;
  if (Is("unknown-parameter")) capability.parameters = "q,kv_cache,block_tables";
  return index == 0 ? &capability : NULL;
}

LASTBIT_EXPORT int32_t lastbit_kernel_workspace_size(const LastbitCall* call, size_t* bytes) {
  ExampleWorkspaceSize(call, bytes);
  *bytes += kPlanBytes;
  return LASTBIT_OK;
}

LASTBIT_EXPORT int32_t lastbit_kernel_plan(const LastbitCall* call) {
  const LastbitTensor* lengths = lastbit_tensor(call, "seq_lens");
  if (lengths->shape[0] * 4 > kPlanBytes || Commits(call, "decline")) {
    return lastbit_report(call, LASTBIT_UNSUPPORTED, "not this one");
  }
  char* plan = Reachable(call->workspace);
  if (plan[0] == 0) return lastbit_report(call, LASTBIT_ERROR, "the workspace is not poisoned");
  memcpy(plan, lengths->host_data, (size_t)lengths->shape[0] * 4);
  return LASTBIT_OK;
}

LASTBIT_EXPORT int32_t lastbit_kernel_run(const LastbitCall* call) {
  if (Commits(call, "error")) return lastbit_report(call, LASTBIT_ERROR, "the launch was refused");
  if (Commits(call, "exit")) exit(3);
  if (Commits(call, "crash")) {
    printf("last words\n");
    raise(SIGSEGV);
  }
  while (Commits(call, "hang")) {
    printf("hanging in %d\n", getpid());
    pause();
  }

  static Launch launch;
  static int32_t lengths_at_launch[kPlanBytes / 4];
  char* plan = Reachable(call->workspace);
  memcpy(lengths_at_launch, plan, sizeof lengths_at_launch);
  launch.call = *call;
  launch.call.tensors = launch.tensors;
  launch.call.attributes = launch.attributes;
  launch.call.attribute_count = 2;
  launch.call.workspace = plan + kPlanBytes;
  launch.call.workspace_size -= kPlanBytes;
  launch.attributes[0] = (LastbitAttribute){"sm_scale", "", lastbit_number(call, "sm_scale", 0)};
  launch.attributes[1] = (LastbitAttribute){"causal", "", lastbit_number(call, "causal", 0)};
  static char names[kMostArguments][32];
  for (size_t i = 0; i < call->tensor_count; ++i) {
    LastbitTensor* tensor = &launch.tensors[i];
    *tensor = call->tensors[i];
    snprintf(names[i], sizeof names[i], "%s", tensor->name);
    tensor->name = names[i];
    tensor->data = Reachable(tensor->data);
    if (strcmp(tensor->name, "seq_lens") == 0) {
      tensor->data = Is("lengths-by-value") ? (char*)lengths_at_launch : plan;
    }
  }
  if (MemoryKind() == LASTBIT_MEMORY_HOST) return Compute(&launch);
  typedef int MockLaunch(void*, int (*)(void*), void*);
  const int status = ((MockLaunch*)Driver("mock_launch"))(call->stream, Compute, &launch);
  return status == 0 ? LASTBIT_OK : LASTBIT_ERROR;
}
