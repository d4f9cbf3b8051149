// The flags that say how requests are read, for the server and for the library.
#pragma once

#include <vector>

#include "cli/command.h"
#include "cli/generation_flags.h"
#include "server/admission.h"
#include "server/served_model.h"

namespace nybble::cli {

// They write into the arguments.
std::vector<Flag> request_flags(server::ChatOptions& chat, GenerationFlags& generation,
                                server::AdmissionOptions& admission);

}  // namespace nybble::cli
