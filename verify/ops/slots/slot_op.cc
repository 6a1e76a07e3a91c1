// The op `slot_conversion`. It is integer arithmetic, so every tier asks for equality.
#include "emulator/case/arrays.h"
#include "emulator/slots/slots.h"
#include "verify/engine/element_judge.h"
#include "verify/engine/step.h"
#include "verify/ops/attention/fields.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

CaseResult JudgeSlots(const Case& source, const Profile& /*profile*/, Tier /*tier*/,
                      const Execution& /*execution*/) {
  const SlotProblem problem = ResolveSlots(source);
  const std::vector<int64_t> right = ConvertToSlots(problem);
  const std::vector<int64_t> slots =
      ShapedIntegers(source, "slots", {problem.tokens, problem.k}, "tokens, k");
  ElementJudge judge(problem.tokens);
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    const int64_t token = i / problem.k;
    if (slots[i] == right[i]) {
      judge.Accept(token, 1);
      continue;
    }
    judge.Reject(token, [&] {
      return Text("entry {} is {}, but position {} of request {} is slot {}", i % problem.k,
                  slots[i], problem.positions[i], problem.requests[token], right[i]);
    });
  }
  return judge.Result("slots");
}

Case WithSlots(Case source, const SlotProblem& problem) {
  StoreIntegers(source, "slots", {problem.tokens, problem.k}, ConvertToSlots(problem));
  return source;
}

struct Lists {
  std::vector<int64_t> lengths = {700, 65, 300};
  std::vector<int64_t> requests = {0, 0, 1, 2, 2, 2};  // Of each token.
  int64_t width = 256;
  int64_t page_size = 64;
};

Case Positions(Draw& draw, int64_t layers, const Lists& lists = {}) {
  const auto& [lengths, requests, width, wanted_page_size] = lists;
  const int64_t page_size = draw.PageSize(wanted_page_size);
  const Tensor table = draw.ShuffledTable(lengths, page_size);
  std::vector<int64_t> positions;
  for (const int64_t request : requests) {
    positions.push_back(table.shape[1] * page_size);  // Just beyond the table.
    // Slot 0 is the first of some page.
    for (int64_t at = 0;
         draw.uses_end_pages && at < std::min(lengths[request], width / 2 * page_size);
         at += page_size) {
      positions.push_back(at);
    }
    while (positions.size() % width != 0) {
      positions.push_back(draw.random.Chance(0.1) ? -1
                                                  : draw.random.Between(0, lengths[request] - 1));
    }
  }
  Case made;
  made.tensors = {{"topk_indices", TensorOfIntegers({std::ssize(requests), width}, positions)},
                  {"block_table", table},
                  {"request_ids", ListOf(requests)}};
  made.metadata["page_size"] = std::to_string(page_size);
  if (layers > 1) made.metadata["page_stride"] = std::to_string(layers * page_size);
  return made;
}

std::vector<SizedFamily> SlotSizes() {
  using enum SuiteSize;
  std::vector<SizedFamily> sizes;
  const auto add = [&](SuiteSize suite, int64_t requests, int64_t longest, int64_t width,
                       int64_t page_size) {
    for (const bool by_offsets : {false, true}) {
      const auto make = [=](Draw& draw) {
        Lists lists = {{}, {}, width, page_size};
        std::vector<int64_t> queries;
        for (int64_t i = 0; i < requests; ++i) {
          lists.lengths.push_back(i == requests - 1 ? longest : draw.random.Between(1, longest));
          lists.requests.insert(lists.requests.end(), queries.emplace_back(1 + i % 3), i);
        }
        Case made = Positions(draw, 1, lists);
        if (!by_offsets) return made;
        made.tensors.erase("request_ids");
        made.tensors["qo_indptr"] = OffsetsOf(queries);
        return made;
      };
      sizes.push_back(
          {suite,
           {Text("batch{}-keys{}-k{}{}", requests, longest, width, by_offsets ? "-by-offsets" : ""),
            make}});
    }
  };
  add(kQuick, 2, 60, 128, 1);
  add(kQuick, 3, 140000, 2048, 64);
  add(kQuick, 133, 900, 512, 16);
  add(kFull, 33, 9000, 2048, 256);
  add(kFull, 5, 70000, 1024, 1);
  add(kFull, 1025, 300, 128, 32);
  add(kFull, 257, 140000, 2048, 64);  // Slots pass 2^24, which a float does not hold.
  return sizes;
}

Case WrongTable(Planting& at) {
  SlotProblem problem = ResolveSlots(at.source);
  for (int64_t i = std::ssize(problem.block_table) - 1; i >= 0; --i) {
    const int64_t column = i % problem.table_width;
    problem.block_table[i] =
        at.variant == "positions" ? column : std::max<int64_t>(problem.block_table[column], 0);
  }
  return WithSlots({}, problem);
}

}  // namespace

Step SlotStep() {
  Step step;
  step.name = "slot_conversion";
  step.fields = JoinFields({BorrowedFields({"topk_indices", "block_table", "qo_indptr"}),
                            TensorFields(FieldRole::kOperand, {"request_ids"}),
                            {SettingField("page_size", int64_t{0}, {"block_size"}),
                             SettingField("page_stride", int64_t{0}, {"block_stride"})},
                            TensorFields(FieldRole::kOutput, {"slots"})});
  using enum FieldAxis;
  SetAxes(step.fields, {"topk_indices"}, {{kTokens, kWidth}});
  SetAxes(step.fields, {"request_ids"}, {{kTokens}});
  step.essential = {{"topk_indices"}, {"block_table"}, {"page_size"}};
  step.dtypes = {"bf16"};
  step.describe = [](const Case& source, const Profile&) -> std::vector<Detail> {
    const SlotProblem problem = ResolveSlots(source);
    return {{"lists", Text("{} of {}", problem.tokens, Count(problem.k, "position"))},
            {"pages", Text("of {} slots, {} apart", problem.page_size, problem.page_stride)}};
  };
  step.judge = JudgeSlots;
  step.emulate = [](const Case& source, const Profile&, const Execution&) {
    return WithSlots(source, ResolveSlots(source));
  };
  step.families = {{"shuffled", [](Draw& draw) { return Positions(draw, 1); }},
                   {"interleaved-layers", [](Draw& draw) { return Positions(draw, 3); }},
                   {"by-offsets", [](Draw& draw) {
                      Case made = Positions(draw, 1);
                      made.tensors.erase("request_ids");
                      made.tensors["qo_indptr"] = OffsetsOf({2, 1, 3});
                      return made;
                    }}};
  step.sizes = SlotSizes();
  step.faults = {
      {{"slot-table-wrong",
        FaultPlace::kLayout,
        "Returns positions as slots, or maps every token through the first request's table.",
        "A shuffled table and two requests.",
        {"positions", "first-request"}},
       WrongTable},
      {{"slot-page-stride-assumed", FaultPlace::kLayout,
        "Takes the page size for the distance between pages.", "A cache whose layers interleave."},
       [](Planting& at) {
         at.source.metadata.erase("page_stride");
         return at.correct(at.source);
       }}};
  return step;
}

}  // namespace lastbit
