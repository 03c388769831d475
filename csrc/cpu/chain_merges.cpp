#include <algorithm>

#include "cpu/chain.h"

namespace elemwise::cpu {
namespace {

using Link = Chain::Link;

int count_users(const Chain& chain, int index) {
  int count = 0;
  for (const Link& link : chain.links)
    count += std::count(link.args, link.args + link.arity(), Chain::kFirstLink + index);
  return count;
}

bool has_one_user(const Chain& chain, int index) {
  return count_users(chain, index) == 1 && chain.links[index].result < 0;
}

void remove_link(Chain& chain, int index) {
  for (size_t i = index; i + 1 < chain.links.size(); ++i) {
    chain.links[i] = chain.links[i + 1];
    for (int8_t& arg : chain.links[i].args) arg -= arg > Chain::kFirstLink + index;
  }
  chain.links.pop_back();
}

// Each of these rewrites a link to do the work of an earlier one too, and gives that one, or -1.

// The derivative of relu tests the sign of its result, which is that of its argument.
int absorb_relu(Chain& chain, int index) {
  Link& test = chain.links[index];
  if (test.op != Op::le || test.gate != kNoGate || test.args[0] < Chain::kFirstLink ||
      test.args[1] != Chain::kConstant || test.constants[1] != 0)
    return -1;
  const int relu_index = test.args[0] - Chain::kFirstLink;
  const Link& relu = chain.links[relu_index];
  if (relu.op != Op::relu || relu.dtype != DType::kFloat32 || !has_one_user(chain, relu_index))
    return -1;
  test.args[0] = relu.args[0];
  test.constants[0] = relu.constants[0];
  return relu_index;
}

// A choice between a value and a constant by a comparison with a constant, as in most piecewise
// derivatives.
int absorb_comparison(Chain& chain, int index) {
  Link& choice = chain.links[index];
  if (choice.op != Op::where || choice.args[0] < Chain::kFirstLink) return -1;
  const int kept = choice.args[1] == Chain::kConstant ? 2 : 1, other = 3 - kept;
  if (choice.args[kept] == Chain::kConstant || choice.args[other] != Chain::kConstant) return -1;
  const int test_index = choice.args[0] - Chain::kFirstLink;
  const Link& test = chain.links[test_index];
  if (test.gate != kNoGate || info(test.op).family != Family::Comparison ||
      test.args[0] == Chain::kConstant || test.args[1] != Chain::kConstant ||
      !has_one_user(chain, test_index))
    return -1;
  choice = {test.op,
            choice.dtype,
            {choice.args[kept], test.args[0]},
            {test.constants[1], choice.constants[other]},
            choice.result,
            kept == 1 ? kKeepsIfTrue : kKeepsIfFalse};
  return test_index;
}

// A sum of the two links before it, of which the second is a product that would otherwise push the
// first out of the registers.
int absorb_product(Chain& chain, int index) {
  Link& sum = chain.links[index];
  if ((sum.op != Op::add && sum.op != Op::sub) || index < 2) return -1;
  const int8_t term = Chain::kFirstLink + index - 1, held = term - 1;
  if (std::min(sum.args[0], sum.args[1]) != held || std::max(sum.args[0], sum.args[1]) != term)
    return -1;
  const Link& product = chain.links[index - 1];
  if (product.op != Op::mul || product.dtype != DType::kFloat32 || !has_one_user(chain, index - 1))
    return -1;
  const Move use = sum.op == Op::add ? kAdd : sum.args[0] == held ? kSubtract : kSubtractFrom;
  sum = {sum.op,
         sum.dtype,
         {held, product.args[0], product.args[1]},
         {0, product.constants[0], product.constants[1]},
         sum.result,
         kNoGate,
         use};
  return index - 1;
}

// A code is better decoded from its byte.
int absorb_widening(Chain& chain, int index) {
  Link& link = chain.links[index];
  if (!codes(link.op) || link.args[0] < Chain::kFirstLink) return -1;
  const int cast_index = link.args[0] - Chain::kFirstLink;
  const Link& cast = chain.links[cast_index];
  if (cast.op != Op::cast || cast.dtype != DType::kFloat32 || !has_one_user(chain, cast_index))
    return -1;
  link.args[0] = cast.args[0];
  link.constants[0] = cast.constants[0];
  return cast_index;
}

// A cast that is only stored, of a rounded value or a code.
int absorb_source_of_bytes(Chain& chain, int index) {
  Link& cast = chain.links[index];
  if (cast.op != Op::cast || cast.args[0] < Chain::kFirstLink || count_users(chain, index) != 0)
    return -1;
  const int source_index = cast.args[0] - Chain::kFirstLink;
  const Link& source = chain.links[source_index];
  if (!ends_in_bytes(source.op, cast.dtype) || source.dtype != DType::kFloat32 ||
      !has_one_user(chain, source_index))
    return -1;
  cast = {source.op, cast.dtype, {source.args[0]}, {source.constants[0]}, cast.result};
  return source_index;
}

}  // namespace

void merge_links(Chain& chain) {
  for (size_t i = 1; i < chain.links.size(); ++i) {
    int absorbed = absorb_relu(chain, i);
    if (absorbed < 0) absorbed = absorb_comparison(chain, i);
    if (absorbed < 0) absorbed = absorb_product(chain, i);
    if (absorbed < 0) absorbed = absorb_source_of_bytes(chain, i);
    if (absorbed < 0) absorbed = absorb_widening(chain, i);
    if (absorbed < 0) continue;
    remove_link(chain, absorbed);
    --i;
  }
}

}  // namespace elemwise::cpu
