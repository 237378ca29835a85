// A linear layer whose weight is packed into panels, [out / kPanel, in, kPanel], so that it streams from
// memory in the order of its use.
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

// x is [rows, in] and y is [rows, panels * kPanel], both float32, as is the bias.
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

}  // namespace

void bind_linear(pybind11::module_& module) {
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.attr("PANEL") = kPanel;
  module.def("linear_float32", linear<float>, Unlocked());
  module.def("linear_bfloat16", linear<BFloat16>, Unlocked());
}

}  // namespace treadle
