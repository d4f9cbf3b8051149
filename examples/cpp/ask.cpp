// Streams a model's answer to one question.
#include <nybble/nybble.h>

#include <exception>
#include <iostream>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "Usage: ask MODEL QUESTION [FLAGS]\n";
    return 2;
  }
  try {
    nybble::LLM llm(argv[1], {argv + 3, argv + argc});
    nybble::Sampling sampling;
    sampling.temperature = 0;
    sampling.max_tokens = 64;
    llm.chat({{"user", argv[2]}}, sampling,
             [](std::string_view text) { std::cout << text << std::flush; });
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
