// The built-in adapters for kernel libraries. Each is in the module of python/lastbit/_adapters
// that its name starts with.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace lastbit {

inline std::vector<std::string> AdapterNames() {
  return {"aiter",
          "aiter-8-heads",
          "aiter-a16w16-gfx942",
          "aiter-a16w16-gfx950",
          "aiter-a16w16-persistent-gfx942",
          "aiter-a16w16-persistent-gfx950",
          "aiter-a16w8-gfx942",
          "aiter-a16w8-gfx950",
          "aiter-a8w8-gfx942",
          "aiter-a8w8-gfx950",
          "aiter-prefill",
          "ascend",
          "ascend-cache-load",
          "ascend-cache-rows",
          "ascend-cache-write",
          "ascend-chunked-prefill",
          "ascend-merge",
          "ascend-nz",
          "ascend-prefill",
          "ascend-preprocess",
          "ascend-projection",
          "ascend-rope",
          "ascend-v2",
          "ascend-v2-fp8",
          "ascend-v2-graph",
          "ascend-v2-nz",
          "deepgemm-indexer",
          "flashinfer-fa2",
          "flashinfer-fa3",
          "flashinfer-paged-decode",
          "flashinfer-paged-prefill",
          "flashmla-dense",
          "flashmla-dense-fp8",
          "flashmla-sparse-decode",
          "flashmla-sparse-prefill",
          "flashmla-v4",
          "sglang-cache-store",
          "sglang-decode",
          "sglang-extend",
          "sglang-merge",
          "sglang-topk",
          "torch-cudnn",
          "torch-efficient",
          "torch-flash",
          "torch-flex",
          "torch-math",
          "vllm-cache-store",
          "vllm-cache-write",
          "vllm-fa3",
          "vllm-indexer",
          "vllm-merge",
          "vllm-merge-triton",
          "vllm-slots",
          "vllm-topk",
          "vllm-triton",
          "vllm-unified"};
}

inline bool IsAdapter(const std::string& spec) {
  return std::ranges::count(AdapterNames(), spec) > 0;
}

}  // namespace lastbit
