# The paths under src/ that the fuzzers link, as a regular expression.
set(parser_paths checkpoint/ core/ formats/ layers/arguments.cpp layers/rope.cpp
  model/decoder_config.cpp model/families/)
list(JOIN parser_paths "|" parser_paths)
