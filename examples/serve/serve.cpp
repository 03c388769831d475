// Runs the package that export.py has written, and checks its result: serve LIBRARY FOLDER
#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: serve LIBRARY FOLDER\n";
    return 2;
  }
  // Loading the library registers the ops, which the package then finds by name.
  if (dlopen(arguments[1], RTLD_NOW) == nullptr) {
    std::cerr << dlerror() << "\n";
    return 1;
  }
  const std::string folder = arguments[2];
  const c10::InferenceMode inference;
  torch::inductor::AOTIModelPackageLoader model(folder + "/model.pt2");

  std::ifstream file(folder + "/sample.pt", std::ios::binary);
  const auto sample = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTuple();
  const at::Tensor input = sample->elements()[0].toTensor();
  const at::Tensor expected = sample->elements()[1].toTensor();

  const double error = (model.run({input})[0] - expected).abs().max().item<double>();
  std::cout << "largest difference from Python's result: " << error << "\n";
  return error < 1e-4 ? 0 : 1;
}
