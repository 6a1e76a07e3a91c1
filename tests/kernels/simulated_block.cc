#include "tests/kernels/simulated_block.h"

#include <ucontext.h>

#include <array>
#include <bit>
#include <memory>
#include <vector>

#include "numerics/tile_product.h"

namespace lastbit::kernels {
namespace {

constexpr int kWaveSize = 64;
constexpr size_t kStackBytes = size_t{64} << 10;

enum class Stop { kShuffle, kMfma, kBarrier, kFinished };

// A fiber, and the operands of the instruction that it has stopped at.
struct Thread {
  ucontext_t context = {};
  std::unique_ptr<std::byte[]> stack{new std::byte[kStackBytes]};
  Stop stop = Stop::kBarrier;
  float value = 0;
  int distance = 0;
  float* d = nullptr;
  uint64_t a = 0;
  uint64_t b = 0;
};

struct Block {
  ucontext_t scheduler = {};
  std::vector<Thread> threads;
  const std::function<void(int)>* body = nullptr;
  int current = 0;

  Thread& Current() { return threads[current]; }
};

thread_local Block block;

void Yield(Stop stop) {
  block.Current().stop = stop;
  swapcontext(&block.Current().context, &block.scheduler);
}

void Shuffle(std::span<Thread> wave) {
  std::array<float, kWaveSize> values = {};
  for (int lane = 0; lane < kWaveSize; ++lane)
    values[lane] = wave[lane ^ wave[lane].distance].value;
  for (int lane = 0; lane < kWaveSize; ++lane) wave[lane].value = values[lane];
}

void Multiply(std::span<Thread> wave) {
  std::array<float, 256> a = {};  // [row][k]
  std::array<float, 256> b = {};  // [k][column]
  std::array<float, 256> d = {};  // [row][column]
  const auto for_each_element = [&](const auto& visit) {
    for (int lane = 0; lane < kWaveSize; ++lane) {
      for (int i = 0; i < 4; ++i) visit(wave[lane], i, lane / 16 * 4 + i, lane % 16);
    }
  };
  for_each_element([&](const Thread& thread, int i, int place, int line) {
    a[line * 16 + place] = std::bit_cast<float>(static_cast<uint32_t>(thread.a >> 16 * i) << 16);
    b[place * 16 + line] = std::bit_cast<float>(static_cast<uint32_t>(thread.b >> 16 * i) << 16);
    d[place * 16 + line] = thread.d[i];
  });
  MultiplyTile({MatrixUnit::kCdna3, kBf16, b.data(), a.data(), 16, 1, 16, 16}, d.data());
  for_each_element(
      [&](Thread& thread, int i, int place, int line) { thread.d[i] = d[place * 16 + line]; });
}

// Runs a wave until it reaches a barrier or its end.
Stop Advance(int first) {
  const std::span<Thread> wave = std::span(block.threads).subspan(first, kWaveSize);
  while (true) {
    for (block.current = first; block.current < first + kWaveSize; ++block.current) {
      swapcontext(&block.scheduler, &block.Current().context);
      if (block.Current().stop != wave.front().stop) Refuse("the lanes of a wave have diverged");
    }
    if (wave.front().stop == Stop::kShuffle) {
      Shuffle(wave);
    } else if (wave.front().stop == Stop::kMfma) {
      Multiply(wave);
    } else {
      return wave.front().stop;
    }
  }
}

}  // namespace

void SimulateBlock(int threads, const std::function<void(int)>& body) {
  block.body = &body;
  block.threads.resize(threads);
  for (Thread& thread : block.threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    const auto start = [] {
      (*block.body)(block.current);
      Yield(Stop::kFinished);
    };
    makecontext(&thread.context, start, 0);
  }
  for (Stop stop = Stop::kBarrier; stop == Stop::kBarrier;) {
    stop = Advance(0);
    for (int first = kWaveSize; first < threads; first += kWaveSize) {
      if (Advance(first) != stop) Refuse("some waves have skipped a barrier");
    }
  }
}

void SyncBlock() { Yield(Stop::kBarrier); }

float ShuffleXor(float value, int distance) {
  block.Current().value = value;
  block.Current().distance = distance;
  Yield(Stop::kShuffle);
  return block.Current().value;
}

void FnuzToFloats(uint32_t codes, float (&values)[4]) {
  for (int i = 0; i < 4; ++i) values[i] = Decode(codes >> 8 * i & 0xFF, kE4m3Fnuz);
}

void Mfma(float (&d)[4], uint64_t a, uint64_t b) {
  block.Current().d = d;
  block.Current().a = a;
  block.Current().b = b;
  Yield(Stop::kMfma);
}

}  // namespace lastbit::kernels
