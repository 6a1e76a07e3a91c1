#include "emulator/case/case_file.h"
#include "verify/command/commands.h"
#include "verify/command/console.h"
#include "verify/command/inputs.h"
#include "verify/op.h"

namespace lastbit {
namespace {

Case Emulated(const Case& source, const Profile& profile, const Execution& execution) {
  Case emulated = OpNamed(source.OpName()).Emulate(source, profile, execution);
  // The outputs no longer come from the recorded kernel and device, and must not claim to.
  emulated.metadata["source"] = Text("lastbit emulate, profile {}", profile.name);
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
  const std::optional<Profile> chosen = ChosenProfile(options.profile);
  const std::vector<std::string> paths = CasePaths({options.input});
  ProgressBar bar(std::ssize(paths));
  int64_t done = 0;
  for (const std::string& path : paths) {
    const std::string target = TargetOf(path, options);
    const Execution execution = bar.For(done++, options.threads);
    try {
      const Case source = LoadCase(path);
      const Profile profile = ProfileFor(source, chosen);
      const auto emulate = [&] { return Emulated(source, profile, execution); };
      SaveDerivedCase(source, emulate, target, options.threads);
    } catch (const InputError& error) {
      Refuse("{}: {}", path, error.what());
    }
    bar.Clear();
    Print(Text("wrote {}\n", Printable(target)));
  }
  return 0;
}

}  // namespace lastbit
