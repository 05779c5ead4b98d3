#pragma once

#include <stdexcept>

namespace shoal {

/// The base of everything Shoal throws. A message says what was asked, what is wrong and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's arguments, options or files cannot be used as they are.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A file is truncated or damaged.
class DataLoss : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The system refused a read or a write, as on a full disk.
class IoError : public Error {
 public:
  using Error::Error;
};

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

class DeadlineExceeded : public Error {
 public:
  using Error::Error;
};

class Cancelled : public Error {
 public:
  using Error::Error;
};

/// Training produced a loss or a gradient that is not finite.
class Diverged : public Error {
 public:
  using Error::Error;
};

}  // namespace shoal
