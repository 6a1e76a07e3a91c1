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
  bool expanded = false;  // The op `attention`, and not `mla_attention`.
  bool sparse = false;    // It takes top-k lists, so every request is as long as the longest.
  Format format = kBf16;  // Of the designs, and of queries and cache unless they are quantised.
  bool fp8_queries = false;
  std::string kv_format = "same";  // Or an fp8 format, "fp8_ds_mla" or "mxfp4".
  int heads = 16;
  int qk_width = 576;
  int value_width = 512;
  int page_size = 64;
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
