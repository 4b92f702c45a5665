#pragma once

#include <stdexcept>

namespace narrowgauge {

/// Base of everything the library throws. A message names the operation, the rule and the values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument breaks a rule, or asks for something that no kernel does.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A checkpoint is missing, damaged or of an unknown kind.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A device, its driver or its compiler is missing or has failed, or its memory is exhausted.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace narrowgauge
