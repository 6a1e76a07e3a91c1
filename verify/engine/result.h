// What verifying one case finds, in terms that every op and every report share.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "numerics/format.h"
#include "verify/engine/judge_kind.h"
#include "verify/engine/ratio.h"
#include "verify/engine/tier.h"

namespace lastbit {

enum class Verdict { kPass, kFail, kError, kSkipped, kInconclusive };
constexpr auto NamesOf(Verdict) {
  return Names("pass", "fail", "error", "skipped", "inconclusive");
}

// One labelled line of a report.
struct Detail {
  std::string label;
  std::string text;
};

// One term of an allowance.
struct BudgetTerm {
  std::string name;
  double size = 0;
};

// A mean over rows, with what it takes to tell whether another kernel's is really larger.
struct Figure {
  double mean = 0;
  double standard_error = 0;
  double leeway = 0;  // How far another order of the same arithmetic can move the mean.
};

// How far the outputs are from the reference. docs/ci.md defines the figures.
struct Accuracy {
  int64_t rows = 0;  // That were measured.
  Figure noise;
  Figure gain;
};

// For measuring accuracy.
enum class Effort {
  kSlight,    // A small share of what judging a large case takes.
  kThorough,  // More rows, however long they are.
};

// What `lastbit diff` compares. It takes time, so it is left empty unless a report needs it.
struct Fingerprint {
  std::string inputs;  // Digests.
  std::string outputs;
  std::optional<Accuracy> accuracy;
};

struct CaseResult {
  std::string name;
  std::string path;  // Of the case's file, if it has one.
  std::string profile;
  Tier tier = Tier::kBound;
  Verdict verdict = Verdict::kError;

  std::string summary;                 // One line.
  std::vector<Detail> details;         // The worst element, and so on.
  std::vector<std::string> notes;      // Whole sentences.
  std::vector<std::string> diagnosis;  // Fault names, likeliest first.
  // As a symptom's text, if a defect that the profile models fits the failure.
  std::string known_defect;

  double worst_ratio = 0;  // Error over allowance.
  double blind_share = 0;  // Of the rows with a nonzero reference, those where zeros would pass.
  int64_t differing = 0;   // Words, for the exact tier.
  int64_t compared = 0;
  std::string dequantization;  // The form that the reference used, if the cache has scales.
  JudgeKind judge = JudgeKind::kCpu;

  // The worst ratio of each row, laid out [token][row_width]. A row fails if it is above 1.
  std::vector<float> row_ratios;
  int row_width = 1;
  std::vector<int64_t> token_lengths;  // The keys that each token sees; empty if the op has none.

  // The allowance of the element that came nearest to failing, or failed worst.
  std::string budget_place;  // "out[token 1, head 2, dim 60]"
  std::vector<BudgetTerm> budget;

  // It rises with each release that changes the op's allowances: worst ratios then do not compare.
  int budget_edition = 1;

  // What its calls asked of the kernel, such as "heads" and "16". docs/ci.md lists the labels.
  std::vector<Detail> demands;
  std::vector<Detail> declined_demands;  // Those of the calls that it did not make.
  std::vector<std::string> outputs;      // That it gave.
  std::string device;
  std::string library;

  std::string rerun;          // A shell command.
  std::string known_failure;  // The reason, if a known-failures file lists the case.
  Fingerprint fingerprint;

  bool FailsAsKnown() const { return verdict == Verdict::kFail && !known_failure.empty(); }
  bool PassesUnexpectedly() const { return verdict == Verdict::kPass && !known_failure.empty(); }
  bool FailsTheRun() const {
    return verdict == (known_failure.empty() ? Verdict::kFail : Verdict::kPass);
  }
};

// kFail if any case fails the run; else kError on any error, or if none passed; else kPass.
Verdict RunVerdict(std::span<const CaseResult> results);

// 1, 2 or 0 for those three.
int ExitStatus(Verdict run_verdict);

// "0.318359  (bf16 0x3ea3)"
std::string WordText(double value, const Format& format);

}  // namespace lastbit
