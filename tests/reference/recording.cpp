#include "reference/recording.h"

#include <fstream>
#include <limits>
#include <map>
#include <stdexcept>
#include <vector>

#include "shoal/math.h"

namespace shoal::test {
namespace {

void collect(const Json& nested, std::vector<double>& values) {
  if (nested.is_array()) {
    for (const Json& element : nested) collect(element, values);
  } else if (nested.is_boolean()) {
    values.push_back(nested.get<bool>() ? 1 : 0);
  } else {
    values.push_back(nested == "nan" ? std::numeric_limits<double>::quiet_NaN() : nested.get<double>());
  }
}

}  // namespace

Json recorded_cases(const std::string& name) {
  const std::string path = "reference/" + name + ".json";
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path + ". Run the test in the folder tests/.");
  return Json::parse(file).at("cases");
}

Array recorded_array(const Json& nested, const std::string& dtype) {
  const std::map<std::string, DType> dtypes{
      {"bool", DType::boolean}, {"uint32", DType::u32}, {"int32", DType::i32}, {"float32", DType::f32}};
  Shape shape;
  for (const Json* level = &nested; level->is_array(); level = &level->front()) {
    shape.push_back(std::ssize(*level));
    if (level->empty()) break;
  }
  std::vector<double> values;
  collect(nested, values);
  return astype(Array(values, shape), dtypes.at(dtype));
}

}  // namespace shoal::test
