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

// A CUlaunchAttribute. Lower numbers go first.
struct HigherPriority {
  int64_t attribute = 8;
  int priority = -1;
  std::array<int, 15> unused = {};
};

// CUlaunchConfig
struct LaunchConfiguration {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes = 0;
  uintptr_t stream;
  const HigherPriority* attributes;
  unsigned attribute_count;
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
    constexpr int kNotFound = 500;
    const auto call = driver_.Find<int(Arguments...)>(function);
    if (call == nullptr) return kNotFound;
    if (const int status = push_(context_); status != 0) return status;
    const int status = call(arguments...);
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

class JudgeStream : public Gpu {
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

  void Launch(const KernelLaunch& launch) const override {
    if (launch.blocks == 0) return;
    const HigherPriority priority;
    const LaunchConfiguration configuration = {
        .grid = {static_cast<unsigned>(launch.blocks), 1, 1},
        .block = {static_cast<unsigned>(launch.threads), 1, 1},
        .stream = stream_,
        .attributes = &priority,
        .attribute_count = launch.urgent ? 1U : 0U};
    context_.CallInContext("cuLaunchKernelEx", &configuration, context_.Kernel(launch.kernel),
                           &launch.argument, nullptr);
  }

  std::unique_ptr<Gpu> Beside() const override;

 private:
  JudgeContext& context_;
  uintptr_t stream_;
};

// Work that is given to `later` from now on waits for all that `earlier` has. Returns a status.
int OrderStreams(const JudgeContext& context, uintptr_t earlier, uintptr_t later) {
  constexpr unsigned kUntimed = 2;
  void* event = nullptr;
  int status = context.TryInContext("cuEventCreate", &event, kUntimed);
  if (status != 0) return status;
  status = context.TryInContext("cuEventRecord", event, earlier);
  if (status == 0) status = context.TryInContext("cuStreamWaitEvent", later, event, 0U);
  context.TryInContext("cuEventDestroy_v2", event);
  return status;
}

std::unique_ptr<Gpu> JudgeStream::Beside() const {
  class SideStream final : public JudgeStream {
   public:
    SideStream(JudgeContext& context, uintptr_t own, uintptr_t first)
        : JudgeStream(context, own), first_(first) {}
    ~SideStream() override {
      if (OrderStreams(context_, stream_, first_) != 0)
        context_.TryInContext("cuStreamSynchronize", stream_);
      context_.TryInContext("cuStreamDestroy_v2", stream_);
    }

   private:
    uintptr_t first_;
  };
  constexpr unsigned kNonBlocking = 1;
  uintptr_t own = 0;
  context_.CallInContext("cuStreamCreate", &own, kNonBlocking);
  auto side = std::make_unique<SideStream>(context_, own, stream_);
  if (OrderStreams(context_, stream_, own) != 0) Fetch(nullptr, {});
  return side;
}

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
