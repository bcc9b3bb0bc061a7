// workbench._native.tree. Every shape and index is checked here, before any is used.
//
// The kernels release the GIL. The tree's methods take microseconds and keep it, as their lock.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>

#include "kernels.h"
#include "prefix_tree.h"

namespace py = pybind11;
using namespace py::literals;
using workbench::PrefixTree;

namespace {

using Ints = py::array_t<int64_t, py::array::c_style>;
using Floats = py::array_t<float, py::array::c_style>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Ints to_array(const std::vector<int64_t>& values) { return Ints(values.size(), values.data()); }

Ints insert(PrefixTree& tree, const Ints& tokens) {
  require(tokens.ndim() == 1, "tokens must be 1-D.");
  const int64_t* token = tokens.data();
  for (py::ssize_t i = 0; i < tokens.size(); ++i) tree.check_token(token[i]);
  Ints nodes(tokens.size());
  int64_t node = PrefixTree::kRoot;
  for (py::ssize_t i = 0; i < tokens.size(); ++i)
    nodes.mutable_data()[i] = node = tree.child(node, token[i]);
  return nodes;
}

int64_t child(PrefixTree& tree, int64_t parent, int64_t token) {
  tree.check_parent(parent);
  tree.check_token(token);
  return tree.child(parent, token);
}

template <int64_t (PrefixTree::*field)(int64_t) const>
Ints slice(const PrefixTree& tree, int64_t start, int64_t stop) {
  tree.check_range(start, stop);
  Ints out(stop - start);
  for (int64_t node = start; node < stop; ++node)
    out.mutable_data()[node - start] = (tree.*field)(node);
  return out;
}

py::tuple paths(const PrefixTree& tree, int64_t start, int64_t stop) {
  tree.check_range(start, stop);
  std::vector<int64_t> path, offsets{0};
  for (int64_t node = start; node < stop; ++node) {
    path.resize(offsets.back() + tree.depth(node) + 1);
    for (int64_t up = node; up != PrefixTree::kRoot; up = tree.parent(up))
      path[offsets.back() + tree.depth(up)] = up;
    offsets.push_back(path.size());
  }
  return py::make_tuple(to_array(path), to_array(offsets));
}

py::tuple block(const PrefixTree& tree, int64_t start, int64_t stop) {
  tree.check_range(start, stop);
  std::vector<int64_t> keys, depths;
  std::unordered_map<int64_t, int64_t> column;
  for (int64_t node = start; node < stop; ++node)
    for (int64_t up = node; up != PrefixTree::kRoot && column.emplace(up, 0).second;
         up = tree.parent(up))
      keys.push_back(up);
  std::sort(keys.begin(), keys.end());
  const int64_t width = keys.size();
  for (int64_t i = 0; i < width; ++i) {
    column[keys[i]] = i;
    depths.push_back(tree.depth(keys[i]));
  }

  py::array_t<bool> visible({stop - start, width});
  bool* row = visible.mutable_data();
  std::fill_n(row, visible.size(), false);
  for (int64_t node = start; node < stop; ++node, row += width) {
    const int64_t parent = tree.parent(node);
    if (parent >= start)
      std::copy_n(row - (node - parent) * width, width, row);
    else
      for (int64_t up = parent; up != PrefixTree::kRoot; up = tree.parent(up))
        row[column[up]] = true;
    row[column[node]] = true;
  }
  return py::make_tuple(to_array(keys), to_array(depths), visible);
}

Floats linear(const Floats& x, const Floats& weight, int threads, bool portable) {
  require(x.ndim() >= 1 && weight.ndim() == 2 && weight.shape(1) > 0 &&
              x.shape(x.ndim() - 1) == weight.shape(1),
          "x must be [..., inputs] and weight [outputs, inputs].");
  require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096.");
  std::vector<py::ssize_t> shape(x.shape(), x.shape() + x.ndim());
  const int64_t outputs = shape.back() = weight.shape(0), inputs = weight.shape(1);
  Floats out(shape);
  float* result = out.mutable_data();
  {
    py::gil_scoped_release unlocked;
    workbench::linear(x.data(), weight.data(), result, x.size() / inputs, inputs, outputs, threads,
                      !portable && workbench::has_avx2());
  }
  return out;
}

Floats attend(const Floats& query, const Floats& keys, const Floats& values, const Ints& path,
              const Ints& offsets, float scale, int threads, bool portable) {
  require(query.ndim() == 3 && keys.ndim() == 3 && values.ndim() == 3 &&
              std::equal(keys.shape(), keys.shape() + 3, values.shape()) && keys.shape(1) > 0 &&
              query.shape(1) % keys.shape(1) == 0 && query.shape(2) == keys.shape(2),
          "query must be [rows, heads, dim], and keys and values [slots, kv_heads, dim].");
  require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096.");
  require(scale > 0, "scale must be positive.");
  const workbench::AttentionShape shape{query.shape(0), query.shape(1), keys.shape(1),
                                        query.shape(2)};
  const int64_t* offset = offsets.data();
  require(offsets.size() == shape.rows + 1 && offset[0] == 0 && offset[shape.rows] == path.size() &&
              std::adjacent_find(offset, offset + shape.rows + 1, std::greater_equal<>()) ==
                  offset + shape.rows + 1,
          "offsets must rise from 0 to the path's length, with one step for each row.");
  const int64_t slots = keys.shape(0);
  require(std::all_of(path.data(), path.data() + path.size(),
                      [&](int64_t slot) { return slot >= 0 && slot < slots; }),
          "The path holds a slot that the cache does not have.");
  Floats out({shape.rows, shape.heads, shape.dim});
  float* result = out.mutable_data();
  {
    py::gil_scoped_release unlocked;
    workbench::attend(query.data(), keys.data(), values.data(), path.data(), offset, result, shape,
                      scale, threads, !portable && workbench::has_avx2());
  }
  return out;
}

}  // namespace

PYBIND11_MODULE(tree, m) {
  py::class_<PrefixTree>(m, "PrefixTree")
      .def(py::init<>())
      .def("__len__", &PrefixTree::size)
      .def("insert", &insert)
      .def("child", &child)
      .def("tokens", &slice<&PrefixTree::token>)
      .def("depths", &slice<&PrefixTree::depth>)
      .def("parents", &slice<&PrefixTree::parent>)
      .def("paths", &paths)
      .def("block", &block);
  m.def("has_avx2", &workbench::has_avx2);
  m.def("linear", &linear, "x"_a, "weight"_a, "threads"_a, "portable"_a = false);
  m.def("attend", &attend, "query"_a, "keys"_a, "values"_a, "path"_a, "offsets"_a, "scale"_a,
        "threads"_a, "portable"_a = false);
}
