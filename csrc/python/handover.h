// Lets one node of autograd's graph do another's backward pass together with its own.
//
// The results of a residual add and its norm have a node each, since they lead to different inputs.
// The engine would add the two nodes' gradients in passes of its own. So the node that saves
// nothing *gives* its seeds to the other, if that is still to run, and the other *takes* them.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <mutex>

namespace elemwise {

class Handover {
 public:
  using Seeds = torch::autograd::variable_list;

  // Null says that the taker's node is gone.
  void set_taker(torch::autograd::Node* node) {
    const std::lock_guard locked(lock_);
    taker_ = node;
  }

  // False if the taker will not run later in the current backward pass.
  bool give(const Seeds& seeds) {
    const std::lock_guard locked(lock_);
    const int task = torch::autograd::get_current_graph_task_id();
    if (left_.erase(task) != 0 || !takes_part()) return false;
    left_[task] = seeds;
    return true;
  }

  // Gives no seeds if there are none yet, and the giver then keeps its own.
  Seeds take() {
    const std::lock_guard locked(lock_);
    const auto [found, is_first] = left_.try_emplace(torch::autograd::get_current_graph_task_id());
    return is_first ? Seeds() : std::move(left_.extract(found).mapped());
  }

 private:
  // A hook on the node must see its own gradients alone.
  bool takes_part() const {
    const auto* const nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
    if (nodes == nullptr || nodes->count(taker_) == 0 || !taker_->post_hooks().empty())
      return false;
    const auto& tasks = *torch::autograd::get_current_graph_task_exec_info();
    const auto own = tasks.find(taker_);
    return tasks.empty() || (own != tasks.end() && own->second.needed_);
  }

  std::mutex lock_;
  torch::autograd::Node* taker_ = nullptr;
  // For each backward pass, what the first of the two to run has left for the second.
  std::map<int, Seeds> left_;
};

}  // namespace elemwise
