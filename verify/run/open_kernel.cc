#include "verify/run/open_kernel.h"

#include <set>

#include "verify/ops/registry.h"
#include "verify/run/restate.h"
#include "verify/run/variants.h"
#include "verify/run/worker/worker.h"

namespace lastbit {
namespace {

using Status = CallOutcome::Status;

// A call with its place in the arena.
struct PreparedCall {
  size_t variant = 0;
  Case recorded;
  std::vector<BufferImage> images;
  CallRequest request;
  std::vector<Tensor> integers;  // The inputs that a plan may depend on.
};

CallOutcome NotRun(const Case& source, Status status, std::string message) {
  CallOutcome outcome;
  outcome.status = status;
  outcome.message = std::move(message);
  outcome.completed = source;
  return outcome;
}

bool CanReuse(const CallRequest& before, const CallRequest& next) {
  return before.capability == next.capability && before.attributes == next.attributes &&
         std::equal(before.buffers.begin(), before.buffers.end(), next.buffers.begin(),
                    next.buffers.end(), SameAllocation);
}

class ProcessKernel final : public Kernel {
 public:
  ProcessKernel(const std::string& spec, const KernelOptions& options) : worker_(spec, options) {
    const std::vector<Capability>& capabilities = worker_.Loaded().capabilities;
    bool on_device = false;
    for (size_t i = 0; i < capabilities.size(); ++i) {
      const Abilities stated = AbilitiesOf(capabilities[i], options);
      const bool on_cpu = capabilities[i].memory == "cpu";
      if (!options.device.empty() && on_cpu != (options.device == "cpu")) continue;
      on_device = true;
      if (const std::optional<Abilities> variant = Narrowed(stated, options)) {
        variants_.push_back(*variant);
        profiles_.push_back(ProfileOfVariant(*variant, options));
        capability_of_.push_back(static_cast<int>(i));
        idle_.insert(variant->defaulted.begin(), variant->defaulted.end());
      }
    }
    if (!on_device) Refuse("it takes no tensors on the device '{}'", options.device);
    if (variants_.empty()) {
      Refuse(
          "it takes none of the types, widths, head counts or page sizes that its profile and the "
          "flags allow");
    }
  }

  const std::vector<Abilities>& Variants() const override { return variants_; }

  std::vector<std::string> IdleParameters() const override { return {idle_.begin(), idle_.end()}; }

  void Restart() override { worker_.Unload(); }

  std::vector<CallOutcome> Run(std::span<const Case> calls, CallMode mode) override {
    std::vector<CallOutcome> outcomes(calls.size());
    const std::vector<std::optional<PreparedCall>> prepared = PrepareAll(calls, mode, outcomes);
    const PreparedCall* previous = nullptr;  // The call whose buffers the worker holds.
    bool broken = false;
    for (size_t i = 0; i < calls.size(); ++i) {
      const std::optional<PreparedCall>& call = prepared[i];
      if (!call) continue;
      if (broken) {
        outcomes[i] = NotRun(calls[i], Status::kSkipped, "an earlier call did not run");
        continue;
      }
      outcomes[i] = Invoke(*call, previous, mode);
      broken = outcomes[i].status != Status::kRan;
      previous = &*call;
    }
    return outcomes;
  }

 private:
  // Calls that cannot be made get their outcome here.
  std::vector<std::optional<PreparedCall>> PrepareAll(std::span<const Case> calls, CallMode mode,
                                                      std::vector<CallOutcome>& outcomes) {
    std::vector<std::optional<PreparedCall>> prepared(calls.size());
    int64_t arena_end = 0;
    spare_ = 0;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (mode == CallMode::kInPlace) arena_end = 0;
      try {
        PreparedCall call = Prepare(calls[i], mode, arena_end);
        spare_ = std::max(spare_, (arena_end / 8 + 1) * 8);
        // Restated in bf16, an MXFP4 cache takes four times its room.
        worker_.Memory().Reserve(variants_[call.variant].submission ? 6 * spare_ : arena_end);
        prepared[i] = std::move(call);
      } catch (const Inexpressible& reason) {
        outcomes[i] = NotRun(calls[i], Status::kSkipped, reason.what());
      }
    }
    return prepared;
  }

  PreparedCall Prepare(const Case& source, CallMode mode, int64_t& arena_end) const {
    RoutedCall routed = Route(source, variants_, profiles_, mode);
    const Abilities& variant = variants_[routed.variant];
    Call& call = routed.call;
    PreparedCall prepared;
    prepared.variant = routed.variant;
    CallRequest& request = prepared.request;
    request.capability = capability_of_[routed.variant];
    request.op = variant.op;
    request.graph = variant.graph && mode == CallMode::kInPlace;

    prepared.recorded = std::move(call.recorded);
    call.attributes["batch_invariant"] = profiles_[routed.variant].contract.batch_invariant;
    const std::optional<Recipe>& recipe = profiles_[routed.variant].recipe;
    call.attributes["recipe_split_rows"] = int64_t{recipe ? recipe->split_rows : 0};
    RecordOrigin(profiles_[routed.variant], prepared.recorded, call.attributes, request.capability);
    request.attributes = std::move(call.attributes);
    std::erase_if(request.attributes,
                  [&](const auto& entry) { return !variant.Takes(entry.first); });

    request.absent = NamesWhere(OpNamed(variant.op).Fields(), &Field::IsInputTensor);
    std::erase_if(request.absent, [&](const std::string& name) { return !variant.Takes(name); });
    for (const Argument& output : call.outputs) prepared.images.emplace_back(output, true);
    for (const Argument& input : call.inputs) {
      if (std::erase(request.absent, input.name) == 0) continue;
      prepared.images.emplace_back(input, false);
      const DType dtype = input.tensor.dtype;
      if (dtype == DType::kI32 || dtype == DType::kI64) prepared.integers.push_back(input.tensor);
    }
    // Sparse buffers, whose pieces vary, come last, so that the others stay where they are.
    for (const bool sparse : {false, true}) {
      for (BufferImage& image : prepared.images) {
        if (image.Description().sparse == sparse) image.TakeRoom(arena_end);
      }
    }
    for (const BufferImage& image : prepared.images) request.buffers.push_back(image.Description());
    return prepared;
  }

