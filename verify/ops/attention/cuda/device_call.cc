#include "verify/ops/attention/cuda/device_call.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <stdexcept>

#include "emulator/case/arrays.h"
#include "emulator/case/limits.h"
#include "verify/ops/attention/budget/score_chops.h"

namespace lastbit::cuda {
namespace {

static_assert(kWidestRow <= kMostChannels);

Codes CodesOf(const Format& format) {
  constexpr uint32_t kNoCode = 0xFFFFFFFF;
  return {.bits = format.Bits(),
          .shift = kFp32.fraction_bits - format.fraction_bits,
          .factor = static_cast<float>(Pow2(kFp32.bias - format.bias)),
          .magnitude_mask = (uint32_t{1} << format.MagnitudeBits()) - 1,
          .max_code = format.MaxCode(),
          .infinity = format.specials == Specials::kIeee ? format.MaxCode() + 1 : 0,
          .lone_nan = format.specials == Specials::kNegativeZeroNan
                          ? uint32_t{1} << format.MagnitudeBits()
                          : kNoCode,
          .exponent_only = format.specials == Specials::kExponentOnly};
}

bool IsAligned(const StoredRows::Tensor& rows, int bytes) {
  const auto start = static_cast<int64_t>(reinterpret_cast<uintptr_t>(rows.base));
  return (start | rows.outer_bytes | (rows.inner > 1 ? rows.inner_bytes : 0) |
          (rows.heads > 1 ? rows.head_bytes : 0)) %
             bytes ==
         0;
}

int GroupShift(const RowPart& part) {
  const int group = part.group_scales->group;
  if (group >= part.width) return std::bit_width(uint32_t{kMostChannels});
  if (group < 8 || !std::has_single_bit(static_cast<uint32_t>(group))) {
    throw std::logic_error("the CUDA judge takes groups of scales of 8, 16, 32 and so on");
  }
  return std::countr_zero(static_cast<uint32_t>(group));
}

}  // namespace

// Small arrays, which travel together.
class DeviceCall::Parcel {
 public:
  // `pointer` is set when they are sent, unless there are no entries.
  template <typename T>
  void Add(std::span<const T> entries, const T*& pointer) {
    if (entries.empty()) return;
    bytes_.resize(CeilDivide(std::ssize(bytes_), kAlignment) * kAlignment);
    pointers_.emplace_back([&pointer, offset = bytes_.size()](const std::byte* start) {
      pointer = reinterpret_cast<const T*>(start + offset);
    });
    const std::span<const std::byte> added = std::as_bytes(entries);
    bytes_.insert(bytes_.end(), added.begin(), added.end());
  }

  std::shared_ptr<std::byte> Send(const Gpu& gpu) const {
    std::shared_ptr<std::byte> sent = gpu.Allocate(bytes_.size());
    gpu.Upload(bytes_, sent.get());
    for (const auto& set : pointers_) set(sent.get());
    return sent;
  }

