#include "verify/ops/cache_write/trials.h"

#include <cmath>

#include "emulator/attention/problem.h"
#include "emulator/cache/nz_layout.h"
#include "emulator/cache_write/cache_write.h"
#include "verify/ops/attention/fields.h"

namespace lastbit {
namespace {

constexpr int64_t kLatent = 512;
constexpr int64_t kRope = 64;
constexpr int64_t kIndexerWidth = 128;

// Any change to a slot shows, since its old bytes are random.
Tensor RandomBytes(Draw& draw, DType dtype, const Shape& shape) {
  std::vector<std::byte> bytes(shape[0] * shape[1] * shape[2] * ElementSize(dtype));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(draw.random.Bits());
  return TensorOfBytes(dtype, shape, std::move(bytes));
}

void AddCache(Draw& draw, CacheKind kind, int64_t pages, int64_t page_size, Case& made) {
  const auto add = [&](const std::string& name, DType dtype, int64_t width) {
    made.tensors[name] = RandomBytes(draw, dtype, {pages, page_size, width});
  };
  if (kind >= CacheKind::kDsMla) made.metadata["kv_format"] = Name(kind);
  switch (kind) {
    case CacheKind::kPlain:
      return add("kv_cache", DTypeOf(draw.format), kLatent + kRope);
    case CacheKind::kNz:
      made.metadata["kv_layout"] = Name(KvLayout::kNz);
      [[fallthrough]];
    case CacheKind::kSplit:
      add("ckv_cache", DTypeOf(draw.format), kLatent);
      return add("kpe_cache", DTypeOf(draw.format), kRope);
    case CacheKind::kFp8:  // Small enough that the largest values saturate.
      made.tensors["kv_scale"] = TensorOfValues(kFp32, {1}, std::array{0.011F});
      return add("kv_cache", DType::kE4m3, kLatent + kRope);
    case CacheKind::kDsMla:
      return add("kv_cache", DType::kU8, 656);
    case CacheKind::kMxfp4:
      add("kv_scale", DType::kU8, (kLatent + kRope) / kMxBlock);
      return add("kv_cache", DType::kU8, (kLatent + kRope) / 2);
    case CacheKind::kIndexer:
      return add("kv_cache", DType::kU8, kIndexerWidth + 4);
  }
}

constexpr int64_t kRowSizes = 13;

// Rows range from large to so small that epsilon matters, and then to zero.
Case Rows(Draw& draw, CacheKind kind, int64_t tokens = kRowSizes, int64_t page_size = 0) {
  const int64_t width = kind == CacheKind::kIndexer ? kIndexerWidth : kLatent + kRope;
  Case made = CacheInputs(draw, kind, tokens, page_size);
  std::vector<float> rows;
  for (int64_t token = 0; token < tokens; ++token) {
    const auto step = static_cast<int>(token % kRowSizes);
    const std::vector<float> row =
        draw.Values(width, step == kRowSizes - 1 ? 0 : Pow2(3 - step * 3 / 2));
    rows.insert(rows.end(), row.begin(), row.end());
  }
  made.tensors["kv"] = TensorOfValues(draw.format, {tokens, width}, rows);
  return made;
}

Case OnlyStored(Case made) {
  for (const char* name : {"gamma", "cos", "sin"}) made.tensors.erase(name);
  return made;
}

// Gives `slot` to a token, and that token's slot to whichever had it.
void Assign(int64_t slot, int64_t& token_slot, std::vector<int64_t>& slots) {
  std::ranges::replace(slots, slot, int64_t{token_slot});
  token_slot = slot;
}

std::function<Case(Planting&)> Changing(void (*change)(const Planting&, CacheWriteProblem&)) {
  return [change](Planting& at) {
    CacheWriteProblem problem = ResolveCacheWrite(at.source);
    change(at, problem);
    return WriteCache(at.source, problem);
  };
}

// Index -1 wraps round to the last slot.
void WrapSkippedSlot(const Planting& at, CacheWriteProblem& problem) {
  std::vector<int64_t>& slots = problem.write.slots;
  const int64_t last = CacheBefore(at.source, problem.write).Slots() - 1;
  const auto skipped = std::find(slots.begin(), slots.end(), kNoKey);
  if (skipped == slots.end() || std::count(slots.begin(), slots.end(), last) > 0) return;
  *skipped = last;
  for (auto* values : {&problem.rows, &problem.write.rope.cos, &problem.write.rope.sin}) {
    for (float& value : *values) value = std::isfinite(value) ? value : 0;
  }
}

}  // namespace

Case CacheInputs(Draw& draw, CacheKind kind, int64_t tokens, int64_t page_size) {
  Case made;
  if (page_size == 0) page_size = kind == CacheKind::kIndexer ? 64 : 16;
  page_size = draw.PageSize(page_size);
  const int64_t pages = 2 * tokens / page_size + 2;
  AddCache(draw, kind, pages, page_size, made);
  std::vector<int64_t> slots = draw.random.Permutation(pages * page_size - 1);
  slots.resize(tokens);
  if (draw.uses_end_pages) {
    Assign(pages * page_size - 1, slots.back(), slots);
    Assign(0, slots.front(), slots);
  }
  if (tokens > 2) slots[1] = kNoKey;
  made.tensors["slot_mapping"] = ListOf(slots);

  // Points on a circle whose radius is YaRN's scale, from arithmetic that every machine shares.
  constexpr double kRadius = 1.2;
  std::vector<float> cos;
  std::vector<float> sin;
  for (int64_t i = 0; i < tokens * kRope / 2; ++i) {
    const double slope = 2 * draw.random.Bell();
    cos.push_back(static_cast<float>(kRadius * (1 - slope * slope) / (1 + slope * slope)));
    sin.push_back(static_cast<float>(kRadius * 2 * slope / (1 + slope * slope)));
  }
  made.tensors["cos"] = TensorOfValues(draw.format, {tokens, kRope / 2}, cos);
  made.tensors["sin"] = TensorOfValues(draw.format, {tokens, kRope / 2}, sin);
  if (kind == CacheKind::kIndexer) {
    made.metadata["rope_style"] = Name(RopeStyle::kHalves);
    made.metadata["rope_position"] = Name(RopePosition::kFirst);
  } else {
    made.tensors["gamma"] = draw.Noise({kLatent}, 0.5, 1);
  }
  return made;
}

void AddCacheNames(Step& step) {
  step.fields = JoinFields(
      {step.fields,
       TensorFields(FieldRole::kOption, {"gamma", "cos", "sin"}),
       TensorFields(FieldRole::kOperand, {"slot_mapping"}),
       BorrowedFields({"kv_cache", "ckv_cache", "kpe_cache", "kv_scale", "ckv_scale", "kpe_scale"}),
       {SettingField("epsilon", 1e-6, {"eps", "rms_norm_eps", "variance_epsilon"}),
        SettingField("rope_style", std::string(Name(RopeStyle::kInterleavedToHalves)),
                     {"is_neox", "is_neox_style", "rope_interleave"}),
        SettingField("rope_position", std::string(Name(RopePosition::kLast))),
        SettingField("rope_dim", kRope, {"rotary_dim", "qk_rope_head_dim"})},
       BorrowedFields({"kv_format", "kv_layout"}),
       {SettingField("scale_rule", "")},
       TensorFields(FieldRole::kOutput,
                    {"out_kv_cache", "out_ckv_cache", "out_kpe_cache", "out_kv_scale"})});
  SetAxes(step.fields, {"slot_mapping", "cos", "sin"}, {{FieldAxis::kTokens}});
  step.essential.push_back({"slot_mapping"});
  step.essential.push_back({"kv_cache", "ckv_cache", "out_kv_cache", "out_ckv_cache"});
}

std::vector<Family> CacheWriteFamilies() {
  std::vector<Family> families;
  for (const CacheKind kind : AllOf<CacheKind>()) {
    families.push_back({std::string(Name(kind)), [kind](Draw& draw) { return Rows(draw, kind); }});
    // A kernel that only stores.
    families.push_back({Text("{}-store", Name(kind)),
                        [kind](Draw& draw) { return OnlyStored(Rows(draw, kind)); }});
  }
  for (const CacheKind kind : {CacheKind::kPlain, CacheKind::kFp8, CacheKind::kDsMla}) {
    families.push_back({Text("{}-interleaved", Name(kind)), [kind](Draw& draw) {
                          Case made = Rows(draw, kind);
                          made.metadata["rope_style"] = Name(RopeStyle::kInterleaved);
                          return made;
                        }});
  }
  return families;
}

std::vector<SizedFamily> CacheWriteSizes() {
  using enum SuiteSize;
  struct Size {
    SuiteSize suite;
    int64_t tokens;
    int64_t page_size;
  };
  const std::vector<Size> wanted = {
      {kQuick, 1, 16}, {kQuick, 64, 128}, {kQuick, 261, 64}, {kFull, 33, 32}, {kFull, 2051, 16}};
  std::vector<SizedFamily> sizes;
  for (const CacheKind kind : AllOf<CacheKind>()) {
    for (const bool store : {false, true}) {
      if (store && kind == CacheKind::kIndexer) continue;
      for (const Size& size : wanted) {
        const auto make = [=](Draw& draw) {
          Case made =
              Rows(draw, kind, size.tokens, kind == CacheKind::kIndexer ? 0 : size.page_size);
          return store ? OnlyStored(std::move(made)) : made;
        };
        sizes.push_back(
            {size.suite,
             {Text("{}{}-tokens{}", Name(kind), store ? "-store" : "", size.tokens), make}});
      }
    }
  }
  return sizes;
}

Case WritePlainLayout(Planting& at) {
  if (!IsNz(at.source)) return at.correct(at.source);
  Case plain = at.source;
  plain.metadata.erase("kv_layout");
  for (const char* name : {"kv_cache", "ckv_cache", "kpe_cache"}) {
    const Tensor* cache = at.source.Find(name);
    if (cache != nullptr) plain.tensors[name] = Reshaped(*cache, FromNz(*cache, name).shape);
  }
  Case written = at.correct(plain);
  for (const auto& [name, tensor] : at.source.tensors) {
    const auto after = written.tensors.find(std::string(kAfter) + name);
    if (after != written.tensors.end()) after->second = Reshaped(after->second, tensor.shape);
  }
  return written;
}

std::vector<StepFault> CacheWriteFaults() {
  using enum FaultPlace;
  return {
      {{"cache-plain-for-nz", kLayout, "Writes the plain layout into a cache that is read as NZ.",
        "An NZ cache with more than one key a page."},
       WritePlainLayout},
      {{"indexer-rope-style", kLayout, "Rotates interleaved pairs where halves are required.",
        "The indexer's keys, at positions other than 0."},
       Changing([](auto& /*at*/, auto& problem) {
         RopeStyle& style = problem.write.rope.style;
         if (style == RopeStyle::kHalves) style = RopeStyle::kInterleaved;
       })},
      {{"rope-output-order", kLayout,
        "Writes rotated pairs back in place where halves are required, or the reverse.",
        "Any rotated row."},
       Changing([](auto& /*at*/, auto& problem) {
         RopeStyle& style = problem.write.rope.style;
         if (style == RopeStyle::kHalves) return;
         style = style == RopeStyle::kInterleaved ? RopeStyle::kInterleavedToHalves
                                                  : RopeStyle::kInterleaved;
       })},
      {{"norm-epsilon-wrong", kRecipe, "Uses ten times the given epsilon.",
        "A row whose mean square is near epsilon."},
       Changing([](auto& /*at*/, auto& problem) { problem.write.epsilon *= 10; })},
      {{"skipped-slot-written", kLayout, "Stores a token whose slot is -1 in the last slot.",
        "A padding token, and a check that other slots are unchanged."},
       Changing(WrapSkippedSlot)}};
}

}  // namespace lastbit
