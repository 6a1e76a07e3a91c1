#include "mla/plan.h"

#include <algorithm>
#include <utility>

namespace lastbit::kernels {
namespace {

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Even an empty range takes one step, which writes its rows' results.
int64_t Steps(int64_t keys, int64_t step) { return std::max<int64_t>(1, CeilDiv(keys, step)); }

int32_t Groups(const Request& request, int32_t heads) {
  return static_cast<int32_t>(CeilDiv(int64_t{request.tokens} * heads, kGroupRows));
}

// Keeps each block's items as a linked list whose head is at the block's own index.
class Schedule {
 public:
  explicit Schedule(int32_t blocks) : items_(blocks), last_(blocks, -1), load_(blocks, 0) {}

  void Append(int64_t block, const WorkItem& item) {
    load_[block] += Steps(item.end - item.begin, kSplitGranule);
    if (last_[block] < 0) {
      items_[block] = item;
      last_[block] = static_cast<int32_t>(block);
      return;
    }
    const auto index = static_cast<int32_t>(items_.size());
    items_[std::exchange(last_[block], index)].next = index;
    items_.push_back(item);
  }

  int64_t LeastLoaded() const { return std::ranges::min_element(load_) - load_.begin(); }
  std::vector<WorkItem> Finish() && { return std::move(items_); }

 private:
  std::vector<WorkItem> items_;
  std::vector<int32_t> last_;
  std::vector<int64_t> load_;
};

struct Split {
  int32_t begin;
  int32_t end;
  int64_t run;
};

// Cuts a request that starts at granule `offset` wherever a run of `run_length` granules ends.
std::vector<Split> Cut(int32_t keys, int64_t offset, int64_t run_length) {
  std::vector<Split> splits;
  const int64_t granules = Steps(keys, kSplitGranule);
  for (int64_t done = 0; done < granules;) {
    const int64_t run = (offset + done) / run_length;
    const int64_t stop = std::min(granules, (run + 1) * run_length - offset);
    splits.push_back({static_cast<int32_t>(done * kSplitGranule),
                      static_cast<int32_t>(std::min<int64_t>(keys, stop * kSplitGranule)), run});
    done = stop;
  }
  return splits;
}

}  // namespace

PlanCapacity CapacityFor(const BatchShape& shape) {
  const int64_t groups = std::min(shape.tokens * CeilDiv(shape.heads, kGroupRows),
                                  shape.tokens * shape.heads / kGroupRows + shape.requests);
  if (shape.batch_invariant) {
    const int64_t splits = Steps(shape.max_keys, kInvariantSplit);
    const int64_t merges = splits > 1 ? groups : 0;
    return {.items = shape.blocks + groups * splits, .merges = merges, .slots = merges * splits};
  }
  // Each cut adds one item to each group of its request: fewer in all than there are blocks.
  const int64_t merges = std::min<int64_t>(groups, shape.blocks);
  return {.items = int64_t{2} * shape.blocks + groups,
          .merges = merges,
          .slots = merges + shape.blocks};
}

Plan MakePlan(const BatchShape& shape, std::span<const Request> requests) {
  int64_t granules = 0;
  int32_t widest = 1;
  for (const Request& request : requests) {
    granules += Steps(request.keys, kSplitGranule);
    widest = std::max(widest, Groups(request, shape.heads));
  }
  const int64_t run_length = shape.batch_invariant
                                 ? kInvariantSplit / kSplitGranule
                                 : Steps(granules, std::max(1, shape.blocks / widest));
  // The groups of one run go to neighbouring blocks, which then share its keys through L2.
  const bool by_run = !shape.batch_invariant && widest <= shape.blocks;

  Plan plan;
  Schedule schedule(shape.blocks);
  int64_t offset = 0;
  int32_t slots = 0;
  for (size_t index = 0; index < requests.size(); ++index) {
    const Request& request = requests[index];
    const std::vector<Split> splits = Cut(request.keys, offset, run_length);
    if (!shape.batch_invariant) offset += Steps(request.keys, kSplitGranule);
    const auto count = static_cast<int32_t>(splits.size());
    const int32_t end_token = request.first_token + request.tokens;
    for (int32_t group = 0; group < Groups(request, shape.heads); ++group) {
      const int32_t first_row = request.first_token * shape.heads + group * kGroupRows;
      const int32_t rows = std::min(kGroupRows, end_token * shape.heads - first_row);
      if (count > 1) plan.merges.push_back({first_row, rows, slots, count});
      for (const Split& split : splits) {
        schedule.Append(by_run ? split.run * widest + group : schedule.LeastLoaded(),
                        {.list = static_cast<int32_t>(index),
                         .begin = split.begin,
                         .end = split.end,
                         .first_row = first_row,
                         .rows = rows,
                         .horizon = shape.causal ? request.keys - end_token + 1 : request.keys,
                         .slot = count > 1 ? slots++ : -1});
      }
    }
  }
  plan.items = std::move(schedule).Finish();
  plan.merges.resize(CapacityFor(shape).merges);
  return plan;
}

}  // namespace lastbit::kernels
