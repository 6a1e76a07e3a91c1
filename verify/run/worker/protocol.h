// What the command and a worker say to each other: one line of JSON for each request and reply.
// Both ends come from one build, so it has no version. python/lastbit/_worker is the other reader.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "verify/run/worker/buffer.h"

namespace lastbit {

// The descriptors that a worker inherits.
inline constexpr int kChannelDescriptor = 3;
inline constexpr int kArenaDescriptor = 4;
inline constexpr int kLifelineDescriptor = 5;

struct LoadRequest {
  std::string spec;
  std::string device;  // "cpu", "cuda", or empty for the kernel's choice.
};

// Ends a Python kernel's process, and keeps the one that forked it.
inline constexpr std::string_view kUnloadRequest = "{\"request\": \"unload\"}\n";

struct CallRequest {
  int capability = 0;
  std::string op;
  int64_t arena_size = 0;
  int64_t spare = 0;  // Where the arena has room for restated operands; 0 if none are allowed.
  std::vector<Buffer> buffers;
  Attributes attributes;
  std::vector<std::string> absent;  // Inputs that the kernel asks for and the case lacks.
  bool starts_sequence = true;
  bool reuse = false;  // The previous call's allocations take the new contents.
  bool replan = true;  // False only with `reuse`, if no integer input has changed.
  bool graph = false;  // On a GPU, capture the call; with `reuse`, replay it.
};

// A LastbitCapability. Those of a Python kernel have no op.
struct Capability {
  std::string op;
  std::string memory;  // "cpu", "cuda" or "hip".
  std::string parameters;
  std::string defaulted;  // Those that the function can do without.
  std::string dtypes;
  std::string kv_formats;
  std::string heads;
  std::string page_sizes;
  std::string features;
  std::string profile;
  std::string source;  // The library that an adapter calls.
  // Only an adapter states these.
  std::string kv_heads = {};
  std::string head_dims = {};
};

// A packed tensor that the worker has left in the arena.
struct ArenaTensor {
  std::string name;
  DType dtype;
  Shape shape;
  int64_t offset;
};

struct Reply {
  // After kFailed and kNoMemory the kernel's process exits. kEnded comes from the process that
  // forked it, if there is one.
  enum class Status { kOk, kSkipped, kFailed, kNoMemory, kEnded };
  Status status = Status::kOk;
  std::string message;
  int wait_status = 0;  // With kEnded.

  // To a LoadRequest.
  std::vector<Capability> capabilities;
  std::string device;  // The GPU's name, if there is one.
  int64_t processor_count = 0;

  // To a CallRequest.
  std::map<std::string, std::string> outputs;  // The dtype of each that the kernel gave.
  std::vector<BreachReport> breaches;          // Each travels as [kind, sentence].
  std::vector<std::string> notes;
  std::string advice;                 // As in CallOutcome.
  std::vector<ArenaTensor> restated;  // The operands that the kernel read, if not the call's.
  std::string restated_kv_format;
  int64_t num_kv_splits = 0;  // If the kernel chose one, and says so.
};
constexpr auto NamesOf(Reply::Status) {
  return Names("ok", "skipped", "failed", "no-memory", "ended");
}

std::string Encode(const LoadRequest& request);
std::string Encode(const CallRequest& request);
std::string Encode(const Reply& reply);

std::variant<LoadRequest, CallRequest> DecodeRequest(std::string_view line);

// Nothing for a line that is no reply, such as one cut short by a crash.
std::optional<Reply> DecodeReply(std::string_view line);

}  // namespace lastbit
