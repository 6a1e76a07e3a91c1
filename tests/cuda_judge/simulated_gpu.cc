#include "tests/cuda_judge/simulated_gpu.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

namespace lastbit::test {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 512;
constexpr size_t kStackBytes = size_t{64} << 10;
constexpr size_t kGuardBytes = 256;
constexpr std::byte kUndefined{0xFF};

enum class Stop { kExchange, kBarrier, kFinished };

// The compiler's own jumps keep five words. Unlike swapcontext, they make no system call.
using Place = std::array<void*, 5>;

[[gnu::noinline]] void JumpTo(Place& place) { __builtin_longjmp(place.data(), 1); }

[[gnu::noinline]] void Switch(Place& from, Place& to) {
  if (__builtin_setjmp(from.data()) == 0) JumpTo(to);
}

class Fibers {
 public:
  static Fibers& All() {
    static Fibers fibers;
    return fibers;
  }

  void RunBlock(const SimulatedKernel& kernel, const void* argument, int index) {
    while (std::ssize(threads_) < kernel.threads) AddThread();
    kernel_ = &kernel;
    argument_ = argument;
    block = index;
    for (Stop stop = Stop::kBarrier; stop == Stop::kBarrier;) {
      stop = Advance(0);
      for (int first = kWarp; first < kernel.threads; first += kWarp) {
        if (Advance(first) != stop) throw std::logic_error("some warps have skipped a barrier");
      }
    }
  }

  void Yield(Stop stop) {
    threads_[current].stop = stop;
    Switch(threads_[current].place, scheduler_);
  }

  // Lanes give to one of two tables while those after them still read the other.
  std::byte* Table() { return tables_[turn_].data(); }

  int current = 0;
  int block = 0;

 private:
  struct Thread {
    std::unique_ptr<std::byte[]> stack{new std::byte[kStackBytes]};
    Place place = {};
    Stop stop = Stop::kFinished;
  };

  Fibers() { threads_.reserve(kMostThreads); }

  static void Serve() {
    while (true) {
      All().Yield(Stop::kFinished);
      All().kernel_->body(All().argument_);
    }
  }

  [[gnu::noinline]] static void Enter(std::byte* stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, kStackBytes};
    context.uc_link = nullptr;
    makecontext(&context, Serve, 0);
    setcontext(&context);
  }

  [[gnu::noinline]] void AddThread() {
    current = static_cast<int>(threads_.size());
    std::byte* stack = threads_.emplace_back().stack.get();
    if (__builtin_setjmp(scheduler_.data()) == 0) Enter(stack);
  }

  // Runs a warp until it reaches a barrier or its end.
  Stop Advance(int first) {
    while (true) {
      for (current = first; current < first + kWarp; ++current) {
        Switch(scheduler_, threads_[current].place);
        if (threads_[current].stop != threads_[first].stop)
          throw std::logic_error("the lanes of a warp have diverged");
      }
      if (threads_[first].stop != Stop::kExchange) return threads_[first].stop;
      turn_ ^= 1;
    }
  }

  std::vector<Thread> threads_;
  Place scheduler_ = {};
  const SimulatedKernel* kernel_ = nullptr;
  const void* argument_ = nullptr;
  alignas(16) std::array<std::array<std::byte, kWarp * kExchangeBytes>, 2> tables_ = {};
  int turn_ = 0;
};

}  // namespace

std::shared_ptr<std::byte> SimulatedGpu::Allocate(size_t bytes) const {
  if (bytes > largest_allocation_) throw OutOfGpuMemory("the simulated GPU is full");
  largest_given_ = std::max(largest_given_, bytes);
  static constexpr std::align_val_t kAlignment{256};
  auto* start = static_cast<std::byte*>(operator new(bytes + kGuardBytes, kAlignment));
  std::fill_n(start, bytes + kGuardBytes, kUndefined);
  return {start, [bytes](std::byte* own) {
            if (std::count(own + bytes, own + bytes + kGuardBytes, kUndefined) != kGuardBytes)
              std::abort();
            operator delete(own, kAlignment);
          }};
}

void SimulatedGpu::Clear(std::byte* start, size_t bytes) const {
  std::fill_n(start, bytes, std::byte{0});
}

void SimulatedGpu::Upload(std::span<const std::byte> from, std::byte* to) const {
  std::ranges::copy(from, to);
}

void SimulatedGpu::Fetch(const std::byte* from, std::span<std::byte> to) const {
  std::copy_n(from, to.size(), to.data());
}

void SimulatedGpu::Launch(const KernelLaunch& launch) const {
  const auto& [kernel, blocks, threads, argument, urgent] = launch;
  const SimulatedKernel& found = SimulatedKernels().at(kernel);
  if (found.threads != threads)
    throw std::logic_error(Text("{} is not for {} threads", kernel, threads));
  for (int block = 0; block < blocks; ++block) Fibers::All().RunBlock(found, argument, block);
}

int SimulatedThread() { return Fibers::All().current; }

int SimulatedBlock() { return Fibers::All().block; }

void SimulatedBarrier() { Fibers::All().Yield(Stop::kBarrier); }

const std::byte* ExchangeInWarp(const void* own, size_t bytes) {
  Fibers& fibers = Fibers::All();
  std::byte* table = fibers.Table();
  std::memcpy(table + fibers.current % kWarp * kExchangeBytes, own, bytes);
  fibers.Yield(Stop::kExchange);
  return table;
}

}  // namespace lastbit::test
