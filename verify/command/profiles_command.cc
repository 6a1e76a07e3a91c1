#include "verify/command/commands.h"
#include "verify/command/console.h"
#include "verify/profile/built_in.h"
#include "verify/profile/profile.h"

namespace lastbit {

int RunProfiles(const std::string& name) {
  if (!name.empty()) {
    if (!LoadProfile(name).built_in) Print(Text("{} is a valid profile\n", Printable(name)));
    for (const BuiltInProfile& entry : BuiltInProfiles()) {
      if (entry.name == name) Print(entry.text);
    }
    return 0;
  }
  for (const BuiltInProfile& entry : BuiltInProfiles()) {
    const Profile profile = LoadProfile(std::string(entry.name));
    Print(Text("{:<24} {:<20} {}\n", entry.name,
               profile.recipe || profile.indexer ? "contract and recipe" : "contract",
               profile.description));
  }
  return 0;
}

}  // namespace lastbit
