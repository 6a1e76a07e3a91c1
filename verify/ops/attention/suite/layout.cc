#include "verify/ops/attention/suite/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "verify/ops/attention/suite/storage.h"

namespace lastbit::suite {
namespace {

using Integers = std::vector<int64_t>;

// Requests share pages once the cache would hold more keys than this.
constexpr int64_t kPrivateKeys = 4096;

// A longer request goes round its pages again. Dense keys cost more to make.
int64_t MostDistinctKeys(const Scenario& scenario) {
  if (scenario.repeated_pages) return 3 * scenario.page_size;
  return scenario.values == Values::kWitness ? 32768 : 4096;
}

// Top-k kernels commonly need a multiple of this.
constexpr int64_t kListGranule = 128;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Requests take their leading pages from a few strands, each a run of pages that they share, and
// have their last pages to themselves. Page 0 and the last page belong to nobody: that is where an
// index of 0 or -1 leads. Another PageOrder then moves the pages, and changes no key.
class PagedCache {
 public:
  PagedCache(const Scenario& scenario, const Design& design)
      : scenario_(scenario),
        design_(design),
        size_(scenario.page_size),
        capacity_(std::max({scenario.capacity, scenario.Longest(), int64_t{1}})),
        own_pages_(CeilDiv(kEdgeKeys - 1, size_) + 1),
        strand_pages_(std::max<int64_t>(
            CeilDiv(std::min(capacity_, MostDistinctKeys(scenario)), size_) - 1, 1)),
        strands_(scenario.shared_pages ? 1
                                       : std::clamp<int64_t>(kPrivateKeys / (strand_pages_ * size_),
                                                             1, std::ssize(scenario.lengths))),
        pages_(strands_ * strand_pages_ + std::ssize(scenario.lengths) * own_pages_ + 2),
        writer_(scenario, pages_ * size_ * scenario.kv_heads),
        random_(scenario.seed, "keys"),
        key_(design.Width()),
        order_(random_.Permutation(pages_ - 2, 1)),
        filled_(pages_),
        places_(Places()) {}

  // The request's pages, filled in if they were not yet.
  Integers PagesOf(int64_t request) {
    const int64_t length = scenario_.lengths[request];
    Integers pages;
    for (int64_t i = 0; i < CeilDiv(length, size_); ++i) {
      const int64_t strand = i >= FirstOwn(request) ? request : request % strands_;
      const int64_t page = PageAt(request, i);
      for (int64_t& key = filled_[page]; key < std::min(size_, length - i * size_); ++key) {
        for (int head = 0; head < scenario_.kv_heads; ++head) {
          design_.Key(i * size_ + key, length, strand + head, random_, key_);
          writer_.Write(RowOf(page * size_ + key, head), key_);
        }
      }
      pages.push_back(places_[page]);
    }
    return pages;
  }

  // A slot of its own that holds a decoy.
  int64_t DecoySlot() {
    FillWithDecoys(pages_ - 1);
    return places_.back() * size_;
  }

  int64_t Capacity() const { return capacity_; }
  int64_t Slots() const { return pages_ * size_; }

  Gains MoveInto(Case& target) {
    for (int64_t page = 0; scenario_.unused == Unused::kDecoy && page < pages_; ++page) {
      FillWithDecoys(page);
    }
    writer_.AddTo(target);
    return writer_.KeyGains();
  }

 private:
  int64_t FirstOwn(int64_t request) const {
    return std::max<int64_t>(scenario_.lengths[request] - kEdgeKeys, 0) / size_;
  }

  // The request's page `i`, before it is moved.
  int64_t PageAt(int64_t request, int64_t i) const {
    const int64_t own = i - FirstOwn(request);
    return order_[own >= 0 ? strands_ * strand_pages_ + request * own_pages_ + own
                           : request % strands_ * strand_pages_ + i % strand_pages_];
  }

  // Where each page is moved to.
  Integers Places() const {
    Integers places(pages_);
    std::iota(places.begin(), places.end(), 0);
    if (scenario_.page_order == PageOrder::kShuffledInside) return places;
    Integers sequence;  // The pages, in the order in which they will lie.
    std::vector<bool> used(pages_);
    for (int64_t request = 0; request < std::ssize(scenario_.lengths); ++request) {
      for (int64_t i = 0; i < CeilDiv(scenario_.lengths[request], size_); ++i) {
        const int64_t page = PageAt(request, i);
        if (!used[page]) sequence.push_back(page);
        used[page] = true;
      }
    }
    if (scenario_.page_order == PageOrder::kDescending) std::ranges::reverse(sequence);
    if (scenario_.page_order == PageOrder::kShuffled && !sequence.empty()) {
      const int64_t halfway = sequence[sequence.size() / 2];
      Random(scenario_.seed, "page order").Shuffle(sequence);
      std::iter_swap(sequence.begin(), std::ranges::find(sequence, halfway));
    }
    std::erase_if(places, [&](int64_t page) { return used[page]; });
    sequence.insert(sequence.end() - (sequence.size() > 1 ? 1 : 0), places.begin(), places.end());
    places.resize(pages_);
    for (int64_t place = 0; place < pages_; ++place) places[sequence[place]] = place;
    return places;
  }

