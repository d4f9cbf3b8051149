// All that main() needs. The installed program finds it in libnybble.so.
#pragma once

namespace nybble::cli {

int run_program(int argc, char** argv);

}  // namespace nybble::cli
