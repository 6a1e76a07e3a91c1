// Split-KV MLA decode for Hopper: one persistent block an SM, then a merge of the split rows.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/ptx.cuh"
// The shared code uses the special functions above.
#include "cuda/accumulate.cuh"
#include "cuda/load.cuh"
#include "cuda/score.cuh"
#include "cuda/weigh.cuh"
#include "mla/backend.h"

namespace lastbit::kernels {
namespace {

constexpr size_t kSharedLimit = 227 * 1024;

template <class Cache, class Output, bool kFp8Queries>
__global__ __launch_bounds__(Pipeline<Cache>::kThreads,
                             1) void Decode(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& pipeline = *reinterpret_cast<Pipeline<Cache>*>(shared);
  const WorkItem item = problem.items[blockIdx.x];
  if (threadIdx.x < Cache::kStages) pipeline.stages[threadIdx.x].Init();
  __syncthreads();
  AllowNextKernel();

  // The shuffle tells the compiler that all lanes take the same branch.
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int lane = threadIdx.x % kWarpSize;
  if (warp < Cache::kLoadWarps) return LoadTiles(problem, item, pipeline, warp, lane);
  warp -= Cache::kLoadWarps;
  if (warp < kWeighWarps) return WeighTiles(problem, item, pipeline, warp, lane);
  warp -= kWeighWarps;
  if (warp < kValueWarps) return AccumulateTiles<Output>(problem, item, pipeline, warp, lane);
  ScoreTiles<kFp8Queries>(problem, item, pipeline, warp - kValueWarps, lane);
}

template <class Output>
__global__ __launch_bounds__(kMergeThreads) void Merge(const __grid_constant__ Problem problem) {
  const MergeTask task = problem.merges[blockIdx.x / kGroupRows];
  WaitForPreviousKernel();
  MergeRow<Output>(problem, task, blockIdx.x % kGroupRows, threadIdx.x);
}

void Check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

template <class Cache, class Output, bool kFp8Queries = false>
void LaunchPath(const Problem& problem, int32_t blocks, int64_t merges, cudaStream_t stream) {
  static_assert(sizeof(Pipeline<Cache>) <= kSharedLimit, "the stages must fit in shared memory");
  const auto decode = Decode<Cache, Output, kFp8Queries>;
  Check(cudaFuncSetAttribute(decode, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(Pipeline<Cache>)));
  cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                            .blockDim = dim3(Pipeline<Cache>::kThreads),
                            .dynamicSmemBytes = sizeof(Pipeline<Cache>),
                            .stream = stream};
  Check(cudaLaunchKernelEx(&config, decode, problem));
  if (merges == 0) return;

  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  config = {.gridDim = dim3(merges * kGroupRows),
            .blockDim = dim3(kMergeThreads),
            .stream = stream,
            .attrs = &early,
            .numAttrs = 1};
  Check(cudaLaunchKernelEx(&config, Merge<Output>, problem));
}

int DeviceAttribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

}  // namespace

int32_t backend::Memory() { return LASTBIT_MEMORY_CUDA; }

std::span<const backend::Path> backend::Paths() {
  static constexpr Path kPaths[] = {{"bf16,fp16", nullptr, "lastbit-16bit"},
                                    {"bf16", "e4m3", "lastbit-fp8kv"},
                                    {"e4m3", "e4m3", "lastbit-fp8"},
                                    {"bf16", "mxfp4", "lastbit-mxfp4"}};
  return kPaths;
}

int32_t backend::ProcessorCount() {
  if (DeviceAttribute(cudaDevAttrComputeCapabilityMajor) != 9) {
    throw Unsupported("these kernels need a Hopper GPU (sm_90)");
  }
  return DeviceAttribute(cudaDevAttrMultiProcessorCount);
}

void backend::Upload(const void* source, size_t bytes, void* destination, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  Check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice, queue));
  Check(cudaStreamSynchronize(queue));
}

void backend::Launch(const Problem& problem, int32_t blocks, int64_t merges, void* stream) {
  using enum Storage;
  const auto is = [&](Storage query, Storage cache) {
    return problem.query_storage == query && problem.cache_storage == cache;
  };
  const auto launch = is(kBf16, kBf16)    ? LaunchPath<PlainCache<Bf16>, Bf16>
                      : is(kFp16, kFp16)  ? LaunchPath<PlainCache<Fp16>, Fp16>
                      : is(kBf16, kE4m3)  ? LaunchPath<E4m3Cache<Bf16>, Bf16>
                      : is(kE4m3, kE4m3)  ? LaunchPath<E4m3Cache<Fp16>, Bf16, true>
                      : is(kBf16, kMxfp4) ? LaunchPath<Mxfp4Cache, Bf16>
                                          : nullptr;
  if (launch == nullptr) throw Unsupported("no path has this query type with this cache format");
  launch(problem, blocks, merges, static_cast<cudaStream_t>(stream));
}

}  // namespace lastbit::kernels