 private:
  static constexpr int64_t kAlignment = 16;
  std::vector<std::byte> bytes_;
  std::vector<std::function<void(const std::byte*)>> pointers_;
};

const uint8_t* DeviceCall::OnGpu(const RowAddresses& rows) {
  if (rows.gpu != nullptr) return reinterpret_cast<const uint8_t*>(rows.base);
  std::shared_ptr<std::byte>& copy = uploads_[{rows.extent.data(), rows.extent.size()}];
  if (copy == nullptr) {
    copy = gpu_.Allocate(rows.extent.size());
    gpu_.Upload(rows.extent, copy.get());
  }
  return reinterpret_cast<const uint8_t*>(copy.get() + (rows.base - rows.extent.data()));
}

StoredRows DeviceCall::Locate(const RowAddresses& rows) {
  const auto tensor = [&](const RowAddresses& own) -> StoredRows::Tensor {
    return {OnGpu(own), own.inner, own.heads, own.outer_bytes, own.inner_bytes, own.head_bytes};
  };
  return {tensor(rows), rows.rest ? tensor(*rows.rest) : StoredRows::Tensor(), rows.own_rows};
}

void DeviceCall::SetOperand(const RowSource& source, int width, Parcel& parcel, Operand& operand) {
  operand.one_scale_a_row = HasOneScaleARow(source);
  for (const RowPart& given : source.parts) {
    if (width == 0 || given.width == 0) continue;
    Part& part = operand.parts.at(operand.count++);
    const StoredRows rows = Locate(given.rows);
    parcel.Add({&rows, 1}, part.stored);
    part.codes = CodesOf(given.format);
    part.width = std::min(given.width, width);
    part.scale = given.scale.value_or(1);
    part.scaled = given.scale || given.group_scales;
    const int run_bytes = std::min(given.format.Bits(), 16);
    part.aligned = IsAligned(rows.own, run_bytes) && IsAligned(rows.rest, run_bytes);
    width -= part.width;
    if (!given.group_scales) continue;
    const StoredRows scales = Locate(given.group_scales->rows);
    parcel.Add({&scales, 1}, part.stored_scales);
    part.scale_codes = CodesOf(given.group_scales->format);
    part.group_shift = GroupShift(given);
  }
}

void DeviceCall::SetRequests(Parcel& parcel) {
  std::vector<ListedRequest> requests;
  std::vector<int64_t> pages;
  std::vector<int64_t> splits;
  std::vector<int64_t> alibi_zeros(problem_.score.slopes.empty() ? 0 : problem_.tokens);
  for (const Request& request : problem_.requests) {
    requests.push_back({std::ssize(pages), request.page_size, request.first_listed,
                        std::ssize(splits), std::ssize(request.split_starts),
                        request.first_token * problem_.heads, request.tokens * problem_.heads});
    pages.insert(pages.end(), request.page_starts.begin(), request.page_starts.end());
    splits.insert(splits.end(), request.split_starts.begin(), request.split_starts.end());
    for (int64_t i = 0; i < request.tokens && !alibi_zeros.empty(); ++i) {
      const int64_t token = request.first_token + i;
      alibi_zeros[token] =
          AlibiZero(problem_.score.alibi_origin, problem_.visibility, request, token);
    }
  }
  call_.request_count = std::ssize(requests);
  parcel.Add<ListedRequest>(requests, call_.requests);
  parcel.Add<int64_t>(pages, call_.page_starts);
  parcel.Add<int64_t>(splits, call_.split_starts);
  parcel.Add<int64_t>(alibi_zeros, call_.alibi_zeros);
}

template <typename T>
Table<T> DeviceCall::Upload(const PositionTable<T>& table) {
  if (!table) return {};
  RowAddresses entries;
  entries.extent = std::as_bytes(std::span(*table.entries));
  entries.base = entries.extent.data();
  return {reinterpret_cast<const T*>(OnGpu(entries)), table.heads, table.width};
}

DeviceCall::DeviceCall(const Gpu& gpu, const AttentionProblem& problem,
                       const StoredOutputs& outputs)
    : gpu_(gpu), problem_(problem), outputs_(outputs) {
  Parcel parcel;
  SetOperand(problem.queries, problem.qk_width, parcel, call_.queries);
  SetOperand(problem.keys, problem.qk_width, parcel, call_.keys);
  SetOperand(problem.values, problem.value_width, parcel, call_.values);
  SetOperand(outputs.out, problem.value_width, parcel, call_.out);
  SetRequests(parcel);
  parcel.Add<float>(outputs.lse, call_.lse);
  parcel.Add<float>(problem.sinks, call_.sinks);
  parcel.Add<float>(problem.score.slopes, call_.slopes);
  parcel.Add<uint8_t>(std::vector<uint8_t>(kMostChannels * sizeof(float)), call_.zeros);
  parcel_ = parcel.Send(gpu);
  call_.mask = Upload(problem.visibility.mask);
  call_.bias = Upload(problem.score.bias);

  call_.tokens = problem.tokens;
  call_.heads = problem.heads;
  call_.kv_heads = problem.kv_heads;
  call_.width = problem.value_width;
  call_.ruled = !problem.score.IsPlain();
  for (const Part& part : call_.keys.parts)
    call_.key_steps += CeilDivide(part.width, kStepElements);
  for (const Part& part : call_.values.parts) {
    call_.padded_width += CeilDivide(part.width, kBlockChannels) * kBlockChannels;
  }
}

Call DeviceCall::Under(Dequantization form) const {
  Call call = call_;
  for (Operand* cache : {&call.keys, &call.values}) {
    cache->rounds = form != Dequantization::kExact;
    cache->rounds_scale = form == Dequantization::kRoundedScale;
    cache->rounds_to_bf16 = problem_.query_format == kBf16;
  }
  return call;
}

}  // namespace lastbit::cuda
