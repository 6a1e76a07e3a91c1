#include "verify/ops/attention/cuda/driver.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>

#include "support/shared_library.h"
#include "verify/ops/attention/cuda/compiler.h"

namespace lastbit {
namespace {

// Allocating is slow, so this much stays with the process between calls.
constexpr uint64_t kKeptGpuBytes = uint64_t{768} << 20;

// CUmemPoolProps
struct MemoryPoolProperties {
  int pinned = 1;
  int shareable_handles = 0;
  int on_a_device = 1;
  int ordinal = 0;
  std::array<uint64_t, 9> unused = {};
};

// The device's primary context, which PyTorch uses too. It is never closed.
class JudgeContext {
 public:
  explicit JudgeContext(const GpuChoice& choice) {
    constexpr int kMajorVersion = 75;
    constexpr int kMinorVersion = 76;
    constexpr int kReleaseThreshold = 4;
    int device = 0;
    int major = 0;
    int minor = 0;
    int release = 0;
    Call("cuInit", 0U);
    Call("cuDeviceGet", &device, choice.ordinal);
    Call("cuDeviceGetAttribute", &major, kMajorVersion, device);
    Call("cuDeviceGetAttribute", &minor, kMinorVersion, device);
    if (major < 8)
      Refuse("it needs Ampere or newer, but the GPU has compute capability {}.{}", major, minor);
    Call("cuDriverGetVersion", &release);
    const char* named = std::getenv("LASTBIT_NVRTC");
    const std::string folders =
        named == nullptr ? choice.nvrtc_folders : Text("{}:{}", named, choice.nvrtc_folders);
    const std::string code = cuda::CompileOnce({10 * major + minor, release / 1000, folders});

    Call("cuDevicePrimaryCtxRetain", &context_, device);
    CallInContext("cuModuleLoadData", &module_, code.data());
    const MemoryPoolProperties properties = {.ordinal = choice.ordinal};
    uint64_t kept = kKeptGpuBytes;
    CallInContext("cuMemPoolCreate", &pool_, &properties);
    CallInContext("cuMemPoolSetAttribute", pool_, kReleaseThreshold, &kept);
  }

  void* Pool() const { return pool_; }

  void* Kernel(const char* name) {
    const std::lock_guard lock(mutex_);
    void*& kernel = kernels_[name];
    if (kernel == nullptr) CallInContext("cuModuleGetFunction", &kernel, module_, name);
    return kernel;
  }

  // Leaves the thread with the context that it had.
  template <typename... Arguments>
  int TryInContext(const char* function, Arguments... arguments) const {
    if (const int status = push_(context_); status != 0) return status;
    const int status = driver_.Require<int(Arguments...)>(function)(arguments...);
    void* popped = nullptr;
    pop_(&popped);
    return status;
  }

  template <typename... Arguments>
  void CallInContext(const char* function, Arguments... arguments) const {
    Require(function, TryInContext(function, arguments...));
  }

 private:
  template <typename... Arguments>
  void Call(const char* function, Arguments... arguments) const {
    Require(function, driver_.Require<int(Arguments...)>(function)(arguments...));
  }

  void Require(const char* function, int status) const {
    constexpr int kOutOfMemory = 2;
    if (status == 0) return;
    if (status == kOutOfMemory) throw OutOfGpuMemory("the GPU has too little free memory");
    const char* reason = nullptr;
    driver_.Require<int(int, const char**)>("cuGetErrorString")(status, &reason);
    Refuse("{} failed: {}", function, reason != nullptr ? reason : Text("error {}", status));
  }

  SharedLibrary driver_{"libcuda.so.1"};
  int (*push_)(void*) = driver_.Require<int(void*)>("cuCtxPushCurrent_v2");
  int (*pop_)(void**) = driver_.Require<int(void**)>("cuCtxPopCurrent_v2");
  void* context_ = nullptr;
  void* module_ = nullptr;
  void* pool_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, void*> kernels_;
};

class JudgeStream final : public Gpu {
 public:
  JudgeStream(JudgeContext& context, uintptr_t stream) : context_(context), stream_(stream) {}

  std::shared_ptr<std::byte> Allocate(size_t bytes) const override {
    std::byte* start = nullptr;
    context_.CallInContext("cuMemAllocFromPoolAsync", &start, std::max<size_t>(bytes, 1),
                           context_.Pool(), stream_);
    return {start, [&context = context_, stream = stream_](std::byte* own) {
              context.TryInContext("cuMemFreeAsync", own, stream);
            }};
  }

  void Clear(std::byte* start, size_t bytes) const override {
    if (bytes > 0) context_.CallInContext("cuMemsetD8Async", start, uint8_t{0}, bytes, stream_);
  }

  // The driver has read pageable memory by the time that it returns.
  void Upload(std::span<const std::byte> from, std::byte* to) const override {
    if (!from.empty())
      context_.CallInContext("cuMemcpyHtoDAsync_v2", to, from.data(), from.size(), stream_);
  }

  void Fetch(const std::byte* from, std::span<std::byte> to) const override {
    if (!to.empty())
      context_.CallInContext("cuMemcpyDtoHAsync_v2", to.data(), from, to.size(), stream_);
    context_.CallInContext("cuStreamSynchronize", stream_);
  }

  void Launch(const char* kernel, int64_t blocks, int threads,
              const void* argument) const override {
    if (blocks == 0) return;
    context_.CallInContext("cuLaunchKernel", context_.Kernel(kernel), static_cast<unsigned>(blocks),
                           1U, 1U, static_cast<unsigned>(threads), 1U, 1U, 0U, stream_, &argument,
                           nullptr);
  }

 private:
  JudgeContext& context_;
  uintptr_t stream_;
};

}  // namespace

std::unique_ptr<Gpu> OpenGpu(const GpuChoice& choice) {
  static std::mutex mutex;
  static std::map<int, JudgeContext> contexts;
  const std::lock_guard lock(mutex);
  try {
    return std::make_unique<JudgeStream>(contexts.try_emplace(choice.ordinal, choice).first->second,
                                         choice.stream);
  } catch (const InputError& error) {
    Refuse("the CUDA judge cannot run here: {}", error.what());
  }
}

}  // namespace lastbit
