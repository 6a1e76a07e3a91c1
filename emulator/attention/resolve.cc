#include "emulator/attention/resolve.h"

#include <cmath>

#include "emulator/attention/resolve_parts.h"

namespace lastbit {
namespace {

void ResolveSinks(const Case& source, AttentionProblem& problem) {
  const Tensor* sinks = source.Find("sinks");
  if (sinks == nullptr) return;
  if (sinks->Size() != problem.heads) {
    RefuseShape("sinks", *sinks, Text("[{}], one for each head", problem.heads));
  }
  problem.sinks = ReadFloats(*sinks, "sinks");
  for (int head = 0; head < problem.heads; ++head) {
    if (std::isnan(problem.sinks[head])) Refuse("tensor 'sinks' holds NaN at [{}]", head);
  }
}

// A misnamed LSE, sink or scale would otherwise change the verdict unseen.
void NoteUnreadTensors(const Case& source, AttentionProblem& problem) {
  constexpr std::string_view kShared =
      " q q_nope q_pe q_scale kv_scale kv_indptr qo_indptr sinks kv_split_indptr kv_split_starts"
      " out lse page_ids ";
  constexpr std::string_view kExpanded = " k v k_scale v_scale ";
  constexpr std::string_view kPaged =
      " kv_cache ckv_cache kpe_cache ckv_scale kpe_scale block_table seq_lens kv_indices"
      " kv_last_page_len topk_indices topk_length ";
  const std::string_view own = source.OpName() == "attention" ? kExpanded : kPaged;
  std::vector<std::string> unread;
  for (const auto& [name, tensor] : source.tensors) {
    const std::string word = Text(" {} ", name);
    if (kShared.find(word) == std::string_view::npos && own.find(word) == std::string_view::npos) {
      unread.push_back(Text("'{}'", name));
    }
  }
  if (unread.empty()) return;
  problem.notes.push_back(
      Text("Not read, since {} has no such tensor: {}.", source.OpName(), Join(unread, ", ")));
}

Format ResultFormat(std::string_view name, const Tensor& tensor) {
  const Format* format = FormatOf(tensor.dtype);
  if (format == nullptr || format->Bits() < 16) {
    Refuse("tensor '{}' has dtype {}, but must be BF16, F16 or F32", name, Name(tensor.dtype));
  }
  return *format;
}

void CheckOutShape(const Tensor& out, const AttentionProblem& problem) {
  const Shape expected = {problem.tokens, problem.heads, problem.value_width};
  const Shape& shape = out.shape;
  const bool batched =
      out.Rank() == 4 && Shape{shape[0] * shape[1], shape[2], shape[3]} == expected;
  if (shape != expected && !batched) RefuseShape("out", out, ShapeText(expected));
}

// Whether the last two axes of `lse` are (head, token) rather than (token, head). Where sizes
// cannot tell, it is [tokens, heads] with two axes and [batch, heads, queries] with three.
bool HeadsComeFirst(const Tensor& lse, const AttentionProblem& problem) {
  const Shape& shape = lse.shape;
  if (lse.Size() == problem.Rows()) {
    if (lse.Rank() == 3 && shape[1] == problem.heads) return true;
    if ((lse.Rank() == 2 || lse.Rank() == 3) && shape.back() == problem.heads) return false;
    if (lse.Rank() == 2 && shape[0] == problem.heads) return true;
  }
  RefuseShape("lse", lse, Text("[{}, {}]", problem.tokens, problem.heads));
}

Tensor SwapLastAxes(const Tensor& tensor) {
  return Transposed(tensor, tensor.Rank() - 2, tensor.Rank() - 1);
}

}  // namespace

void RefuseShape(std::string_view name, const Tensor& tensor, std::string_view expected) {
  Refuse("shape mismatch: tensor '{}' has shape {}; expected {}", name, ShapeText(tensor.shape),
         expected);
}

AttentionProblem ResolveAttention(const Case& source, const Conventions& conventions) {
  AttentionProblem problem;
  const std::optional<double> sm_scale = source.Number("sm_scale");
  if (!sm_scale) Refuse("metadata 'sm_scale' is missing: give the scale that the kernel was given");
  problem.sm_scale = *sm_scale;
  problem.causal = source.Flag("causal").value_or(false);
  problem.lse_base = source.Choice<LseBase>("lse_base").value_or(conventions.lse_base);
  problem.lse_sink = source.Choice<LseSink>("lse_sink").value_or(conventions.lse_sink);
  problem.num_kv_splits = source.Integer("num_kv_splits", 1, 1 << 16);
  problem.processor_count = source.Integer("processor_count", 1, 1 << 16);

  Geometry geometry;
  ResolveQueries(source, problem, geometry);
  if (source.OpName() == "attention") {
    ResolveExpandedCache(source, problem, geometry);
    ResolveContiguousRequests(source, geometry, problem);
  } else {
    ResolvePagedCache(source, problem, geometry);
    ResolvePagedRequests(source, geometry, conventions, problem);
  }
  ResolveSplits(source, problem);
  ResolveSinks(source, problem);
  NoteUnreadTensors(source, problem);

  problem.out_format = problem.query_format.Bits() >= 16 ? problem.query_format : kBf16;
  if (const Tensor* out = source.Find("out")) {
    CheckOutShape(*out, problem);
    problem.out_format = ResultFormat("out", *out);
  }
  return problem;
}

StoredOutputs ResolveOutputs(const Case& source, const AttentionProblem& problem) {
  const Tensor& out = source.Require("out");
  CheckOutShape(out, problem);
  StoredOutputs stored;
  const RowAddresses rows(Reshaped(out, {problem.tokens, problem.heads, problem.value_width}));
  stored.out.parts = {{"out", rows, ResultFormat("out", out), problem.value_width}};
  if (const Tensor* lse = source.Find("lse")) {
    stored.lse_format = ResultFormat("lse", *lse);
    stored.lse = ReadFloats(HeadsComeFirst(*lse, problem) ? SwapLastAxes(*lse) : *lse, "lse");
  }
  return stored;
}

Case WithOutputs(Case source, const AttentionProblem& problem, const AttentionOutputs& outputs) {
  const Tensor* out = source.Find("out");
  const Tensor* lse = source.Find("lse");
  if (outputs.lse.empty()) {
    source.tensors.erase("lse");
  } else if (lse != nullptr) {
    const bool swapped = HeadsComeFirst(*lse, problem);
    const Tensor values = TensorOfValues(ResultFormat("lse", *lse),
                                         (swapped ? SwapLastAxes(*lse) : *lse).shape, outputs.lse);
    source.tensors["lse"] = swapped ? SwapLastAxes(values) : values;
  } else if (out == nullptr) {  // A call recorded without its LSE stays without.
    source.tensors["lse"] = TensorOfValues(kFp32, {problem.tokens, problem.heads}, outputs.lse);
  }
  const Shape shape =
      out != nullptr ? out->shape : Shape{problem.tokens, problem.heads, problem.value_width};
  source.tensors["out"] = TensorOfValues(problem.out_format, shape, outputs.out);
  // Stated outright, so that the result reads the same under any profile.
  source.metadata["lse_base"] = Name(problem.lse_base);
  if (!problem.sinks.empty()) source.metadata["lse_sink"] = Name(problem.lse_sink);
  return source;
}

}  // namespace lastbit
