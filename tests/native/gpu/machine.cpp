#include "machine.h"

namespace gpu {

Machine& machine() {
  static Machine& state = *new Machine;  // PyTorch frees memory while the process ends
  return state;
}

Thread& this_thread() {
  static thread_local Thread& state = *new Thread;
  return state;
}

int current_device() { return this_thread().context ? this_thread().context->device : 0; }

void demand(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The stand-in for CUDA was misused: %s\n", rule);
  std::abort();
}

bool succeeds(const std::function<void()>& work) {
  const Locked locked(machine().lock);
  try {
    work();
    return true;
  } catch (const Fault& fault) {
    this_thread().fault = fault.what();
    return false;
  }
}

void submit(std::shared_ptr<const Kernel> kernel, dim3 grid, dim3 block, size_t shared_bytes,
            void** arguments, CUstream stream) {
  const int device = current_device();
  if (created(stream) && stream->device != device) throw Fault("the stream is another device's");
  if (grid.y * grid.z * block.y * block.z != 1) throw Fault("only one dimension is modelled");
  if (grid.x - 1 >= INT32_MAX || block.x - 1 >= kernel->most_threads ||
      kernel->static_shared_bytes + shared_bytes > 48 << 10 || kernel->parameter_bytes > 32764) {
    throw Fault("the launch is empty, or past a limit of the hardware");
  }
  Launch launch{kernel, grid.x, block.x, shared_bytes, std::string(kernel->parameter_bytes, '\0')};
  for (const auto& [offset, size] : kernel->parameters)
    launch.parameters.replace(offset, size, static_cast<const char*>(*arguments++), size);
  if (const CUgraph graph = capture_of(stream)) {
    graph->launches.emplace_back(device, std::move(launch));
  } else {
    demand(this_thread().captures == 0, "a capturing thread launched on another stream");
    const Counts counts = run(launch, machine().devices[device].memory);
    if (machine().watcher) machine().watcher(&counts);
  }
}

}  // namespace gpu
