#include "cpu/program_job.h"

#include <algorithm>

#include "cpu/invoke.h"
#include "cpu/tile_walker.h"

namespace elemwise::cpu {
namespace {

// The same number of tiles for each thread, and so many that one more matters little.
int64_t largest_tile(int64_t elements, int64_t grain, int threads) {
  constexpr int64_t kTilesForAThread = 8, kSmallestTile = 4096, kLargestTile = 32768;
  const int64_t busy = std::min<int64_t>(threads, ceil_div(elements, grain));
  if (busy == 1) return kLargestTile;
  const int64_t share = ceil_div(elements, busy);
  const int64_t wanted = std::clamp(share / kTilesForAThread, kSmallestTile, kLargestTile);
  return round_up(ceil_div(share, ceil_div(share, wanted)), kMaxBlock);
}

// Whether a cheap step has so much arithmetic that narrower vectors would be its limit.
bool computes_much(const Node& step) {
  const auto is_among = [&](std::initializer_list<Op> ops) {
    return std::find(ops.begin(), ops.end(), step.op) != ops.end();
  };
  // AVX2 has no instruction for these.
  if (step.type == DType::kInt64)
    return is_among({Op::mul, Op::abs, Op::minimum, Op::maximum, Op::bitwise_right_shift});
  return is_float(step.type) && is_among({Op::div, Op::reciprocal, Op::sqrt, Op::root, Op::minimum,
                                          Op::maximum, Op::clamp, Op::hardswish, Op::sign,
                                          Op::inverse_root, Op::inverse_square, Op::add_hardswish});
}

// Cheap steps gain less from the widest vectors than they lose by gathering rows too short for
// them. One that only streams past the caches is up to a fifth slower with them.
const KernelSet& fitting_kernels(const Program& program, const Loop& loop, const Engine& engine) {
  const KernelSet& widest = engine.kernels;
  constexpr int64_t kStreamedBytes = 4 << 20;
  if (widest.half_as_wide == nullptr || engine.generates) return widest;
  const int64_t row = loop.sizes[0];
  const bool has_short_rows =
      loop.rank > 1 && !fills_blocks(row, kMaxBlock) && fills_blocks(row, kMaxBlock / 2);
  const int element_size = size_of(program.nodes[program.outputs[0]].dtype);
  if (!has_short_rows && loop.element_count() < kStreamedBytes / element_size) return widest;
  int steps = 0;
  bool only_streams = true;
  for (const Node& node : program.nodes) {
    only_streams &= !is_half(node.dtype);
    if (node.kind != Node::Kind::kStep) continue;
    if (info(node.op).cost == Cost::Costly) return widest;
    only_streams &= node.op != Op::quantize && node.op != Op::dequantize && !computes_much(node);
    ++steps;
  }
  return has_short_rows || (steps == 1 && only_streams) ? *widest.half_as_wide : widest;
}

Lowered lower_or_tabulate(const Program& program, const Loop& loop, const Engine& engine,
                          Table& table, bool& depends_on_values, LoweringCache* cache) {
  if (engine.generates)
    return cache ? cache->lower(program, loop, engine) : lower(program, loop, engine);
  const KernelSet& kernels = engine.kernels;
  std::optional<Lowered> lookup = tabulate(program, loop, kernels, table);
  // The choice of a quantized kernel depends on the zero points.
  const auto is_quantized = [](const Node& node) {
    return node.is_step() && !has_formula(node.op) && node.op != Op::bitcast;
  };
  depends_on_values =
      lookup || std::any_of(program.nodes.begin(), program.nodes.end(), is_quantized);
  if (lookup) return std::move(*lookup);
  if (cache != nullptr && !depends_on_values) return cache->lower(program, loop, kernels);
  return lower(program, loop, kernels);
}

// The elements in a task of a job that has no tiles.
constexpr int64_t kDenseTask = 1024;

// Whether one call of one kernel does a thread's share. Tiles would add up to a tenth.
bool needs_no_tiles(const Lowered& lowered, const Loop& loop) {
  if (loop.rank != 1 || lowered.generated) return false;
  const Instruction& last = lowered.instructions.end()[-1];
  const auto is_in_place = [&](const Instruction& instruction) {
    if (instruction.operand < 0) return !instruction.is_step();
    if (instruction.is_iota) return false;
    const int64_t stride = loop.operands[instruction.operand].strides[0];
    if (instruction.is_step()) {
      return &instruction == &last && !instruction.is_summed &&
             stride == size_of(instruction.dtype);
    }
    return stride == 0 || stride == size_of(instruction.dtype);
  };
  return std::all_of(lowered.instructions.begin(), lowered.instructions.end(), is_in_place);
}

bool run_dense(const Lowered& lowered, const Loop& loop, int64_t begin, int64_t end) {
  const auto view_of = [&](const Instruction& value) -> View {
    if (value.operand < 0) {
      return {const_cast<char*>(reinterpret_cast<const char*>(&value.element)), 0, value.dtype,
              true};
    }
    const Strided& operand = loop.operands[value.operand];
    return {operand.data + begin * operand.strides[0], 0, value.dtype, operand.strides[0] == 0};
  };
  const Instruction& step = lowered.instructions.end()[-1];
  KernelArgs args;
  args.rows = 1;
  args.cols = std::min(end, loop.sizes[0]) - begin;
  args.immediate = step.immediate;
  args.out = view_of(step);
  for (int i = 0; i < step.arity; ++i) args.in[i] = view_of(lowered.instructions[step.args[i]]);
  return invoke(step.kernel, step.arity, args, Scratch::of_this_thread());
}

}  // namespace

ProgramJob::ProgramJob(const Program& program, const Loop& loop, const Engine& engine, int threads,
                       LoweringCache* cache)
    : loop_(loop),
      kernels_(fitting_kernels(program, loop, engine)),
      lowered_(lower_or_tabulate(program, loop, {kernels_, engine.generates}, table_,
                                 depends_on_values_, cache)) {
  make_tasks(threads);
  if (!lowered_.generated) return;
  schedule_->generated = jit::kernel_for(spec_for_tiles(lowered_, loop, *schedule_, kernels_));
  if (schedule_->generated) return;
  lowered_ = lower_or_tabulate(program, loop, kernels_, table_, depends_on_values_, cache);
  make_tasks(threads);
}

void ProgramJob::make_tasks(int threads) {
  const Loop& loop = loop_;
  int cost = 0;
  for (const Instruction& instruction : lowered_.instructions) cost += instruction.cost;
  const int64_t grain = grain_elements(cost);
  schedule_.reset();
  task_count_ = 1;
  if (needs_no_tiles(lowered_, loop)) {
    task_count_ = ceil_div(loop.sizes[0], kDenseTask);
    grain_ = grain / kDenseTask;
    return;
  }
  schedule_ = make_schedule(lowered_, loop, largest_tile(loop.element_count(), grain, threads));
  int64_t tile_elements = 1;
  for (int dim = 0; dim < loop.rank; ++dim) {
    const int64_t extent = schedule_->tiling.extent(loop, dim);
    task_count_ *= ceil_div(loop.sizes[dim], extent);
    tile_elements *= extent;
  }
  grain_ = std::max<int64_t>(grain / tile_elements, 1);
}

bool ProgramJob::run(int64_t begin, int64_t end) const {
  if (!schedule_) return run_dense(lowered_, loop_, begin * kDenseTask, end * kDenseTask);
  TileWalker walker(lowered_, *schedule_, loop_, kernels_, begin);
  return walker.run_tiles(end - begin);
}

bool ProgramJob::run_again(std::unique_ptr<TileWalker>& walker) const {
  if (!schedule_) return run(0, task_count_);
  if (!walker) walker = std::make_unique<TileWalker>(lowered_, *schedule_, loop_, kernels_, 0);
  return walker->run_tiles(task_count_);
}

}  // namespace elemwise::cpu
