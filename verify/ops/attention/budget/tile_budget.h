// The reference and the allowances of one tile of rows, from its operands.
#pragma once

#include <optional>

#include "verify/engine/tier.h"
#include "verify/ops/attention/budget/allowances.h"
#include "verify/ops/attention/budget/key_errors.h"
#include "verify/ops/attention/budget/precision.h"
#include "verify/ops/attention/budget/ties.h"

namespace lastbit {

// The passes over a tile's keys and values, which end in its sums.
class TilePasses {
 public:
  TilePasses(const AttentionProblem& problem, const RowTile& tile, const Contract& contract,
             Dequantization form, BudgetMethod method, int threads);

  const TileOracle& Oracle() const { return oracle_; }
  const KeyErrors& Keys() const { return keys_; }
  const TileSums& Sums() const { return summed_; }
  const Precision& Types() const { return types_; }

 private:
  Precision types_;
  TileOracle oracle_;
  std::optional<WeightTies> ties_;
  KeyErrors keys_;
  TileSums summed_;
};

// How each element is judged at `tier`, which is kBound or kTight. Measuring costs two more passes,
// and matters to single elements only in fp8.
BudgetMethod MethodOf(Tier tier, const Contract& contract, const AttentionProblem& problem);

class TileBudget : public TilePasses, public Allowances {
 public:
  TileBudget(const AttentionProblem& problem, const RowTile& tile, const Contract& contract,
             Dequantization form, BudgetMethod method, int threads)
      : TilePasses(problem, tile, contract, form, method, threads), Allowances(Sums(), Types()) {}
  TileBudget(const AttentionProblem& problem, const RowTile& tile, const Contract& contract,
             Dequantization form, Tier tier, int threads)
      : TileBudget(problem, tile, contract, form, MethodOf(tier, contract, problem), threads) {}
  TileBudget(const TileBudget&) = delete;
  TileBudget& operator=(const TileBudget&) = delete;
};

}  // namespace lastbit
