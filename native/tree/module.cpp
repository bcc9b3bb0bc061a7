// workbench._native.tree. Every index is checked here, before any is used.
//
// The tree's methods take microseconds, and keep the GIL as their lock.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>

#include "checked_kernels.h"
#include "prefix_tree.h"

namespace py = pybind11;
using workbench::Ints;
using workbench::PrefixTree;
using workbench::require;

namespace {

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
  workbench::Kernels::bind(m);
}
