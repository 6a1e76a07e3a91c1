// NVIDIA's special-function unit, bit for bit. Names follow PTX. Every NaN result is 0x7FFFFFFF.
#pragma once

namespace lastbit {

// ex2.approx.ftz.f32. Relative error under 1.23 * 2^-23 for normal results.
float Ex2Ftz(float x);

// ex2.approx.f32, which is exp2f: below -126 it squares the result at x / 2.
float Ex2(float x);

// lg2.approx.ftz.f32. Absolute error under 2^-22 on (0.5, 2), and relative 2^-22 elsewhere.
float Lg2Ftz(float x);

// rcp.approx.ftz.f32. Error under 1 ulp.
float RcpFtz(float x);

// tanh.approx.f32. Relative error under 1.12e-5, which is 2^-16.4.
float TanhApprox(float x);

// What div.full.f32 multiplies both sides by, to keep the reciprocal of `b` normal.
float DivFullScale(float b);

// div.full.f32. Error under 2 ulp.
float DivFull(float a, float b);

}  // namespace lastbit
