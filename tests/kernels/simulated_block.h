// Stands in for kernels/hip/gfx942.h, so that the HIP kernel's source runs on the CPU. It tests the
// kernel's indexing, barriers and order of arithmetic. It says nothing about real hardware: the
// matrix unit is our own model, and the special functions are correctly rounded.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>

#define __device__  // NOLINT(bugprone-reserved-identifier)

namespace lastbit::kernels {

// Runs `body(thread)` for every thread of a block. Each wave runs all the way to the next SyncBlock
// before another starts, so a missing barrier changes the result.
void SimulateBlock(int threads, const std::function<void(int)>& body);

inline float Exp2(float x) { return static_cast<float>(std::exp2(double{x})); }
inline float Log2(float x) { return static_cast<float>(std::log2(double{x})); }
inline float Reciprocal(float x) { return 1 / x; }

void SyncBlock();
float ShuffleXor(float value, int distance);
void FnuzToFloats(uint32_t codes, float (&values)[4]);
void Mfma(float (&d)[4], uint64_t a, uint64_t b);

}  // namespace lastbit::kernels
