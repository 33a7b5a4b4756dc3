// Turns a GPU's failure into an error of the call that caused it, and makes the GPU usable again.
#pragma once

#include "shim.h"

#include <functional>

struct llama_context;

namespace shim {

// What the devices hold of the failed call is undefined.
struct DeviceFailure : Failure {
    explicit DeviceFailure(const std::string & message) : Failure(failed, message) {}
};

// The GPU backends that `make` starts are watched from then on.
void with_watched_devices(const std::function<void()> & make);

// Runs `work`, and waits for what it has left to watched backends. If one failed, it is replaced by a new one, and
// this throws a DeviceFailure in place of whatever `work` threw.
void compute(const std::function<void()> & work);

// The same for a decode. A DeviceFailure leaves the context's memory empty.
void compute(llama_context * context, const std::function<void()> & work);

}  // namespace shim
