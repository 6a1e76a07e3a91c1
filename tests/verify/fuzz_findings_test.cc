// Inputs on which the fuzzers found a crash or undefined behaviour. scripts/sanitize runs them
// under the sanitizers.
#include <gtest/gtest.h>

#include "tests/helpers/data.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

TEST(FuzzFindings, TomlThatItsParserAssumesAwayIsRefused) {
  for (const char* text : {"[`ecipe]", "[[=]]", "tile = 1ο", "é = 1"}) {
    EXPECT_NE(test::RefusalOf([&] { ParseProfile(text, "p"); }).find("line 1: not valid TOML"),
              std::string::npos)
        << text;
  }
  EXPECT_EQ(ParseProfile("version = 1\ndescription = \"\"\"\\\n  été\"\"\"", "p").description,
            "été");
}

}  // namespace
}  // namespace lastbit
