#include "runtime.h"

#include <math.h>
#include <sys/time.h>

#ifndef CPU_SECONDS
#define CPU_SECONDS 0 /* For one call; 0 for no limit. */
#endif

static float FloatOf(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static uint32_t BitsOf(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* Adding a power of two rounds away the bits that the narrow type lacks. */
static float Rounded(float value, int32_t dtype) {
  if (dtype == LASTBIT_BF16) {
    const uint32_t bits = BitsOf(value);
    return value != value ? value : FloatOf((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  }
  const float binade = FloatOf(BitsOf(value) & 0x7f800000);
  const float step = (binade < 0x1p-14F ? 0x1p-14F : binade) * 0x1p13F;
  const float size = fabsf(value);
  return copysignf(size >= 65520 ? INFINITY : size + step - step, value);
}

static float FromFp16(uint32_t code) {
  const uint32_t size = code & 0x7fff;
  const float tiny = (float)(int32_t)size * 0x1p-24F;
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  return FloatOf((size < 0x400 ? BitsOf(tiny) : normal) | (code & 0x8000) << 16);
}

static float FromE4m3(uint32_t code) {
  const uint32_t size = code & 0x7f;
  const float tiny = (float)(int32_t)size * 0x1p-9F;
  const uint32_t normal = size == 0x7f ? 0x7fc00000 : (size << 20) + 0x3c000000;
  return FloatOf((size < 8 ? BitsOf(tiny) : normal) | (code & 0x80) << 24);
}

/* Of a number that fp16 holds. */
static uint16_t ToFp16(float value) {
  const float size = fabsf(value);
  uint32_t code = value != value ? 0x7e00 : 0x7c00;
  if (size < 65520) code = (BitsOf(size) - 0x38000000) >> 13;
  if (size < 0x1p-14F) code = (uint32_t)(size * 0x1p24F);
  return (uint16_t)(code | (BitsOf(value) >> 16 & 0x8000));
}

void LoadRow(float* to, const void* from, int32_t dtype, int64_t offset, int64_t count,
             float factor) {
  if (dtype == LASTBIT_E4M3) {
    const uint8_t* codes = (const uint8_t*)from + offset;
    for (int64_t i = 0; i < count; ++i) to[i] = FromE4m3(codes[i]) * factor;
    return;
  }
  const uint16_t* codes = (const uint16_t*)from + offset;
  if (dtype == LASTBIT_BF16) {
    for (int64_t i = 0; i < count; ++i) to[i] = FloatOf((uint32_t)codes[i] << 16) * factor;
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = FromFp16(codes[i]) * factor;
  }
}

void StoreRow(void* to, int32_t dtype, int64_t offset, const float* from, int64_t count,
              float factor) {
  uint16_t* codes = (uint16_t*)to + offset;
  for (int64_t i = 0; i < count; ++i) {
    const float value = Rounded(from[i] * factor, dtype);
    codes[i] = dtype == LASTBIT_BF16 ? (uint16_t)(BitsOf(value) >> 16) : ToFp16(value);
  }
}

void RoundRow(float* row, int32_t dtype, int64_t count) {
  for (int64_t i = 0; i < count; ++i) row[i] = Rounded(row[i], dtype);
}

void ClearRow(float* row, int64_t count) {
  for (int64_t i = 0; i < count; ++i) row[i] = 0;
}

void ScaleRow(float* row, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) row[i] *= factor;
}

/* Four keys at a time keep the vector unit busy. */
void MultiplyKeys(float* scores, const float* query, const float* keys, int64_t stride,
                  int64_t count, int64_t width) {
  for (int64_t j = 0; j < count; j += 4) {
    const float* key[4];
    for (int k = 0; k < 4; ++k) key[k] = keys + Min(j + k, count - 1) * stride;
    float a = 0, b = 0, c = 0, d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
    for (int64_t i = 0; i < width; ++i) {
      a += query[i] * key[0][i];
      b += query[i] * key[1][i];
      c += query[i] * key[2][i];
      d += query[i] * key[3][i];
    }
    const float sums[4] = {a, b, c, d};
    for (int k = 0; k < 4 && j + k < count; ++k) scores[j + k] = sums[k];
  }
}

void AddValues(float* sum, const float* weights, const float* values, int64_t stride, int64_t count,
               int64_t width) {
  int64_t j = 0;
  for (; j + 4 <= count; j += 4) {
    const float a = weights[j], b = weights[j + 1], c = weights[j + 2], d = weights[j + 3];
    const float* row = values + j * stride;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      sum[i] +=
          a * row[i] + b * row[stride + i] + c * row[2 * stride + i] + d * row[3 * stride + i];
    }
  }
  for (; j < count; ++j) {
    for (int64_t i = 0; i < width; ++i) sum[i] += weights[j] * values[j * stride + i];
  }
}

static const void* DataOf(const LastbitCall* call, const char* name) {
  const LastbitTensor* tensor = lastbit_tensor(call, name);
  if (!tensor) return NULL;
  return tensor->host_data ? tensor->host_data : tensor->data;
}

static int64_t WidthOf(const LastbitCall* call, const char* name) {
  const LastbitTensor* tensor = lastbit_tensor(call, name);
  return tensor ? tensor->shape[tensor->rank - 1] : 0;
}

static Params ParamsOf(const LastbitCall* call) {
  const LastbitTensor* q = lastbit_tensor(call, "q");
  const LastbitAttribute* align = lastbit_attribute(call, "causal_align");
  return (Params){
      .q = q,
      .kv_cache = lastbit_tensor(call, "kv_cache"),
      .k_cache = lastbit_tensor(call, "k_cache"),
      .v_cache = lastbit_tensor(call, "v_cache"),
      .out = lastbit_tensor(call, "out"),
      .k_scale = lastbit_tensor(call, "k_scale"),
      .v_scale = lastbit_tensor(call, "v_scale"),
      .mask = lastbit_tensor(call, "mask"),
      .bias = lastbit_tensor(call, "bias"),
      .qo_indptr = DataOf(call, "qo_indptr"),
      .seq_lens = DataOf(call, "seq_lens"),
      .block_table = DataOf(call, "block_table"),
      .topk_indices = DataOf(call, "topk_indices"),
      .topk_length = DataOf(call, "topk_length"),
      .kv_indptr = DataOf(call, "kv_indptr"),
      .kv_indices = DataOf(call, "kv_indices"),
      .kv_last_page_len = DataOf(call, "kv_last_page_len"),
      .sinks = DataOf(call, "sinks"),
      .alibi_slopes = DataOf(call, "alibi_slopes"),
      .kv_scale = DataOf(call, "kv_scale"),
      .lse = lastbit_tensor(call, "lse")->data,
      .requests = WidthOf(call, "qo_indptr") - 1,
      .tokens = q->shape[0],
      .heads = q->shape[1],
      .table_width = WidthOf(call, "block_table"),
      .topk = WidthOf(call, "topk_indices"),
      .window_left = (int64_t)lastbit_number(call, "window_left", -1),
      .window_right = (int64_t)lastbit_number(call, "window_right", -1),
      .chunk = (int64_t)lastbit_number(call, "attention_chunk", 0),
      .causal = lastbit_number(call, "causal", 0) != 0,
      .top_left = align && strcmp(align->text, "top-left") == 0,
      .sm_scale = (float)lastbit_number(call, "sm_scale", NAN),
      .softcap = (float)lastbit_number(call, "softcap", 0),
      .workspace = call->workspace,
  };
}

/* SIGPROF ends a mutant that hangs. Unlike a time-out, it is not misled by a busy machine. */
static void LimitCpuTime(int seconds) {
  const struct itimerval limit = {.it_value = {.tv_sec = seconds}};
  setitimer(ITIMER_PROF, &limit, NULL);
}

const LastbitCapability* lastbit_kernel_capability(int32_t index) {
  return index == 0 ? &kCapability : NULL;
}

int32_t lastbit_kernel_workspace_size(const LastbitCall* call, size_t* bytes) {
  const Params params = ParamsOf(call);
  LimitCpuTime(CPU_SECONDS);
  *bytes = (size_t)WorkspaceBytes(&params);
  LimitCpuTime(0);
  return LASTBIT_OK;
}

int32_t lastbit_kernel_run(const LastbitCall* call) {
  const Params params = ParamsOf(call);
  LimitCpuTime(CPU_SECONDS);
  Launch(&params);
  LimitCpuTime(0);
  return LASTBIT_OK;
}
