// Top-k lists.
#include <algorithm>

#include "verify/attention/faults/defect.h"

namespace lastbit {
namespace {

int64_t Entry(const Scene& scene, int64_t token, int64_t position) {
  return scene.top_k_entries[token * scene.problem.top_k + position];
}

int64_t StoredSlots(const Scene& scene) { return scene.stored_pages * scene.page_size; }

void ReadNegative(const Scene& scene, Defect& defect) {
  if (!scene.problem.sparse) return;
  int64_t read = scene.StoredSlot(scene.cache_pages * scene.page_size - 1);
  if (defect.Is("clamped")) read = scene.StoredSlot(0);
  if (defect.Is("before")) read = kPoison;
  if (defect.Is("score-masked")) {
    defect.finish = [&scene, read](FinishedRow& row) {
      const Request& request = scene.problem.requests[row.view.request];
      if (std::ranges::count(request.page_starts, kNoKey) > 0) AddZeroTimes(scene, read, row);
    };
    return;
  }
  defect.slot = [&scene, read](int64_t token, int64_t position, int64_t slot) {
    return Entry(scene, token, position) < 0 ? read : slot;
  };
}

void ReadPastEnd(const Scene& scene, Defect& defect) {
  if (!scene.problem.sparse) return;
  const int64_t read = defect.Is("clamped") ? StoredSlots(scene) - 1 : kPoison;
  defect.slot = [&scene, read](int64_t token, int64_t position, int64_t slot) {
    return Entry(scene, token, position) >= StoredSlots(scene) ? read : slot;
  };
}

void IgnoreLength(const Scene& scene, Defect& defect) {
  if (!scene.problem.sparse) return;
  defect.view = [&scene](RowView& view) { view.visible = scene.problem.top_k; };
  defect.slot = [&scene](int64_t token, int64_t position, int64_t) {
    const int64_t entry = Entry(scene, token, position);
    return entry >= 0 && entry < StoredSlots(scene) ? entry : kNoKey;
  };
}

void ConfuseSpaces(const Scene& scene, Defect& defect) {
  if (!scene.problem.sparse) return;
  defect.slot = [&scene](int64_t, int64_t position, int64_t slot) {
    return slot == kNoKey ? slot : scene.StoredSlot(position);
  };
}

}  // namespace

std::vector<AttentionFault> SparseFaults() {
  using enum FaultPlace;
  return {
      {.name = "index-past-end-read",
       .place = kLayout,
       .wrong = "Only negative indices are masked, though those past the cache should be too.",
       .exposed_by = "An index at or above the cache's size.",
       .variants = {"beyond", "clamped"},
       .path = KernelPath::kSparse,
       .contract = "generic-strict",
       .plant = ReadPastEnd},
      {.name = "topk-length-ignored",
       .place = kLayout,
       .wrong = "The whole list is used, whatever topk_length says.",
       .exposed_by = "Valid indices behind a list's length.",
       .path = KernelPath::kSparse,
       .plant = IgnoreLength},
      {.name = "negative-index-read",
       .place = kLayout,
       .wrong = "An index of -1 is loaded: as the last slot, as slot 0, or from before the cache.",
       .exposed_by = "Lists with -1, and poison or decoys in those places.",
       .variants = {"wrapped", "clamped", "before", "score-masked"},
       .path = KernelPath::kSparse,
       .plant = ReadNegative},
      {.name = "index-space-confused",
       .place = kLayout,
       .wrong = "A key's position in its request is used as its slot in the cache.",
       .exposed_by = "Lists whose keys do not lie in order at the start of the cache.",
       .path = KernelPath::kSparse,
       .plant = ConfuseSpaces},
  };
}

}  // namespace lastbit
