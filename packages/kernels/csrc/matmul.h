// The matrix products of attention and the linear layer, and the transposition that feeds them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "simd.h"

namespace treadle {

// A tile of the product fills the registers: 12 of AVX2's 16, or 24 of AVX-512's 32.
constexpr int kTileRows = 6;
constexpr int kTileVecs = kLanes == 16 ? 4 : 2;
constexpr int kPanel = kTileVecs * kLanes;
constexpr int kCacheLine = 64;

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

template <class T>
struct Matrix {
  T* data;
  int64_t stride;
  int64_t step = 1;  // between columns; only the left factor of a product may have another

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column * step, stride, step}; }
  Matrix transposed() const { return {data, step, stride}; }
};

// Rows of an odd number of cache lines, so that a column does not fall into a few cache sets.
struct Scratch : Matrix<float> {
  struct alignas(kCacheLine) Line {
    float values[kCacheLine / sizeof(float)];
  };
  std::unique_ptr<Line[]> lines;

  Scratch(int rows, int columns) {
    int64_t count = divide_up(columns * sizeof(float), kCacheLine) | 1;
    lines.reset(new Line[rows * count]);
    data = reinterpret_cast<float*>(lines.get());
    stride = count * kCacheLine / sizeof(float);
  }
  void clear(int rows) { std::fill_n(data, rows * stride, 0.f); }
};

enum class Into { kReplace, kAdd };

// Multiplies the first tile of `multiply`'s arguments; the recursion finds the shape of a partial tile.
template <int Rows, int Vecs, class T, class Hook>
inline void multiply_tile(Matrix<float> a, Matrix<T> b, Matrix<float> c, int rows, int depth, int vecs,
                          Into into, Hook& hook) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<Rows - 1, Vecs>(a, b, c, rows, depth, vecs, into, hook);
  if constexpr (Vecs > 1)
    if (vecs < Vecs) return multiply_tile<Rows, Vecs - 1>(a, b, c, rows, depth, vecs, into, hook);
  Vec sums[Rows][Vecs] = {};
  Hook local = hook;  // a copy stays in registers
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k) {
    local();
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 8
      for (int j = 0; j < Vecs; ++j) sums[i][j] += a[i][k * a.step] * load(b[k] + j * kLanes);
  }
  hook = local;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 8
    for (int j = 0; j < Vecs; ++j) {
      float* to = c[i] + j * kLanes;
      store(to, into == Into::kAdd ? load(to) + sums[i][j] : sums[i][j]);
    }
}

struct NoHook {
  void operator()() const {}
};

// c = a b, or c += a b, for a [rows, depth] and b [depth, columns]. The rows of b and c are padded to whole
// vectors. `hook` runs once for each step of each tile, to spread prefetches among the arithmetic.
template <class T, class Hook = NoHook>
inline void multiply(Matrix<float> a, Matrix<T> b, Matrix<float> c, int rows, int depth, int columns,
                     Into into, Hook hook = {}) {
  for (int j = 0; j < columns; j += kPanel)
    for (int i = 0, count; i < rows; i += count) {
      // The last two tiles share their rows, since one of a few rows waits for its own sums.
      int left = rows - i;
      count = left <= kTileRows ? left : std::min(kTileRows, divide_up(left, 2));
      multiply_tile<kTileRows, kTileVecs>(a.from(i), b.from(0, j), c.from(i, j), count, depth,
                                          divide_up(columns - j, kLanes), into, hook);
    }
}

// Of two rows whose indices differ in `Bit`, exchanges that bit with the same bit of the lane index.
template <int Bit, int... Lane>
inline void exchange(Vec& low, Vec& high, std::integer_sequence<int, Lane...>) {
  Vec a = low, b = high;
#ifdef __clang__
  low = __builtin_shufflevector(a, b, (Lane & Bit ? kLanes + Lane - Bit : Lane)...);
  high = __builtin_shufflevector(a, b, (Lane & Bit ? kLanes + Lane : Lane + Bit)...);
#else
  low = __builtin_shuffle(a, b, Bits{(Lane & Bit ? kLanes + Lane - Bit : Lane)...});
  high = __builtin_shuffle(a, b, Bits{(Lane & Bit ? kLanes + Lane : Lane + Bit)...});
#endif
}

template <int Bit = kLanes / 2>
inline void transpose_square(Vec* square) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    if (!(i & Bit)) exchange<Bit>(square[i], square[i + Bit], std::make_integer_sequence<int, kLanes>{});
  if constexpr (Bit > 1) transpose_square<Bit / 2>(square);
}

// Lane i is the sum of row i. It is a transposition that adds the rows up as it goes.
template <int Bit = kLanes / 2>
inline Vec sum_each(Vec* square) {
#pragma GCC unroll 16
  for (int i = 0; i < Bit; ++i) {
    exchange<Bit>(square[i], square[i + Bit], std::make_integer_sequence<int, kLanes>{});
    square[i] += square[i + Bit];
  }
  if constexpr (Bit > 1) return sum_each<Bit / 2>(square);
  return square[0];
}

// to[j][i] = row(i)[j]. The last row repeats, to fill the last vector.
template <class Row, class T>
inline void transpose(Row row, int rows, int columns, Matrix<T> to) {
  for (int first = 0; first < rows; first += kLanes) {
    decltype(row(0)) from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = row(std::min(first + i, rows - 1));
    for_vectors(columns, [&](int column, int count) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(from[i] + column, count);
      transpose_square(square);
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j)
        if (j < count) store(to[column + j] + first, square[j]);
    });
  }
}

}  // namespace treadle
