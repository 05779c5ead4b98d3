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

/// The input has ended: a queue is closed, and has fewer elements than were asked for.
class OutOfRange : public Error {
 public:
  using Error::Error;
};

/// A process of the job died, froze, left or failed, so a collective cannot finish. The message names it.
/// A Trainer and `distributed::run_steps` recover from this by themselves.
class WorkerLost : public Error {
 public:
  using Error::Error;
};

/// A server cannot be reached, or has lost what it held. The message names it. A later run tries it again.
class TaskLost : public Error {
 public:
  using Error::Error;
};

}  // namespace shoal
