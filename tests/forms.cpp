// Holds every form of the kernels that this CPU runs to the scalar one. tests/neon.sh runs it on Arm.
#include <cstdio>
#include <random>

#include "kernels.h"

// AVX-512's shapes without its instructions, so that they are tested on a CPU that lacks them.
namespace workbench {
extern const Form kWide;
}
#define FORM kWide
#define NAME "16 lanes"
#define LANES 16
#define REGISTERS 32
#include "kernels.inc"

using namespace workbench;
using Array = std::vector<float>;

// Every kernel's results on the same random inputs, end to end.
Array results(const Form& form, int64_t rows, int64_t width) {
  std::mt19937 random(rows);
  std::normal_distribution<float> normal;
  const auto draw = [&](int64_t size) {
    Array x(size);
    for (float& each : x) each = normal(random);
    return x;
  };
  Array everything;
  const auto keep = [&](const Array& x) { everything.insert(everything.end(), x.begin(), x.end()); };
  const int64_t size = rows * width, inner = 3 * width + 1;
  Array a = draw(rows * inner), b = draw(inner * width), x = draw(size), y = draw(size);
  Array z = draw(size), out = draw(size), second(size);

  const auto matrix = [](Array& data, int64_t height, int64_t length, bool by_columns) {
    return Matrix{data.data(), height, length, by_columns ? 1 : length, by_columns ? height : 1};
  };
  for (int bits = 0; bits < 16; ++bits) {
    form.matmul(matrix(a, rows, inner, bits & 1), matrix(b, inner, width, bits & 2),
                matrix(out, rows, width, bits & 4), bits & 8, 2);
    keep(out);
  }

  std::vector<int64_t> path, offsets{0};
  for (int64_t row = 0; row < rows; offsets.push_back(path.size()), ++row)
    for (int64_t slot = row; slot >= 0; --slot) path.push_back(slot);
  form.attend(x.data(), y.data(), z.data(), path.data(), offsets.data(), out.data(),
              {rows, 2, 1, width / 2}, 0.2f, 2);
  keep(out);
  form.rms_norm(x.data(), y.data(), out.data(), rows, width, 0.1f, 2);
  keep(out);
  form.rms_norm_backward(x.data(), y.data(), z.data(), out.data(), second.data(), rows, width, 0.1f,
                         2);
  keep(out), keep(second);
  form.rotate(x.data(), y.data(), z.data(), out.data(), {rows, 1, 1, width}, -1, 2);
  keep(out);
  form.swiglu(x.data(), y.data(), out.data(), size, 2);
  keep(out);
  form.swiglu_backward(x.data(), y.data(), z.data(), out.data(), second.data(), size, 2);
  keep(out), keep(second);
  return everything;
}

int main() {
  std::vector<const Form*> tested = forms();
  tested.back() = &kWide;
  for (const Form* form : tested) {
    for (auto [rows, width] : {std::pair{1, 2}, {16, 64}, {53, 146}, {9, 210}}) {
      const Array found = results(*form, rows, width), wanted = results(kScalar, rows, width);
      for (size_t i = 0; i < found.size(); ++i) {
        if (std::abs(found[i] - wanted[i]) <= 2e-6f * width + 1e-5f * std::abs(wanted[i])) continue;
        std::printf("%s on [%d, %d] gives %g for %g, at %zu.\n", form->name, rows, width, found[i],
                    wanted[i], i);
        return 1;
      }
    }
    std::printf("%s agrees.\n", form->name);
  }
}
