#include "verify/run/worker/protocol.h"

#include <nlohmann/json.hpp>

namespace lastbit {

using Json = nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Capability, op, memory, parameters, defaulted,
                                                dtypes, kv_formats, heads, page_sizes, features,
                                                profile, source, kv_heads, head_dims)

namespace {

std::string Line(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Json BufferJson(const Buffer& buffer) {
  Json pieces = Json::array();
  for (const auto& [at, from, length] : buffer.pieces) pieces.push_back({at, from, length});
  return {{"name", buffer.name},
          {"dtype", Name(buffer.dtype)},
          {"other_dtype", Name(buffer.other_dtype.value_or(buffer.dtype))},
          {"shape", buffer.shape},
          {"strides", buffer.strides},
          {"is_output", buffer.is_output},
          {"size", buffer.size},
          {"origin", buffer.origin},
          {"sparse", buffer.sparse},
          {"pieces", std::move(pieces)}};
}

Buffer BufferOf(const Json& json) {
  Buffer buffer;
  json.at("name").get_to(buffer.name);
  buffer.dtype = Parse<DType>("dtype", json.at("dtype").get<std::string>());
  json.at("shape").get_to(buffer.shape);
  json.at("strides").get_to(buffer.strides);
  json.at("is_output").get_to(buffer.is_output);
  json.at("size").get_to(buffer.size);
  json.at("origin").get_to(buffer.origin);
  json.at("sparse").get_to(buffer.sparse);
  for (const Json& piece : json.at("pieces")) {
    buffer.pieces.push_back({piece.at(0), piece.at(1), piece.at(2)});
  }
  return buffer;
}

Attribute AttributeOf(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  return json.get<std::string>();
}

}  // namespace

std::string Encode(const LoadRequest& request) {
  return Line({{"request", "load"}, {"spec", request.spec}, {"device", request.device}});
}

std::string Encode(const CallRequest& request) {
  Json buffers = Json::array();
  for (const Buffer& buffer : request.buffers) buffers.push_back(BufferJson(buffer));
  Json attributes = Json::object();
  for (const auto& entry : request.attributes) {
    std::visit([&](const auto& value) { attributes[entry.first] = value; }, entry.second);
  }
  return Line({{"request", "call"},
               {"capability", request.capability},
               {"op", request.op},
               {"arena_size", request.arena_size},
               {"spare", request.spare},
               {"buffers", std::move(buffers)},
               {"attributes", std::move(attributes)},
               {"absent", request.absent},
               {"starts_sequence", request.starts_sequence},
               {"reuse", request.reuse},
               {"replan", request.replan},
               {"graph", request.graph}});
}

std::string Encode(const Reply& reply) {
  Json breaches = Json::array();
  for (const auto& [kind, sentence] : reply.breaches) {
    breaches.push_back(Json::array({Name(kind), sentence}));
  }
  return Line({{"status", Name(reply.status)},
               {"message", reply.message},
               {"capabilities", reply.capabilities},
               {"device", reply.device},
               {"processor_count", reply.processor_count},
               {"outputs", reply.outputs},
               {"breaches", std::move(breaches)}});
}

std::variant<LoadRequest, CallRequest> DecodeRequest(std::string_view line) {
  const Json json = Json::parse(line);
  if (json.at("request") == "load") return LoadRequest{json.at("spec"), json.at("device")};
  CallRequest request;
  json.at("capability").get_to(request.capability);
  json.at("op").get_to(request.op);
  json.at("arena_size").get_to(request.arena_size);
  for (const Json& buffer : json.at("buffers")) request.buffers.push_back(BufferOf(buffer));
  for (const auto& [name, value] : json.at("attributes").items()) {
    request.attributes[name] = AttributeOf(value);
  }
  json.at("absent").get_to(request.absent);
  json.at("starts_sequence").get_to(request.starts_sequence);
  json.at("reuse").get_to(request.reuse);
  json.at("replan").get_to(request.replan);
  json.at("graph").get_to(request.graph);
  return request;
}

std::optional<Reply> DecodeReply(std::string_view line) {
  try {
    const Json json = Json::parse(line);
    Reply reply;
    reply.status = Parse<Reply::Status>("status", json.at("status").get<std::string>());
    reply.message = json.value("message", "");
    reply.wait_status = json.value("wait_status", 0);
    reply.capabilities = json.value("capabilities", reply.capabilities);
    reply.device = json.value("device", "");
    reply.processor_count = json.value("processor_count", int64_t{0});
    reply.outputs = json.value("outputs", reply.outputs);
    for (const Json& breach : json.value("breaches", Json::array())) {
      reply.breaches.push_back(
          {Parse<Breach>("breach", breach.at(0).get<std::string>()), breach.at(1)});
    }
    reply.notes = json.value("notes", reply.notes);
    reply.advice = json.value("advice", "");
    for (const Json& tensor : json.value("restated", Json::array())) {
      reply.restated.push_back({tensor.at(0),
                                Parse<DType>("dtype", tensor.at(1).get<std::string>()),
                                tensor.at(2), tensor.at(3)});
    }
    reply.restated_kv_format = json.value("restated_kv_format", "");
    reply.num_kv_splits = json.value("num_kv_splits", int64_t{0});
    return reply;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace lastbit
