// RMS norm, SwiGLU and the rotary embedding, forward and backward, computed in float32 and rounded once.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "simd.h"

namespace treadle {
namespace {

constexpr int64_t kSerialElements = 1 << 15;  // fewer take less time than waking a thread

// An input's address and the stride of its rows. Outputs are contiguous, so an address is enough.
using Rows = std::pair<int64_t, int64_t>;

template <class T>
T* row_of(Rows rows, int64_t row) {
  return reinterpret_cast<T*>(rows.first) + row * rows.second;
}

template <class T>
float inverse_rms(const T* x, int64_t width, float eps) {
  Vec squares{};
  for_vectors(width, [&](int64_t at, int count) {
    Vec v = load(x + at, count);
    squares += v * v;
  });
  return 1.f / std::sqrt(sum(squares) / width + eps);
}

inline Vec sigmoid(Vec x) { return x < -87.f ? Vec{} : 1.f / (1.f + exp(-x)); }

template <class T>
void rms_norm(Rows input, Rows weight, int64_t output, float eps, int64_t rows, int64_t width, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > kSerialElements)
  for (int64_t row = 0; row < rows; ++row) {
    T *x = row_of<T>(input, row), *w = row_of<T>(weight, 0), *y = row_of<T>({output, width}, row);
    float scale = inverse_rms(x, width, eps);
    for_vectors(width, [=](int64_t at, int count) {
      store(y + at, load(x + at, count) * scale * load(w + at, count), count);
    });
  }
}

// d_weight is null, or float32 zeros [blocks, width]. Fixed blocks keep the sum's order for any threads.
template <class T>
void rms_norm_backward(Rows input, Rows weight, Rows d_output, int64_t d_input, int64_t d_weight,
                       int64_t block, float eps, int64_t rows, int64_t width, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > kSerialElements)
  for (int64_t first = 0; first < rows; first += block) {
    float* dw = d_weight ? row_of<float>({d_weight, width}, first / block) : nullptr;
    for (int64_t row = first; row < std::min(first + block, rows); ++row) {
      T *x = row_of<T>(input, row), *w = row_of<T>(weight, 0);
      T *dy = row_of<T>(d_output, row), *dx = row_of<T>({d_input, width}, row);
      float scale = inverse_rms(x, width, eps);
      Vec dot{};
      for_vectors(width, [&](int64_t at, int count) {
        dot += load(dy + at, count) * load(w + at, count) * load(x + at, count);
      });
      float mean = sum(dot) * scale / width;
      for_vectors(width, [=](int64_t at, int count) {
        Vec normed = load(x + at, count) * scale, grad = load(dy + at, count);
        store(dx + at, (grad * load(w + at, count) - normed * mean) * scale, count);
        if (dw) store(dw + at, load(dw + at, count) + grad * normed, count);
      });
    }
  }
}

template <class T>
void swiglu(Rows gates, Rows ups, int64_t output, int64_t rows, int64_t width, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > kSerialElements)
  for (int64_t row = 0; row < rows; ++row) {
    T *gate = row_of<T>(gates, row), *up = row_of<T>(ups, row), *y = row_of<T>({output, width}, row);
    for_vectors(width, [=](int64_t at, int count) {
      Vec g = load(gate + at, count);
      store(y + at, g * sigmoid(g) * load(up + at, count), count);
    });
  }
}

template <class T>
void swiglu_backward(Rows gates, Rows ups, Rows d_output, int64_t d_gates, int64_t d_ups, int64_t rows,
                     int64_t width, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > kSerialElements)
  for (int64_t row = 0; row < rows; ++row) {
    T *gate = row_of<T>(gates, row), *up = row_of<T>(ups, row), *dy = row_of<T>(d_output, row);
    T *d_gate = row_of<T>({d_gates, width}, row), *d_up = row_of<T>({d_ups, width}, row);
    for_vectors(width, [=](int64_t at, int count) {
      Vec g = load(gate + at, count), s = sigmoid(g), grad = load(dy + at, count) * s;
      store(d_gate + at, grad * load(up + at, count) * (1.f + g * (1.f - s)), count);
      store(d_up + at, grad * g, count);
    });
  }
}

// x and y are [rows, heads, size], and cos and sin [rows, size], all contiguous. The map is linear, so its
// transpose is the backward pass.
template <class T>
void rotate(int64_t input, int64_t cosines, int64_t sines, int64_t output, bool transpose, int64_t rows,
            int64_t heads, int64_t size, int threads) {
  int64_t half = size / 2;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * heads * size > kSerialElements)
  for (int64_t head = 0; head < rows * heads; ++head) {
    T *x = row_of<T>({input, size}, head), *y = row_of<T>({output, size}, head);
    T *cos = row_of<T>({cosines, size}, head / heads), *sin = row_of<T>({sines, size}, head / heads);
    for_vectors(half, [=](int64_t at, int count) {
      Vec low = load(x + at, count), high = load(x + half + at, count);
      Vec down = -load(sin + at, count), up = load(sin + half + at, count);
      if (transpose) std::swap(down, up);
      store(y + at, low * load(cos + at, count) + high * down, count);
      store(y + half + at, high * load(cos + half + at, count) + low * up, count);
    });
  }
}

template <class T>
void bind(pybind11::module_& module, const std::string& type) {
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def(("rms_norm_" + type).c_str(), rms_norm<T>, Unlocked());
  module.def(("rms_norm_backward_" + type).c_str(), rms_norm_backward<T>, Unlocked());
  module.def(("rotate_" + type).c_str(), rotate<T>, Unlocked());
  module.def(("swiglu_" + type).c_str(), swiglu<T>, Unlocked());
  module.def(("swiglu_backward_" + type).c_str(), swiglu_backward<T>, Unlocked());
}

}  // namespace

void bind_layers(pybind11::module_& module) {
  bind<float>(module, "float32");
  bind<BFloat16>(module, "bfloat16");
}

}  // namespace treadle
