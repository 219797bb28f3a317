// Functions of single values. Every lane runs the same instructions, wherever it lies in a row.
#pragma once

#include "kernels/simd/simd.h"

namespace tokenmill {
namespace {

// e^x within a few ulp. Exactly 1 at 0, exactly 0 below -87, at most e^88, and NaN for NaN.
TOKENMILL_INLINE F32 exp(F32 x) {
  const F32 clamped = min(splat(88.0f), max(splat(-87.0f), x));
  const F32 shifted = multiply_add(clamped, splat(1.44269504f), splat(kRoundingShift));
  const F32 power = shifted - kRoundingShift;
  // ln 2 in two parts, the first so short that its product with `power` is exact.
  F32 rest = multiply_add(power, splat(-0.693359375f), clamped);
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  F32 series = splat(1.0f / 5040);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  TOKENMILL_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  const F32 two_to_power = bits_as<F32>((bits_as<U32>(shifted) + 127u) << 23);
  return x < -87.0f ? F32{} : series * two_to_power;
}

// 2^x for x up to 0, within two ulp. Exactly 1 at 0, exactly 0 below -64, and NaN for NaN.
TOKENMILL_INLINE F32 exp2(F32 x) {
  const F32 shifted = x + (kRoundingShift + 127);
  const F32 rest = x - (shifted - (kRoundingShift + 127));
  F32 series = splat(1.32647272e-3f);
  constexpr float kMinimax[] = {9.67151277e-3f, 5.55073358e-2f, 0.240222424f, 0.693147004f, 1.0f};
  TOKENMILL_UNROLL
  for (float coefficient : kMinimax) series = multiply_add(series, rest, splat(coefficient));
  return x < -64.0f ? F32{} : series * bits_as<F32>(bits_as<U32>(shifted) << 23);
}

// cap · tanh(x / cap), within a few ulp of the cap.
TOKENMILL_INLINE F32 soft_capped(F32 x, float cap) {
  return cap - 2 * cap / (1.0f + exp(x * (2 / cap)));
}

// x · Φ(x) within 2e-7, as max(x, 0) - |x| · Φ(-|x|). The polynomial is a minimax fit to the fourth
// root of that tail, which spares both an exponential and a division.
TOKENMILL_INLINE F32 gelu(F32 x) {
  const F32 size = min(splat(5.5f), abs(x));
  constexpr float kFit[] = {5.67236857e-5f, -2.96586135e-4f, -7.09230881e-5f, 3.86030716e-3f,
                            4.58614621e-3f, -5.01667038e-2f, -0.167739972f,   0.840896606f};
  F32 root = splat(-3.29460636e-6f);
  TOKENMILL_UNROLL
  for (float coefficient : kFit) root = multiply_add(root, size, splat(coefficient));
  const F32 square = root * root;
  return multiply_add(square * square, -size, max(F32{}, x));
}

TOKENMILL_INLINE F32 activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu2:
      return max(F32{}, x) * x;
    case Activation::sigmoid:
      return 1.0f / (1.0f + exp(-x));
    case Activation::quick_gelu:
    case Activation::clamped_swiglu:
      return x / (1.0f + exp(x * -1.702f));
    case Activation::silu:
      return x / (1.0f + exp(-x));
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return x / (1.0f + exp(x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case Activation::relu:
      return max(F32{}, x);
    case Activation::gelu:
      return gelu(x);
    case Activation::tanh:
      return soft_capped(x, 1);
  }
  return x;
}

TOKENMILL_INLINE F32 gated(Activation activation, F32 gate, F32 value) {
  if (activation == Activation::clamped_swiglu) {
    gate = min(splat(7.0f), gate);
    value = min(splat(7.0f), max(splat(-7.0f), value)) + 1.0f;
  }
  return activate(activation, gate) * value;
}

}  // namespace
}  // namespace tokenmill
