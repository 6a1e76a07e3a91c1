// The judge that works on a GPU. docs/cuda-judge.md describes it.
#pragma once

#include <memory>
#include <optional>

#include "verify/engine/error_figures.h"
#include "verify/ops/attention/judge.h"

namespace lastbit {

// The arguments must outlive it. It and its methods may throw OutOfGpuMemory.
std::unique_ptr<TileJudge> MakeCudaJudge(const Gpu& gpu, const AttentionProblem& problem,
                                         const StoredOutputs& outputs);

// As StudyErrors, over `tiles`. `model` is the problem with the queries that the contract forms, or
// null if it forms none.
std::optional<ErrorStudy> StudyOnGpu(const Gpu& gpu, const AttentionProblem& problem,
                                     const AttentionProblem* model, std::span<const RowTile> tiles,
                                     const StoredOutputs& outputs, const Contract& contract,
                                     Dequantization form);

}  // namespace lastbit
