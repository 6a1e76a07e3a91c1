// One thing that a run found out about a kernel, however many cases show it.
#pragma once

#include <string>
#include <vector>

namespace lastbit {

struct RunFinding {
  std::string summary;             // What is wrong, and when.
  std::vector<std::string> cases;  // That show it.

  std::vector<std::string> evidence = {};  // Whole sentences.
  std::string fault = {};                  // The catalogue's name for it, if its replay fits.

  // The smallest case that shows it: its sizes in words, its file, and the command that runs it.
  std::string smallest = {};
  std::string path = {};
  std::string rerun = {};

  // These are empty unless a contract can allow it.
  std::vector<std::string> keys = {};  // The lines of [contract] that do.
  std::string profile = {};  // A whole profile, with the keys of all that kernel's findings.
};

}  // namespace lastbit
