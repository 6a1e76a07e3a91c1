#include "emulator/case/json_check.h"

#include <nlohmann/json.hpp>
#include <set>

#include "support/error.h"

namespace lastbit {
namespace {

using Json = nlohmann::json;

constexpr size_t kDeepestNesting = 8;

class Check : public nlohmann::json_sax<Json> {
 public:
  explicit Check(std::string_view what) : what_(what) {}

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return Enter(); }
  bool start_array(size_t) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }
  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) Refuse("{} lists '{}' twice", what_, name);
    return true;
  }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    // The library's message starts with its own number, and ends by quoting any amount of input.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    Refuse("{} is not valid JSON: {}", what_, reason.substr(0, reason.find("; last read")));
  }

 private:
  bool Enter() {
    if (keys_.size() == kDeepestNesting) {
      Refuse("{} is nested more than {} deep", what_, kDeepestNesting);
    }
    keys_.emplace_back();
    return true;
  }
  bool Leave() {
    keys_.pop_back();
    return true;
  }

  std::string_view what_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

void CheckJson(std::string_view text, std::string_view what) {
  Check check(what);
  Json::sax_parse(text, &check);
}

}  // namespace lastbit
