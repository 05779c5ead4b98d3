#include "data/pipeline/description.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace shoal::detail {
namespace {

/// Opening, reading and destroying a pipeline each recurse through its stages.
constexpr int kDeepestPipeline = 10'000;

}  // namespace

struct Description::Part {
  void append_to(std::string& text) const {
    if (input) {
      input->append_to(text);
      text += '.';
    }
    text += own;
    if (other) {
      text += '(';
      other->append_to(text);
      text += ')';
    }
  }

  std::string own;
  Traits traits;
  int depth = 0;
  std::shared_ptr<const Part> input{}, other{};
};

Description::Description(std::string source, Traits traits) : Description(Part{std::move(source), traits}) {}

Description::Description(Part part) : part_(std::make_shared<const Part>(std::move(part))) {
  if (part_->depth > kDeepestPipeline) {
    fail("{}: the dataset would have more than {} stages in a row. Join many datasets with flat_map.",
         part_->own, kDeepestPipeline);
  }
}

Description Description::then(std::string stage) const {
  return Description(Part{std::move(stage), traits(), part_->depth + 1, part_});
}

Description Description::then(std::string stage, const Description& other) const {
  const Traits either{traits().is_live || other.traits().is_live,
                      traits().has_generator || other.traits().has_generator,
                      traits().is_endless || other.traits().is_endless};
  return Description(
      Part{std::move(stage), either, std::max(part_->depth, other.part_->depth) + 1, part_, other.part_});
}

Description Description::endless_if(bool is_endless) const {
  Part part = *part_;
  part.traits.is_endless = is_endless;
  return Description(std::move(part));
}

const Description::Traits& Description::traits() const { return part_->traits; }

std::string Description::text() const {
  std::string text;
  part_->append_to(text);
  return text;
}

}  // namespace shoal::detail
