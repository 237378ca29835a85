// Vectors of floats, as wide as the instruction set that this copy of the module is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

namespace treadle {

constexpr int kLanes = LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};

inline Vec splat(float x) { return x - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

// `count` is below kLanes only at the end of a row; the other lanes then load as zero.
inline Vec load(const float* from, int count = kLanes) {
  Vec v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

inline Vec load(const BFloat16* from, int count = kLanes) {
  Halves h{};
  std::memcpy(&h, from, count * sizeof(BFloat16));
  return (Vec)(__builtin_convertvector(h, Bits) << 16);
}

inline void store(float* to, Vec v, int count = kLanes) { std::memcpy(to, &v, count * sizeof(float)); }

// Rounds to the nearest even, and keeps NaN.
inline void store(BFloat16* to, Vec v, int count = kLanes) {
  Bits bits = (Bits)v;
  Bits rounded = v == v ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Bits{} + 0x7fc0;
  Halves h = __builtin_convertvector(rounded, Halves);
  std::memcpy(to, &h, count * sizeof(BFloat16));
}

inline float sum(Vec v) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += v[i];
  return total;
}

// Calls body(start, count) for each vector of a row. Inlining makes the count a constant in the loop.
template <class Body>
__attribute__((flatten)) inline void for_vectors(int64_t length, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= length; start += kLanes) body(start, kLanes);
  if (start < length) body(start, static_cast<int>(length - start));
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series. Exactly zero below -87.
inline Vec exp(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vec capped = x > 88.f ? splat(88.f) : x;
  Vec shifted = capped * 1.44269504f + kRound;
  Vec n = shifted - kRound;
  Vec r = capped - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// Near zero the quotient cancels, and a soft cap multiplies that error, so a series takes over.
inline Vec tanh(Vec x) {
  Vec square = x * x;
  Vec series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + term;
  return square < 0.0625f ? x * series : 1.f - 2.f / (exp(2.f * x) + 1.f);
}

}  // namespace treadle
