// Linear layers, whose weights stream from memory in the order of their use.
#include <pybind11/pybind11.h>

#include "matmul.h"

namespace treadle {
namespace {

constexpr int kBlockRows = 32 * kTileRows;  // rows of x that stay in cache while every panel passes

// Fetches the next panel evenly over the steps that this one takes. It alternates between the panel's
// halves, since memory serves two streams faster than one.
template <class T>
struct Prefetch {
  static constexpr int kLines = divide_up(kPanel * sizeof(T), kCacheLine);  // in one row of a panel
  const char *next, *other;
  int bytes;

  Prefetch(Matrix<const T> panel, int depth, int tiles)
      : next(reinterpret_cast<const char*>(panel[0])),
        other(reinterpret_cast<const char*>(panel[depth / 2])),
        bytes(divide_up(kPanel * sizeof(T) / kLines, tiles)) {}
  void operator()() {
    for (int i = 0; i < kLines; ++i, next += bytes) __builtin_prefetch(next, 0, 2);
    std::swap(next, other);
  }
};

// The weight is [panels, in, kPanel]. x is [rows, in] and y [rows, panels * kPanel], float32 like the bias.
template <class T>
void linear(int64_t x, int64_t weight, int64_t bias, int64_t y, int rows, int in, int panels, int threads) {
  Matrix<float> input{reinterpret_cast<float*>(x), in}, output{reinterpret_cast<float*>(y), panels * kPanel};
  Matrix<const T> packed{reinterpret_cast<const T*>(weight), kPanel};
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
  for (int first = 0; first < rows; first += kBlockRows) {
    for (int index = 0; index < panels; ++index) {
      int count = std::min(kBlockRows, rows - first);
      Matrix<const T> panel = packed.from(int64_t{index} * in);
      Matrix<float> to = output.from(first, index * kPanel);
      for (int i = 0; bias && i < count; ++i)
        std::copy_n(reinterpret_cast<const float*>(bias) + index * kPanel, kPanel, to[i]);
      multiply(input.from(first), panel, to, count, in, kPanel, bias ? Into::kAdd : Into::kReplace,
               Prefetch<T>(panel.from(in), in, divide_up(count, kTileRows)));
    }
  }
}

struct PrefetchRows {
  const char* next;
  int bytes;
  void operator()() { __builtin_prefetch(next += bytes, 0, 2); }
};

// The weight is [out, in], and `out` is whole vectors. Here it is x that goes into panels, a block at a time,
// and the product comes out transposed.
void linear_unpacked(int64_t x, int64_t weight, int64_t y, int rows, int in, int out, int threads) {
  constexpr int kStrip = 48, kMostRows = 96;  // of the weight and of x, in one task
  int block = divide_up(divide_up(rows, divide_up(rows, kMostRows)), kLanes) * kLanes;
  Matrix<float> input{reinterpret_cast<float*>(x), in}, plain{reinterpret_cast<float*>(weight), in};
  Matrix<float> output{reinterpret_cast<float*>(y), out};
#pragma omp parallel num_threads(threads)
  {
    Scratch memory(1, divide_up(block, kPanel) * kPanel * in), product(kStrip, block);
    auto panel = [&](int row) { return Matrix<float>{memory.data + row * in, kPanel}; };
    int held = -1;
#pragma omp for collapse(2) schedule(guided) nowait
    for (int first = 0; first < rows; first += block) {
      for (int strip = 0; strip < out; strip += kStrip) {
        int count = std::min(block, rows - first), width = std::min(kStrip, out - strip);
        for (int j = 0; held != first && j < count; j += kPanel)
          transpose([&](int i) { return input[first + j + i]; }, std::min(kPanel, count - j), in, panel(j));
        held = first;
        int bytes = divide_up(kTileRows * sizeof(float), divide_up(count, kPanel));
        for (int i = 0; i < width; i += kTileRows) {
          auto next = reinterpret_cast<const char*>(plain[strip + i + kTileRows]);  // tile of the weight
          for (int j = 0; j < count; j += kPanel, next += in * bytes)
            multiply(plain.from(strip + i), panel(j), product.from(i, j), std::min(kTileRows, width - i), in,
                     std::min(kPanel, count - j), Into::kReplace, PrefetchRows{next, bytes});
        }
        transpose([&](int i) { return product[i]; }, width, count, output.from(first, strip));
      }
    }
  }
}

}  // namespace

void bind_linear(pybind11::module_& module) {
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.attr("PANEL") = kPanel;
  module.attr("LANES") = kLanes;
  module.def("linear_unpacked", linear_unpacked, Unlocked());
  module.def("linear_float32", linear<float>, Unlocked());
  module.def("linear_bfloat16", linear<BFloat16>, Unlocked());
}

}  // namespace treadle
