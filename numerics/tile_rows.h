#pragma once

namespace lastbit {

// Rows that are worked on side by side.
inline constexpr int kTileRows = 16;

}  // namespace lastbit
