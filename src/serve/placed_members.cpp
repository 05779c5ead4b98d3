#include "serve/placed_members.h"

#include <algorithm>

#include "base/fail.h"
#include "serve/members.h"

namespace shoal::detail {
namespace {

flow::SessionOptions session_for(const std::vector<serve::Site>& sites, const WaitLimit& limit,
                                 const distributed::Security& security) {
  flow::SessionOptions options{.target = sites.front().target, .wait = limit, .security = security};
  for (const serve::Site& site : sites) {
    if (site.target.empty() != options.target.empty())
      fail(
          "one graph cannot have sites both here and on a cluster. Choose one of the two, or between_graph.");
    if (site.target.empty() && std::ranges::count(options.devices, find_device(site.device)) == 0)
      options.devices.push_back(find_device(site.device));
  }
  return options;
}

}  // namespace

PlacedMembers::Handles PlacedMembers::build(const std::vector<serve::Member>& members,
                                            const std::vector<serve::Site>& sites, serve::Combine how) {
  const DeviceScope first(sites.front().device);
  const serve::Signature& signature = members.front().signature;
  Shape shape = signature.shape;
  shape.insert(shape.begin(), flow::kUnknown);
  Handles handles{flow::placeholder(signature.dtype, shape, "inputs"), {}, {}};
  for (std::size_t i = 0; i < members.size(); ++i) {
    const DeviceScope own(sites[i % sites.size()].device);
    // As variables, weights reach a server once, and not with the graph of each batch size.
    Arrays variables;
    for (const Array& weight : members[i].weights) {
      handles.weights.push_back(flow::placeholder(weight.dtype(), weight.shape()));
      variables.push_back(flow::Variable(handles.weights.back()));
    }
    handles.outputs.push_back(members[i].forward(variables, handles.inputs));
  }
  if (members.size() > 1 || how != serve::Combine::mean)
    handles.outputs.push_back(combine(handles.outputs, how));
  return handles;
}

PlacedMembers::PlacedMembers(const std::vector<serve::Member>& members, const std::vector<serve::Site>& sites,
                             serve::Combine how, const WaitLimit& limit,
                             const distributed::Security& security)
    : count_(std::ssize(members)),
      graph_([=] { return build(members, sites, how); }),
      session_(graph_, session_for(sites, limit, security)) {
  flow::Feeds feeds;
  for (const serve::Member& member : members) {
    for (const Array& weight : member.weights) feeds.emplace_back(graph_->weights[feeds.size()], weight);
  }
  session_.initialize(feeds);
}

serve::Prediction PlacedMembers::operator()(const Array& inputs, const WaitLimit& limit) const {
  const Arrays outputs = session_.run(graph_->outputs, {{graph_->inputs, inputs}}, limit);
  return {outputs.back(), {outputs.begin(), outputs.begin() + count_}};
}

}  // namespace shoal::detail