  // Whatever the case says of the kernel that it was recorded from is not true of this one.
  void RecordOrigin(const Profile& profile, Case& recorded, Attributes& attributes,
                    int capability) const {
    for (const char* key : {"profile", "source", "device", "processor_count"}) {
      recorded.metadata.erase(key);
    }
    if (profile.built_in) recorded.metadata["profile"] = profile.name;
    const Reply& loaded = worker_.Loaded();
    const Capability& stated = loaded.capabilities[capability];
    if (!stated.source.empty()) recorded.metadata["source"] = stated.source;
    if (stated.memory == "cpu") return;
    recorded.metadata["device"] = loaded.device;
    recorded.metadata["processor_count"] = std::to_string(loaded.processor_count);
    attributes["processor_count"] = loaded.processor_count;
  }

  void CountAsExercised(const CallRequest& request) {
    for (const Buffer& buffer : request.buffers) idle_.erase(buffer.name);
    for (const auto& [name, value] : request.attributes) {
      const Field* field = FindField(OpNamed(request.op).Fields(), name);
      if (field == nullptr || field->neutral != value) idle_.erase(name);
    }
  }

  CallOutcome Invoke(const PreparedCall& call, const PreparedCall* previous, CallMode mode) {
    CallRequest request = call.request;
    request.arena_size = worker_.Memory().Size();
    if (variants_[call.variant].submission) request.spare = spare_;
    request.starts_sequence = previous == nullptr;
    if (previous != nullptr && mode == CallMode::kInPlace) {
      request.reuse = CanReuse(previous->request, request);
      request.replan = !request.reuse || !std::equal(call.integers.begin(), call.integers.end(),
                                                     previous->integers.begin(), SameBytes);
    }
    std::byte* arena = worker_.Memory().Data();
    for (const BufferImage& image : call.images) image.Write(arena);

    const std::optional<Reply> reply = worker_.Call(request);
    if (!reply) {
      CallOutcome outcome =
          NotRun(call.recorded, Status::kFailed,
                 Text("the kernel timed out: it was stopped after {:.3g} s (see --timeout)",
                      worker_.LastAllowance()));
      outcome.timed_out = true;
      return outcome;
    }
    const bool huge = std::any_of(request.buffers.begin(), request.buffers.end(),
                                  [](const Buffer& buffer) { return buffer.sparse; });
    if (reply->status == Reply::Status::kNoMemory && huge) {
      return NotRun(call.recorded, Status::kSkipped, "there is not enough memory for a huge cache");
    }
    if (reply->status != Reply::Status::kOk) {
      const bool skipped = reply->status == Reply::Status::kSkipped;
      CallOutcome outcome =
          NotRun(call.recorded, skipped ? Status::kSkipped : Status::kFailed, reply->message);
      outcome.advice = reply->advice;
      return outcome;
    }

    CountAsExercised(request);
    CallOutcome outcome;
    outcome.completed = call.recorded;
    outcome.variant = call.variant;
    if (!reply->restated.empty()) {
      const std::optional<Case> read =
          request.spare > 0 ? Restated(call.recorded, *reply, worker_.Memory()) : std::nullopt;
      if (!read) {
        return NotRun(call.recorded, Status::kFailed,
                      "the kernel claims to have had other inputs than those that it was given");
      }
      outcome.completed = *read;
    }
    if (reply->num_kv_splits > 0) {
      outcome.completed.metadata["num_kv_splits"] = std::to_string(reply->num_kv_splits);
    }
    outcome.breaches = reply->breaches;
    outcome.notes = reply->notes;
    for (const BufferImage& image : call.images) {
      if (std::optional<BreachReport> breach = image.FindBreach(arena)) {
        outcome.breaches.push_back(std::move(*breach));
      }
      const auto given = reply->outputs.find(image.Description().name);
      if (given == reply->outputs.end() && image.Description().name == "lse")
        outcome.lacks_lse = true;
      if (given == reply->outputs.end() || !image.Description().is_output) continue;
      Tensor& output = outcome.completed.tensors[given->first] = image.Read(arena);
      output.dtype = Parse<DType>("dtype", given->second);
    }
    return outcome;
  }

  Worker worker_;
  std::vector<Abilities> variants_;
  std::vector<Profile> profiles_;
  std::vector<int> capability_of_;
  int64_t spare_ = 0;  // Where the buffers of the current calls end in the arena.
  std::set<std::string> idle_;
};

}  // namespace

std::unique_ptr<Kernel> OpenKernel(const std::string& spec, const KernelOptions& options) {
  CheckFlags(options);
  try {
    return std::make_unique<ProcessKernel>(spec, options);
  } catch (const InputError& error) {
    Refuse("cannot load the kernel {}: {}", spec, error.what());
  }
}

}  // namespace lastbit
