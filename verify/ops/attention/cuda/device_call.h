// A problem and its outputs, as the judge's kernels read them. Tensors that are on the GPU stay
// where they are, and the others are uploaded as they are stored.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "emulator/attention/resolve.h"
#include "support/gpu.h"
#include "verify/ops/attention/cuda/device/wave.h"

namespace lastbit::cuda {

// An array in the GPU's memory, which starts out undefined.
template <typename T>
class DeviceArray {
 public:
  DeviceArray(const Gpu& gpu, size_t size)
      : gpu_(&gpu), size_(size), bytes_(gpu.Allocate(size * sizeof(T))) {}

  T* Start() const { return reinterpret_cast<T*>(bytes_.get()); }
  void Clear() const { gpu_->Clear(bytes_.get(), size_ * sizeof(T)); }
  void Upload(std::span<const T> entries) const {
    gpu_->Upload(std::as_bytes(entries), bytes_.get());
  }
  std::vector<T> Fetch() const {
    std::vector<T> entries(size_);
    gpu_->Fetch(bytes_.get(), std::as_writable_bytes(std::span(entries)));
    return entries;
  }

 private:
  const Gpu* gpu_;
  size_t size_;
  std::shared_ptr<std::byte> bytes_;
};

class DeviceCall {
 public:
  // The arguments must outlive it.
  DeviceCall(const Gpu& gpu, const AttentionProblem& problem, const StoredOutputs& outputs);

  const Gpu& Device() const { return gpu_; }
  const AttentionProblem& Problem() const { return problem_; }
  const StoredOutputs& Outputs() const { return outputs_; }
  Call Under(Dequantization form) const;

 private:
  class Parcel;

  const uint8_t* OnGpu(const RowAddresses& rows);
  StoredRows Locate(const RowAddresses& rows);
  void SetOperand(const RowSource& source, int width, Parcel& parcel, Operand& operand);
  void SetRequests(Parcel& parcel);
  template <typename T>
  Table<T> Upload(const PositionTable<T>& table);

  const Gpu& gpu_;
  const AttentionProblem& problem_;
  const StoredOutputs& outputs_;
  Call call_;
  std::map<std::pair<const std::byte*, size_t>, std::shared_ptr<std::byte>> uploads_;
  std::shared_ptr<std::byte> parcel_;
};

}  // namespace lastbit::cuda
