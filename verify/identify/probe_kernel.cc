#include "verify/identify/probe_kernel.h"

#include <algorithm>

namespace lastbit {
namespace {

// The allowed value nearest to `wanted`. An empty list allows any.
int Nearest(const std::vector<int64_t>& allowed, int wanted) {
  if (allowed.empty()) return wanted;
  return static_cast<int>(
      *std::ranges::min_element(allowed, {}, [&](int64_t x) { return std::abs(x - wanted); }));
}

bool Has(const std::vector<std::string>& list, std::string_view item) {
  return std::ranges::count(list, item) > 0;
}

void MakeV4(ProbeShape& shape) {
  shape.kv_format = Name(CachePacking::kDsV4);
  shape.sparse = true;
  shape.qk_width = 512;
  shape.value_width = 448;
}

// A 16-bit cache if the variant takes one, and an fp8 one if it takes that too; else whatever it
// takes.
std::vector<ProbeShape> ShapesFor(const Abilities& variant) {
  ProbeShape shape;
  shape.form = CacheFormOf(variant.op).value();
  shape.sparse = !shape.IsExpanded() && !variant.Takes("block_table") &&
                 !variant.Takes("kv_indices") && variant.Takes("topk_indices");
  shape.heads = Nearest(variant.heads, shape.IsExpanded() ? 1 : shape.heads);
  shape.page_size = Nearest(variant.page_sizes, shape.form == CacheForm::kPaged ? 16 : 64);
  if (shape.IsExpanded()) {
    shape.qk_width = 192;
    shape.value_width = 128;
  } else if (shape.form == CacheForm::kPaged) {
    shape.value_width = Nearest(variant.head_dims, 128);
    shape.qk_width = 2 * shape.value_width;
    shape.kv_heads = Nearest(variant.kv_heads, 1);
    shape.heads = Nearest(variant.heads, 16 * shape.kv_heads);
  } else if (variant.kv_formats == std::vector{std::string(Name(CachePacking::kDsV4))}) {
    MakeV4(shape);
    return {shape};
  }
  const std::string queries = Has(variant.dtypes, "bf16") ? "bf16" : variant.dtypes.front();
  shape.fp8_queries = FormatNamed(queries).Bits() == 8;
  if (shape.fp8_queries) {
    shape.kv_format = queries;
    return {shape};
  }
  shape.format = FormatNamed(queries);
  std::vector<ProbeShape> shapes;
  if (Has(variant.kv_formats, "same") || Has(variant.kv_formats, queries)) shapes.push_back(shape);
  for (const std::string& format : variant.kv_formats) {
    const bool fp8 = format.starts_with("e") || format == "fp8_ds_mla";
    if (shape.IsExpanded() || !(fp8 || (format == "mxfp4" && shapes.empty()))) continue;
    shape.kv_format = format;
    shapes.push_back(shape);
    break;
  }
  return shapes;
}

// Nothing if the designs do not fit such a call.
std::optional<ProbeShape> ShapeLike(const AttentionProblem& call, ProbeShape shape) {
  const RowPart& keys = call.keys.parts.front();
  if (call.form != shape.form || keys.HasScalesFor(ScaleReach::kRow)) return std::nullopt;
  const bool paged = call.form == CacheForm::kPaged;
  shape.fp8_queries = call.query_format.Bits() == 8;
  shape.format = shape.fp8_queries ? kBf16 : call.query_format;
  shape.kv_format = keys.format.Bits() > 8 ? "same" : keys.format.name;
  shape.qk_width = call.qk_width + (paged ? call.value_width : 0);
  shape.value_width = call.value_width;
  if (call.packing == CachePacking::kDsMla || call.packing == CachePacking::kMxfp4) {
    shape.kv_format = Name(call.packing);
  }
  if (call.packing == CachePacking::kDsV4) MakeV4(shape);
  if (!shape.IsExpanded()) {
    shape.heads = call.heads / call.kv_heads * shape.kv_heads;
    shape.page_size = static_cast<int>(call.page_size);
  }
  if (shape.qk_width - shape.value_width < kSketchScoreElements) return std::nullopt;
  return shape;
}

}  // namespace

const Abilities& AttentionVariantOf(const Kernel& kernel) {
  for (const Abilities& variant : kernel.Variants()) {
    if (CacheFormOf(variant.op)) return variant;
  }
  Refuse("only an attention kernel can be identified");
}

KernelProber::KernelProber(Kernel& kernel, const Conventions& conventions)
    : kernel_(kernel), conventions_(conventions), shapes_(ShapesFor(AttentionVariantOf(kernel))) {}

bool KernelProber::Observe(const Probe& probe, Observations& seen) {
  const CallOutcome outcome = kernel_.Run({&probe.inputs, 1}, CallMode::kFresh).front();
  if (outcome.status == CallOutcome::Status::kRan) {
    AttentionProblem problem = ResolveAttention(outcome.completed, conventions_);
    StoredOutputs outputs = ResolveOutputs(outcome.completed, problem);
    seen.push_back(std::make_shared<Observation>(
        Observation{std::move(problem), std::move(outputs), probe.focus}));
    device_ = outcome.completed.String("device").value_or("");
    return true;
  }
  if (outcome.status == CallOutcome::Status::kFailed && !probe.optional) {
    Refuse("the kernel failed on {}: {}", probe.inputs.name, outcome.message);
  }
  const std::string note = Text("{} was left out: {}", probe.inputs.name, outcome.message);
  if (!Has(notes_, note)) notes_.push_back(note);
  return false;
}

void KernelProber::ObserveInBothBases(Probe probe, Observations& seen) {
  if (!Observe(probe, seen)) return;
  const std::shared_ptr<const Observation> usual = seen.back();
  probe.inputs.metadata["lse_base"] =
      Name(usual->problem.lse_base == LseBase::kE ? LseBase::kTwo : LseBase::kE);
  // A kernel that has only one base returns the same numbers again.
  if (Observe(probe, seen) && seen.back()->outputs.lse == usual->outputs.lse) seen.pop_back();
}

Observations KernelProber::RunLike(const AttentionProblem& call) {
  Observations seen;
  const std::optional<ProbeShape> shape = ShapeLike(call, shapes_.front());
  if (!shape) return seen;
  for (Probe& probe : MakeProbes(*shape, 0)) {
    probe.optional = true;
    Observe(probe, seen);
  }
  return seen;
}

Observations KernelProber::Run(int round) {
  Observations seen;
  for (const ProbeShape& shape : shapes_) {
    for (const Probe& probe : MakeProbes(shape, round)) Observe(probe, seen);
    for (const Probe& probe : MakeLseProbes(shape, round)) ObserveInBothBases(probe, seen);
  }
  if (seen.empty()) Refuse("the kernel ran none of the probes\n{}", Join(notes_, "\n"));
  return seen;
}

}  // namespace lastbit
