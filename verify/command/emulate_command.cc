#include "emulator/case/case_file.h"
#include "verify/command/commands.h"
#include "verify/command/console.h"
#include "verify/command/inputs.h"
#include "verify/faults/catalogue.h"
#include "verify/op.h"

namespace lastbit {
namespace {

Case WithFault(const Case& source, const Profile& profile, const std::string& fault,
               const Execution& execution, std::vector<std::string>& notes) {
  const FaultModel& model = FaultModelOf(source.OpName());
  const PlantedFault planted = FindFault(fault, source.OpName());
  const Emulation emulation = model.Emulate(source, {}, profile, planted, execution);
  notes = emulation.notes;
  const Case correct = model.Emulate(source, {}, profile, {}, execution).completed;
  if (ChangedTensors(emulation.completed, correct).empty()) {
    notes.push_back(Text("The fault leaves this case unchanged. What exposes it: {}",
                         planted.fault->exposed_by));
  }
  for (const Breach breach : emulation.breaches) {
    notes.push_back(BreachText(breach) + " A case file cannot show that.");
  }
  return emulation.completed;
}

Case Emulated(const Case& source, const Profile& profile, const std::string& fault,
              const Execution& execution, std::vector<std::string>& notes) {
  Case emulated = fault.empty() ? OpNamed(source.OpName()).Emulate(source, profile, execution)
                                : WithFault(source, profile, fault, execution, notes);
  // The outputs no longer come from the recorded kernel and device, and must not claim to.
  emulated.metadata["source"] = Text("lastbit emulate, profile {}", profile.name);
  if (!fault.empty()) emulated.metadata["source"] += Text(", fault {}", fault);
  emulated.metadata.erase("device");
  emulated.metadata.erase("profile");
  if (profile.built_in) emulated.metadata["profile"] = profile.name;
  return emulated;
}

std::string TargetOf(const std::string& path, const EmulateOptions& options) {
  if (IsFolder(options.input)) {  // Sub-folders are kept, so that equal names cannot collide.
    std::string target = Text("{}/{}", options.output,
                              path.substr(path.find_first_not_of('/', options.input.size())));
    MakeFolders(RelativeTo(target, "."));
    return target;
  }
  if (!IsFolder(options.output)) return options.output;
  return Text("{}/{}{}", options.output, Stem(path), kCaseExtension);
}

}  // namespace

int RunEmulate(const EmulateOptions& options) {
  if (!options.fault.empty()) FindFault(options.fault);  // Refuses a wrong name before any work.
  const std::optional<Profile> chosen = ChosenProfile(options.profile);
  const std::vector<std::string> paths = CasePaths({options.input});
  ProgressBar bar(std::ssize(paths));
  int64_t done = 0;
  for (const std::string& path : paths) {
    const std::string target = TargetOf(path, options);
    const Execution execution = bar.For(done++, options.threads);
    std::vector<std::string> notes;
    try {
      const Case source = LoadCase(path);
      const Profile profile = ProfileFor(source, chosen);
      const auto emulate = [&] {
        return Emulated(source, profile, options.fault, execution, notes);
      };
      SaveDerivedCase(source, emulate, target, options.threads);
    } catch (const InputError& error) {
      Refuse("{}: {}", path, error.what());
    }
    bar.Clear();
    Print(Text("wrote {}\n", Printable(target)));
    for (const std::string& note : notes) Print(Text("  note: {}\n", Printable(note)));
  }
  return 0;
}

}  // namespace lastbit
