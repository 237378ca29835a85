#include <pybind11/pybind11.h>

namespace treadle {
void bind_head(pybind11::module_&) {}
}  // namespace treadle
