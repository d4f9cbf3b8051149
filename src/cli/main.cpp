#include "cli/program.h"

int main(int argc, char** argv) { return nybble::cli::run_program(argc, argv); }