  void FillWithDecoys(int64_t page) {
    if (filled_[page] == size_) return;
    const int64_t first = page * size_ + std::exchange(filled_[page], size_);
    for (int head = 0; head < scenario_.kv_heads; ++head) {
      design_.Decoy(random_, key_);
      writer_.Write(RowOf(first, head), key_);
      for (int64_t slot = first + 1; slot < (page + 1) * size_; ++slot) {
        writer_.Copy(RowOf(first, head), RowOf(slot, head));
      }
    }
  }

  int64_t RowOf(int64_t slot, int head) const {
    return (places_[slot / size_] * size_ + slot % size_) * scenario_.kv_heads + head;
  }

  const Scenario& scenario_;
  const Design& design_;
  int64_t size_;
  int64_t capacity_;
  int64_t own_pages_;
  int64_t strand_pages_;
  int64_t strands_;
  int64_t pages_;
  CacheWriter writer_;
  Random random_;
  std::vector<float> key_;
  Integers order_;
  Integers filled_;  // The leading slots of each page that hold a key.
  Integers places_;
};

void AddQueryOffsets(const Scenario& scenario, size_t requests, Case& target) {
  Integers tokens;
  for (size_t i = 0; i < requests; ++i) tokens.push_back(scenario.Tokens(i));
  AddOffsets("qo_indptr", tokens, target);
}

// Each token lists the keys that a causal query would see.
void AddTopKLists(const Scenario& scenario, const std::vector<Integers>& pages, PagedCache& cache,
                  Case& target) {
  const int64_t spare = scenario.holes == Holes::kAtEnd ? 0 : 2 * kListGranule;
  const int64_t width = CeilDiv(cache.Capacity(), kListGranule) * kListGranule + spare;
  Random random(scenario.seed, "holes");
  Integers lists;
  Integers lengths;
  for (size_t request = 0; request < pages.size(); ++request) {
    for (int64_t later = scenario.Tokens(request) - 1; later >= 0; --later) {
      const int64_t keys = std::max<int64_t>(scenario.lengths[request] - later, 0);
      Integers list(width, scenario.holes == Holes::kPastLength ? cache.DecoySlot() : -1);
      Integers places(width);
      std::iota(places.begin(), places.end(), 0);
      if (scenario.holes == Holes::kAnywhere || scenario.holes == Holes::kPastCache) {
        random.Shuffle(places);
        std::sort(places.begin(), places.begin() + keys);
      }
      if (scenario.shuffled_lists) {
        Integers shuffled(places.begin(), places.begin() + keys);
        random.Shuffle(shuffled);
        std::ranges::copy(shuffled, places.begin());
      }
      const int64_t skipped =
          scenario.holes == Holes::kLeading ? random.Pick({16, 64, 128, 256}) : 0;
      for (int64_t i = 0; i < keys; ++i) {
        list[places[i] + skipped] =
            pages[request][i / scenario.page_size] * scenario.page_size + i % scenario.page_size;
      }
      for (int64_t i = keys; scenario.holes == Holes::kPastCache && i < width; i += 2) {
        list[places[i]] = cache.Slots() + random.Pick({0, 0, 1, 1000});
      }
      lists.insert(lists.end(), list.begin(), list.end());
      lengths.push_back(keys);
    }
  }
  target.tensors["topk_indices"] = TensorOfIntegers({std::ssize(lengths), width}, lists);
  if (scenario.holes == Holes::kPastLength) {
    target.tensors["topk_length"] = TensorOfIntegers({std::ssize(lengths)}, lengths);
  }
}

}  // namespace

Gains AddPagedCache(const Scenario& scenario, const Design& design, size_t requests, Case& target) {
  PagedCache cache(scenario, design);
  std::vector<Integers> pages;
  for (int64_t i = 0; i < std::ssize(scenario.lengths); ++i) pages.push_back(cache.PagesOf(i));
  pages.resize(requests);
  if (scenario.top_k) {
    AddTopKLists(scenario, pages, cache, target);
  } else {
    AddPageTable(pages, scenario.lengths, CeilDiv(cache.Capacity(), scenario.page_size), target);
    AddQueryOffsets(scenario, requests, target);
  }
  return cache.MoveInto(target);
}

Gains AddExpandedCache(const Scenario& scenario, const Design& design, size_t requests,
                       Case& target) {
  const auto lengths = std::span(scenario.lengths).first(requests);
  CacheWriter writer(scenario, std::reduce(lengths.begin(), lengths.end()) * scenario.kv_heads);
  Random random(scenario.seed, "keys");
  std::vector<float> key(design.Width());
  int64_t row = 0;
  for (int64_t request = 0; request < static_cast<int64_t>(requests); ++request) {
    for (int64_t position = 0; position < scenario.lengths[request]; ++position) {
      for (int head = 0; head < scenario.kv_heads; ++head) {
        design.Key(position, scenario.lengths[request], request + head, random, key);
        writer.Write(row++, key);
      }
    }
  }
  AddOffsets("kv_indptr", lengths, target);
  AddQueryOffsets(scenario, requests, target);
  writer.AddTo(target);
  return writer.KeyGains();
}

}  // namespace lastbit::suite
