// Gathers designed requests into one call of a kernel.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "verify/identify/probe_requests.h"

namespace lastbit {

class ProbeBatch {
 public:
  using Design = ProbeRequest (RequestDesigner::*)(int64_t);

  ProbeBatch(const ProbeShape& shape, double sm_scale, Random& random,
             const std::vector<float>& sinks = {})
      : shape_(shape),
        sm_scale_(sm_scale),
        random_(random),
        sinks_(sinks),
        designer_(shape, sm_scale, random, sinks) {}

  // One request of each length. With `stretch` above 1, weightless keys make each that many times
  // as long, which keeps the others inside one split. `focus` replaces the design's own.
  void Add(Design design, std::initializer_list<int64_t> lengths, int64_t stretch = 1,
           std::optional<Focus> focus = {});

  // Random queries against the last request's pages, read again and again.
  void AddRereading(int64_t length);

  bool IsEmpty() const { return lengths_.empty(); }
  Probe Finish(std::string name, bool optional = false) const;

 private:
  int64_t PageElements() const { return int64_t{shape_.page_size} * shape_.qk_width; }
  int64_t Pages(int64_t length) const { return (length + shape_.page_size - 1) / shape_.page_size; }
  bool IsQuantized() const { return shape_.fp8_queries || shape_.kv_format != "same"; }
  bool Allows(int64_t length) const;

  // `keys` fills whole pages, whose ids are returned.
  std::vector<int64_t> Store(const std::vector<float>& keys);
  void Append(Focus focus, const std::vector<float>& queries, int64_t length,
              const std::vector<int64_t>& pages);
  void WriteLatent(Case& inputs) const;
  void WriteLists(Case& inputs) const;
  void WritePaged(Case& inputs) const;
  void WriteExpanded(Case& inputs) const;

  const ProbeShape& shape_;
  double sm_scale_;
  Random& random_;
  std::vector<float> sinks_;
  RequestDesigner designer_;
  std::vector<float> queries_;
  std::vector<float> cache_;
  int64_t weightless_page_ = -1;
  std::vector<Focus> focus_;
  std::vector<int64_t> lengths_;
  std::vector<std::vector<int64_t>> tables_;
};

}  // namespace lastbit
