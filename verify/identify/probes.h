// Inputs that each make one part of a kernel's arithmetic visible in its rounded output.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "emulator/case/case.h"
#include "verify/identify/observation.h"

namespace lastbit {

// What the kernel accepts.
struct ProbeShape {
  CacheForm form = CacheForm::kLatent;
  bool sparse = false;    // It takes top-k lists, so every request is as long as the longest.
  Format format = kBf16;  // Of the designs, and of queries and cache unless they are quantised.
  bool fp8_queries = false;
  std::string kv_format = "same";  // Or an fp8 format, or a packed one.
  int heads = 16;
  int kv_heads = 1;
  // A design's key is its value, followed by the elements that make its score. In the op
  // `paged_attention`, only those are given as the key.
  int qk_width = 576;
  int value_width = 512;
  int page_size = 64;

  bool IsExpanded() const { return form == CacheForm::kExpanded; }
  int FirstScored() const { return form == CacheForm::kPaged ? value_width : 0; }
  bool operator==(const ProbeShape&) const = default;
};

struct Probe {
  Case inputs;
  std::vector<Focus> focus;  // One for each request; none if quantising spoilt the designs.
  bool optional = false;     // It needs something that a kernel may lack: sinks, or empty rows.
};

// Each seed gives other values and lengths.
std::vector<Probe> MakeProbes(const ProbeShape& shape, uint64_t seed);

// Short requests for a kernel that can return its LSE in either base. Some roundings show in only
// one of them.
std::vector<Probe> MakeLseProbes(const ProbeShape& shape, uint64_t seed);

}  // namespace lastbit
