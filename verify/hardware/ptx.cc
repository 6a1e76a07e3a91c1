#include "verify/hardware/ptx.h"

#include "support/text.h"

namespace lastbit {
namespace {

std::string TypeName(const Format& format) {
  return format == kFp16 ? "f16" : format == kE4m3 ? "e4m3" : std::string(format.name);
}

// Each probe asks for the oldest PTX that has its instruction, so that old drivers take it.
std::string Kernel(std::string_view version, std::string_view target, const std::string& body) {
  static_assert(sizeof(LaneRegisters) == 48);
  return Text(R"(.version {}
.target {}
.address_size 64
.visible .entry {}(.param .u64 lanes) {{
  .reg .b32 a<4>, b<4>, thread, threads, index;
  .reg .f32 c<4>;
  .reg .b64 base, lane;
  ld.param.u64 base, [lanes];
  mov.u32 thread, %tid.x;
  mov.u32 threads, %ntid.x;
  mov.u32 index, %ctaid.x;
  mad.lo.u32 index, index, threads, thread;
  mad.wide.u32 lane, index, 48, base;
  ld.v4.b32 {{a0, a1, a2, a3}}, [lane];
  ld.v4.b32 {{b0, b1, b2, b3}}, [lane + 16];
  ld.v4.f32 {{c0, c1, c2, c3}}, [lane + 32];
{}
  st.v4.f32 [lane + 32], {{c0, c1, c2, c3}};
  ret;
}}
)",
              version, target, kProbeEntry, body);
}

// wgmma reads b from shared memory, as two 128-byte matrices whose words are in the order of a
// warp's lanes. Both of the descriptor's strides are those 128 bytes.
std::string WarpgroupBody(const MatrixInstruction& instruction) {
  return Text(R"(  .shared .align 128 .b32 matrices[64];
  .reg .b32 start, word;
  .reg .b64 descriptor;
  .reg .pred first_warp;
  mov.u32 start, matrices;
  mad.lo.u32 word, thread, 4, start;
  setp.lt.u32 first_warp, thread, 32;
  @first_warp st.shared.b32 [word], b0;
  @first_warp st.shared.b32 [word + 128], b1;
  fence.proxy.async.shared::cta;
  bar.sync 0;
  bfe.u32 start, start, 4, 14;
  cvt.u64.u32 descriptor, start;
  or.b64 descriptor, descriptor, 0x0000000800080000;
  wgmma.fence.sync.aligned;
  wgmma.mma_async.sync.aligned.m64n8k{0}.f32.{1}.{1}
      {{c0, c1, c2, c3}}, {{a0, a1, a2, a3}}, descriptor, 1, 1, 1{2};
  wgmma.commit_group.sync.aligned;
  wgmma.wait_group.sync.aligned 0;)",
              instruction.length, TypeName(instruction.operands),
              instruction.operands.Bits() == 16 ? ", 0" : "");
}

}  // namespace

DeviceDescription DescribeNvidia(const std::string& name, int architecture) {
  DeviceDescription device;
  device.name = Text("{} (sm_{})", name, architecture);
  const auto add = [&](Fragments fragments, const Format& format) {
    const int length = 256 / format.Bits();
    const char* stem = fragments == Fragments::kWarp ? "mma.sync.m16n8" : "wgmma.m64n8";
    device.matrix.push_back(
        {Text("{}k{}.{}", stem, length, TypeName(format)), fragments, format, length});
  };
  for (const Format& format : {kFp16, kBf16, kE4m3, kE5m2}) {
    if (architecture >= (format.Bits() == 16 ? 80 : 89)) add(Fragments::kWarp, format);
    if (architecture == 90) add(Fragments::kWarpgroup, format);
  }
  device.special = {{"ex2.approx.ftz", SpecialFunction::kExp2},
                    {"lg2.approx.ftz", SpecialFunction::kLog2},
                    {"rcp.approx.ftz", SpecialFunction::kReciprocal},
                    {"tanh.approx", SpecialFunction::kTanh}};
  if (architecture < 80) device.notes.emplace_back("matrix units before sm_80 are not probed");
  if (architecture >= 100) {
    device.notes.emplace_back("tcgen05 and block-scaled instructions are not probed");
  }
  return device;
}

std::string ProbePtx(const MatrixInstruction& instruction) {
  if (instruction.fragments == Fragments::kWarpgroup) {
    return Kernel("8.0", "sm_90a", WarpgroupBody(instruction));
  }
  const std::string body = Text(
      "  mma.sync.aligned.m16n8k{0}.row.col.f32.{1}.{1}.f32\n"
      "      {{c0, c1, c2, c3}}, {{a0, a1, a2, a3}}, {{b0, b1}}, {{c0, c1, c2, c3}};",
      instruction.length, TypeName(instruction.operands));
  return instruction.operands.Bits() == 16 ? Kernel("7.0", "sm_80", body)
                                           : Kernel("8.4", "sm_89", body);
}

std::string ProbePtx(const SpecialInstruction& instruction) {
  std::string body;
  for (int i = 0; i < 4; ++i) body += Text("  {0}.f32 c{1}, c{1};\n", instruction.name, i);
  return Kernel("7.0", "sm_75", body);
}

}  // namespace lastbit
