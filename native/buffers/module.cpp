// The Python face of workbench._native.buffers. It takes numpy arrays, checks their layout, and
// releases the GIL for the work.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "arena.h"
#include "columns.h"
#include "returns.h"
#include "sum_tree.h"

namespace py = pybind11;
using namespace workbench;
using Unlocked = py::gil_scoped_release;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
// Holding the arrays keeps their memory alive, whatever other threads do to the caller's list.
using Arrays = std::vector<py::array>;

Bytes bytes_of(const py::array& array, bool written) {
  require(array.flags() & py::array::c_style, "An array must be contiguous.");
  require(std::strchr("biufc", array.dtype().kind()), "An array must hold numbers.");
  require(!written || array.writeable(), "An output must be writable.");
  return {static_cast<char*>(const_cast<void*>(array.data())),
          static_cast<std::size_t>(array.nbytes())};
}

std::vector<Bytes> bytes_of(const Arrays& arrays, bool written) {
  std::vector<Bytes> all;
  all.reserve(arrays.size());
  for (const auto& array : arrays) all.push_back(bytes_of(array, written));
  return all;
}

template <class T>
const T* elements(const py::array& array, py::ssize_t count) {
  const Bytes bytes = bytes_of(array, false);
  require(array.size() == count && bytes.size == count * sizeof(T), "The arrays' sizes differ.");
  require(reinterpret_cast<std::uintptr_t>(bytes.data) % alignof(T) == 0,
          "An array must be aligned.");
  return reinterpret_cast<const T*>(bytes.data);
}

template <class T>
std::vector<T> copy_of(const Array<T>& array) {
  const T* data = elements<T>(array, array.size());
  return {data, data + array.size()};
}

// Runs `fill(values, out)` without the GIL, to make one output for each input.
template <class Out, class In, class Fill>
Array<Out> mapped(const Array<In>& input, Fill fill) {
  auto values = copy_of(input);
  Array<Out> out(input.size());
  Out* data = out.mutable_data();
  {
    Unlocked unlocked;
    fill(std::move(values), data);
  }
  return out;
}

template <class T>
Array<T> scan_arrays(const Array<T>& reward, const std::optional<Array<T>>& value,
                     const Array<T>& next_value, const Array<bool>& done,
                     const Array<bool>& terminated, const std::optional<Array<T>>& gammas,
                     double gamma, double lambda) {
  require(reward.ndim() >= 2 && reward.shape(reward.ndim() - 1) == 1,
          "The reward's shape must be [*batch, time, 1].");
  const py::ssize_t count = reward.size(), steps = reward.shape(reward.ndim() - 2);
  const Steps<T> in{static_cast<std::size_t>(steps ? count / steps : 0),
                    static_cast<std::size_t>(steps),
                    elements<T>(reward, count),
                    elements<T>(next_value, count),
                    value ? elements<T>(*value, count) : nullptr,
                    gammas ? elements<T>(*gammas, count) : nullptr,
                    elements<std::uint8_t>(done, count),
                    elements<std::uint8_t>(terminated, count),
                    gamma,
                    lambda};
  Array<T> out(std::vector<py::ssize_t>(reward.shape(), reward.shape() + reward.ndim()));
  T* data = out.mutable_data();
  {
    Unlocked unlocked;
    scan(in, data);
  }
  return out;
}

}  // namespace

PYBIND11_MODULE(buffers, m) {
  using Index = Array<std::int64_t>;

  py::class_<SumTree>(m, "SumTree")
      .def(py::init<std::size_t>())
      .def_property_readonly("total", &SumTree::total)
      .def_property_readonly("smallest", &SumTree::smallest)
      .def("get",
           [](const SumTree& tree, const Index& index) {
             return mapped<double>(index, [&](Indices i, double* out) { tree.get(i, out); });
           })
      .def("search",
           [](const SumTree& tree, const Array<double>& mass) {
             return mapped<std::int64_t>(mass, [&](std::vector<double> values, std::int64_t* out) {
               tree.search(std::move(values), out);
             });
           })
      .def("update", [](SumTree& tree, const Index& index, const Array<double>& priority,
                        std::size_t filled, double eps, double alpha) {
        auto indices = copy_of(index);
        auto priorities = copy_of(priority);
        Unlocked unlocked;
        return tree.update(std::move(indices), std::move(priorities), filled, eps, alpha);
      });

  py::class_<Arena>(m, "Arena")
      .def(py::init<std::size_t>())
      .def_property_readonly("nbytes", &Arena::nbytes)
      .def("sizes",
           [](const Arena& arena, const Index& cells) {
             return mapped<std::int64_t>(cells,
                                         [&](Indices c, std::int64_t* out) { arena.sizes(c, out); });
           })
      .def("read",
           [](const Arena& arena, const Index& cells, const py::array& out) {
             const auto indices = copy_of(cells);
             const Bytes to = bytes_of(out, true);
             Unlocked unlocked;
             arena.read(indices, to);
           })
      .def("write", [](Arena& arena, const Index& cells, const Arrays& records) {
        const auto indices = copy_of(cells);
        const auto from = bytes_of(records, false);
        Unlocked unlocked;
        arena.write(indices, from);
      });

  m.def("gather",
        [](const Arrays& columns, std::size_t capacity, const Index& index, const Arrays& outs) {
          const auto from = bytes_of(columns, false), to = bytes_of(outs, true);
          const auto indices = copy_of(index);
          Unlocked unlocked;
          gather(from, capacity, indices, to);
        });

  m.def("write", [](const Arrays& columns, std::size_t capacity, std::size_t start,
                    std::size_t count, const std::vector<Arrays>& pieces) {
    const auto to = bytes_of(columns, true);
    std::vector<std::vector<Bytes>> from;
    for (const auto& arrays : pieces) from.push_back(bytes_of(arrays, false));
    Unlocked unlocked;
    workbench::write(to, capacity, start, count, from);
  });

  m.def("scan", &scan_arrays<float>);
  m.def("scan", &scan_arrays<double>);
}
