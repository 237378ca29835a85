// The head's two passes over rows of logits. head/rows.py defines them, and their terms.
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include <algorithm>

#include "simd.h"

namespace treadle {
namespace {

constexpr float kLowest = -1e30f;
// A smaller log-probability counts as a probability of zero. Its square would be denormal, and so slow.
constexpr float kNegligible = -43.f;

template <class T>
struct Scores {
  const T* raw;
  const float* bias;
  float squash;

  // Lanes past the end of the row get a score of minus infinity.
  Vec operator()(int64_t at, int count) const {
    Vec v = load(raw + at, count);
    if (bias) v += load(bias + at, count);
    if (squash) v = tanh(v * squash);
    for (int lane = count; lane < kLanes; ++lane) v[lane] = -__builtin_inff();
    return v;
  }
};

// Both keep NaN.
inline Vec floored(Vec logp) { return logp < kNegligible ? splat(kNegligible) : logp; }
inline Vec probability(Vec logp) { return logp < kNegligible ? Vec{} : exp(floored(logp)); }

// raw is [rows, width], bias is [width] or null, and out is [rows, 4].
template <class T>
void moments(int64_t raw, int64_t bias, int64_t out, int64_t rows, int64_t width, float squash, float gain,
             int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t row = 0; row < rows; ++row) {
    Scores<T> scores{reinterpret_cast<T*>(raw) + row * width, reinterpret_cast<float*>(bias), squash};
    Vec peaks = splat(kLowest), mass{}, weighted{}, squares{};
    for_vectors(width, [&](int64_t at, int count) { peaks = max(scores(at, count), peaks); });
    float peak = peaks[0];
    for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
    for_vectors(width, [&](int64_t at, int count) {
      Vec gap = (scores(at, count) - peak) * gain, p = probability(gap);
      mass += p;
      weighted += p * floored(gap);
      squares += p * p;
    });
    float result[] = {peak, sum(mass), sum(weighted), sum(squares)};
    std::copy_n(result, 4, reinterpret_cast<float*>(out) + row * 4);
  }
}

// terms is [rows, 5].
template <class T>
void to_gradient(int64_t raw, int64_t bias, int64_t terms, int64_t rows, int64_t width, float squash,
                 float gain, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t row = 0; row < rows; ++row) {
    T* values = reinterpret_cast<T*>(raw) + row * width;
    Scores<T> scores{values, reinterpret_cast<float*>(bias), squash};
    const float* term = reinterpret_cast<float*>(terms) + row * 5;
    for_vectors(width, [=, peak = term[0], log_mass = term[1], a = term[2] * gain, b = term[3] * gain,
                        c = term[4] * gain](int64_t at, int count) {
      Vec score = scores(at, count), logp = (score - peak) * gain - log_mass, p = probability(logp);
      Vec grad = p * (a + b * floored(logp) + c * p);
      store(values + at, squash ? grad * squash * (1.f - score * score) : grad, count);
    });
  }
}

// Memory not yet touched then faults in 2 MiB at a time, where the system allows it.
void prefer_huge_pages([[maybe_unused]] int64_t address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  int64_t start = (address + kPage - 1) / kPage * kPage, end = (address + bytes) / kPage * kPage;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

}  // namespace

void bind_head(pybind11::module_& module) {
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def("moments_float32", moments<float>, Unlocked());
  module.def("moments_bfloat16", moments<BFloat16>, Unlocked());
  module.def("to_gradient_float32", to_gradient<float>, Unlocked());
  module.def("to_gradient_bfloat16", to_gradient<BFloat16>, Unlocked());
  module.def("prefer_huge_pages", prefer_huge_pages);
}

}  // namespace treadle
