// A GPU that runs one instruction at a time on registers that the host supplies.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "numerics/format.h"

namespace lastbit {

// One thread's operands. A matrix instruction replaces `c` by its results, and a special function
// replaces each word of `c` by its function.
struct LaneRegisters {
  std::array<uint32_t, 4> a = {};
  std::array<uint32_t, 4> b = {};
  std::array<uint32_t, 4> c = {};
};

// How an instruction spreads its matrices over threads.
enum class Fragments {
  kWarp,       // mma.sync: 16 x 8 results in 32 threads.
  kWarpgroup,  // wgmma: four of those, one under another, that share b.
  kWave,       // MFMA: 16 x 16 results in 64 threads.
};

constexpr int ThreadsOf(Fragments fragments) {
  return fragments == Fragments::kWarp ? 32 : fragments == Fragments::kWave ? 64 : 128;
}

struct MatrixInstruction {
  std::string name;
  Fragments fragments;
  Format operands;
  int length;  // Products in each result.
};

enum class SpecialFunction { kExp2, kLog2, kReciprocal, kTanh };

struct SpecialInstruction {
  std::string name;
  SpecialFunction function;
  // Set where only the maker's error bound is known, and no model of the bits.
  double documented_ulps = 0;
};

struct DeviceDescription {
  std::string name;
  std::vector<MatrixInstruction> matrix;
  std::vector<SpecialInstruction> special;
  std::vector<std::string> notes;  // What this GPU has that is not probed.
};

class ProbeDevice {
 public:
  virtual ~ProbeDevice() = default;
  virtual DeviceDescription Describe() = 0;
  // `lanes` holds a whole number of instructions' threads.
  virtual void Run(const MatrixInstruction& instruction, std::span<LaneRegisters> lanes) = 0;
  // `lanes` holds a multiple of kSpecialThreads.
  virtual void Run(const SpecialInstruction& instruction, std::span<LaneRegisters> lanes) = 0;
};

inline constexpr int kSpecialThreads = 64;

// Each opens the first visible GPU, or refuses with the reason that there is none.
// The NVIDIA one needs only the driver, which compiles the probes for the GPU at hand.
std::unique_ptr<ProbeDevice> OpenCudaDevice();
std::unique_ptr<ProbeDevice> OpenHipDevice(const std::string& library);

}  // namespace lastbit
