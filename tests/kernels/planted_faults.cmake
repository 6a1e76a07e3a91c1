# Makes a copy of the CUDA kernel with catalogue faults planted in it, so that the shipped source
# needs no switches. The environment variable PLANTED_FAULT chooses one when the library runs.
#
#   cmake -DSOURCE=kernels -DCOPY=folder -P planted_faults.cmake
file(REMOVE_RECURSE ${COPY})
file(COPY ${SOURCE}/cuda ${SOURCE}/mla DESTINATION ${COPY})

function(replace file right wrong)
  file(READ ${COPY}/${file} text)
  string(FIND "${text}" "${right}" at)
  if(at EQUAL -1)
    message(FATAL_ERROR "${file} no longer contains: ${right}")
  endif()
  string(REPLACE "${right}" "${wrong}" text "${text}")
  file(WRITE ${COPY}/${file} "${text}")
endfunction()

# Replaces the expression `right` by `wrong` while the fault is chosen.
set(names "")
function(plant name file right wrong)
  list(LENGTH names number)
  replace(${file} "${right}" "(planted == ${number} ? (${wrong}) : (${right}))")
  set(names ${names} "\"${name}\"" PARENT_SCOPE)
endfunction()

plant(rescale-skipped cuda/accumulate.cuh "upper == 1 && lower == 1" "true")
plant(mtp-causal-shifted cuda/weigh.cuh "visible_end - start" "visible_end + 1 - start")
plant(block-table-ignored mla/indexing.h "problem.lists[item.list * problem.list_stride + column]"
      "problem.sparse ? problem.lists[item.list * problem.list_stride + column]
                      : int32_t((item.list * problem.list_stride + column) %
                                (problem.cache_slots / problem.page_size.value))")
plant(sink-dropped mla/results.h "problem.sinks[id.head]" "-INFINITY")
plant(lse-wrong-base mla/results.h "normaliser.lse * kLn2" "normaliser.lse")
plant(empty-row-nan mla/results.h "normaliser.factor * scales.value"
      "(normaliser.factor == 0 && item.slot < 0 ? INFINITY : normaliser.factor) * scales.value")
plant(exp2-without-log2e mla/softmax.h "problem.sm_scale * kLog2e" "problem.sm_scale")
plant(v-scale-mismatch mla/results.h "scales.value" "1.0f")
plant(mxfp4-scale-bias cuda/score.cuh "stored[i]" "uint8_t(stored[i] + 1)")

list(JOIN names ", " names)
replace(cuda/ptx.cuh "inline constexpr int kWarpSize"
        "__device__ int planted = -1;\ninline constexpr int kWarpSize")
replace(cuda/decode.cu "int32_t backend::ProcessorCount() {" "
void ChooseFault() {
  const char* const names[] = {${names}};
  const char* chosen = getenv(\"PLANTED_FAULT\");
  if (chosen == nullptr) return;
  int number = 0;
  for (const char* name : names) {
    if (strcmp(name, chosen) == 0) return Check(cudaMemcpyToSymbol(planted, &number, sizeof number));
    ++number;
  }
  throw std::invalid_argument(\"PLANTED_FAULT names no planted fault\");
}

int32_t backend::ProcessorCount() {
  [[maybe_unused]] static const bool chosen = (ChooseFault(), true);")
