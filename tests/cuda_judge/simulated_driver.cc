// The simulated GPU behind the names of NVIDIA's driver and of NVRTC, as far as the judge calls
// them.
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "tests/cuda_judge/simulated_gpu.h"

namespace {

constexpr std::string_view kCode = "machine code";
constexpr int kInvalidContext = 201;
constexpr int kInvalidImage = 200;

const lastbit::test::SimulatedGpu gpu;
std::map<std::byte*, std::shared_ptr<std::byte>> allocations;
std::set<std::string> kernels;
thread_local int contexts = 0;

template <typename Work>
int InContext(const Work& work) {
  if (contexts == 0) return kInvalidContext;
  work();
  return 0;
}

template <typename T>
int Answer(T* to, T value) {
  *to = value;
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int ordinal) { return Answer(device, ordinal); }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return Answer(value, attribute == 75 ? 9 : 0);
}
int cuDriverGetVersion(int* version) { return Answer(version, 13000); }
int cuGetErrorString(int, const char** text) { return Answer(text, "a simulated error"); }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return Answer(&contexts, contexts + 1); }
int cuCtxPopCurrent_v2(void**) { return Answer(&contexts, contexts - 1); }
int cuMemPoolCreate(void**, const void*) { return 0; }
int cuMemPoolSetAttribute(void*, int, void*) { return 0; }
// Work is done when it is given, so streams and events have nothing to order.
int cuStreamCreate(void**, unsigned) { return 0; }
int cuStreamDestroy_v2(void*) { return 0; }
int cuStreamWaitEvent(void*, void*, unsigned) { return 0; }
int cuEventCreate(void**, unsigned) { return 0; }
int cuEventRecord(void*, void*) { return 0; }
int cuEventDestroy_v2(void*) { return 0; }
int cuStreamSynchronize(void*) {
  return InContext([] {});
}

int cuModuleLoadData(void**, const char* code) { return code == kCode ? 0 : kInvalidImage; }
int cuModuleGetFunction(const char** kernel, void*, const char* name) {
  return Answer(kernel, kernels.insert(name).first->c_str());
}
// A CUlaunchConfig starts with the grid's three sizes, and then the block's.
int cuLaunchKernelEx(const unsigned* sizes, const char* kernel, void** arguments, void**) {
  return InContext([&] { gpu.Launch({kernel, sizes[0], static_cast<int>(sizes[3]), *arguments}); });
}

int cuMemAllocFromPoolAsync(std::byte** start, size_t bytes, void*, void*) {
  return InContext([&] {
    const std::shared_ptr<std::byte> memory = gpu.Allocate(bytes);
    allocations[*start = memory.get()] = memory;
  });
}
int cuMemFreeAsync(std::byte* start, void*) {
  return InContext([&] { allocations.erase(start); });
}
int cuMemsetD8Async(void* start, unsigned char value, size_t bytes, void*) {
  return InContext([&] { std::memset(start, value, bytes); });
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*) {
  return InContext([&] { std::memcpy(to, from, bytes); });
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) {
  return InContext([&] { std::memcpy(to, from, bytes); });
}

int nvrtcVersion(int* major, int* minor) { return Answer(major, 13) + Answer(minor, 0); }
int nvrtcCreateProgram(void**, const char*, const char*, int, const char**, const char**) {
  return 0;
}
int nvrtcCompileProgram(void*, int, const char**) { return 0; }
int nvrtcDestroyProgram(void**) { return 0; }
int nvrtcGetCUBINSize(void*, size_t* size) { return Answer(size, kCode.size()); }
int nvrtcGetCUBIN(void*, char* code) {
  kCode.copy(code, kCode.size());
  return 0;
}
}
#pragma GCC visibility pop
