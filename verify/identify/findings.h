// What `identify` found, as a profile and as a report.
#pragma once

#include <string>

#include "verify/identify/identify.h"
#include "verify/profile/clauses.h"

namespace lastbit {

// Where the outputs came from.
struct Provenance {
  std::string origin;  // The files or the kernel, in a few words.
  std::string device;  // As the cases name it, if they do.
  std::string library;
  Conventions conventions;
  std::vector<Clause> clauses = {};  // Other conventions that a live kernel has.
  Supports supports = {};            // The limits that it was tried within.
};

std::string ProfileText(const Identification& found, const Provenance& provenance);

std::string ReportText(const Identification& found);

}  // namespace lastbit
