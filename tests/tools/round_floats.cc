// Reads fp32 words from standard input. For each, writes the code of its rounding to nearest even
// in the format named on the command line, and that code's value. tests/python/test_casts.py runs
// it.
#include <cstdio>

#include "numerics/format.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a crash fails the test.
  using namespace lastbit;
  if (argc != 2) return 2;
  const Format& format = FormatNamed(argv[1]);
  for (float value = 0; std::fread(&value, sizeof value, 1, stdin) == 1;) {
    const uint32_t code = Round(value, format, Rounding::kNearestEven, Overflow::kNonFinite);
    const uint32_t words[] = {code, std::bit_cast<uint32_t>(Decode(code, format))};
    std::fwrite(words, sizeof words, 1, stdout);
  }
  return 0;
}
