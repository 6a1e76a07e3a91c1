#include "verify/ops/least_squares.h"

#include <Eigen/QR>

namespace lastbit {

LinearFit LeastSquares(std::span<const std::vector<double>> columns,
                       std::span<const double> target) {
  using View = Eigen::Map<const Eigen::VectorXd>;
  LinearFit fit = {std::vector<double>(columns.size()), {target.begin(), target.end()}};
  if (columns.empty()) return fit;
  const auto size = std::ssize(target);
  // At unit length, so that a short column does not pass for a dependent one.
  Eigen::MatrixXd matrix(size, std::ssize(columns));
  std::vector<double> lengths;
  for (int64_t i = 0; i < matrix.cols(); ++i) {
    const View column(columns[i].data(), size);
    lengths.push_back(std::max(column.norm(), 1e-300));
    matrix.col(i) = column / lengths.back();
  }
  const Eigen::ColPivHouseholderQR<Eigen::MatrixXd> qr(matrix);
  const Eigen::VectorXd factors = qr.solve(Eigen::VectorXd(View(target.data(), size)));
  fit.rank = static_cast<int>(qr.rank());
  for (int64_t i = 0; i < matrix.cols(); ++i) {
    fit.factors[i] = factors[i] / lengths[i];
    for (int64_t at = 0; at < size; ++at) fit.residual[at] -= factors[i] * matrix(at, i);
  }
  return fit;
}

}  // namespace lastbit
