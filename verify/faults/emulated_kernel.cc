#include "verify/faults/emulated_kernel.h"

namespace lastbit {
namespace {

class EmulatedKernel : public Kernel {
 public:
  EmulatedKernel(Profile profile, std::optional<CatalogueEntry> fault, int threads)
      : profile_(std::move(profile)), fault_(std::move(fault)), threads_(threads) {
    if (fault_) {
      paths_ = {fault_->model->Paths().at(fault_->planted.fault->path)};
    } else {
      for (const FaultModel* model : FaultModels()) {
        for (Abilities& path : model->Paths()) paths_.push_back(std::move(path));
      }
    }
    for (Abilities& path : paths_) path.profile = profile_.name;
  }

  const std::vector<Abilities>& Paths() const override { return paths_; }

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
      Emulation emulation = model.Emulate(call, earlier, profile_,
                                          faulty ? fault_->planted : PlantedFault{}, {threads_});
      outcome.completed = std::move(emulation.completed);
      for (const Breach breach : emulation.breaches) outcome.breaches.push_back(BreachText(breach));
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
  std::vector<Abilities> paths_;
};

}  // namespace

std::unique_ptr<Kernel> MakeEmulatedKernel(const Profile& profile,
                                           const std::optional<CatalogueEntry>& fault,
                                           int threads) {
  return std::make_unique<EmulatedKernel>(profile, fault, threads);
}

std::unique_ptr<Kernel> OpenEmulatedKernel(std::string_view spec,
                                           const std::optional<Profile>& chosen, int threads) {
  constexpr std::string_view kFaulty = "emulator:";
  if (spec != "emulator" && !spec.starts_with(kFaulty)) return nullptr;
  std::optional<CatalogueEntry> fault;
  if (spec.starts_with(kFaulty)) fault = FindFault(spec.substr(kFaulty.size()));
  const std::string contract = fault ? fault->planted.fault->contract : "generic";
  return MakeEmulatedKernel(chosen ? *chosen : LoadProfile(contract), fault, threads);
}

}  // namespace lastbit
