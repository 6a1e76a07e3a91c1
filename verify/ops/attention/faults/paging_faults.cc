// Which keys a request reads: its length, its pages and its splits.
#include <algorithm>

#include "verify/ops/attention/faults/fault_hooks.h"

namespace lastbit {
namespace {

bool HasTable(const CallContext& context) { return context.paged && !context.problem.sparse; }

int64_t LengthOf(const CallContext& context, int64_t request) {
  return context.problem.requests[request].length;
}

void MistakeLastPage(const CallContext& context, FaultHooks& hooks) {
  if (!HasTable(context)) return;
  MistakeLengths(context, hooks, [&context, variant = hooks.variant](int64_t request) {
    const int64_t length = LengthOf(context, request);
    const int64_t size = context.page_size;
    const int64_t before = (length - 1) / size * size;
    if (length == 0) return length;
    if (variant == "full") return before + size;
    if (variant == "modulo") return before + length % size;
    return variant == "whole" ? before + length : length / size * size;
  });
}

void IgnorePageSize(const CallContext& context, FaultHooks& hooks) {
  if (!HasTable(context) || context.page_size == 1) return;
  hooks.slot = [&context, variant = hooks.variant](int64_t request, int64_t position,
                                                   int64_t slot) {
    const int64_t size = context.page_size;
    if (variant == "first-key") return position % size == 0 ? slot : kNoKey;
    if (variant == "repeated") return context.Slot(request, position / size * size);
    return context.StoredSlot(context.PageId(slot / size) + position % size);
  };
}

void TruncateTable(const CallContext& context, FaultHooks& hooks) {
  if (context.problem.sparse) return;
  const int64_t limit = static_cast<int64_t>(hooks.Number()) *
                        (hooks.variant.ends_with("pages") ? context.page_size : 1);
  hooks.view = [limit](RowView& view) { view.visible = std::min(view.visible, limit); };
}

void IgnoreTable(const CallContext& context, FaultHooks& hooks) {
  if (!HasTable(context)) return;
  std::vector<int64_t> first_pages;
  const Tensor* table = context.source.Find("block_table");
  int64_t next = 0;
  for (const Request& request : context.problem.requests) {
    const bool has_pages = !request.page_starts.empty();
    if (hooks.Is("from-first") && has_pages)
      next = context.PageId(request.page_starts[0] / context.page_size);
    first_pages.push_back(hooks.Is("from-zero") ? 0 : next);
    next +=
        hooks.Is("rows") && table != nullptr ? table->shape[1] : std::ssize(request.page_starts);
  }
  hooks.slot = [&context, first_pages](int64_t request, int64_t position, int64_t) {
    return context.StoredSlot(first_pages[request] * context.page_size + position);
  };
}

void DropRemainder(const CallContext& context, FaultHooks& hooks) {
  hooks.splits = [&context, fixed = hooks.Is("fixed")](int64_t request,
                                                       std::vector<Split>& splits) {
    const int64_t count = fixed ? context.grid : std::ssize(splits);
    const int64_t length = LengthOf(context, request);
    for (Split& split : splits) split.end = std::min(split.end, length / count * count);
  };
}

// The extra key goes through a split of its own, which leaves the others' arithmetic as it is.
void DoubleBoundaries(const CallContext& /*context*/, FaultHooks& hooks) {
  hooks.splits = [before = hooks.Is("last") ? 1 : 0](int64_t, std::vector<Split>& splits) {
    for (size_t i = 1, count = splits.size(); i < count; ++i) {
      const Split own = splits[i];
      const int64_t key = own.begin - before;
      if (own.begin > 0 && own.begin < own.end) splits.push_back({key, key + 1, own.stride});
    }
  };
}

void DropPartialTile(const CallContext& context, FaultHooks& hooks) {
  hooks.view = [&context, tile = static_cast<int64_t>(hooks.Number())](RowView& view) {
    const int64_t length = LengthOf(context, view.request);
    if (length > tile) view.visible = std::min(view.visible, length / tile * tile);
  };
}

void MissByOne(const CallContext& context, FaultHooks& hooks) {
  if (hooks.Is("first")) {
    hooks.slot = [](int64_t, int64_t position, int64_t slot) {
      return position == 0 ? kNoKey : slot;
    };
    return;
  }
  const int shift = hooks.Is("last") ? -1 : 1;
  hooks.view = [&context, shift](RowView& view) {
    const int64_t length = LengthOf(context, view.request);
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
