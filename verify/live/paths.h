// From what a kernel says of itself to the paths that it is tested on.
#pragma once

#include "verify/live/open_kernel.h"
#include "verify/live/protocol.h"

namespace lastbit {

// Refuses a capability that is no complete call of an op, or asks for something unknown.
Abilities AbilitiesOf(const Capability& capability, const KernelOptions& options);

// A signature cannot tell the two flavours of e4m3 apart, so AMD's is added to `path` only if the
// profile or the flags name it.
void OfferFnuz(Abilities& path, const KernelOptions& options);

// The profile that a path is judged by.
Profile ProfileOfPath(const Abilities& path, const KernelOptions& options);

// `path` within the limits of its profile and the flags, or nothing if they leave it no case.
std::optional<Abilities> Narrowed(Abilities path, const KernelOptions& options);

// Refuses a malformed list among the flags.
void CheckFlags(const KernelOptions& options);

// Refuses an op that cannot be run live.
const Dialects& DialectsOf(std::string_view op);

struct RoutedCall {
  size_t path;
  Call call;
};

// Lays `source` out for the first path that can express it, or throws Inexpressible. Each path has
// its entry in `profiles`.
RoutedCall Route(const Case& source, std::span<const Abilities> paths,
                 std::span<const Profile> profiles, CallMode mode);

}  // namespace lastbit
