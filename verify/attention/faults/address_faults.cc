// Strides, 32-bit offsets, and memory that should not have been read.
#include <algorithm>

#include "verify/attention/faults/defect.h"

namespace lastbit {
namespace {

void WrapOffsets(const Scene& scene, Defect& defect) {
  if (!scene.paged) return;
  const RowPart& part = scene.problem.keys.parts.front();
  const Tensor& cache = scene.source.Require(part.tensor);
  const int64_t row_size =
      cache.shape.back() * (defect.variant.ends_with("bytes") ? ElementSize(cache.dtype) : 1);
  const bool is_signed = defect.variant.starts_with("int32");
  const bool narrow_ids = defect.Is("24-bit-ids");
  defect.slot = [=, &scene](int64_t, int64_t, int64_t slot) {
    if (slot < 0) return slot;
    if (narrow_ids) {
      const int64_t id = scene.PageId(slot / scene.page_size) % (1 << 24);
      return scene.StoredSlot(id * scene.page_size + slot % scene.page_size);
    }
    const auto offset = static_cast<uint64_t>(scene.AddressOf(slot)) * row_size;
    const int64_t wrapped =
        is_signed ? int64_t{static_cast<int32_t>(offset)} : int64_t{static_cast<uint32_t>(offset)};
    if (static_cast<uint64_t>(wrapped) == offset) return slot;
    if (wrapped < 0) return kPoison;
    return wrapped % row_size == 0 ? scene.SlotAtAddress(wrapped / row_size) : kUntouched;
  };
}

void AssumePageStride(const Scene& scene, Defect& defect) {
  if (!scene.paged || !scene.placement.cache) return;
  defect.slot = [&scene](int64_t, int64_t, int64_t slot) {
    if (slot < 0) return slot;
    const int64_t size = scene.page_size;
    return scene.SlotAtAddress(scene.PageId(slot / size) * size + slot % size);
  };
}

void AssumeQueryStrides(const Scene& scene, Defect& defect) {
  defect.view = [&scene](RowView& view) { view.query = scene.QueryAtAddress(view.query); };
}

void AssumeHeadCount(const Scene& scene, Defect& defect) {
  const auto heads = static_cast<int64_t>(defect.Number());
  defect.view = [&scene, heads](RowView& view) {
    const int64_t row = view.token * heads + view.head;
    view.query = row < scene.problem.Rows() ? row : kPoison;
  };
}

void LoadPageTail(const Scene& scene, Defect& defect) {
  if (!scene.paged || scene.problem.sparse) return;
  defect.finish = [&scene](FinishedRow& row) {
    const int64_t request = row.view.request;
    for (int64_t at = scene.problem.requests[request].length; at % scene.page_size != 0; ++at) {
      AddZeroTimes(scene, scene.Slot(request, at), row);
      if (std::ranges::all_of(row.out, [](float x) { return std::isnan(x); })) break;
    }
  };
}

void PadWithSlotZero(const Scene& scene, Defect& defect) {
  defect.finish = [&scene](FinishedRow& row) {
    const Request& request = scene.problem.requests[row.view.request];
    const bool has_holes =
        scene.problem.sparse && std::ranges::count(request.page_starts, kNoKey) > 0;
    if (has_holes || request.length % scene.recipe.tile != 0) {
      AddZeroTimes(scene, scene.StoredSlot(0), row);
    }
  };
}

}  // namespace

std::vector<AttentionFault> AddressFaults() {
  using enum FaultPlace;
  return {
      {.name = "kv-offset-wrap",
       .place = kLayout,
       .wrong = "A page's offset in the cache is computed in 32 bits, or its id in 24.",
       .exposed_by = "Pages that lie past 2^31 or 2^32 bytes or elements.",
       .variants = {"uint32-elements", "int32-elements", "uint32-bytes", "int32-bytes",
                    "24-bit-ids"},
       .plant = WrapOffsets},
      {.name = "tail-zero-times-nan",
       .place = kLayout,
       .wrong = "The unused tail of a last page is loaded, and its values get weights of zero.",
       .exposed_by = "NaN or infinity in that tail.",
       .plant = LoadPageTail},
      {.name = "padding-reads-slot-zero",
       .place = kLayout,
       .wrong = "Lanes with no key load slot 0, and give it a weight of zero.",
       .exposed_by = "NaN in slot 0, and a partial tile or an index of -1.",
       .depends = Depends::kOnTile,
       .plant = PadWithSlotZero},
      {.name = "page-stride-assumed",
       .place = kLayout,
       .wrong = "Pages are addressed as if the cache were packed.",
       .exposed_by = "One layer's view of a cache that interleaves layers.",
       .plant = AssumePageStride},
      {.name = "query-stride-assumed",
       .place = kLayout,
       .wrong = "Queries are addressed as if they were packed.",
       .exposed_by = "Queries that are a transposed view, or a slice of a wider tensor.",
       .plant = AssumeQueryStrides},
      {.name = "head-count-assumed",
       .place = kLayout,
       .wrong = "The step from one token's queries to the next is a fixed number of heads.",
       .exposed_by = "Another head count, and at least two tokens.",
       .variants = {"128", "16"},
       .plant = AssumeHeadCount},
  };
}

}  // namespace lastbit
