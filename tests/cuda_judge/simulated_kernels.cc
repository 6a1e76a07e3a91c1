// Stands in for verify/ops/attention/cuda/device/instructions.cuh, and then takes in the kernels.
#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "numerics/format.h"
#include "tests/cuda_judge/simulated_gpu.h"

#define LASTBIT_KERNEL(name, threads, blocks_on_a_processor)                \
  static void Run##name(const Wave& wave);                                  \
  inline const bool kHas##name = Register<Wave, Run##name>(#name, threads); \
  static void Run##name(const Wave& wave)
#define LASTBIT_UNROLL
#define LASTBIT_DO_NOT_UNROLL

std::map<std::string, lastbit::test::SimulatedKernel>& lastbit::test::SimulatedKernels() {
  static std::map<std::string, SimulatedKernel> kernels;
  return kernels;
}

namespace lastbit::cuda {
namespace {

template <typename Argument, void (*kKernel)(const Argument&)>
bool Register(const char* name, int threads) noexcept {
  const auto body = [](const void* argument) { kKernel(*static_cast<const Argument*>(argument)); };
  return test::SimulatedKernels().emplace(name, test::SimulatedKernel{threads, body}).second;
}

int ThreadIndex() { return test::SimulatedThread(); }
int BlockIndex() { return test::SimulatedBlock(); }
void SyncBlock() { test::SimulatedBarrier(); }
void SyncTeams() { test::SimulatedBarrier(); }

bool AnyInBlock(bool vote) {
  static bool any = false;
  any |= vote;
  SyncBlock();
  const bool result = any;
  SyncBlock();
  any = false;
  SyncBlock();
  return result;
}

template <typename T>
T& Shared() {
  alignas(16) static char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

// A GPU faults where these abort.
template <typename T, typename Stored>
T Load(const Stored* from) {
  if (reinterpret_cast<uintptr_t>(from) % alignof(T) != 0) std::abort();
  return *reinterpret_cast<const T*>(from);
}
template <typename T>
void Store(void* to, const T& value) {
  if (reinterpret_cast<uintptr_t>(to) % alignof(T) != 0) std::abort();
  *static_cast<T*>(to) = value;
}

void Prefetch(const void*) {}
void PrefetchNear(const void*) {}

void StartCopy(void* to, const void* from, bool present) {
  struct alignas(16) Piece {
    std::byte bytes[16];
  };
  Store(to, present ? Load<Piece>(from) : Piece{});
}
void FinishCopies() {}

float RoughInverse(float x) { return 1 / x; }
float RoughLog2(float x) { return x < FLT_MIN ? -INFINITY : std::log2(x); }
uint32_t CeilToUnsigned(float x) { return static_cast<uint32_t>(std::ceil(x)); }

// Every lane's own.
template <typename T>
class Exchanged {
 public:
  explicit Exchanged(const T& own) : table_(test::ExchangeInWarp(&own, sizeof own)) {}
  const T& operator[](int lane) const {
    return *reinterpret_cast<const T*>(table_ + lane * test::kExchangeBytes);
  }

 private:
  static_assert(sizeof(T) <= test::kExchangeBytes);
  const std::byte* table_;
};

void SyncWarp() { Exchanged<int>(0); }

template <typename T>
T Shuffle(const T& value, int lane) {
  return Exchanged<T>(value)[lane];
}

uint32_t Ballot(bool vote) {
  const Exchanged<bool> votes(vote);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] ? 1U << lane : 0;
  return bits;
}

uint32_t WarpMax(uint32_t value) {
  const Exchanged<uint32_t> values(value);
  for (int lane = 0; lane < 32; ++lane) value = std::max(value, values[lane]);
  return value;
}

uint32_t LargerHalves(uint32_t a, uint32_t b) {
  return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xFFFF, b & 0xFFFF);
}

void AtomicAdd(uint32_t* to, uint32_t value) { *to += value; }
void AtomicMax(uint32_t* to, uint32_t value) { *to = std::max(*to, value); }
float AtomicExchange(float* to, float value) { return std::exchange(*to, value); }

float FromFp16(uint16_t code) { return Decode(code, kFp16); }

float RoundToHalf(float value, bool bf16) {
  return RoundTo(value, bf16 ? kBf16 : kFp16, Rounding::kNearestEven, Overflow::kNonFinite);
}

double AsOperand(double value) { return value; }
// The unit reads only TF32's bits.
float AsOperand(float value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xFFFFE000);
}

template <typename T>
void MultiplyAdd(T (&d)[4], const T (&a)[4], const T (&b)[2]) {
  struct Registers {
    T a[4];
    T b[2];
  };
  const Exchanged<Registers> lanes(
      {{AsOperand(a[0]), AsOperand(a[1]), AsOperand(a[2]), AsOperand(a[3])},
       {AsOperand(b[0]), AsOperand(b[1])}});
  const int g = ThreadIndex() % 32 / 4;
  const int t = ThreadIndex() % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      d[i] +=
          lanes[4 * g + k % 4].a[i / 2 + k / 4 * 2] * lanes[4 * (2 * t + i % 2) + k % 4].b[k / 4];
    }
  }
}

void MultiplyAdd(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  for (const int shift : {0, 16}) {
    const auto half = [&](uint32_t two) { return std::bit_cast<float>(two >> shift << 16); };
    MultiplyAdd(d, {half(a[0]), half(a[1]), half(a[2]), half(a[3])}, {half(b[0]), half(b[1])});
  }
}

}  // namespace
}  // namespace lastbit::cuda

#include "verify/ops/attention/cuda/device/kernels.cuh"
