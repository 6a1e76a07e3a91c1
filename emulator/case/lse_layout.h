// How a stored LSE lies: its last two axes are tokens and heads, in either order.
#pragma once

#include "emulator/case/case.h"

namespace lastbit {

enum class LseLayout { kTokensHeads, kHeadsTokens };
constexpr auto NamesOf(LseLayout) { return Names("tokens-heads", "heads-tokens"); }

// Metadata `lse_layout`; else the layout that the shape of the tensor `name` shows; else `usual`.
LseLayout LseLayoutOf(const Case& source, std::string_view name, int64_t heads, LseLayout usual);

// The tensor `name` as [rows / heads][heads].
std::vector<float> ReadLse(const Case& source, std::string_view name, LseLayout layout,
                           int64_t rows, int64_t heads);

// Stores [tokens][heads] values as the tensor `lse`, in the shape and type that it has, if any.
void StoreLse(Case& target, LseLayout layout, int64_t heads, std::span<const float> values);

// If neither shapes nor metadata show how the case's LSEs lie, the case with them transposed.
std::optional<Case> WithOtherLseLayout(const Case& source);

}  // namespace lastbit
