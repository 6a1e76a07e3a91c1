// A profile's [supports] table: limits on what a live kernel is given. An empty list sets none.
#pragma once

#include <string>
#include <vector>

namespace lastbit {

struct Supports {
  std::vector<std::string> dtypes;  // Of the queries.
  std::vector<std::string> kv_formats;
  std::vector<int> heads;
  std::vector<int> page_sizes;
  bool strides = true;
};

template <class S, class Visit>
void ForEachLimit(S& supports, Visit&& visit) {
  visit("dtypes", supports.dtypes);
  visit("kv_formats", supports.kv_formats);
  visit("heads", supports.heads);
  visit("page_sizes", supports.page_sizes);
  visit("strides", supports.strides);
}

// The spelling that Abilities uses for a type or a cache format. Refuses an unknown one.
std::string TypeNamed(std::string_view name);

// Respells the types and sorts the numbers. Refuses nonsense.
void Normalize(Supports& supports);

}  // namespace lastbit
