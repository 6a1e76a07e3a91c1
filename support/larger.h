// std::max and std::min return references, which keeps a loop from vectorising. These give `b` if
// either is NaN.
#pragma once

namespace lastbit {

template <typename T>
T Larger(T a, T b) {
  return a > b ? a : b;
}
template <typename T>
T Smaller(T a, T b) {
  return a < b ? a : b;
}

}  // namespace lastbit
