#include "verify/run/emulated_kernel.h"

#include "verify/ops/registry.h"
#include "verify/run/variants.h"

namespace lastbit {
namespace {

class EmulatedKernel : public Kernel {
 public:
  // `options` names a profile.
  EmulatedKernel(const KernelOptions& options, std::optional<CatalogueEntry> fault, int threads)
      : profile_(ProfileOfVariant({}, options)), fault_(std::move(fault)), threads_(threads) {
    for (const FaultModel* model : FaultModels()) {
      std::vector<Abilities> all = model->Variants();
      for (size_t i = 0; i < all.size(); ++i) {
        if (fault_ && (fault_->model != model || fault_->planted.fault->kernel_variant != i))
          continue;
        OfferFnuz(all[i], options);
        if (std::optional<Abilities> variant = Narrowed(all[i], options)) {
          variant->profile = profile_.name;
          variants_.push_back(std::move(*variant));
        }
      }
    }
    if (variants_.empty()) Refuse("the profile and the flags leave the emulator no case to run");
  }

  const std::vector<Abilities>& Variants() const override { return variants_; }

  std::vector<CallOutcome> Run(std::span<const Case> calls, CallMode /*mode*/) override {
    std::vector<CallOutcome> outcomes;
    std::vector<Case> earlier;
    for (const Case& call : calls) {
      outcomes.push_back(Call(call, earlier));
      if (outcomes.back().status == CallOutcome::Status::kRan) {
        earlier.push_back(outcomes.back().completed);
      }
    }
    return outcomes;
  }

 private:
  CallOutcome Call(const Case& call, std::span<const Case> earlier) const {
    CallOutcome outcome;
    try {
      const FaultModel& model = FaultModelOf(call.OpName());
      const bool faulty = fault_ && fault_->model == &model;
      // The replay that faults are planted in follows a recipe only up to its last bits.
      const bool follows_recipe = !fault_ && profile_.recipe && CacheFormOf(call.OpName());
      Emulation emulation =
          follows_recipe ? Emulation{OpNamed(call.OpName()).Emulate(call, profile_, {threads_}), {}}
                         : model.Emulate(call, earlier, profile_,
                                         faulty ? fault_->planted : PlantedFault{}, {threads_});
      outcome.completed = std::move(emulation.completed);
      outcome.completed.metadata.erase("device");
      if (profile_.built_in) outcome.completed.metadata["profile"] = profile_.name;
      for (const Breach breach : emulation.breaches) {
        outcome.breaches.push_back({breach, BreachText(breach)});
      }
    } catch (const InputError& error) {
      outcome.status = CallOutcome::Status::kSkipped;
      outcome.message = error.what();
      outcome.completed = call;
    }
    return outcome;
  }

  Profile profile_;
  std::optional<CatalogueEntry> fault_;
  int threads_;
  std::vector<Abilities> variants_;
};

}  // namespace

std::unique_ptr<Kernel> MakeEmulatedKernel(const Profile& profile,
                                           const std::optional<CatalogueEntry>& fault,
                                           int threads) {
  KernelOptions options;
  options.profile = profile;
  return std::make_unique<EmulatedKernel>(options, fault, threads);
}

std::unique_ptr<Kernel> OpenEmulatedKernel(std::string_view spec, KernelOptions options,
                                           int threads) {
  constexpr std::string_view kFaulty = "emulator:";
  if (spec != "emulator" && !spec.starts_with(kFaulty)) return nullptr;
  std::optional<CatalogueEntry> fault;
  if (spec.starts_with(kFaulty)) fault = FindFault(spec.substr(kFaulty.size()));
  CheckFlags(options);
  if (!options.profile)
    options.profile = LoadProfile(fault ? fault->planted.fault->contract : "generic");
  return std::make_unique<EmulatedKernel>(options, fault, threads);
}

}  // namespace lastbit
