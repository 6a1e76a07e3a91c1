// The pieces that input families are made of.
#include <numeric>

#include "emulator/case/arrays.h"
#include "verify/engine/step.h"

namespace lastbit {
namespace {

int64_t Nearest(int64_t usual, const std::vector<int64_t>& taken) {
  if (taken.empty()) return usual;
  return *std::min_element(taken.begin(), taken.end(), [&](int64_t a, int64_t b) {
    return std::abs(a - usual) < std::abs(b - usual);
  });
}

}  // namespace

int64_t Draw::Heads(int64_t usual) const { return Nearest(usual, variant.heads); }
int64_t Draw::PageSize(int64_t usual) const { return Nearest(usual, variant.page_sizes); }

std::vector<float> Draw::Values(int64_t count, double deviation, double mean) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(mean + deviation * random.Bell());
  return values;
}

Tensor Draw::Noise(const Shape& shape, double deviation, double mean) {
  const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return TensorOfValues(format, shape, Values(count, deviation, mean));
}

Tensor Draw::ShuffledTable(std::span<const int64_t> lengths, int64_t page_size) {
  std::vector<int64_t> pages = random.Permutation(PagesFor(lengths, page_size) - 1, 1);
  const int64_t unused = uses_end_pages ? (std::ssize(pages) + 1) / 2 : 0;
  for (int64_t& page : pages) page -= page <= unused ? 1 : 0;
  const int64_t width =
      CeilDivide(*std::max_element(lengths.begin(), lengths.end()), page_size) + 1;
  std::vector<int64_t> table(lengths.size() * width);
  auto next = pages.begin();
  for (size_t request = 0; request < lengths.size(); ++request) {
    const int64_t count = CeilDivide(lengths[request], page_size);
    std::copy_n(next, count, &table[request * width]);
    next += count;
  }
  return TensorOfIntegers({std::ssize(lengths), width}, table);
}

int64_t PagesFor(std::span<const int64_t> lengths, int64_t page_size) {
  int64_t pages = 1;
  for (const int64_t length : lengths) pages += CeilDivide(length, page_size);
  return pages;
}

Tensor ListOf(const std::vector<int64_t>& values) {
  return TensorOfIntegers({std::ssize(values)}, values);
}

Tensor OffsetsOf(const std::vector<int64_t>& counts) {
  std::vector<int64_t> offsets(counts.size() + 1);
  std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
  return ListOf(offsets);
}

}  // namespace lastbit
