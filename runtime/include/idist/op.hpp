// How a reduction combines the ranks' values.
#pragma once

#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace idist {

/// Every backend has them all, with the same results up to rounding.
enum class Op {
  Sum,      ///< Integers wrap around; for bool it is Or.
  Product,  ///< Integers wrap around; for bool it is And.
  Min,      ///< Not for complex numbers.
  Max,      ///< Not for complex numbers.
  And,      ///< Bitwise; for integers and bool.
  Or,       ///< Bitwise; for integers and bool.
  Xor,      ///< Bitwise; for integers and bool.
  Average,  ///< Integers round toward zero. Their sum must fit int64. Not for bool.
  Adasum,   ///< Adaptive summation: adds orthogonal tensors and averages parallel ones. For real floating point.
};

/// A parameter that takes an Op, or its name in any case: "sum", "MAX", "Average". An unknown name throws.
class Reduction {
 public:
  Reduction(Op op) : op_(op) {}
  Reduction(std::string_view name);
  Reduction(const char* name) : Reduction(std::string_view(name)) {}
  Reduction(const std::string& name) : Reduction(std::string_view(name)) {}

  /// The one that was named.
  Op op() const { return op_; }
  /// The name in lower case.
  std::string_view name() const;

 private:
  Op op_;
};

}  // namespace idist
#pragma GCC visibility pop
