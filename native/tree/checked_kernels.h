// The kernels as Python calls them. Every shape and index is checked, and then the GIL is released.
// Results go into arrays that the caller gives, so that torch allocates and counts them.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>

#include "kernels.h"

namespace workbench {

namespace py = pybind11;
using Ints = py::array_t<int64_t, py::array::c_style>;
using Floats = py::array_t<float, py::array::c_style>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

class Kernels {
 public:
  static void bind(py::module_& m) {
    using namespace py::literals;
    m.def("forms", [] {
      std::vector<std::string> names;
      for (const Form* form : forms()) names.push_back(form->name);
      return names;
    });
    m.def("is_amd", &is_amd);
    m.attr("NORM_ROWS") = kNormRows;
    py::class_<Kernels>(m, "Kernels")
        .def(py::init<int, std::optional<std::string>>(), "threads"_a, "form"_a = py::none())
        .def("matmul", &Kernels::matmul)
        .def("attend", &Kernels::attend)
        .def("rms_norm", &Kernels::rms_norm)
        .def("rms_norm_backward", &Kernels::rms_norm_backward)
        .def("rotate", &Kernels::rotate)
        .def("swiglu", &Kernels::swiglu)
        .def("swiglu_backward", &Kernels::swiglu_backward);
  }

  Kernels(int threads, const std::optional<std::string>& name) : threads_(threads) {
    require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096.");
    for (const Form* form : forms())
      if (!form_ && (!name || *name == form->name)) form_ = form;
    require(form_, "This CPU cannot run that form of the kernels. forms() lists those it can.");
  }

  void matmul(const py::array& a, const py::array& b, const py::array& out, bool add) const {
    const Matrix left = matrix(a), right = matrix(b), result = matrix(out);
    require(left.columns > 0 && left.columns == right.rows && result.rows == left.rows &&
                result.columns == right.columns && out.writeable(),
            "a must be [m, k], b [k, n] and out a writable [m, n], with k above 0.");
    py::gil_scoped_release unlocked;
    // Few rows times a transposed weight: the transposed product repacks the rows, not the weight.
    if (left.rows < 256 && right.row_step == 1 && right.column_step != 1)
      form_->matmul(right.transposed(), left.transposed(), result.transposed(), add, threads_);
    else
      form_->matmul(left, right, result, add, threads_);
  }

  void attend(const Floats& query, const Floats& keys, const Floats& values, const Ints& path,
              const Ints& offsets, float scale, py::array out) const {
    require(query.ndim() == 3 && keys.ndim() == 3 && same_shape(keys, values) &&
                keys.shape(1) > 0 && query.shape(1) % keys.shape(1) == 0 &&
                query.shape(2) == keys.shape(2),
            "query must be [rows, heads, dim], and keys and values [slots, kv_heads, dim].");
    require(scale > 0, "scale must be positive.");
    const Heads shape{query.shape(0), query.shape(1), keys.shape(1), query.shape(2)};
    const int64_t *offset = offsets.data(), *end = offset + offsets.size();
    require(offsets.size() == shape.rows + 1 && offset[0] == 0 && end[-1] == path.size() &&
                std::adjacent_find(offset, end, std::greater_equal<>()) == end,
            "offsets must rise from 0 to the path's length, with one step for each row.");
    const int64_t slots = keys.shape(0);
    require(std::all_of(path.data(), path.data() + path.size(),
                        [&](int64_t slot) { return slot >= 0 && slot < slots; }),
            "The path holds a slot that the cache does not have.");
    call(form_->attend, query.data(), keys.data(), values.data(), path.data(), offset,
         room(out, query.size()), shape, scale);
  }

  void rms_norm(const Floats& x, const Floats& weight, float epsilon, py::array out) const {
    call(form_->rms_norm, x.data(), weight.data(), room(out, x.size()), norm_rows(x, weight),
         weight.size(), epsilon);
  }

  void rms_norm_backward(const Floats& x, const Floats& weight, float epsilon, const Floats& grad,
                         py::array x_grad, py::array weight_grads) const {
    require(same_shape(x, grad), "x and grad must have one shape.");
    const int64_t rows = norm_rows(x, weight), parts = (rows + kNormRows - 1) / kNormRows;
    call(form_->rms_norm_backward, x.data(), weight.data(), grad.data(), room(x_grad, x.size()),
         room(weight_grads, parts * weight.size()), rows, weight.size(), epsilon);
  }

  void rotate(const Floats& x, const Floats& cos, const Floats& sin, float direction,
              py::array out) const {
    require(x.ndim() == 3 && cos.ndim() == 2 && same_shape(cos, sin) && x.shape(2) % 2 == 0 &&
                cos.shape(0) == x.shape(0) && cos.shape(1) == x.shape(2),
            "x must be [rows, heads, dim] with an even dim, and cos and sin [rows, dim].");
    call(form_->rotate, x.data(), cos.data(), sin.data(), room(out, x.size()),
         Heads{x.shape(0), x.shape(1), x.shape(1), x.shape(2)}, direction);
  }

  void swiglu(const Floats& gate, const Floats& up, py::array out) const {
    require(same_shape(gate, up), "gate and up must have one shape.");
    call(form_->swiglu, gate.data(), up.data(), room(out, up.size()), up.size());
  }

  void swiglu_backward(const Floats& gate, const Floats& up, const Floats& grad,
                       py::array gate_grad, py::array up_grad) const {
    require(same_shape(gate, up) && same_shape(up, grad), "gate, up and grad must have one shape.");
    call(form_->swiglu_backward, gate.data(), up.data(), grad.data(), room(gate_grad, up.size()),
         room(up_grad, up.size()), up.size());
  }

 private:
  template <class Kernel, class... Arguments>
  void call(Kernel kernel, Arguments... arguments) const {
    py::gil_scoped_release unlocked;
    kernel(arguments..., threads_);
  }

  static bool same_shape(const py::array& a, const py::array& b) {
    return std::equal(a.shape(), a.shape() + a.ndim(), b.shape(), b.shape() + b.ndim());
  }

  // Not taken as Floats, which would convert another array and so lose what is written.
  static float* room(py::array& out, int64_t size) {
    require(py::isinstance<Floats>(out) && out.size() == size && out.writeable(),
            "A result needs a dense, writable float32 array of its own size.");
    return static_cast<float*>(out.mutable_data());
  }

  static Matrix matrix(const py::array& x) {
    constexpr int64_t bytes = sizeof(float);
    require(py::isinstance<py::array_t<float>>(x) && x.ndim() == 2 && x.strides(0) % bytes == 0 &&
                x.strides(1) % bytes == 0,
            "A matrix must be a 2-D float32 array.");
    return {static_cast<float*>(const_cast<void*>(x.data())), x.shape(0), x.shape(1),
            x.strides(0) / bytes, x.strides(1) / bytes};
  }

  static int64_t norm_rows(const Floats& x, const Floats& weight) {
    require(x.ndim() >= 1 && weight.ndim() == 1 && weight.size() > 0 &&
                x.shape(x.ndim() - 1) == weight.size(),
            "x must be [..., width] and weight [width].");
    return x.size() / weight.size();
  }

  const Form* form_ = nullptr;
  int threads_;
};

}  // namespace workbench
