// Which keys a request reads: its length, its pages and its splits.
#include <algorithm>

#include "verify/attention/faults/defect.h"

namespace lastbit {
namespace {

bool HasTable(const Scene& scene) { return scene.paged && !scene.problem.sparse; }

int64_t LengthOf(const Scene& scene, int64_t request) {
  return scene.problem.requests[request].length;
}

void MistakeLastPage(const Scene& scene, Defect& defect) {
  if (!HasTable(scene)) return;
  MistakeLengths(scene, defect, [&scene, variant = defect.variant](int64_t request) {
    const int64_t length = LengthOf(scene, request);
    const int64_t size = scene.page_size;
    const int64_t before = (length - 1) / size * size;
    if (length == 0) return length;
    if (variant == "full") return before + size;
    if (variant == "modulo") return before + length % size;
    return variant == "whole" ? before + length : length / size * size;
  });
}

void IgnorePageSize(const Scene& scene, Defect& defect) {
  if (!HasTable(scene) || scene.page_size == 1) return;
  defect.slot = [&scene, variant = defect.variant](int64_t request, int64_t position,
                                                   int64_t slot) {
    const int64_t size = scene.page_size;
    if (variant == "first-key") return position % size == 0 ? slot : kNoKey;
    if (variant == "repeated") return scene.Slot(request, position / size * size);
    return scene.StoredSlot(scene.PageId(slot / size) + position % size);
  };
}

void TruncateTable(const Scene& scene, Defect& defect) {
  if (scene.problem.sparse) return;
  const int64_t limit = static_cast<int64_t>(defect.Number()) *
                        (defect.variant.ends_with("pages") ? scene.page_size : 1);
  defect.view = [limit](RowView& view) { view.visible = std::min(view.visible, limit); };
}

void IgnoreTable(const Scene& scene, Defect& defect) {
  if (!HasTable(scene)) return;
  std::vector<int64_t> first_pages;
  const Tensor* table = scene.source.Find("block_table");
  int64_t next = 0;
  for (const Request& request : scene.problem.requests) {
    const bool has_pages = !request.page_starts.empty();
    if (defect.Is("from-first") && has_pages)
      next = scene.PageId(request.page_starts[0] / scene.page_size);
    first_pages.push_back(defect.Is("from-zero") ? 0 : next);
    next +=
        defect.Is("rows") && table != nullptr ? table->shape[1] : std::ssize(request.page_starts);
  }
  defect.slot = [&scene, first_pages](int64_t request, int64_t position, int64_t) {
    return scene.StoredSlot(first_pages[request] * scene.page_size + position);
  };
}

void DropRemainder(const Scene& scene, Defect& defect) {
  defect.splits = [&scene, fixed = defect.Is("fixed")](int64_t request,
                                                       std::vector<Split>& splits) {
    const int64_t count = fixed ? scene.grid : std::ssize(splits);
    const int64_t length = LengthOf(scene, request);
    for (Split& split : splits) split.end = std::min(split.end, length / count * count);
  };
}

// The extra key goes through a split of its own, which leaves the others' arithmetic as it is.
void DoubleBoundaries(const Scene& /*scene*/, Defect& defect) {
  defect.splits = [before = defect.Is("last") ? 1 : 0](int64_t, std::vector<Split>& splits) {
    for (size_t i = 1, count = splits.size(); i < count; ++i) {
      const auto [begin, end, stride] = splits[i];
      if (begin > 0 && begin < end) splits.push_back({begin - before, begin - before + 1, stride});
    }
  };
}

void DropPartialTile(const Scene& scene, Defect& defect) {
  defect.view = [&scene, tile = static_cast<int64_t>(defect.Number())](RowView& view) {
    const int64_t length = LengthOf(scene, view.request);
    if (length > tile) view.visible = std::min(view.visible, length / tile * tile);
  };
}

void MissByOne(const Scene& scene, Defect& defect) {
  if (defect.Is("first")) {
    defect.slot = [](int64_t, int64_t position, int64_t slot) {
      return position == 0 ? kNoKey : slot;
    };
    return;
  }
  const int shift = defect.Is("last") ? -1 : 1;
  defect.view = [&scene, shift](RowView& view) {
    const int64_t length = LengthOf(scene, view.request);
    if (view.visible == length && length > 0) view.visible += shift;
  };
}

}  // namespace

std::vector<AttentionFault> PagingFaults() {
  using enum FaultPlace;
  return {
      {.name = "last-page-len-wrong",
       .place = kLayout,
       .wrong = "The last page counts as full, as empty, or as holding the whole request.",
       .exposed_by = "Lengths round a multiple of the page size, with weight near the end.",
       .variants = {"full", "modulo", "whole", "floor"},
       .plant = MistakeLastPage},
      {.name = "page-size-ignored",
       .place = kLayout,
       .wrong = "Page ids are used as slots, or only each page's first key is read.",
       .exposed_by = "A page size above 1.",
       .variants = {"slots", "first-key", "repeated"},
       .plant = IgnorePageSize},
      {.name = "block-table-ignored",
       .place = kLayout,
       .wrong = "A request's pages are taken to follow each other in the cache.",
       .exposed_by = "A shuffled block table.",
       .variants = {"from-first", "rows", "packed", "from-zero"},
       .plant = IgnoreTable},
      {.name = "block-table-truncated",
       .place = kLayout,
       .wrong = "Keys past a fixed capacity are not seen.",
       .exposed_by = "A longer request, with weight near its end.",
       .variants = {"8192", "256", "512", "1024", "2048", "4096", "16384", "32768", "65536",
                    "8-pages", "16-pages", "32-pages", "64-pages", "128-pages", "256-pages"},
       .plant = TruncateTable},
      {.name = "split-remainder-dropped",
       .place = kRecipe,
       .wrong = "Each split takes length / splits keys, rounded down, and the rest are lost.",
       .exposed_by = "A length that the split count does not divide, with weight at its end.",
       .variants = {"used", "fixed"},
       .depends = Depends::kOnSplits,
       .plant = DropRemainder},
      {.name = "split-boundary-doubled",
       .place = kRecipe,
       .wrong = "The key at a boundary between splits is counted on both sides.",
       .exposed_by = "A split row in which every single key matters.",
       .variants = {"first", "last"},
       .depends = Depends::kOnSplits,
       .plant = DoubleBoundaries},
      {.name = "key-off-by-one",
       .place = kLayout,
       .wrong = "The loop over keys misses the last or the first, or takes one too many.",
       .exposed_by = "A row in which every single key matters, and a decoy past its end.",
       .variants = {"last", "first", "extra"},
       .plant = MissByOne},
      {.name = "partial-tile-dropped",
       .place = kRecipe,
       .wrong = "After the first tile, only whole tiles are read.",
       .exposed_by = "A length that is no multiple of the tile, with weight at its end.",
       .variants = {"64", "16", "32", "128", "256", "512"},
       .plant = DropPartialTile},
  };
}

}  // namespace lastbit
