#include "emulator/case/case_file.h"
#include "verify/command/commands.h"
#include "verify/command/console.h"
#include "verify/command/inputs.h"
#include "verify/op.h"

namespace lastbit {
namespace {

Case Emulated(const std::string& path, const std::optional<Profile>& chosen,
              const Execution& execution) {
  try {
    const Case source = LoadCase(path);
    const Profile profile = ProfileFor(source, chosen);
    Case emulated = OpNamed(source.OpName()).Emulate(source, profile, execution);
    // The outputs no longer come from the recorded kernel and device, and must not claim to.
    emulated.metadata["source"] = Text("lastbit emulate, profile {}", profile.name);
    emulated.metadata.erase("device");
    emulated.metadata.erase("profile");
    if (profile.built_in) emulated.metadata["profile"] = profile.name;
    return emulated;
  } catch (const InputError& error) {
    Refuse("{}: {}", path, error.what());
  }
}

}  // namespace

int RunEmulate(const EmulateOptions& options) {
  const std::optional<Profile> chosen = ChosenProfile(options.profile);
  const std::vector<std::string> paths = CasePaths({options.input});
  const bool from_folder = IsFolder(options.input);
  ProgressBar bar(std::ssize(paths));
  int64_t done = 0;
  for (const std::string& path : paths) {
    const Case emulated = Emulated(path, chosen, bar.For(done++, options.threads));
    std::string target = options.output;
    if (from_folder) {  // Sub-folders are kept, so that equal names cannot collide.
      target += "/" + path.substr(path.find_first_not_of('/', options.input.size()));
      MakeFolders(RelativeTo(target, "."));
    } else if (IsFolder(target)) {
      target += Text("/{}{}", emulated.name, kCaseExtension);
    }
    SaveCase(emulated, target);
    bar.Clear();
    Print(Text("wrote {}\n", Printable(target)));
  }
  return 0;
}

}  // namespace lastbit
