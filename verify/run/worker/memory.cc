#include "verify/run/worker/memory.h"

#include <array>
#include <cstring>

#include "support/error.h"
#include "support/shared_library.h"
#include "verify/run/worker/arena.h"

namespace lastbit {
namespace {

class HostMemory final : public Memory {
 public:
  std::shared_ptr<std::byte> Allocate(int64_t size) override {
    std::shared_ptr<std::byte> memory = MapMemory(size);
    if (!memory) throw std::bad_alloc();
    return memory;
  }
  void Fill(std::byte* target, uint8_t value, int64_t size) override {
    std::memset(target, value, size);
  }
  void Upload(std::byte* target, const std::byte* host, int64_t size) override {
    std::memcpy(target, host, size);
  }
  void Download(std::byte* host, const std::byte* source, int64_t size) override {
    std::memcpy(host, source, size);
  }
};

// The CUDA driver and the HIP runtime take the same arguments under different names.
struct Function {
  const char* cuda;
  const char* hip;
};

SharedLibrary OpenHipRuntime() {
  for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}) {
    try {
      return SharedLibrary(name);
    } catch (const InputError&) {
      continue;
    }
  }
  return SharedLibrary("libamdhip64.so");
}

class DriverMemory final : public GpuMemory {
 public:
  explicit DriverMemory(bool hip)
      : hip_(hip), driver_(hip ? OpenHipRuntime() : SharedLibrary("libcuda.so.1")) {
    constexpr unsigned kNonBlocking = 1;
    Call({"cuInit", "hipInit"}, 0U);
    Call({"cuDeviceGet", "hipDeviceGet"}, &device_, 0);
    if (!hip_) {  // The primary context is the one that the kernel's CUDA runtime will use.
      void* context = nullptr;
      Call({"cuDevicePrimaryCtxRetain", nullptr}, &context, device_);
      Call({"cuCtxSetCurrent", nullptr}, context);
    }
    Call({"cuStreamCreate", "hipStreamCreateWithFlags"}, &stream_, kNonBlocking);
  }

  std::shared_ptr<std::byte> Allocate(int64_t size) override {
    constexpr int kOutOfMemory = 2;
    constexpr Function kAllocate = {"cuMemAlloc_v2", "hipMalloc"};
    std::byte* start = nullptr;
    const int status = Try(kAllocate, &start, static_cast<size_t>(size));
    if (status == kOutOfMemory) throw std::bad_alloc();
    Check(kAllocate, status);
    return {start, [this](std::byte* memory) { Try({"cuMemFree_v2", "hipFree"}, memory); }};
  }
  void Fill(std::byte* target, uint8_t value, int64_t size) override {
    Call({"cuMemsetD8_v2", "hipMemsetD8"}, target, value, static_cast<size_t>(size));
  }
  void Upload(std::byte* target, const std::byte* host, int64_t size) override {
    Call({"cuMemcpyHtoD_v2", "hipMemcpyHtoD"}, target, host, static_cast<size_t>(size));
  }
  void Download(std::byte* host, const std::byte* source, int64_t size) override {
    Call({"cuMemcpyDtoH_v2", "hipMemcpyDtoH"}, host, source, static_cast<size_t>(size));
  }
  void Synchronize() override { Call({"cuCtxSynchronize", "hipDeviceSynchronize"}); }

  std::string DeviceName() override {
    std::array<char, 256> name = {};
    Call({"cuDeviceGetName", "hipDeviceGetName"}, name.data(), static_cast<int>(name.size()) - 1,
         device_);
    return name.data();
  }
  int ProcessorCount() override {
    constexpr int kCudaAttribute = 16;  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    constexpr int kHipAttribute = 63;   // hipDeviceAttributeMultiprocessorCount
    int count = 0;
    Call({"cuDeviceGetAttribute", "hipDeviceGetAttribute"}, &count,
         hip_ ? kHipAttribute : kCudaAttribute, device_);
    return count;
  }
  void* Stream() override { return stream_; }

  std::function<void()> Capture(const std::function<void()>& enqueue) override {
    constexpr int kThreadLocalMode = 1;
    constexpr Function kEnd = {"cuStreamEndCapture", "hipStreamEndCapture"};
    void* graph = nullptr;
    Call({"cuStreamBeginCapture_v2", "hipStreamBeginCapture"}, stream_, kThreadLocalMode);
    try {
      enqueue();
    } catch (...) {
      Try(kEnd, stream_, &graph);
      throw;
    }
    Call(kEnd, stream_, &graph);
    void* instance = nullptr;
    Call({"cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"}, &instance, graph,
         uint64_t{0});
    Call({"cuGraphDestroy", "hipGraphDestroy"}, graph);
    const std::shared_ptr<void> owner(instance, [this](void* owned) {
      Try({"cuGraphExecDestroy", "hipGraphExecDestroy"}, owned);
    });
    return [this, owner] { Call({"cuGraphLaunch", "hipGraphLaunch"}, owner.get(), stream_); };
  }

 private:
  template <typename... Arguments>
  int Try(Function function, Arguments... arguments) const {
    return driver_.Require<int(Arguments...)>(hip_ ? function.hip : function.cuda)(arguments...);
  }

  template <typename... Arguments>
  void Call(Function function, Arguments... arguments) const {
    Check(function, Try(function, arguments...));
  }

  void Check(Function function, int status) const {
    if (status == 0) return;
    const char* reason = nullptr;
    if (hip_) {
      reason = driver_.Require<const char*(int)>("hipGetErrorString")(status);
    } else {
      Try({"cuGetErrorString", nullptr}, status, &reason);
    }
    Refuse("{} failed: {}", hip_ ? function.hip : function.cuda,
           reason != nullptr ? reason : Text("error {}", status));
  }

  bool hip_;
  SharedLibrary driver_;
  int device_ = 0;
  void* stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Memory> OpenHostMemory() { return std::make_unique<HostMemory>(); }

std::unique_ptr<GpuMemory> OpenGpuMemory(std::string_view vendor) {
  const bool hip = vendor == "hip";
  try {
    return std::make_unique<DriverMemory>(hip);
  } catch (const InputError& error) {
    Refuse("it needs {} GPU, and none is usable here ({})", hip ? "an AMD" : "an NVIDIA",
           error.what());
  }
}

}  // namespace lastbit
