// Runs every CPU kernel on fixed inputs and prints a digest of each result. It needs no torch, so
// it runs under an emulator; instruction sets agree if they print the same lines. It fails if a
// program of several outputs differs from its steps run one by one, or a scan or a look-up from a
// plain loop.
//
// usage: digest [ATEN_CPU_CAPABILITY value [LLVM]]
//
// With LLVM, it runs generated code instead. That is the path of llvmlite's library, or `-` to
// write each module to stderr and read its object file from stdin, each after a line with its
// length.
#include <array>
#include <cinttypes>
#include <cstdio>
#include <iostream>

#include "buffer.h"
#include "cpu/jit/kernel_cache.h"
#include "cpu/run.h"
#include "cpu/triangle_job.h"
#include "several_outputs.h"
#include "standalone_trials.h"

namespace {

using namespace elemwise;
using testing::Buffer;
using testing::Layout;

const cpu::KernelSet* kernels;

void report(const char* name, std::initializer_list<int> variant, const Buffer& result) {
  std::printf("%s", name);
  for (int part : variant) std::printf(" %d", part);
  std::printf(" %016" PRIx64 "\n", result.digest());
}

// Every input but the first has the given layout, and is flipped along the dimensions in `flips`.
Buffer run(const Program& program, Layout layout, int64_t rows, int64_t cols, bool bounded = false,
           int flips = 0) {
  Buffer out(program.nodes[program.outputs[0]].dtype, Layout::kDense, rows, cols);
  std::vector<Buffer> inputs;
  for (const Node& node : program.nodes) {
    if (node.kind != Node::Kind::kInput) continue;
    inputs.emplace_back(node.dtype, inputs.empty() ? Layout::kDense : layout, rows, cols);
    inputs.back().randomize(inputs.size(), bounded);
    if (inputs.size() > 1) inputs.back().flip(flips);
  }
  Loop loop;
  testing::make_loop(loop, out, inputs);
  cpu::run(program, loop, *kernels, cpu::kThisThread, nullptr);
  return out;
}

Program one_step(Op op, DType from, DType dtype) {
  Program program;
  Node step{Node::Kind::kStep,  gives_bool(op) ? DType::kBool : dtype, 0, 0, op,
            compute_type(dtype)};
  for (int i = 0; i < info(op).arity; ++i) step.args[i] = program.input(i + 1, from);
  program.outputs = {program.append(step)};
  return program;
}

void digest_ops(DType dtype) {
  for (int i = 0; i < kOpCount; ++i) {
    const Op op = Op(i);
    if (!has_kernel(op, dtype) || op >= Op::square) continue;
    // Large angles go to the C library, which differs between machines.
    const bool bounded = op == Op::sin || op == Op::cos || op == Op::tan;
    const Program program = one_step(op, dtype, dtype);
    report(info(op).name, {int(dtype)}, run(program, Layout::kDense, 23, 131, bounded));
    report(info(op).name, {int(dtype), 1}, run(program, Layout::kColumn, 3, 131, bounded));
  }
  for (int from = 0; from < kDTypeCount; ++from) {
    const Program program = one_step(Op::cast, DType(from), dtype);
    for (bool bounded : {false, true}) {
      report("cast", {from, int(dtype), bounded}, run(program, Layout::kDense, 5, 131, bounded));
    }
  }
}

void digest_layouts(DType dtype) {
  for (int layout = 0; layout < testing::kLayoutCount; ++layout) {
    for (int cols : {2, 3, 4, 5, 6, 7, 8, 13, 33, 64, 131, 700}) {
      const Buffer result = run(one_step(Op::add, dtype, dtype), Layout(layout), 71, cols);
      report("layout", {int(dtype), layout, cols}, result);
      if (Layout(layout) != Layout::kDense && Layout(layout) != Layout::kTransposed) continue;
      for (int flips : {1, 2, 3}) {
        report("flipped", {int(dtype), layout, cols, flips},
               run(one_step(Op::add, dtype, dtype), Layout(layout), 71, cols, false, flips));
      }
    }
  }
}

// Parameters are constants, or else inputs that hold anything.
void digest_quantized(DType stored) {
  if (stored == DType::kBool || stored == DType::kInt64) return;
  constexpr DType kReal = DType::kFloat32;
  for (Op op : {Op::add, Op::mul, Op::div, Op::sigmoid}) {
    for (DType dtype : {DType::kInt8, DType::kUInt8, DType::kInt16, DType::kInt32}) {
      for (Layout layout : {Layout::kDense, Layout::kRow, Layout::kColumn}) {
        Program program;
        int operands = 0;
        const auto with_parameters = [&](Op step, DType result, NodeId value) {
          const bool constant = layout == Layout::kDense;
          const NodeId scale =
              constant ? program.constant(Number(step == Op::quantize ? 0.25 : 0.125), kReal)
                       : program.input(++operands, kReal);
          const NodeId zero_point = constant ? program.constant(Number(0.0), dtype)
                                             : program.input(++operands, DType::kInt8);
          return program.step(step, kReal, result, {value, scale, zero_point});
        };
        NodeId args[2] = {};
        for (int i = 0; i < info(op).arity; ++i)
          args[i] = with_parameters(Op::dequantize, kReal, program.input(++operands, stored));
        const NodeId q = with_parameters(Op::quantize, dtype,
                                         program.step(op, kReal, kReal, {args[0], args[1]}));
        program.nodes[q].range = {int32_t(min_of(dtype) + 1), int32_t(max_of(dtype)),
                                  op == Op::mul};
        program.outputs = {q};
        report("quantized", {int(op), int(stored), int(dtype), int(layout)},
               run(program, layout, 23, 131));
      }
    }
  }
}

// Each element less its row's total: of the values themselves, of their squares, of their cubes,
// and of the first two together.
void digest_reductions(DType dtype) {
  const DType type = is_float(dtype) ? compute_type(dtype) : DType::kInt64;
  for (Op op : {Op::sum, Op::amax, Op::amin}) {
    for (int cols : {5, 32, 131, 2500}) {
      for (int variant = 0; variant < 8; ++variant) {
        Program program;
        const NodeId x = program.input(1, dtype);
        const auto less_total = [&](NodeId from, NodeId terms) {
          return program.step(Op::sub, type, type, {from, program.step(op, type, type, {terms})});
        };
        const NodeId square = program.step(Op::mul, type, type, {x, x});
        const NodeId terms[] = {x, square, program.step(Op::mul, type, type, {x, square}), square};
        const int kind = variant / 2;
        program.outputs = {less_total(kind == 3 ? less_total(x, x) : x, terms[kind])};
        // The rows of one kind lie side by side.
        const Layout layout = kind == 1 && cols != 32 ? Layout::kTransposed : Layout::kDense;
        Buffer out(type, layout, 11, cols);
        std::vector<Buffer> inputs{{dtype, layout, 11, cols}};
        inputs[0].randomize(1, variant & 1);
        if (op == Op::sum && (variant == 1 || variant == 3)) inputs[0].flip(3);
        Loop loop;
        testing::fill_loop(loop, out, inputs);
        loop.row_rank = 1;
        cpu::run(program, loop, *kernels, cpu::kThisThread, nullptr);
        report(info(op).name, {int(dtype), cols, variant}, out);
      }
    }
  }
}

// Scales blocks of 32 by their largest magnitude, and packs their 4-bit codes. Then it spreads each
// byte over two columns again.
void digest_blocks(DType dtype) {
  if (compute_type(dtype) != DType::kFloat32) return;
  constexpr DType kReal = DType::kFloat32, kByte = DType::kUInt8;
  constexpr int kBlocks = 37;
  const auto run_blocks = [](const Program& program, Buffer& out, Buffer& in, int row_rank) {
    Loop loop;
    loop.rank = 3;
    loop.row_rank = row_rank;
    std::copy_n(std::array{2, 16, kBlocks}.begin(), 3, loop.sizes);
    for (Buffer* buffer : {&out, &in}) {
      const int64_t size = buffer->col_stride, within = buffer->cols == 32 ? size : 0;
      loop.operands[loop.operand_count++] = {buffer->at(0, 0),
                                             {within, size + within, buffer->row_stride}};
    }
    cpu::run(program, loop, *kernels, cpu::kThisThread, nullptr);
    report("blocks", {int(in.dtype), int(out.dtype)}, out);
  };
  Buffer values(dtype, Layout::kDense, kBlocks, 32), packed(kByte, Layout::kDense, kBlocks, 16);
  values.randomize(1, true);
  Program there, back;
  const auto real = [&](Op op, std::initializer_list<NodeId> args) {
    return there.step(op, kReal, kReal, args);
  };
  const NodeId x = there.input(1, dtype), largest = real(Op::amax, {real(Op::abs, {x})});
  const NodeId codes = real(Op::encode_e2m1, {real(Op::div, {x, real(Op::sqrt, {largest})})});
  there.outputs = {
      there.step(Op::pack, kByte, kByte, {there.step(Op::cast, kByte, kByte, {codes})})};
  there.nodes[there.outputs[0]].span = 2;
  run_blocks(there, packed, values, 2);
  back.outputs = {back.step(Op::decode_e4m3, kReal, dtype, {back.input(1, kByte)})};
  run_blocks(back, values, packed, 0);
}

std::string compile_elsewhere(const std::string& text) {
  std::cerr << text.size() << "\n" << text << std::flush;
  std::string length;
  std::getline(std::cin, length);
  std::string object(std::stoul(length), 0);
  std::cin.read(object.data(), object.size());
  return object;
}

void digest_triangles(DType dtype) {
  for (Layout layout : {Layout::kDense, Layout::kTransposed}) {
    for (int cols : {3, 20, 131}) {
      for (int diagonal : {-5, 0, 70}) {
        Buffer out(dtype, Layout::kDense, 67, cols), in(dtype, layout, 67, cols);
        in.randomize(1, false);
        Triangle triangle;
        testing::make_triangle(triangle, out, in, diagonal);
        const cpu::TriangleJob job(triangle, *kernels);
        job.run(0, job.task_count());
        report("triangle", {int(dtype), int(layout), cols, diagonal}, out);
      }
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  kernels = &cpu::select_kernels(count > 1 ? arguments[1] : nullptr);
  const bool generates = count > 2;
  cpu::jit::exchange_mode(generates ? cpu::jit::Mode::kAlways : cpu::jit::Mode::kNever);
  if (generates) {
    const std::string llvm = arguments[2];
    cpu::jit::set_compiler(llvm == "-" ? compile_elsewhere : cpu::jit::llvm_at(llvm));
  }
  std::printf("%s\n", kernels->name);
  for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
    digest_ops(DType(dtype));
    digest_layouts(DType(dtype));
    digest_quantized(DType(dtype));
    digest_triangles(DType(dtype));
    digest_reductions(DType(dtype));
    digest_blocks(DType(dtype));
  }
  for (int seed = 0; seed < (generates ? 400 : 1500); ++seed) {
    testing::SeveralOutputs trial(seed, *kernels);
    if (!trial.agrees_with_lone_steps()) {
      std::printf("the program of seed %d has a wrong output\n", seed);
      return 1;
    }
  }
  for (int seed = 0; seed < 900; ++seed) {
    testing::StandaloneTrial trial(seed, *kernels);
    if (!(seed % 3 ? trial.scan_agrees() : trial.look_up_agrees())) {
      std::printf("the scan or look-up of seed %d is wrong\n", seed);
      return 1;
    }
    report("standalone", {seed}, trial.result());
  }
  const cpu::jit::Statistics statistics = cpu::jit::statistics();
  if (generates && (statistics.compiled < 1000 || !statistics.failure.empty())) {
    std::printf("compiling stopped: %s\n", statistics.failure.c_str());
    return 1;
  }
}
